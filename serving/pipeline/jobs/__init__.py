"""The pipeline's native entry point: applies a schema or a task to inputs, and builds the replies."""
