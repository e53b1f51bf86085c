"""The request path: compile the schema, build the prompt, generate, validate, retry and record."""
