"""Release of unused resources: the slot of a stalled consumer, and an idle model."""

import asyncio
import json
import socket

import pytest

from serving.config import Config
from serving.config.remote import RouterConfig
from serving.errors import DeadlineExceeded
from serving.pipeline.pipeline import Pipeline
from serving.router import Router
from serving.router.pool import PoolSpec
from tests.api import support as api
from tests.outcome import collect_events
from tests.router.support import FAST_ROUTER_CONFIG, ScriptedBackend, make_request, wait_until

pytestmark = pytest.mark.anyio


async def test_stalled_consumer_releases_slot_at_deadline(make_router):
    gpu = ScriptedBackend("gpu")
    events = make_router(gpu, deadline_seconds=0.5).generate("m", make_request(stream=True))
    await anext(events)
    assert gpu.running == 1
    await wait_until(lambda: gpu.running == 0)
    with pytest.raises(DeadlineExceeded):
        await anext(events)


def test_stalled_client_is_disconnected_and_recorded_as_deadline_exceeded():
    backend, records = api.ScriptedBackend(['"', *["x" * 2**16] * 1000, '"']), []
    config = Config(models={"m": {"source": "lab/m"}}, router=RouterConfig(deadline_seconds=1))
    pipeline = Pipeline(config, Router({"m": [backend]}, config.router))
    pipeline.recorders.append(records.append)
    body = json.dumps(api.build_chat_body(stream=True, guided_json={"type": "string"}))
    head = f"POST /v1/chat/completions HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    with (
        api.run_test_server(pipeline) as http,
        socket.create_connection((http.base_url.host, http.base_url.port)) as client,
    ):
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        api.wait_until(lambda: records)
        assert (type(records[0].error), records[0].result, backend.active) == (DeadlineExceeded, None, 0)
        assert 'outcome="deadline_exceeded",task=""} 1.0' in http.get("/metrics").text
        assert b"[DONE]" not in client.makefile("rb").read()


async def get_loaded_models(router):
    return {name for name, model in (await router.get_health()).items() if model.loaded}


async def test_idle_model_is_unloaded_and_reloaded_on_demand():
    release = asyncio.Event()
    idle_backend, default, busy_backend = (
        ScriptedBackend("spare"),
        ScriptedBackend("default"),
        ScriptedBackend("busy", (release,), constrained=False),
    )

    async def find_addresses():
        return ["elsewhere"]

    remote = PoolSpec("remote", find_addresses, lambda _: ScriptedBackend("remote"))
    models = {"spare": [idle_backend], "default": [default], "busy": [busy_backend], "remote": [remote]}
    router = Router(models, FAST_ROUTER_CONFIG.model_copy(update={"idle_seconds": 0.1}), "default")
    pending_request = asyncio.create_task(collect_events(router.generate("busy", make_request())))
    await router.start(["busy", "default", "remote", "spare"])
    await wait_until(lambda: idle_backend.closed)
    assert await get_loaded_models(router) == {"default", "busy", "remote"}

    assert (await collect_events(router.generate("spare", make_request()))).finish_event.backend == "spare"
    assert idle_backend.starts == 2
    release.set()
    await pending_request
    await wait_until(lambda: busy_backend.closed)
    assert not default.closed
    await router.aclose()


async def test_reload_waits_for_unload_to_finish():
    class SlowClosingBackend(ScriptedBackend):
        async def aclose(self):
            self.closed = True
            await unload_event.wait()

    unload_event, idle_backend = asyncio.Event(), SlowClosingBackend("spare")
    router = Router(
        {"default": [ScriptedBackend("d")], "spare": [idle_backend]},
        FAST_ROUTER_CONFIG.model_copy(update={"idle_seconds": 0.01}),
    )
    await router.start(["spare"])
    await wait_until(lambda: idle_backend.closed)
    reload_request = asyncio.create_task(collect_events(router.generate("spare", make_request())))
    await asyncio.sleep(0.05)
    assert idle_backend.starts == 1
    unload_event.set()
    await reload_request
    assert idle_backend.starts == 2
    await router.aclose()
