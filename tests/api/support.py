"""A scripted backend, a real server to run it in, and request and assertion helpers."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
import uvicorn

from serving.api.app import create_app
from serving.api.server import create_listener
from serving.backends.protocol import Health
from serving.config import Config
from serving.pipeline.contracts.schema_sandbox import SandboxedSchemaCache
from serving.pipeline.pipeline import Pipeline
from serving.router import Router
from serving.types.generation import Delta, FinishEvent, Usage

NOTE_SCHEMA = {
    "type": "object",
    "properties": {"note": {"type": "string"}},
    "required": ["note"],
    "additionalProperties": False,
}
# No grammar can enforce `uniqueItems` on free strings, so an output that follows its grammar can fail validation.
TAGS_SCHEMA = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
HANG = object()


@dataclass
class ScriptedOutput:
    """One output: a text, or a list of steps. A step is a text, a `Delta`, an exception to raise, or `HANG`."""

    steps: str | list
    finish_reason: str = "stop"
    constrained: bool = True


class ScriptedBackend:
    """Generates its outputs in order, then repeats the last one."""

    def __init__(self, *outputs, name="scripted"):
        self.name = name
        self.set_outputs(*outputs)

    def set_outputs(self, *outputs):
        self.outputs = [output if isinstance(output, ScriptedOutput) else ScriptedOutput(output) for output in outputs]
        self.requests = []
        self.active = 0

    async def generate(self, request):
        output = self.outputs[min(len(self.requests), len(self.outputs) - 1)]
        self.requests.append(request)
        steps = output.steps
        if isinstance(steps, str):
            steps = [steps[offset : offset + 3] for offset in range(0, len(steps), 3)]
        self.active += 1
        try:
            for token_count, step in enumerate(steps, 1):
                if step is HANG:
                    await asyncio.Event().wait()
                if isinstance(step, Exception):
                    raise step
                yield step if isinstance(step, Delta) else Delta(step, usage=Usage(10, token_count))
            yield FinishEvent(output.finish_reason, Usage(10, len(steps)), self.name, output.constrained)
        finally:
            self.active -= 1

    async def start(self):
        pass

    async def get_health(self):
        return Health(ready=True)

    async def aclose(self):
        pass


def create_pipeline(backends, **settings):
    """Create a pipeline from `backends`, which maps each model name to its only backend."""
    config = Config(models={name: {"source": f"lab/{name}"} for name in backends}, **settings)
    router = Router({name: [backend] for name, backend in backends.items()})
    return Pipeline(config, router, SandboxedSchemaCache(config.limits))


@contextmanager
def run_test_server(pipeline, access=None):
    """Serve `pipeline` on a free loopback port in a thread, and yield an HTTP client for it."""
    server = uvicorn.Server(uvicorn.Config(create_app(pipeline, access), lifespan="off", ws="none", log_config=None))
    started = threading.Event()

    async def run_server():
        try:
            await pipeline.start()
        finally:
            started.set()
        await server.serve([listener])
        await pipeline.aclose()

    with create_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(run_server()), daemon=True)
        thread.start()
        started.wait()
        try:
            with httpx2.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=300) as http:
                yield http
        finally:
            server.should_exit = True
            thread.join(30)


def build_chat_body(text="Hello", **fields):
    return {"messages": [{"role": "user", "content": text}]} | fields


def build_response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def build_function_tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def parse_sse_events(response):
    """Return `(name, data)` for each server-sent event in `response`, except `[DONE]`."""
    assert response.status_code == 200, response.text
    blocks = [dict(line.split(": ", 1) for line in block.split("\n")) for block in response.text.split("\n\n") if block]
    return [(block.get("event"), json.loads(block["data"])) for block in blocks if block["data"] != "[DONE]"]


def get_content_deltas(response):
    choices = [choice for _, chunk in parse_sse_events(response) for choice in chunk.get("choices", [])]
    return [choice["delta"]["content"] for choice in choices if choice["delta"].get("content")]


def assert_error(response, status, code):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error["code"] == code
    assert {"message", "type", "param"} <= set(error)
    return error


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
