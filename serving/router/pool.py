"""A model's pools of replicas, one for each entry in its `backends`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass

from serving.backends.protocol import Backend
from serving.config.remote import RouterConfig
from serving.errors import BackendUnavailable
from serving.router.affinity import rank_replicas
from serving.router.replica import BackendHealth, Replica
from serving.types.generation import BackendRequest

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class PoolSpec:
    """Discovery and connection settings for a pool's replicas, reused when the model is reloaded."""

    name: str
    find_addresses: Callable[[], Awaitable[Collection[str]]]  # raises `OSError` if the lookup fails
    connect: Callable[[str], Backend]
    is_local: bool = False  # the pool has one backend, on this machine

    @classmethod
    def for_local_backend(cls, name: str, build: Callable[[], Backend]) -> "PoolSpec":
        async def find_addresses() -> Collection[str]:
            return [""]

        return cls(name, find_addresses, lambda _: build(), is_local=True)


class Pool:
    """Maintains one `Replica` per discovered address while the model is loaded."""

    def __init__(self, spec: PoolSpec, config: RouterConfig) -> None:
        self._spec = spec
        self._config = config
        self._replicas: dict[str, Replica] = {}
        self._draining: list[Replica] = []  # removed from DNS, with requests still in flight
        self._empty_reason = "no replica has been found"
        self._build_error: Exception | None = None
        self._started = asyncio.Event()
        self._discovery_task = asyncio.create_task(self._run_discovery())

    @property
    def is_starting(self) -> bool:
        return not self._started.is_set()

    @property
    def is_available(self) -> bool:
        return any(replica.is_available for replica in self._replicas.values())

    async def wait_started(self) -> None:
        """Wait for the first start attempt to finish, and raise its error if it failed."""
        await self._started.wait()
        if self._build_error:
            raise self._build_error.with_traceback(None)
        for replica in self._replicas.values():
            if replica.start_error:
                replica.request_restart()
                raise replica.start_error.with_traceback(None)

    def rank_candidates(self, request: BackendRequest) -> list[Replica]:
        return rank_replicas([replica for replica in self._replicas.values() if replica.is_available], request)

    def build_unavailable_error(self) -> BackendUnavailable:
        return BackendUnavailable(f"backend {self._spec.name} is not ready: {self.get_health()[0].detail}")

    def get_health(self) -> list[BackendHealth]:
        replicas = [replica.get_health() for replica in self._replicas.values()]
        return replicas or [BackendHealth(self._spec.name, "", ready=False, detail=self._empty_reason)]

    async def aclose(self) -> None:
        self._discovery_task.cancel()
        await asyncio.wait([self._discovery_task])
        self._started.set()
        await asyncio.gather(*(replica.aclose() for replica in [*self._replicas.values(), *self._draining]))

    async def _run_discovery(self) -> None:
        try:
            await self._refresh_replicas()
            await self._wait_for_first_check()
            self._started.set()
            while True:
                await asyncio.sleep(self._config.check_seconds)
                await self._refresh_replicas()
        except Exception as error:  # the backend's constructor failed, for example on a missing API key
            self._build_error = error
            self._empty_reason = str(error)
        finally:
            self._started.set()

    async def _wait_for_first_check(self) -> None:
        """Wait until one replica is ready or all have been checked, so that a slow replica does not block requests."""
        checks = [asyncio.create_task(replica.checked.wait()) for replica in self._replicas.values()]
        try:
            for check in asyncio.as_completed(checks):
                await check
                if self.is_available:
                    return
        finally:
            for task in checks:
                task.cancel()

    async def _refresh_replicas(self) -> None:
        try:
            addresses = await self._spec.find_addresses()
        except OSError as error:
            # Keep the known replicas: a DNS outage must not empty the pool, and health checks detect dead ones.
            self._empty_reason = f"DNS resolution failed ({error})"
        else:
            self._update_replicas(addresses)
        for replica in [replica for replica in self._draining if not replica.in_flight]:
            await replica.aclose()
            self._draining.remove(replica)

    def _update_replicas(self, addresses: Collection[str]) -> None:
        for address in self._replicas.keys() - set(addresses):
            logger.info("%s %s was removed from the pool", self._spec.name, address)
            self._draining.append(self._replicas.pop(address))
        for address in addresses:
            if address not in self._replicas:
                self._replicas[address] = Replica(self._spec.connect(address), address, self._config)


class ModelLifecycle:
    """Loads a model on first use, and unloads it after an idle timeout."""

    def __init__(self, name: str, specs: Sequence[PoolSpec], config: RouterConfig, *, is_pinned: bool) -> None:
        self.pools: list[Pool] = []  # empty while the model is not loaded
        self._name = name
        self._specs = specs
        self._config = config
        # A fully remote model has no memory to free, and its health should still be monitored.
        self._idle_seconds = None if is_pinned or not any(spec.is_local for spec in specs) else config.idle_seconds
        self._reference_count = 0
        self._timer: asyncio.TimerHandle | None = None
        self._unloading: asyncio.Future[list[None]] | None = None

    async def __aenter__(self) -> list[Pool]:
        while self._unloading and not self._unloading.done():  # two copies may not fit in memory
            await asyncio.wait([self._unloading])
        self._reference_count += 1
        self._stop_timer()
        self.pools = self.pools or [Pool(spec, self._config) for spec in self._specs]
        return self.pools

    async def __aexit__(self, *_: object) -> None:
        self._reference_count -= 1
        if not self._reference_count and self.pools:
            self._start_timer()

    async def aclose(self) -> None:
        self._stop_timer()
        if self.pools:
            self._unload_model()
        if self._unloading:
            await self._unloading

    def _start_timer(self) -> None:
        if self._idle_seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(self._idle_seconds, self._unload_if_started)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _unload_if_started(self) -> None:
        if any(pool.is_starting for pool in self.pools):  # a download may outlast the request that started it
            self._start_timer()
        else:
            logger.info("%s is unloaded after %g idle seconds", self._name, self._idle_seconds)
            self._unload_model()

    def _unload_model(self) -> None:
        pools, self.pools = self.pools, []
        self._unloading = asyncio.gather(*(pool.aclose() for pool in pools))
