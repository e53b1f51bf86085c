"""OpenAI's Chat Completions, Completions and Responses protocols, as adapters over the pipeline."""
