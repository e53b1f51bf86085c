"""Shared by the OpenAI, Anthropic and Ollama protocols: conversations, tools, and the pipeline adapter."""
