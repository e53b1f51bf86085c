"""Engine-independent constrained decoding: output buffer, speculative drafts, guards and JSON scanning."""
