"""Reduction of a JSON Schema to its normal form: a union of shapes for each path in the value."""
