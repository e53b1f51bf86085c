"""Settings of the router, and of the backends that it reaches over HTTP."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator


def _normalize_base_url(url: str) -> str:
    """Validate `url`, and strip the optional `/v1` suffix."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query or parts.fragment:
        raise ValueError("`url` must be an HTTP or HTTPS base URL such as http://vllm:8000")
    if parts.username is not None:
        raise ValueError("`url` must not contain credentials: name an environment variable in api_key_env")
    return parts.geturl().rstrip("/").removesuffix("/v1")


ServerUrl = Annotated[str, AfterValidator(_normalize_base_url)]
_LAUNCH_OPTIONS = {"context", "tensor_parallel", "pipeline_parallel", "drafts", "args", "command"}


class RemoteConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    url: ServerUrl | None
    model: str | None = Field(default=None, description="The server's name for the model. By default, the source")
    api_key_env: str | None = Field(default=None, description="The environment variable that holds the server's key")
    slots: int = Field(default=256, ge=1, description="Requests that this router sends to one replica at a time")
    stall_seconds: float = Field(default=60, gt=0, description="Timeout for a response that makes no progress")


class VllmConfig(RemoteConfig):
    kind: Literal["vllm"] = "vllm"
    url: ServerUrl | None = Field(default=None, description="If unset, vLLM is launched locally on a GPU")
    queue: int = Field(default=128, ge=1, description="Queue depth at which a replica is overloaded")

    source: str | None = Field(default=None, description="Overrides the model's source for this backend")
    context: int | None = Field(default=None, ge=256, description="Tokens per request. By default, all that fits")
    tensor_parallel: int = Field(default=1, ge=1)
    pipeline_parallel: int = Field(default=1, ge=1)
    drafts: bool = Field(default=False, description="Enable vLLM's n-gram speculative decoding")
    args: tuple[str, ...] = Field(default=(), description="Further arguments for vLLM's server")
    command: tuple[str, ...] = Field(default=(), description="Replaces `vllm serve`, and the check for a GPU")

    @model_validator(mode="after")
    def _reject_unused_launch_options(self) -> Self:
        unused = self.model_fields_set & _LAUNCH_OPTIONS
        if self.url and unused:
            raise ValueError(f"{', '.join(sorted(unused))} has no effect on the remote vLLM at `url` {self.url}")
        return self


class OpenAIConfig(RemoteConfig):
    kind: Literal["openai"] = "openai"
    url: ServerUrl
    stall_seconds: float = Field(default=300, gt=0, description="Longer than vLLM's: it may be loading the model")
    check_prompts: bool = Field(default=True, description="Detect whether the server truncated a long prompt")


class RouterConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    deadline_seconds: float = Field(default=600, gt=0, description="Per attempt, including queueing and failover")
    idle_seconds: float | None = Field(default=900, gt=0, description="Until an idle non-default model is unloaded")
    retries: int = Field(default=2, ge=0, description="Further passes over the backends, when all were down")
    check_seconds: float = Field(default=2, gt=0, description="Between health checks and between DNS look-ups")
    breaker_failures: int = Field(default=5, ge=1, description="Consecutive failures that open the circuit breaker")
    breaker_seconds: float = Field(default=1, gt=0, description="Initial cooldown, doubled after each failed trial")
