"""python -m benchmarks.limits: exceed each documented limit of a real server that runs under memory and time caps.

A concurrent client polls `/healthz` and generates with new schemas. The exit code is 1 if any response is unexpected.
"""

import asyncio
import io
import json
import resource
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from benchmarks.fake_vllm import MODEL, SCHEMA, FakeVllm
from benchmarks.soak import run_server
from serving.models import prepare_model

_MAX_MEMORY_BYTES = 2 * 2**30
_TIMEOUT_SECONDS = 30  # per case
_TIMEOUTS = {"limits": {"upload_seconds": 1}, "router": {"deadline_seconds": 10}}  # the defaults are minutes
_QUEUE_SIZE = 4
_LONG_TEXT = " ".join(map(str, range(1_000_000)))  # 6.6 MiB
_title_counter = count()


@dataclass(frozen=True)
class Case:
    name: str
    body: Any
    status: int
    expected_text: str  # a substring of the expected response body
    path: str = "/v1/generate"
    copies: int = 1  # concurrent requests; the first response is checked
    unfinished: bool = False  # send a request body that never completes
    headers: dict[str, str] | None = None


def _build_body(schema: Any = SCHEMA, **fields: Any) -> dict[str, Any]:
    return {"schema": schema, "input": "Steel flask, 99 yuan"} | fields


def _build_nested_schema(depth: int) -> Any:
    return {"items": _build_nested_schema(depth - 1)} if depth else {}


def _build_object(schemas: list[Any]) -> Any:
    return {"type": "object", "properties": {f"p{index}": schema for index, schema in enumerate(schemas)}}


def iter_cases() -> Iterator[Case]:
    chat, chat_body = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}
    tools = [{"type": "function", "function": {"name": f"f{index}"}} for index in range(129)]
    yield Case("Headers of 1 MiB", _build_body(), 400, "headers are larger", headers={"x-filler": "x" * 2**20})
    yield Case("A body of 9 MiB", _build_body(input="x" * 9 * 2**20), 413, "body_bytes")
    yield Case("A body that never ends", _build_body(), 400, "limits.upload_seconds", unfinished=True)
    yield Case("A body 300 deep", _build_body(_build_nested_schema(300)), 400, "recursion limit")
    yield Case("2,000,000 wrong messages", {"messages": [0] * 2_000_000}, 413, "values", chat)
    yield Case("90,000 wrong messages", {"messages": [0] * 90_000}, 400, "messages.0", chat)
    yield Case("129 tools", chat_body | {"tools": tools}, 400, "at most 128", chat)
    yield Case("17 stop strings", chat_body | {"stop": ["x"] * 17}, 400, "at most 16", chat)
    yield Case("1,001 inputs", {"schema": SCHEMA, "inputs": ["x"] * 1001}, 413, "batch_inputs", "/v1/generate/batch")

    nested_defs = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {
        "d40": {"type": "string"}
    }
    letters = [{"pattern": rf"^\p{{L}}{{1,99}}{n}$"} for n in range(2000)]
    ranges = [{"type": "number", "minimum": n * 1.37, "maximum": n * 911.77 + 9, "multipleOf": 7} for n in range(9000)]
    yield Case("A schema of 2 MiB", _build_body({"description": "x" * 2**21}), 413, "schema_bytes")
    yield Case("A schema 70 deep", _build_body(_build_nested_schema(70)), 400, "64")
    yield Case("A pattern of 10⁹ letters", _build_body({"pattern": "^((a{1000}){1000}){1000}$"}), 400, "pattern")
    yield Case("2,000 Unicode patterns", _build_body(_build_object(letters)), 400, "limits.compile_")
    yield Case("9,000 ranges of numbers", _build_body(_build_object(ranges)), 400, "limits.compile_")
    yield Case("20 such patterns, which fit", {"schema": _build_object(letters[:20])}, 200, "gbnf", "/v1/grammar")
    yield Case("300 such ranges, which fit", {"schema": _build_object(ranges[:300])}, 200, "gbnf", "/v1/grammar")
    yield Case(
        "References that double 40 times",
        _build_body({"$defs": nested_defs, "$ref": "#/$defs/d0"}),
        400,
        "schema",
    )

    verbatim = {"type": "string", "x-verbatim": True}
    yield Case("An input of 6.6 MiB", _build_body(model="real", input=_LONG_TEXT), 400, "context")
    long_verbatim = _build_body(verbatim, model="real", input=_LONG_TEXT)
    yield Case("The same, for a verbatim string", long_verbatim, 413, "verbatim_bytes")
    yield Case("250 KiB, for a verbatim string", long_verbatim | {"input": _LONG_TEXT[:256_000]}, 400, "context")
    yield Case("A backend that outlasts the deadline", _build_body(model="stalled"), 504, "deadline_seconds")
    long_output_body = chat_body | {"model": "real", "guided_regex": "[a-z ]{2000}"}
    yield Case("A full queue", long_output_body, 429, "overloaded", chat, copies=_QUEUE_SIZE + 4)


async def _stream_endless_body() -> AsyncIterator[bytes]:
    yield b"{"
    await asyncio.Event().wait()


async def _send_request(session: aiohttp.ClientSession, case: Case, body: bytes) -> tuple[int, str]:
    data = _stream_endless_body() if case.unfinished else io.BytesIO(body)
    async with session.post(case.path, data=data, headers=case.headers) as response:
        return response.status, await response.text()


async def _measure_max_latency(session: aiohttp.ClientSession, stop_future: asyncio.Future[Any]) -> float:
    """Send normal requests until `stop_future` is done, and return the maximum latency in seconds."""
    max_latency = 0.0
    while not stop_future.done():
        new_schema = _build_body(SCHEMA | {"title": f"Product {next(_title_counter)}"})
        for method, path, body in (("GET", "/healthz", None), ("POST", "/v1/generate", new_schema)):
            started = time.perf_counter()
            async with session.request(method, path, json=body, raise_for_status=True) as response:
                await response.read()
            max_latency = max(max_latency, time.perf_counter() - started)
        await asyncio.wait([stop_future], timeout=0.02)
    return max_latency


async def _run_case(session: aiohttp.ClientSession, case: Case) -> bool:
    body, started = json.dumps(case.body).encode(), time.perf_counter()
    copies = [asyncio.create_task(_send_request(session, case, body)) for _ in range(case.copies)]
    first = asyncio.ensure_future(next(asyncio.as_completed(copies)))
    latency_probe = asyncio.create_task(_measure_max_latency(session, first))
    status, text = await first
    seconds = time.perf_counter() - started
    for copy in copies:
        copy.cancel()
    print(f"| {case.name} | {status} | {seconds:.2f} | {await latency_probe:.2f} |", flush=True)
    if not (passed := status == case.status and case.expected_text in text):
        print(f"expected status {case.status} and {case.expected_text!r}, got {status}: {text[:500]}", flush=True)
    return passed


async def check_limits(name_filter: str = "") -> list[str]:
    """Run the cases whose names contain `name_filter`, print a table, and return the names of those that fail."""
    gguf = await asyncio.to_thread(prepare_model, "HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0")
    fakes = {"quick": FakeVllm(), "stalled": FakeVllm(fault="stall")}
    engine = {"kind": "llamacpp", "threads": 1, "slots": 1, "queue": _QUEUE_SIZE}
    models: dict[str, Any] = {"real": {"source": str(gguf), "backends": [engine]}}
    for name, fake in fakes.items():
        await fake.start()
        models[name] = {"source": MODEL, "backends": [{"kind": "vllm", "url": fake.url}]}
    headers, timeout = {"content-type": "application/json"}, aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
    with tempfile.TemporaryDirectory() as directory:
        async with (
            run_server(Path(directory), {"default": "quick", "models": models} | _TIMEOUTS) as (server, url),
            aiohttp.ClientSession(url, headers=headers, timeout=timeout) as session,
        ):
            server.rlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
            warm_up = json.dumps(_build_body({"const": 1}, model="real")).encode()
            await _send_request(session, Case("", None, 200, ""), warm_up)
            print("| request | status | seconds | max latency of others |\n| --- | --- | --- | --- |")
            cases = (case for case in iter_cases() if name_filter in case.name)
            failed = [case.name for case in cases if not await _run_case(session, case)]
    for fake in fakes.values():
        await fake.stop()
    print(f"peak resident MiB of the server: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024}")
    return failed


if __name__ == "__main__":
    sys.exit(bool(uvloop.run(check_limits(*sys.argv[1:]))))
