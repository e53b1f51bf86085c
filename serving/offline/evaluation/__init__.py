"""Evaluates a task on labelled cases, per model and decoding method."""
