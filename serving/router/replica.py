"""The router's state for one backend: health, load and circuit breaker."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from time import monotonic

from grammars import Contract, Violation
from serving.backends.protocol import Backend, Health
from serving.backoff import compute_backoff, retry_with_backoff
from serving.config.remote import RouterConfig
from serving.errors import BackendUnavailable
from serving.router.affinity import compute_stable_hash
from serving.types.generation import BackendRequest, Delta, FinishEvent

logger = logging.getLogger(__name__)

_MAX_RESTART_DELAY_SECONDS = 900  # a failed start may cost a download or minutes of GPU time
_MAX_MISSED_CHECKS = 2  # a single miss may be caused by a local pause, such as system sleep


@dataclass(frozen=True, slots=True)
class BackendHealth:
    name: str
    address: str  # empty for a local backend
    ready: bool
    in_flight: int = 0
    queued: int = 0
    detail: str = ""  # the reason when `ready` is false


class Replica:
    def __init__(self, backend: Backend, address: str, config: RouterConfig) -> None:
        self.seed = compute_stable_hash(address)
        self.checked = asyncio.Event()  # set once the backend has started and been checked, or has failed to start
        self.start_error: Exception | None = None
        self.in_flight = 0
        self._backend = backend
        self._address = address
        self._label = f"{backend.name} {address}".rstrip()
        self._check_seconds = config.check_seconds
        self._breaker = CircuitBreaker(config.breaker_failures, config.breaker_seconds)
        self._health = Health(ready=False, detail="starting")
        self._missed_checks = 0  # consecutive, since the last response
        self._timeouts: set[asyncio.Timeout] = set()
        self._restart_requested = asyncio.Event()
        self._monitor_task = asyncio.create_task(self._monitor_health())

    @property
    def is_available(self) -> bool:
        return self._health.ready and self._breaker.allows_request

    @property
    def load(self) -> int:
        """This router's in-flight requests plus the backend's queue depth, which includes other routers' requests."""
        return self.in_flight + self._health.queued

    def get_health(self) -> BackendHealth:
        # Report ready when the cooldown ends: an unready router would receive no request to use as the trial.
        detail = "circuit breaker is open" if self._health.ready and not self.is_available else self._health.detail
        queued = self._health.queued
        return BackendHealth(self._backend.name, self._address, self.is_available, self.in_flight, queued, detail)

    def request_restart(self) -> None:
        """Signal that a request needs this replica. A failed start is retried only after this call."""
        self._restart_requested.set()

    async def generate(self, request: BackendRequest, deadline: float) -> AsyncGenerator[Delta | FinishEvent, None]:
        """Yield the backend's events. Raise `TimeoutError` at `deadline`, which is in event loop time."""
        self._breaker.record_attempt()
        self.in_flight += 1
        try:
            async with aclosing(self._backend.generate(request)) as events:
                text = [request.prefix]
                while isinstance(event := await self._read_event(events, deadline), Delta):
                    text.append(event.text)
                    yield replace(event, backend=self._backend.name) if request.stream else event
            check_grammar_conformance(request.contract, "".join(text), event)
        except BackendUnavailable as error:
            logger.warning("%s failed a request: %s", self._label, error)
            self._breaker.record_failure()
            raise
        finally:
            self.in_flight -= 1
        self._breaker.record_success()
        yield event

    async def aclose(self) -> None:
        self._monitor_task.cancel()
        await asyncio.wait([self._monitor_task])
        await self._backend.aclose()

    async def _read_event(
        self, events: AsyncGenerator[Delta | FinishEvent, None], deadline: float
    ) -> Delta | FinishEvent:
        # Use one timeout per event: a timeout held across a `yield` would cancel the consumer's code instead.
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                self._timeouts.add(timeout)
                event = await anext(events, None)
        except TimeoutError:
            if timeout.when() == deadline:
                raise
            raise BackendUnavailable(f"backend {self._backend.name} is not responding to health checks") from None
        finally:
            self._timeouts.discard(timeout)
        if event is None:
            raise BackendUnavailable(f"backend {self._backend.name} closed the stream without a `finish_reason`")
        self._missed_checks = 0
        return event

    async def _monitor_health(self) -> None:
        await retry_with_backoff(self._start_backend, lambda _: True, self._check_seconds, _MAX_RESTART_DELAY_SECONDS)
        while True:
            self._update_health(await self._check_health())
            self.checked.set()
            is_degraded = self._missed_checks or not self._health.ready
            await asyncio.sleep(self._check_seconds / 4 if is_degraded else self._check_seconds)

    async def _start_backend(self) -> None:
        if self.start_error:
            self._restart_requested.clear()
            await self._restart_requested.wait()
        try:
            await self._backend.start()
        except Exception as error:
            self.start_error = error  # re-raised to the requests that need this backend
            self._health = Health(ready=False, detail=str(error))
            self.checked.set()
            raise
        self.start_error = None

    async def _check_health(self) -> Health:
        try:
            async with asyncio.timeout(self._check_seconds):
                health = await self._backend.get_health()
        except TimeoutError:
            self._missed_checks += 1
            if self._missed_checks < _MAX_MISSED_CHECKS:
                return self._health
            self._abort_requests()
            return Health(ready=False, detail="the health check timed out")
        except Exception as error:  # any exception would otherwise end monitoring and freeze the last status
            return Health(ready=False, detail=str(error))
        self._missed_checks = 0
        return health

    def _abort_requests(self) -> None:
        """Expire all pending timeouts, so that requests on a hung backend fail over before their deadlines."""
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(0)

    def _update_health(self, health: Health) -> None:
        if health.ready and not self._health.ready:
            logger.info("%s is ready", self._label)
        elif not health.ready and health.detail != self._health.detail:
            logger.warning("%s is not ready: %s", self._label, health.detail)
        self._health = health


class GrammarNotEnforced(BackendUnavailable):
    """The backend reported constrained decoding, but its output violates the grammar."""


def check_grammar_conformance(contract: Contract | None, text: str, finished: FinishEvent) -> None:
    """Raise if the grammar should have prevented `text`. Other violations are model errors, retried with feedback."""
    if contract is None or finished.guard_verified or not finished.constrained or finished.finish_reason != "stop":
        return
    try:
        contract.check(text)
    except Violation as violation:
        if violation.preventable:
            raise GrammarNotEnforced(f"output of backend {finished.backend} violates its grammar") from violation


# Handles a replica that passes health checks but fails requests.
class CircuitBreaker:
    """Opens after `failure_threshold` consecutive failures. Each cooldown allows one trial, whose success closes it."""

    def __init__(self, failure_threshold: int, cooldown_seconds: float) -> None:
        self._failure_threshold = failure_threshold
        self._cooldown_seconds = cooldown_seconds
        self._failure_count = 0
        self._trial_count = 0
        self._cooldown_deadline = 0.0

    @property
    def is_open(self) -> bool:
        return self._failure_count >= self._failure_threshold

    @property
    def allows_request(self) -> bool:
        return not self.is_open or monotonic() >= self._cooldown_deadline

    def record_attempt(self) -> None:
        # The next cooldown starts with the trial request, so a hung or cancelled trial needs no cleanup.
        if self.is_open:
            self._trial_count += 1
            self._start_cooldown()

    def record_success(self) -> None:
        self._failure_count = self._trial_count = 0

    def record_failure(self) -> None:
        self._failure_count += 1
        if self.is_open:
            self._start_cooldown()

    def _start_cooldown(self) -> None:
        self._cooldown_deadline = monotonic() + compute_backoff(self._cooldown_seconds, self._trial_count)
