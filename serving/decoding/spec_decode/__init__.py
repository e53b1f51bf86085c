"""Speculative decoding: draft tokens from the input and earlier outputs. Drafts never change the output."""

from serving.decoding.spec_decode.proposer import DraftPosition, DraftProposer, DraftSpan
from serving.decoding.spec_decode.statistics import DraftStatistics

__all__ = ["DraftPosition", "DraftProposer", "DraftSpan", "DraftStatistics"]
