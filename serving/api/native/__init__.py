"""The native routes, which take a schema or a task."""
