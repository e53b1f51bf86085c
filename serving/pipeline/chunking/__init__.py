"""Chunked extraction: split a long input, run one request for each chunk, and merge the values."""
