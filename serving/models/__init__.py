"""Resolves a model's source to a local GGUF file."""

from serving.models.cache import get_cache_directory, stop_builds
from serving.models.sources import prepare_model

__all__ = ["get_cache_directory", "prepare_model", "stop_builds"]
