"""Selects a backend for each request, and fails over when it is overloaded, down or violates its grammar."""

from serving.router.pool import PoolSpec
from serving.router.replica import BackendHealth
from serving.router.router import ModelHealth, Router

__all__ = ["BackendHealth", "ModelHealth", "PoolSpec", "Router"]
