"""Tunes a task on labelled cases: few-shot examples, verbatim fields and the `min_confidence` threshold."""
