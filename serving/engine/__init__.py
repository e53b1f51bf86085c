"""The CPU engine: one thread that batches, drafts and samples over llama.cpp."""
