"""Offline commands that apply a job to many inputs: batch inference, evaluation and tuning."""
