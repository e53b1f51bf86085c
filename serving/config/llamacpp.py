"""Settings of the CPU engine."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Quantization = Literal["q4_0", "iq4_nl", "q4_k_m", "q5_0", "q5_k_m", "q6_k", "q8_0", "f16"]


class LlamaCppConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["llamacpp"] = "llamacpp"
    source: str | None = Field(default=None, description="Overrides the model's source for this backend")
    quantization: Quantization = "q4_k_m"
    context: int = Field(default=8192, ge=256, description="Tokens, shared by the requests in flight")
    reserve: int | None = Field(default=None, ge=256, description="KV cache tokens allocated at startup")
    slots: int = Field(default=8, ge=1, le=64, description="Requests decoded together")
    queue: int = Field(default=128, ge=0, description="Requests that may wait for a slot")
    threads: int | None = Field(default=None, ge=1, description="By default, the number of usable physical cores")
    drafts: bool = True
    kernels: bool = Field(default=True, description="Use custom kernels if the CPU and the model support them")
    gpu: bool | None = Field(default=None, description="By default, a GPU is used if llama.cpp finds one")
