"""The guard checks JSON output during decoding and returns edits, which the backend applies."""

from serving.decoding.guards.edits import Edit, PartialOutput
from serving.decoding.guards.guard import Guard

__all__ = ["Edit", "Guard", "PartialOutput"]
