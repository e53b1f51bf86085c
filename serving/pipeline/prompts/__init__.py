"""Prompt construction: a task's instructions and examples, the schema, and retry feedback."""
