"""The interface between the router and a generation backend."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from serving.types.generation import BackendRequest, Delta, FinishEvent


@dataclass(frozen=True, slots=True)
class Health:
    ready: bool
    queued: int = 0
    detail: str = ""  # the reason when `ready` is false


class Backend(Protocol):
    """A text generator. Every failure is raised as a `ServingError`."""

    name: str

    async def start(self) -> None:
        """Perform slow initialization, such as downloading and loading the model."""

    async def get_health(self) -> Health:
        """Report readiness and queue depth without waiting behind generation."""

    def generate(self, request: BackendRequest) -> AsyncGenerator[Delta | FinishEvent, None]:
        """Yield deltas, then one `FinishEvent`. Closing early cancels the work and frees its slot."""

    async def aclose(self) -> None: ...
