"""Routes a request to its model's backends in priority order, with failover."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from serving.backends.protocol import Backend
from serving.backoff import retry_with_backoff
from serving.config import Config
from serving.config.remote import RouterConfig
from serving.errors import BackendUnavailable, DeadlineExceeded, InvalidRequest, NotFound, Overloaded, ServingError
from serving.router.build import build_pool_specs
from serving.router.pool import ModelLifecycle, Pool, PoolSpec
from serving.router.replica import BackendHealth, GrammarNotEnforced, Replica
from serving.types.generation import BackendRequest, Delta, FinishEvent

logger = logging.getLogger(__name__)

_INITIAL_RETRY_DELAY_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class ModelHealth:
    backends: tuple[BackendHealth, ...]  # one per replica; empty until the model is loaded

    @property
    def loaded(self) -> bool:
        return bool(self.backends)

    @property
    def ready(self) -> bool:
        return any(backend.ready for backend in self.backends)


class Router:
    """Serves each model from its first available backend. It has no persistent state."""

    def __init__(
        self, models: Mapping[str, Sequence[Backend | PoolSpec]], config: RouterConfig | None = None, default: str = ""
    ) -> None:
        """The model named `default` (the first model if empty) is never unloaded."""
        self._config = config or RouterConfig()
        default = default or next(iter(models), "")
        self._models = {
            name: ModelLifecycle(name, [*map(_to_pool_spec, backends)], self._config, is_pinned=name == default)
            for name, backends in models.items()
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        models = {name: build_pool_specs(model.source, model.backends) for name, model in config.models.items()}
        return cls(models, config.router, config.default_model)

    async def start(self, names: Iterable[str]) -> None:
        """Load the models in `names`. An unreachable server is not an error, since it may start later."""
        for name in names:
            async with self._get_lifecycle(name) as pools:
                results = await asyncio.gather(*(pool.wait_started() for pool in pools), return_exceptions=True)
            errors = [error for error in results if error is not None]
            if len(errors) == len(pools):
                raise errors[0]
            for error in errors:
                logger.warning("%s is served without one of its backends: %s", name, error)

    async def generate(self, model: str, request: BackendRequest) -> AsyncGenerator[Delta | FinishEvent, None]:
        """Yield the events of exactly one backend. Closing the generator cancels the generation."""
        deadline = asyncio.get_running_loop().time() + self._config.deadline_seconds
        try:
            async with self._get_lifecycle(model) as pools:
                buffered_events, events = await _Failover(pools, request, deadline).open_stream(self._config.retries)
                async with aclosing(_DeadlineStream(events, deadline)) as stream:
                    for event in buffered_events:
                        yield event
                    async for event in stream:
                        yield event
        except TimeoutError:
            message = f"model {model} exceeded `deadline_seconds` ({self._config.deadline_seconds:g} seconds)"
            raise DeadlineExceeded(message) from None

    async def get_health(self) -> dict[str, ModelHealth]:
        """Return the cached results of the latest health checks, without contacting the backends."""
        return {
            name: ModelHealth(tuple(replica for pool in model.pools for replica in pool.get_health()))
            for name, model in self._models.items()
        }

    async def aclose(self) -> None:
        await asyncio.gather(*(model.aclose() for model in self._models.values()))

    def _get_lifecycle(self, name: str) -> ModelLifecycle:
        if name not in self._models:
            raise NotFound(f"no model is named {name!r}: use one of {', '.join(self._models)}", param="model")
        return self._models[name]


def _to_pool_spec(backend: Backend | PoolSpec) -> PoolSpec:
    return backend if isinstance(backend, PoolSpec) else PoolSpec.for_local_backend(backend.name, lambda: backend)


class _DeadlineStream:
    """Closes `events` at `deadline`, so that a consumer that stops reading still releases its slot."""

    def __init__(self, events: AsyncGenerator[Delta | FinishEvent, None], deadline: float) -> None:
        self._events = events
        self._timer = asyncio.get_running_loop().call_at(deadline, self._expire_stream)
        self._reading = self._expired = False
        self._closing: asyncio.Future[None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta | FinishEvent:
        if not self._expired:
            self._reading = True
            try:
                event = await anext(self._events)
            finally:
                self._reading = False
            if not self._expired:
                if isinstance(event, FinishEvent):
                    self._timer.cancel()
                return event
        raise TimeoutError

    async def aclose(self) -> None:
        self._timer.cancel()
        await (self._closing or self._events.aclose())

    def _expire_stream(self) -> None:
        self._expired = True
        if not self._reading:  # a pending read has its own timeout at the deadline
            self._closing = asyncio.ensure_future(self._events.aclose())


_OpenedStream = tuple[list[Delta | FinishEvent], AsyncGenerator[Delta | FinishEvent, None]]


class _Failover:
    """Tries pools and replicas in order until one produces output for the request."""

    def __init__(self, pools: list[Pool], request: BackendRequest, deadline: float) -> None:
        self._pools = pools
        self._request = request
        self._deadline = deadline

    async def open_stream(self, retries: int) -> _OpenedStream:
        return await retry_with_backoff(
            self._try_pools, _is_outage, _INITIAL_RETRY_DELAY_SECONDS, max_retries=retries, deadline=self._deadline
        )

    async def _try_pools(self) -> _OpenedStream:
        errors: list[ServingError] = []
        for pool in self._pools:
            if pool.is_starting and not pool.is_available and any(other.is_available for other in self._pools):
                continue  # vLLM takes minutes to start, and the CPU engine can serve meanwhile
            try:
                return await self._try_replicas(pool)
            except ServingError as error:  # including `InvalidRequest`: the next backend may have a longer context
                errors.append(error)
        raise _select_error(errors)

    async def _try_replicas(self, pool: Pool) -> _OpenedStream:
        candidates = pool.rank_candidates(self._request)
        if not candidates:
            async with asyncio.timeout_at(self._deadline):
                await pool.wait_started()
            candidates = pool.rank_candidates(self._request)
        errors: list[ServingError] = []
        for replica in candidates:
            if replica.is_available:  # it may have failed during the previous attempt
                try:
                    return await self._open_replica_stream(replica)
                except (BackendUnavailable, Overloaded) as error:
                    errors.append(error)
        raise _select_error(errors or [pool.build_unavailable_error()])

    async def _open_replica_stream(self, replica: Replica) -> _OpenedStream:
        """Buffer events while failover is possible: up to the first text if streaming, otherwise all of them."""
        events = replica.generate(self._request, self._deadline)
        buffered_events: list[Delta | FinishEvent] = []
        async for event in events:
            buffered_events.append(event)
            if self._request.stream and isinstance(event, Delta) and (event.text or event.reasoning):
                break
        return buffered_events, events


def _is_outage(error: Exception) -> bool:
    return isinstance(error, BackendUnavailable) and not isinstance(error, GrammarNotEnforced)


def _select_error(errors: list[ServingError]) -> ServingError:
    """Return the first backend's error, or a retryable `Overloaded` in preference to an unavailability error."""
    first = errors[0]
    if isinstance(first, InvalidRequest):
        return first
    if overloads := [error for error in errors if isinstance(error, Overloaded)]:
        return overloads[0]
    return type(first)("; ".join(dict.fromkeys(map(str, errors)))) if isinstance(first, BackendUnavailable) else first
