"""A fake vLLM server with no latency and with fault injection, for testing and benchmarking the router.

`python -m benchmarks.fake_vllm [--replicas N]` prints one URL per replica, then serves until it is terminated.
"""

import argparse
import asyncio
import json
import socket
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import uvloop
from aiohttp import web

MODEL = "fake"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "price": {"type": "integer"}},
    "required": ["name", "price"],
}
OUTPUT_TOKENS = ('{"', "name", '":', ' "', "steel", " flask", '",', ' "', "price", '":', " ", "9", "9", "}")
OUTPUT_TEXT = "".join(OUTPUT_TOKENS)


def encode_event(text: str = "", finish_reason: str | None = None, token_count: int = 0) -> bytes:
    choice = {"index": 0, "delta": {"content": text}, "logprobs": None, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 30, "completion_tokens": token_count, "total_tokens": 30 + token_count}
    chunk = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "model": MODEL, "choices": [choice], "usage": usage}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def encode_events(tokens: Sequence[str], finish_reason: str = "stop") -> list[bytes]:
    deltas = [encode_event(token, token_count=count) for count, token in enumerate(tokens, 1)]
    return [*deltas, encode_event(finish_reason=finish_reason, token_count=len(tokens) + 1), b"data: [DONE]\n\n"]


_ALL_EVENTS = encode_events(OUTPUT_TOKENS)
_FIRST_EVENTS = _ALL_EVENTS[:4]
_FAULTS = {
    "corrupt": encode_events(['{"name": ', "steel ☃ flask"]),
    "wrong_shape": encode_events(['{"name": 7}']),
    "garbage": [*_FIRST_EVENTS, b"data: \xff{{\n\n"],
    "error": [*_FIRST_EVENTS, b'data: {"error": {"message": "engine died", "code": 500}}\n\n', b"data: [DONE]\n\n"],
    "abort": encode_events(OUTPUT_TOKENS[:4], finish_reason="abort"),
    "cut": _FIRST_EVENTS,
    "stall": _FIRST_EVENTS,
}


@dataclass
class FakeVllm:
    version: str = "0.32.0"
    constraint_field: str = "structured_outputs"  # the request field that it enforces; "nothing" enforces none
    system: str = "shown"  # chat template handling of a system message: "shown", "dropped" or "refused"
    fault: str = ""  # a key of `_FAULTS`; probe requests are not affected
    delay: float = 0  # seconds before the last events of a response
    waiting: int = 0
    started: float = field(default_factory=time.time)
    script: deque[list[bytes] | tuple[int, str]] = field(default_factory=deque)  # queued events or HTTP errors
    requests: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=10_000))
    probe_count: int = 0
    tokenize_count: int = 0
    running: int = 0
    url: str = ""

    async def start(self, port: int = 0, *, uds: str | None = None) -> None:
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", self._handle_chat)
        app.router.add_post("/tokenize", self._handle_tokenize)
        app.router.add_post("/control", self._handle_control)
        app.router.add_route("*", "/{path:.*}", self._handle_metadata)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        if uds:
            await web.SockSite(self._runner, socket.create_server(uds, family=socket.AF_UNIX)).start()
            return
        listener = socket.create_server(("127.0.0.1", port), backlog=1024)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await web.SockSite(self._runner, listener).start()

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _handle_metadata(self, request: web.Request) -> web.Response:
        if request.path == "/metrics":
            waiting = f'vllm:num_requests_waiting{{engine="0"}} {self.waiting}.0'
            return web.Response(text=f"# metrics\nprocess_start_time_seconds {self.started}\n{waiting}\n")
        responses = {"/health": {}, "/version": {"version": self.version}, "/v1/models": {"data": [{"id": MODEL}]}}
        return web.json_response(responses[request.path]) if request.path in responses else web.Response(status=404)

    async def _handle_tokenize(self, request: web.Request) -> web.Response:
        self.tokenize_count += 1
        messages = (await request.json()).get("messages", [])
        rendered = [message for message in messages if message["role"] != "system" or self.system == "shown"]
        if self.system == "refused" and rendered != messages:
            return web.json_response({"error": {"message": "System role not supported"}}, status=400)
        count = sum(len(message["content"]) for message in rendered)
        return web.json_response({"count": count, "tokens": [], "token_strs": [], "max_model_len": 1024})

    async def _handle_control(self, request: web.Request) -> web.Response:
        """Update attributes from the request body, then return and clear each logged request's first message."""
        vars(self).update(await request.json())
        first_messages = [body["messages"][0]["content"] for body in self.requests]
        self.requests.clear()
        return web.json_response({"first_messages": first_messages, "running": self.running})

    async def _handle_chat(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        if body["messages"][0]["content"] == "Say hello.":
            self.probe_count += 1
            return self._handle_probe(body)
        self.requests.append(body)
        events = self.script.popleft() if self.script else _FAULTS.get(self.fault, _ALL_EVENTS)
        if isinstance(events, tuple):
            return web.json_response({"error": {"message": events[1]}}, status=events[0])
        if not self.delay and self.fault != "stall":
            return _build_sse_response(events)
        self.running += 1
        try:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            await response.write(b"".join(events[:4]))
            await asyncio.sleep(3600 if self.fault == "stall" else self.delay)
            await response.write_eof(b"".join(events[4:]))
            return response
        finally:
            self.running -= 1

    def _handle_probe(self, body: dict[str, Any]) -> web.Response:
        match body.get(self.constraint_field):
            case {"grammar": grammar}:
                return _build_sse_response(encode_events([json.loads(grammar.removeprefix("root ::= "))]))
        return _build_sse_response(encode_events(["Hello! How can I help you today?"]))


def _build_sse_response(events: list[bytes]) -> web.Response:
    return web.Response(body=b"".join(events), content_type="text/event-stream")


async def _serve_replicas(replica_count: int, uds: str | None) -> None:
    for _ in range(replica_count):
        fake = FakeVllm()
        await fake.start(uds=uds)
        print(fake.url, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--uds")
    options, _ = parser.parse_known_args()  # ignore vLLM's options, so that the launcher can start this
    uvloop.run(_serve_replicas(options.replicas, options.uds))
