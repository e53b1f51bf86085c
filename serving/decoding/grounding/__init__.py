"""Grounding: an index of the input's number and date literals, and the check of a reply against it."""
