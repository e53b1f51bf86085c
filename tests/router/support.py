"""Helpers shared by the router and backend tests."""

import asyncio
from dataclasses import dataclass, replace

import grammars
from benchmarks.fake_vllm import OUTPUT_TOKENS, SCHEMA
from serving.backends.protocol import Health
from serving.config.remote import RouterConfig
from serving.types.generation import BackendRequest, Delta, FinishEvent, Message, Usage

FAST_ROUTER_CONFIG = RouterConfig(check_seconds=0.05, breaker_seconds=0.2, retries=0)


def make_request(text="A steel flask for 99 yuan", **fields):
    return BackendRequest(**{"messages": (Message("user", text),), "contract": grammars.compile(SCHEMA), **fields})


async def wait_until(condition, seconds=60):
    """Poll `condition`, which may be a coroutine function, until it is true."""
    async with asyncio.timeout(seconds):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@dataclass(eq=False)
class ScriptedBackend:
    """A backend whose `script` lists texts to yield, errors to raise and events to await."""

    name: str
    script: tuple = OUTPUT_TOKENS
    constrained: bool = True
    status: Health | None = Health(ready=True)  # noqa: RUF009 - it is frozen. None hangs.
    start_error: Exception | None = None
    starts: int = 0
    calls: int = 0
    running: int = 0
    closed: bool = False

    async def start(self):
        self.starts += 1
        if self.start_error:
            raise self.start_error

    async def get_health(self):
        return replace(self.status) if self.status else await asyncio.Future()

    async def generate(self, request):
        self.calls += 1
        self.running += 1
        try:
            for step in self.script:
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, asyncio.Event):
                    await step.wait()
                else:
                    yield Delta(step)
            yield FinishEvent("stop", Usage(), self.name, self.constrained)
        finally:
            self.running -= 1

    async def aclose(self):
        self.closed = True
