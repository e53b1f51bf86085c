"""Batch inference over an input file: order-preserving, constant-memory and resumable."""
