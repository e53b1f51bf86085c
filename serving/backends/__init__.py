"""Generation backends behind one protocol: the CPU engine, vLLM and other OpenAI-compatible servers."""
