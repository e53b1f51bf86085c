"""The schema and the loader of `models.yaml`."""

from serving.config.loader import load_config
from serving.config.root import BackendConfig, Config, Limits, ModelConfig
from serving.config.tasks import Example, Settings, TaskConfig

__all__ = ["BackendConfig", "Config", "Example", "Limits", "ModelConfig", "Settings", "TaskConfig", "load_config"]
