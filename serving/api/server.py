"""The server lifecycle: bind, load the model, serve, drain."""

import asyncio
import errno
import socket
import sys
import time
from collections.abc import Sequence
from types import FrameType

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from serving.api.access import AccessControl, is_loopback
from serving.api.app import create_app
from serving.api.middleware import DrainState
from serving.errors import ConfigError
from serving.models import stop_builds
from serving.observability import logs
from serving.pipeline.pipeline import Pipeline

_MAX_HEADER_BYTES = 64 * 2**10


def run_server(pipeline: Pipeline, host: str, port: int, keys: Sequence[str], *, no_auth: bool = False) -> None:
    """Serve until SIGTERM or SIGINT."""
    local = is_loopback(host)
    if keys and no_auth:
        raise ConfigError("STRICTSERVE_API_KEY and --no-auth are mutually exclusive: remove one of them")
    if not (local or keys or no_auth):
        raise ConfigError(f"--host {host} is not a loopback address: set STRICTSERVE_API_KEY, or pass --no-auth")
    app = create_app(pipeline, AccessControl(keys, local=local))
    config = uvicorn.Config(
        app,
        http=HeaderLimitProtocol,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than the clients' and proxies' idle timeouts, so that they close first
        timeout_graceful_shutdown=1,  # starts after the drain
    )
    server = _DrainingServer(config, app.state.drain_state, pipeline.config.limits.drain_seconds)
    # Bind first, so that a port conflict is reported without waiting for the model to load.
    with (
        create_listener(host, port) as listener,
        logs.log_to_stderr(pipeline.config.log_level),
        asyncio.Runner(loop_factory=config.get_loop_factory()) as runner,
    ):
        runner.run(_load_and_serve(server, listener, pipeline))


def create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} is in use: choose another with --port") from error
        raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}: check --host and --port") from error
    # Accepted sockets inherit this. Without it, asyncio's default loop delays each response body by 40 ms (Nagle).
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _load_and_serve(server: "_DrainingServer", listener: socket.socket, pipeline: Pipeline) -> None:
    """Serve health probes while the model loads, which can take minutes on the first run."""
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def start_pipeline() -> None:
        try:
            await pipeline.start()
        except Exception:
            server.should_exit = True
            raise
        print(f"Serving {pipeline.config.default_model} on {url}", file=sys.stderr, flush=True)

    start_task = asyncio.create_task(start_pipeline())
    try:
        await server.serve([listener])
        if start_task.done():
            start_task.result()
    finally:
        start_task.cancel()
        stop_builds()  # otherwise `aclose` would wait for a download
        await pipeline.aclose()


class _DrainingServer(uvicorn.Server):
    """Keeps accepting connections while draining, so that `/readyz` can report it to a load balancer."""

    def __init__(self, config: uvicorn.Config, drain_state: DrainState, drain_seconds: float) -> None:
        super().__init__(config)
        self._drain_state = drain_state
        self._drain_seconds = drain_seconds
        self._deadline = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._drain_state.draining:  # a second signal exits immediately
            self.should_exit = True
        self._drain_state.draining = True
        self._deadline = time.monotonic() + self._drain_seconds

    async def on_tick(self, counter: int) -> bool:
        drained = self._drain_state.draining and (not self._drain_state.in_flight or time.monotonic() > self._deadline)
        return await super().on_tick(counter) or drained


class HeaderLimitProtocol(HttpToolsProtocol):
    """Limits the size of a request's headers, which are read before authentication. httptools has no limit."""

    _buffered_bytes = 0  # since the parser's last headers or body callback, so trailers count too

    def data_received(self, data: bytes) -> None:
        self._buffered_bytes += len(data)
        super().data_received(data)
        if self._buffered_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request headers are larger than {_MAX_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._buffered_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._buffered_bytes = 0
        super().on_body(body)
