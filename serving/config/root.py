"""The top level of `models.yaml`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from serving.config.llamacpp import LlamaCppConfig
from serving.config.remote import OpenAIConfig, RouterConfig, VllmConfig
from serving.config.tasks import TaskConfig
from serving.errors import NotFound

BackendConfig = Annotated[LlamaCppConfig | VllmConfig | OpenAIConfig, Field(discriminator="kind")]
TaskName = Annotated[str, StringConstraints(pattern=r"^[\w.-]+$")]  # it becomes part of a URL


class JournalConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    path: Path
    max_megabytes: float = Field(default=256, ge=0.1, description="Beyond this, low-priority entries are evicted")

    @model_validator(mode="before")
    @classmethod
    def _expand_path_shorthand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @property
    def max_bytes(self) -> int:
        return int(self.max_megabytes * 2**20)

    def resolve_path(self, directory: Path) -> Path:
        return directory / self.path.expanduser()


class ModelConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    source: str = Field(min_length=1, description="A hub repository, a directory or a .gguf file")
    aliases: tuple[Annotated[str, Field(min_length=1)], ...] = Field(default=(), description="Further names for it")
    backends: tuple[BackendConfig, ...] = Field(
        default_factory=lambda: (VllmConfig(), LlamaCppConfig()), min_length=1, description="In order of preference"
    )

    @property
    def gguf_sources(self) -> list[tuple[str, str]]:
        """`(source, quantization)` of each llamacpp backend, or of a default one if there is none."""
        engines = [backend for backend in self.backends if isinstance(backend, LlamaCppConfig)] or [LlamaCppConfig()]
        return [(engine.source or self.source, engine.quantization) for engine in engines]


class Limits(BaseModel):
    """Resource limits on requests."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    body_bytes: int = Field(default=8 * 2**20, ge=1)
    body_values: int = Field(default=100_000, ge=1, le=2**30, description="Members of the body's arrays and objects")
    schema_bytes: int = Field(default=2**20, ge=1, description="Of a schema, a grammar, or all of a request's tools")
    compile_seconds: float = Field(default=5, gt=0, description="Of processor time, to compile one schema")
    compile_megabytes: float = Field(default=256, gt=0, description="Of memory, to compile one schema")
    verbatim_bytes: int = Field(default=2**18, ge=1, description="Of an input that verbatim strings are copied from")
    batch_inputs: int = Field(default=1000, ge=1)
    upload_seconds: float = Field(default=60, gt=0, description="For a client to send its body")
    drain_seconds: float = Field(default=600, ge=0, description="For the work in flight to end, after SIGTERM")


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    default: str | None = Field(default=None, description="The model of a request that names none; else the first")
    models: dict[str, ModelConfig] = Field(min_length=1)
    tasks: dict[TaskName, TaskConfig] = Field(default_factory=dict)
    router: RouterConfig = Field(default_factory=RouterConfig)
    limits: Limits = Field(default_factory=Limits)
    journal: JournalConfig | None = Field(default=None, description="Stores failed and low-confidence requests")
    log_level: Literal["info", "warning", "error"] = Field(default="info", description="info logs each request")
    directory: Path = Field(default=Path(), description="Base of relative paths; by default, the file's parent")

    @model_validator(mode="after")
    def _check_model_names(self) -> Self:
        references = {"default": self.default}
        for name, task in self.tasks.items():
            references |= {f"tasks.{name}.model": task.model, f"tasks.{name}.fallback": task.fallback}
        for key, model in references.items():
            if model is not None and model not in self.models:
                raise ValueError(f"{key}: no model is named {model!r}; the models are {', '.join(self.models)}")
        used_names = {*self.models, *self.tasks}
        for name, entry in self.models.items():
            for alias in entry.aliases:
                if alias in used_names:
                    raise ValueError(f"models.{name}.aliases: {alias!r} already names a model or a task")
                used_names.add(alias)
        return self

    @property
    def default_model(self) -> str:
        return self.default or next(iter(self.models))

    @property
    def model_by_alias(self) -> dict[str, str]:
        """The model name for each name and alias, with the default model first."""
        aliases = {alias: name for name, model in self.models.items() for alias in model.aliases}
        return {name: name for name in (self.default_model, *self.models)} | aliases

    def resolve_model_name(self, requested: str | None) -> str:
        """Return the model name for `requested`: a name, an alias or (as vLLM's clients send) a source."""
        if requested is None:
            return self.default_model
        if requested in self.models:
            return requested
        if aliased := self.model_by_alias.get(requested):
            return aliased
        for name, model in self.models.items():
            if model.source == requested:
                return name
        hint = f"use one of {', '.join(self.models)}, or add it to a model's `aliases` in models.yaml"
        raise NotFound(f"no model is named {requested!r}: {hint}", param="model")

    def with_single_model(self, model: str) -> "Config":
        """Return a copy that runs all tasks on `model`: a configured name, a hub repository or a path."""
        if name := self.model_by_alias.get(model):
            entry = self.models[name]
        elif model and os.path.exists(path := Path(os.path.expanduser(model))):  # noqa: PTH110, PTH111  (these never raise)
            name, entry = path.resolve().name.removesuffix(".gguf"), ModelConfig(source=str(path.resolve()))
        elif "/" in model:
            name, entry = model, ModelConfig(source=model)
        else:
            hint = f"use one of {', '.join(self.models)}, a hub repository or a path"
            raise NotFound(f"no model is named {model!r}: {hint}", param="model")
        tasks = {key: task.model_copy(update={"model": None, "fallback": None}) for key, task in self.tasks.items()}
        return self.model_copy(update={"default": name, "models": {name: entry}, "tasks": tasks})
