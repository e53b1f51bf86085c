"""Runs the CLI with a backend that echoes its input: `python -m tests.batch.echo ARGS`."""

import asyncio
import json
import os
import sys

from serving.cli import main
from serving.types.generation import Delta, FinishEvent, Usage
from tests.api.support import ScriptedBackend

COMMAND = [sys.executable, "-m", "tests.offline.batch.echo"]


class EchoBackend(ScriptedBackend):
    """Outputs `{"note": input}` after awaiting `on_request(input)`, which may block or raise."""

    def __init__(self, on_request=None):
        super().__init__(name="llamacpp")
        self.on_request, self.call_count, self.peak_active = on_request, 0, 0

    async def generate(self, generation):
        self.call_count += 1
        self.active += 1
        self.peak_active = max(self.peak_active, self.active)
        try:
            await (self.on_request(generation.input_text) if self.on_request else asyncio.sleep(0))
            yield Delta(json.dumps({"note": generation.input_text}))
            yield FinishEvent("stop", Usage(), self.name)
        finally:
            self.active -= 1


if __name__ == "__main__":
    from serving.router import build

    delay = float(os.environ.get("ECHO_SECONDS", 0))
    build._build_backend = lambda *_: EchoBackend(lambda _: asyncio.sleep(delay))
    main()
