"""Logs, Prometheus metrics and the review journal. Only the journal stores prompt or output text."""
