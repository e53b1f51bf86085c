"""python -m benchmarks.soak: run a long mix of valid, malformed and aborted requests on smollm2-135m and fake vLLMs.

Each request contains a unique tag, which exposes text leaking between requests. The exit code is 1 on any fault.
"""

import argparse
import asyncio
import json
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import aiohttp
import jsonschema_rs
import psutil
import uvloop
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.fake_vllm import MODEL, FakeVllm, encode_events
from serving.models import prepare_model

_TAG = re.compile(r"TK\d{9}")
_KEYS = ("first-key", "second-key")
_CLIENT_COUNT = 24
_SLOT_COUNT, _QUEUE_SIZE = 4, 4  # of the real model: small, so that it is sometimes overloaded
_SAMPLE_COUNT = 10
_MAX_GROWTH_MIB = 8  # over the second half of the run
_BAD_SCHEMAS: tuple[Any, ...] = (
    {"type": "nothing"},
    {"$ref": "#/nowhere"},
    {"type": "string", "pattern": "("},
    {"type": "integer", "minimum": 3, "maximum": 2},
    "not a schema",
)
# Request kind: (sampling weight, allowed error codes).
_KINDS = {
    "plain": (30, ()),
    "stream": (20, ()),
    "new schema": (8, ()),
    "batch": (4, ()),
    "disconnect": (10, ()),
    "slow reader": (2, ()),
    "overload": (6, ("overloaded",)),
    "bad schema": (8, ("unsupported_schema", "invalid_request")),
    "bad body": (3, ("invalid_request",)),
    "never valid": (5, ("validation_failed",)),
    "cut off": (4, ("output_limit",)),
}
_REAL_KINDS = ("plain", "stream", "new schema", "disconnect", "cut off")
_REAL_FRACTION = 0.2


def _build_schema(variant: int | None = None) -> dict[str, Any]:
    properties = {
        "ticket": {"type": "string", "maxLength": 16},
        "notes": {"type": "array", "items": {"type": "array"}, "uniqueItems": True},  # no grammar enforces this
    }
    title = {} if variant is None else {"title": f"Ticket {variant}"}
    return title | {"type": "object", "properties": properties, "required": list(properties)}


def _build_real_schema(variant: int | None = None) -> dict[str, Any]:
    ticket = {"type": "string", "maxLength": 16 + (variant or 0) % 500}
    return {"type": "object", "properties": {"ticket": ticket}, "required": ["ticket"]}


class EchoVllm(FakeVllm):
    """Echo the request's tag, in the failure mode that the request's text names."""

    async def _handle_chat(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        if tag := _TAG.search(text := json.dumps(body["messages"])):
            notes = [f"{n} {tag[0]} " * 4 for n in range(100)] if "slow reader" in text else ["好", tag[0]]
            rows = [[note] for note in notes] * (1 + ("never valid" in text))
            reply = json.dumps({"ticket": tag[0], "notes": rows}, ensure_ascii=False)
            size = len(reply) // 40 + 5
            pieces = [reply[offset : offset + size] for offset in range(0, len(reply), size)]
            self.script.append(encode_events(pieces[:5], "length") if "cut off" in text else encode_events(pieces))
        try:
            return await super()._handle_chat(request)
        except ConnectionError:  # strictserve disconnected because its client did
            return web.Response()
        finally:
            self.requests.clear()


@dataclass
class SoakClient:
    session: aiohttp.ClientSession
    rng: random.Random
    tags: set[str] = field(default_factory=set)
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)

    async def send_request(self, kind: str, *, real: bool) -> str:
        """Send one request of `kind`, record any faults in the response, and return its outcome."""
        tags = [self._generate_tag() for _ in range(4 if kind == "batch" else 1)]
        path, body, schema = self._build_request(kind, tags, real)
        data = json.dumps(body)[: -9 if kind == "bad body" else None]
        headers = {"content-type": "application/json", "authorization": f"Bearer {self.rng.choice(_KEYS)}"}
        timeout = self.rng.uniform(0, 0.3 if real else 0.04) if kind == "disconnect" else None
        received = bytearray()
        try:
            async with asyncio.timeout(timeout), self.session.post(path, data=data, headers=headers) as response:
                async for chunk in response.content.iter_chunked(8192):
                    received += chunk
                    await asyncio.sleep(0.03 if kind == "slow reader" else 0)
            outcome = self._classify_output(received.decode(), schema, tags, real)
        except TimeoutError:
            outcome = "disconnected"
        if (set(_TAG.findall(received.decode(errors="replace"))) & self.tags) - set(tags):
            self.faults["a response contains another request's text"] += 1
        errors = _KINDS[kind][1]
        allowed = {*errors, *(["valid"] if not errors or kind == "overload" else [])}
        allowed |= ({"overloaded"} if real else set()) | ({"disconnected"} if timeout is not None else set())
        if outcome not in allowed:
            self.faults[f"{kind} ended in {outcome}"] += 1
        self.outcomes[f"{'smollm2-135m' if real else 'fake vLLM'}: {outcome}"] += 1
        return outcome

    def _generate_tag(self) -> str:
        while (tag := f"TK{self.rng.randrange(10**9):09}") in self.tags:
            pass
        self.tags.add(tag)
        return tag

    def _build_request(self, kind: str, tags: list[str], real: bool) -> tuple[str, dict[str, Any], Any]:
        variant = self.rng.randrange(10**6) if kind == "new schema" else None
        schema = _build_real_schema(variant) if real else _build_schema(variant)
        if kind == "bad schema":
            schema = self.rng.choice(_BAD_SCHEMAS)
        texts = [f"Copy the ticket: {tag}" if real else f"{kind}: {tag}" for tag in tags]
        body: dict[str, Any] = {"model": "real" if real else "narrow" if kind == "overload" else "wide"}
        if kind == "batch":
            return "/v1/generate/batch", body | {"schema": schema, "inputs": texts}, schema
        body["stream"] = kind in ("stream", "slow reader") or (kind != "plain" and self.rng.random() < 0.5)
        if kind == "cut off":
            body["max_tokens"] = 2
        if kind == "slow reader" or self.rng.random() < 0.5:
            return "/v1/generate", body | {"schema": schema, "input": texts[0]}, schema
        response_format = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": schema}}
        chat = {"messages": [{"role": "user", "content": texts[0]}], "response_format": response_format}
        return "/v1/chat/completions", body | chat, schema

    def _classify_output(self, text: str, schema: Any, tags: list[str], real: bool) -> str:
        try:
            replies = _parse_replies(text)
        except (ValueError, LookupError):
            return "an unreadable reply"
        for reply, tag in zip(replies, tags, strict=False):
            if "error" in reply:
                return str(reply["error"]["code"])
            if not jsonschema_rs.is_valid(schema, reply["data"]):
                return "an invalid 200"
            if reply["data"]["ticket"] == tag:
                self.outcomes["smollm2-135m: valid, and copied its tag exactly"] += real
            elif not real:
                return "the wrong ticket"
        return "valid" if len(replies) == len(tags) else "the wrong number of results"


def _parse_replies(text: str) -> list[dict[str, Any]]:
    """Parse a streamed or complete response body of any route into objects with `data` or `error`."""
    if text.startswith("{"):
        events = [json.loads(text)]
    else:
        events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    last_event = events[-1]
    if "results" in last_event:
        return list(last_event["results"])
    if "error" in last_event or "attempts" in last_event:
        return [last_event]
    choices = [event["choices"][0] for event in events]
    if choices[-1]["finish_reason"] != "stop":
        raise ValueError(f"expected finish_reason 'stop', got {choices[-1]['finish_reason']!r}")
    return [{"data": json.loads("".join(c.get("message", c.get("delta")).get("content") or "" for c in choices))}]


async def _build_config(wide: EchoVllm, narrow: EchoVllm) -> dict[str, Any]:
    gguf = await asyncio.to_thread(prepare_model, "HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0")
    engine = {"kind": "llamacpp", "threads": 1, "context": 2048, "slots": _SLOT_COUNT, "queue": _QUEUE_SIZE}
    models = {
        "real": {"source": str(gguf), "backends": [engine]},
        "wide": {"source": MODEL, "backends": [{"kind": "vllm", "url": wide.url}]},
        "narrow": {"source": MODEL, "backends": [{"kind": "vllm", "url": narrow.url, "slots": 1}]},
    }
    return {"models": models, "journal": {"path": "journal.db", "max_megabytes": 1}}


@asynccontextmanager
async def run_server(
    directory: Path, settings: dict[str, Any], keys: Sequence[str] = ()
) -> AsyncIterator[tuple[psutil.Process, str]]:
    """Run `strictserve serve` with its models.yaml and log in `directory`, and yield its process and URL."""
    config, log = directory / "models.yaml", directory / "log"
    config.write_text(json.dumps(settings))
    with log.open("wb") as output:
        command = (sys.executable, "-m", "serving", "serve", f"--config={config}", "--port=0")
        environment = os.environ | {"STRICTSERVE_API_KEY": ",".join(keys)}
        process = await asyncio.create_subprocess_exec(*command, env=environment, stdout=output, stderr=output)
    try:
        while not (match := re.search(r"^Serving .* (\S+)\n", log.read_text(), re.MULTILINE)):
            if process.returncode is not None:
                raise RuntimeError(f"the server exited with code {process.returncode}:\n{log.read_text()}")
            await asyncio.sleep(0.1)
        yield psutil.Process(process.pid), match[1]
        process.terminate()
        await asyncio.wait_for(process.wait(), 30)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _generate_load(soak: SoakClient, request_count: int, server: psutil.Process) -> list[float]:
    """Send `request_count` requests, and return the server's resident MiB after each tenth of them."""
    kinds = soak.rng.choices(list(_KINDS), [weight for weight, _ in _KINDS.values()], k=request_count)
    plan = enumerate([(kind, kind in _REAL_KINDS and soak.rng.random() < _REAL_FRACTION) for kind in kinds], 1)
    # Without this limit, all clients would queue on the slow model, and most of its requests would be rejected.
    semaphore, memory = asyncio.Semaphore(_SLOT_COUNT + _QUEUE_SIZE + 1), []

    async def run_client() -> None:
        for number, (kind, real) in plan:
            if number % (request_count // _SAMPLE_COUNT) == 0:
                memory.append(server.memory_info().rss / 2**20)
            if real:
                async with semaphore:
                    if await soak.send_request(kind, real=True) == "overloaded":
                        await asyncio.sleep(1)  # the value of Retry-After
            else:
                await soak.send_request(kind, real=False)

    await asyncio.gather(*(run_client() for _ in range(_CLIENT_COUNT)))
    return memory


async def _warm_up(soak: SoakClient, schemas: int) -> None:
    """Fill the compiled-schema caches, so that their growth is not reported as a memory leak."""
    warm_up_soak = replace(soak, outcomes=Counter())
    for _ in range(schemas // _CLIENT_COUNT):
        await asyncio.gather(*(warm_up_soak.send_request("new schema", real=False) for _ in range(_CLIENT_COUNT)))


async def _count_active_requests(session: aiohttp.ClientSession) -> float:
    async with session.get("/metrics", headers={"authorization": f"Bearer {_KEYS[0]}"}) as response:
        families = text_string_to_metric_families(await response.text())
    gauges = ("strictserve_in_flight", "strictserve_queue_depth")
    return sum(sample.value for family in families if family.name in gauges for sample in family.samples)


async def _has_leaked_slot(soak: SoakClient, fakes: list[EchoVllm]) -> bool:
    """Return whether a request is still counted as in flight, or an engine slot or queue entry is unavailable."""
    await asyncio.sleep(3)  # longer than the health check interval, which updates the queue depth
    if await _count_active_requests(soak.session) or any(fake.running for fake in fakes):
        return True
    probe = replace(soak, outcomes=Counter())
    outcomes = await asyncio.gather(*(probe.send_request("plain", real=True) for _ in range(_SLOT_COUNT + _QUEUE_SIZE)))
    return {*outcomes, await probe.send_request("overload", real=False)} != {"valid"}


async def run_soak_test(request_count: int, seed: int) -> Counter[str]:
    """Print a summary of the run, and return the count of each fault."""
    wide, narrow = fakes = [EchoVllm(delay=0.01), EchoVllm(delay=0.2)]
    for fake in fakes:
        await fake.start()
    with tempfile.TemporaryDirectory() as name:
        directory, connector = Path(name), aiohttp.TCPConnector(limit=0)
        async with (
            run_server(directory, await _build_config(wide, narrow), _KEYS) as (server, url),
            aiohttp.ClientSession(url, connector=connector, read_bufsize=8192) as session,
        ):
            soak = SoakClient(session, random.Random(seed))
            await _warm_up(soak, request_count // 10)
            started = time.perf_counter()
            memory = await _generate_load(soak, request_count, server)
            seconds, cpu = time.perf_counter() - started, sum(server.cpu_times()[:2])
            soak.faults["a slot leaked"] += await _has_leaked_slot(soak, fakes)
        log, journal_bytes = (directory / "log").read_text(), (directory / "journal.db").stat().st_size
    for fake in fakes:
        await fake.stop()
    soak.faults["memory grew"] += memory[-1] - memory[_SAMPLE_COUNT // 2 - 1] > _MAX_GROWTH_MIB
    soak.faults["the log contains a request's text or a key"] += bool(_TAG.search(log)) or any(k in log for k in _KEYS)
    soak.faults["the log contains an error"] += log.count('"level":"error"')
    soak.faults["the journal exceeds max_megabytes"] += journal_bytes > 2**20
    print(f"{request_count} requests in {seconds:.0f} s, with {cpu:.0f} s of the server's CPU")
    print(*(f"{count:6}  {outcome}" for outcome, count in sorted((+soak.outcomes).items())), sep="\n")
    print("resident MiB after each tenth:", *(f"{mib:.1f}" for mib in memory))
    print("faults:", dict(+soak.faults) or "none")
    return +soak.faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.exit(bool(uvloop.run(run_soak_test(options.requests, options.seed))))
