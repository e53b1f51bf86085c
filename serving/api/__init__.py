"""The HTTP layer: authentication, request limits, and adapters between wire formats and the pipeline."""
