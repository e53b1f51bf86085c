import asyncio
import socket
from collections import Counter

import pytest

import grammars
from benchmarks.fake_vllm import OUTPUT_TOKENS
from serving.backends.protocol import Health
from serving.errors import BackendUnavailable, Overloaded
from serving.router import PoolSpec
from serving.router.build import find_replicas
from serving.types.generation import Message
from tests.outcome import collect_events
from tests.router.support import ScriptedBackend, make_request, wait_until

pytestmark = pytest.mark.anyio


class Cluster:
    def __init__(self, size):
        self.backends = {f"10.0.0.{n}": ScriptedBackend(f"10.0.0.{n}") for n in range(size)}
        self.listed = list(self.backends)
        self.spec = PoolSpec("vllm", self._find_addresses, self.backends.__getitem__)

    async def _find_addresses(self):
        if self.listed is None:
            raise socket.gaierror("no answer")
        return self.listed

    async def wait_until_ready(self, router):
        async def are_all_replicas_ready():
            health = (await router.get_health())["m"]
            return {backend.address for backend in health.backends if backend.ready} - {""} == set(self.listed)

        await router.start(["m"])
        await wait_until(are_all_replicas_ready)
        return router


async def route_job(router, job, text="input"):
    messages = (Message("system", f"Job {job}"), Message("user", text))
    return (await collect_events(router.generate("m", make_request(messages=messages)))).finish_event.backend


async def test_replica_affinity_is_consistent_across_routers(make_router):
    cluster = Cluster(8)
    routers = [await cluster.wait_until_ready(make_router(cluster.spec)) for _ in range(2)]
    for job in range(5):
        assert len({await route_job(router, job, f"input {n}") for router in routers for n in range(5)}) == 1


async def test_verbatim_field_does_not_change_affinity(make_router):
    cluster = Cluster(8)
    router = await cluster.wait_until_ready(make_router(cluster.spec))
    contract = grammars.compile({"type": "object", "properties": {"name": {"type": "string", "x-verbatim": True}}})
    requests = [make_request(contract=contract.grounded(f"steel flask {n}")) for n in range(10)]
    outcomes = [await collect_events(router.generate("m", request)) for request in requests]
    assert len({outcome.finish_event.backend for outcome in outcomes}) == 1


async def test_jobs_are_distributed_evenly_over_64_replicas(make_router):
    cluster = Cluster(64)
    router = await cluster.wait_until_ready(make_router(cluster.spec, check_seconds=5))
    job_counts = Counter([await route_job(router, job) for job in range(6400)])
    assert len(job_counts) == 64
    assert 60 < min(job_counts.values()) < max(job_counts.values()) < 140  # four standard deviations from 100


async def test_load_bound_distributes_concurrent_requests(make_router):
    cluster, release = Cluster(4), asyncio.Event()
    for backend in cluster.backends.values():
        backend.script = (release, *OUTPUT_TOKENS)
    router = await cluster.wait_until_ready(make_router(cluster.spec))
    requests = asyncio.gather(*(route_job(router, "hot") for _ in range(80)))
    await wait_until(lambda: sum(backend.running for backend in cluster.backends.values()) == 80)
    release.set()
    assert max(Counter(await requests).values()) <= 1.25 * 20 + 2


async def test_backend_queue_depth_counts_as_load(make_router):
    cluster = Cluster(4)
    router = await cluster.wait_until_ready(make_router(cluster.spec))
    preferred = await route_job(router, 1)
    cluster.backends[preferred].status = Health(ready=True, queued=50)

    async def has_replica_changed():
        return await route_job(router, 1) != preferred

    await wait_until(has_replica_changed)


@pytest.mark.parametrize("error", [BackendUnavailable("down"), Overloaded("full")])
async def test_another_replica_is_tried_before_the_next_backend(make_router, error):
    cluster = Cluster(3)
    router = await cluster.wait_until_ready(make_router(cluster.spec, ScriptedBackend("cpu")))
    preferred = await route_job(router, 1)
    cluster.backends[preferred].script = (error,)
    assert await route_job(router, 1) not in (preferred, "cpu")


async def test_scaling_up_remaps_jobs_only_to_new_replica(make_router):
    cluster = Cluster(9)
    new_address = cluster.listed.pop()
    router = await cluster.wait_until_ready(make_router(cluster.spec))
    initial_routes = [await route_job(router, job) for job in range(200)]
    cluster.listed.append(new_address)
    await cluster.wait_until_ready(router)
    assert {
        current for job, previous in enumerate(initial_routes) if (current := await route_job(router, job)) != previous
    } == {new_address}


async def test_removed_replica_drains_its_requests(make_router):
    cluster = Cluster(2)
    router = await cluster.wait_until_ready(make_router(cluster.spec))
    removed_backend = cluster.backends[await route_job(router, 1)]
    removed_backend.script = (release := asyncio.Event(), *OUTPUT_TOKENS)
    request = asyncio.create_task(route_job(router, 1))
    await wait_until(lambda: removed_backend.running)
    cluster.listed.remove(removed_backend.name)
    await cluster.wait_until_ready(router)
    assert await route_job(router, 1) != removed_backend.name
    assert not removed_backend.closed
    release.set()
    assert await request == removed_backend.name
    await wait_until(lambda: removed_backend.closed)


async def test_dns_outage_preserves_known_replicas(make_router):
    cluster = Cluster(2)
    cluster.listed = None
    router = make_router(cluster.spec)
    await router.start(["m"])
    with pytest.raises(BackendUnavailable, match="DNS resolution failed"):
        await route_job(router, 1)

    cluster.listed = list(cluster.backends)
    await cluster.wait_until_ready(router)
    cluster.listed = None
    await asyncio.sleep(0.2)
    assert await route_job(router, 1) in cluster.backends


@pytest.mark.parametrize(
    ("url", "records", "expected"),
    [
        ("http://vllm:8000", ["10.0.0.2", "10.0.0.1", "fd00::1"], ["http://10.0.0.1:8000", "http://10.0.0.2:8000"]),
        ("http://vllm/pool", ["fd00::1"], ["http://[fd00::1]:80/pool"]),
        ("https://vllm", ["10.0.0.1", "10.0.0.2"], ["https://vllm"]),
        ("http://localhost:8000", ["127.0.0.1", "::1"], ["http://localhost:8000"]),
    ],
)
async def test_find_replicas_returns_one_url_per_address(monkeypatch, url, records, expected):
    address_info = [(socket.AF_INET6 if ":" in host else socket.AF_INET, 1, 6, "", (host, 0)) for host in records]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: address_info)
    assert await find_replicas(url) == expected
