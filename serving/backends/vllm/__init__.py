"""The vLLM backend, for a remote server or a managed subprocess."""
