"""python -m benchmarks.router: measure a real server's overhead, load balancing and failover on fake vLLM replicas."""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import Any

import aiohttp
import jsonschema_rs
import psutil
import uvloop

from benchmarks.fake_vllm import MODEL, SCHEMA

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
FAULTS = (*SIGNALS, "stall", "corrupt", "wrong_shape", "garbage", "error", "abort", "cut")
_TEXT = "Steel flask, 500 ml, keeps drinks hot for 24 hours, 99 yuan"
_CHAT_PATH = "/v1/chat/completions"

# The real command, with the DNS lookup of the host `replicas` stubbed.
_SERVE_SCRIPT = """
import sys
from serving.cli import main
from serving.router import build
replicas, find_replicas = sys.argv.pop().split(), build.find_replicas
async def find_fake_replicas(url):
    return replicas if url == "http://replicas" else await find_replicas(url)
build.find_replicas = find_fake_replicas
main()
"""


@dataclass
class ServerProcess:
    process: asyncio.subprocess.Process
    urls: list[str]

    @property
    def url(self) -> str:
        return self.urls[0]


@asynccontextmanager
async def _run_python(*arguments: str) -> AsyncIterator[tuple[asyncio.subprocess.Process, asyncio.StreamReader]]:
    environment = {name: value for name, value in os.environ.items() if name != "STRICTSERVE_API_KEY"}
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, env=environment, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    assert process.stdout is not None
    try:
        yield process, process.stdout
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@asynccontextmanager
async def run_fake_replicas(count: int = 1) -> AsyncIterator[ServerProcess]:
    async with _run_python("-m", "benchmarks.fake_vllm", f"--replicas={count}") as (process, output):
        yield ServerProcess(process, [(await output.readline()).decode().strip() for _ in range(count)])


@asynccontextmanager
async def run_server(backends: Sequence[dict[str, Any]], replicas: Sequence[str] = ()) -> AsyncIterator[ServerProcess]:
    with tempfile.TemporaryDirectory() as directory:
        config = Path(directory, "models.yaml")
        content = json.dumps({"models": {MODEL: {"source": MODEL, "backends": backends}}})
        await asyncio.to_thread(config.write_text, content)
        arguments = ("-c", _SERVE_SCRIPT, "serve", f"--config={config}", "--port=0", " ".join(replicas))
        async with _run_python(*arguments) as (process, output):
            log = b""
            while not (line := await output.readline()).startswith(b"Serving "):
                if not line:
                    raise RuntimeError(f"the server exited before it was ready:\n{log.decode()}")
                log += line
            drain_task = asyncio.create_task(output.read())  # a full pipe would block the server's logging
            yield ServerProcess(process, [line.split()[-1].decode()])
            drain_task.cancel()


async def configure_fake_server(session: aiohttp.ClientSession, url: str, **settings: Any) -> dict[str, Any]:
    async with session.post(f"{url}/control", json=settings) as response:
        return dict(await response.json())


def create_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


def _build_chat_body(instructions: str = "Extract the product.") -> dict[str, Any]:
    return {
        "model": MODEL,
        "messages": [{"role": "system", "content": instructions}, {"role": "user", "content": _TEXT}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "product", "schema": SCHEMA}},
    }


async def _time_request_ms(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> float:
    start = time.perf_counter()
    async with session.post(url, json=body, raise_for_status=True) as response:
        await response.read()
    return 1000 * (time.perf_counter() - start)


async def _generate_load(send: Callable[[], Awaitable[object]], clients: int, seconds: float) -> float:
    """Call `send` in a closed loop from `clients` tasks for `seconds`, and return the requests per second."""
    start = time.perf_counter()

    async def run_client() -> int:
        sent_count = 0
        while time.perf_counter() - start < seconds:
            await send()
            sent_count += 1
        return sent_count

    return sum(await asyncio.gather(*(run_client() for _ in range(clients)))) / (time.perf_counter() - start)


async def measure_overhead() -> None:
    async with (
        run_fake_replicas() as fake,
        run_server([{"kind": "vllm", "url": fake.url}]) as server,
        create_session() as session,
    ):
        routes = {_CHAT_PATH: _build_chat_body(), "/v1/generate": {"schema": SCHEMA, "input": _TEXT}}
        for path, body in routes.items():
            direct_latencies, routed_latencies = [], []
            for _ in range(2000):
                direct_latencies.append(await _time_request_ms(session, fake.url + _CHAT_PATH, _build_chat_body()))
                routed_latencies.append(await _time_request_ms(session, server.url + path, body))
            overhead = median(routed_latencies) - median(direct_latencies)
            p99 = quantiles(routed_latencies, n=100)[-1]
            print(f"{path}: adds {overhead:.2f} ms to a median of {median(direct_latencies):.2f} ms; p99 {p99:.2f} ms")
            send = partial(_time_request_ms, session, server.url + path, body)
            rate = await _generate_load(send, clients=32, seconds=5)
            print(f"{path}: {rate:.0f} requests a second from 32 clients")
        print(f"{psutil.Process(server.process.pid).memory_info().rss / 2**20:.0f} MiB resident")


async def measure_balance() -> None:
    async with (
        run_fake_replicas(64) as replica_pool,
        run_server([{"kind": "vllm", "url": "http://replicas"}], replica_pool.urls) as server,
        create_session() as session,
    ):
        await asyncio.sleep(5)  # the server is ready after one replica; the others join within two health checks
        rng = random.Random(0)
        zipf = [1 / rank for rank in range(1, 1001)]
        distributions = {"uniform, 1,000 jobs": [1.0] * 1000, "Zipf, 1,000 jobs": zipf, "one job": [1.0]}
        for name, weights in distributions.items():
            for url in replica_pool.urls:
                await configure_fake_server(session, url, delay=0.25)
            jobs = iter(rng.choices(range(len(weights)), weights, k=100_000))
            await _generate_load(partial(_send_next_job, session, server.url, jobs), clients=256, seconds=10)
            replica_prompts = [
                (await configure_fake_server(session, url))["first_messages"] for url in replica_pool.urls
            ]
            shuffled = defaultdict(list)
            for message in (message for messages in replica_prompts for message in messages):
                shuffled[rng.randrange(len(replica_prompts))].append(message)
            counts = [len(messages) for messages in replica_prompts]
            print(
                f"{name}: {sum(counts)} requests on {sum(map(bool, counts))} replicas; the busiest took "
                f"{max(counts) / fmean(counts):.2f} times the mean; the prefix cache hit rate was "
                f"{_compute_hit_rate(replica_prompts):.1%} ({_compute_hit_rate(list(shuffled.values())):.1%} at random)"
            )


async def _send_next_job(session: aiohttp.ClientSession, url: str, jobs: Iterator[int]) -> None:
    await _time_request_ms(session, url + _CHAT_PATH, _build_chat_body(f"Job {next(jobs)}."))


def _compute_hit_rate(replica_prompts: Sequence[Sequence[str]]) -> float:
    """Return the fraction of repeated jobs that were routed to a replica that had already served that job."""
    jobs = {message for messages in replica_prompts for message in messages}
    hit_count = sum(len(messages) - len(set(messages)) for messages in replica_prompts)
    return hit_count / (sum(map(len, replica_prompts)) - len(jobs))


@dataclass
class FaultOutcome:
    backends: Counter[str] = field(default_factory=Counter)  # valid replies per backend
    errors: Counter[str] = field(default_factory=Counter)
    invalid: int = 0
    slowest_seconds: float = 0


async def run_fault_scenario(fault: str, fallback: dict[str, Any], seconds: float, **settings: Any) -> FaultOutcome:
    """Inject `fault` into the preferred backend under load from 16 clients, then keep sending for `seconds`."""
    outcome = FaultOutcome()
    async with AsyncExitStack() as stack:
        primary = await stack.enter_async_context(run_fake_replicas())
        session = await stack.enter_async_context(create_session())
        backends = [{"kind": "vllm", "url": primary.url, **settings}, fallback]
        server = await stack.enter_async_context(run_server(backends))
        await configure_fake_server(session, primary.url, delay=0.02)

        async def send_request() -> None:
            start = time.perf_counter()
            async with session.post(f"{server.url}/v1/generate", json={"schema": SCHEMA, "input": _TEXT}) as response:
                reply = await response.json()
            outcome.slowest_seconds = max(outcome.slowest_seconds, time.perf_counter() - start)
            if not response.ok:
                outcome.errors[reply["error"]["message"]] += 1
            elif jsonschema_rs.is_valid(SCHEMA, reply["data"]):
                outcome.backends[reply["backend"]] += 1
            else:
                outcome.invalid += 1

        async def run_client() -> None:
            while not stop_event.is_set():
                await send_request()

        stop_event = asyncio.Event()
        await send_request()
        clients = asyncio.gather(*(run_client() for _ in range(16)))
        await asyncio.sleep(seconds / 2)
        if fault in SIGNALS:
            primary.process.send_signal(SIGNALS[fault])
        else:
            await configure_fake_server(session, primary.url, fault=fault)
        await asyncio.sleep(seconds)
        stop_event.set()
        await clients
    return outcome


async def measure_failover() -> None:
    async with run_fake_replicas() as fallback:
        for fault in FAULTS:
            outcome = await run_fault_scenario(fault, {"kind": "vllm", "url": fallback.url}, seconds=2)
            print(f"{fault}: {outcome}", flush=True)


if __name__ == "__main__":
    benchmarks = {"speed": measure_overhead, "balance": measure_balance, "faults": measure_failover}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=benchmarks)
    uvloop.run(benchmarks[parser.parse_args().part]())
