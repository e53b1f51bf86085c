"""JSON values and text: scanning, traversal, repair, and rendering as YAML or XML."""
