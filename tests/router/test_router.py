import asyncio
import subprocess
import sys

import pytest

import grammars
from benchmarks.fake_vllm import OUTPUT_TEXT, OUTPUT_TOKENS
from serving.backends.protocol import Health
from serving.config import Config
from serving.errors import (
    BackendUnavailable,
    ConfigError,
    ContextLengthExceeded,
    DeadlineExceeded,
    NotFound,
    Overloaded,
)
from serving.router import Router
from tests.outcome import collect_events
from tests.router.support import ScriptedBackend, make_request, wait_until

pytestmark = pytest.mark.anyio

UNAVAILABLE, OVERLOADED, CONTEXT_EXCEEDED = (
    BackendUnavailable("down"),
    Overloaded("full"),
    ContextLengthExceeded("too long"),
)


async def get_serving_backend(router, **fields):
    reply = await collect_events(router.generate("m", make_request(**fields)))
    assert reply.text == OUTPUT_TEXT
    return reply.finish_event.backend


async def test_first_backend_has_priority(make_router):
    cpu = ScriptedBackend("cpu")
    assert await get_serving_backend(make_router(ScriptedBackend("gpu"), cpu)) == "gpu"
    assert cpu.calls == 0


@pytest.mark.parametrize(
    "script",
    [
        (UNAVAILABLE,),
        (OVERLOADED,),
        (CONTEXT_EXCEEDED,),
        (*OUTPUT_TOKENS[:5], UNAVAILABLE),
        (*OUTPUT_TOKENS, UNAVAILABLE),
        ("Sure! ", "A flask."),
        OUTPUT_TOKENS[:5],
    ],
    ids=["down", "full", "short context", "dies midway", "dies at the end", "prose", "stops midway"],
)
async def test_non_streaming_request_fails_over(make_router, script):
    assert await get_serving_backend(make_router(ScriptedBackend("gpu", script), ScriptedBackend("cpu"))) == "cpu"


async def test_stream_fails_over_only_before_first_text(make_router):
    assert (
        await get_serving_backend(
            make_router(ScriptedBackend("gpu", ("", UNAVAILABLE)), ScriptedBackend("cpu")), stream=True
        )
        == "cpu"
    )

    cpu = ScriptedBackend("cpu")
    events = make_router(ScriptedBackend("gpu", ("{", UNAVAILABLE)), cpu).generate("m", make_request(stream=True))
    assert (await anext(events)).text == "{"
    with pytest.raises(BackendUnavailable):
        await anext(events)
    assert cpu.calls == 0


async def test_unpreventable_violation_does_not_fail_over(make_router):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    router = make_router(ScriptedBackend("gpu", ('["a", "a"]',)), ScriptedBackend("cpu"))
    assert (
        await collect_events(router.generate("m", make_request(contract=grammars.compile(schema))))
    ).finish_event.backend == "gpu"


async def test_unconstrained_output_does_not_fail_over(make_router):
    router = make_router(
        ScriptedBackend("ollama", ("```json\n", OUTPUT_TEXT), constrained=False), ScriptedBackend("cpu")
    )
    assert (await collect_events(router.generate("m", make_request()))).finish_event.backend == "ollama"


async def test_conformance_check_includes_prefix(make_router):
    reply = await collect_events(
        make_router(ScriptedBackend("gpu", OUTPUT_TOKENS[4:])).generate(
            "m", make_request(prefix="".join(OUTPUT_TOKENS[:4]))
        )
    )
    assert reply.text == "".join(OUTPUT_TOKENS[4:])


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ((OVERLOADED, OVERLOADED), OVERLOADED),
        ((UNAVAILABLE, OVERLOADED), OVERLOADED),
        ((CONTEXT_EXCEEDED, OVERLOADED), CONTEXT_EXCEEDED),
        ((UNAVAILABLE, CONTEXT_EXCEEDED), UNAVAILABLE),
    ],
)
async def test_backend_errors_are_raised_in_precedence_order(make_router, errors, expected):
    with pytest.raises(type(expected)):
        await get_serving_backend(make_router(*(ScriptedBackend("b", (error,)) for error in errors)))


@pytest.mark.parametrize(("script", "calls"), [((UNAVAILABLE,), 3), ((OVERLOADED,), 1), (("prose",), 1)])
async def test_only_unavailable_backends_are_retried(make_router, script, calls):
    backend = ScriptedBackend("gpu", script)
    with pytest.raises((BackendUnavailable, Overloaded)):
        await get_serving_backend(make_router(backend, retries=2))
    assert backend.calls == calls


async def test_circuit_breaker_opens_then_allows_one_trial(make_router):
    gpu = ScriptedBackend("gpu", (UNAVAILABLE,))
    router = make_router(gpu, ScriptedBackend("cpu"), breaker_failures=3, breaker_seconds=1)
    assert {await get_serving_backend(router) for _ in range(10)} == {"cpu"}
    assert gpu.calls == 3
    assert "circuit breaker is open" in (await router.get_health())["m"].backends[0].detail

    async def has_cooldown_expired():
        return (await router.get_health())["m"].backends[0].ready

    await wait_until(has_cooldown_expired)
    gpu.script = (release := asyncio.Event(), *OUTPUT_TOKENS)
    trial = asyncio.create_task(get_serving_backend(router))
    await wait_until(lambda: gpu.running)
    assert await get_serving_backend(router) == "cpu"
    release.set()
    assert [await trial, await get_serving_backend(router)] == ["gpu", "gpu"]


async def test_overload_does_not_open_circuit_breaker(make_router):
    gpu = ScriptedBackend("gpu", (OVERLOADED,))
    router = make_router(gpu, ScriptedBackend("cpu"), breaker_failures=1)
    await get_serving_backend(router)
    gpu.script = OUTPUT_TOKENS
    assert await get_serving_backend(router) == "gpu"


async def test_routing_skips_unready_backend_until_it_recovers(make_router):
    gpu = ScriptedBackend("gpu", status=Health(ready=False, detail="loading"))
    router = make_router(gpu, ScriptedBackend("cpu"))
    assert await get_serving_backend(router) == "cpu"
    health = (await router.get_health())["m"]
    assert health.ready
    assert [(b.name, b.ready, b.detail) for b in health.backends] == [("gpu", False, "loading"), ("cpu", True, "")]

    async def is_served_by_gpu():
        return await get_serving_backend(router) == "gpu"

    gpu.status = Health(ready=True)
    await wait_until(is_served_by_gpu)


async def test_health_check_exception_marks_backend_unready(make_router):
    gpu = ScriptedBackend("gpu", status="not a Health")
    router = make_router(gpu, ScriptedBackend("cpu"))
    assert await get_serving_backend(router) == "cpu"


async def test_requests_fail_over_from_hung_backend(make_router):
    gpu = ScriptedBackend("gpu", ("{", asyncio.Event()))
    router = make_router(gpu, ScriptedBackend("cpu"))
    requests = asyncio.gather(*(get_serving_backend(router) for _ in range(4)))
    await wait_until(lambda: gpu.running == 4)
    gpu.status = None
    assert await requests == ["cpu"] * 4
    assert gpu.running == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_deadline_cancels_generation(make_router, stream):
    gpu = ScriptedBackend("gpu", ("{", asyncio.Event()))
    with pytest.raises(DeadlineExceeded, match=r"0\.2 seconds"):
        await get_serving_backend(make_router(gpu, deadline_seconds=0.2), stream=stream)
    assert gpu.running == 0


async def test_closing_or_cancelling_request_cancels_generation(make_router):
    gpu = ScriptedBackend("gpu", ("{", asyncio.Event()))
    router = make_router(gpu)
    events = router.generate("m", make_request(stream=True))
    await anext(events)
    await events.aclose()
    assert gpu.running == 0

    request = asyncio.create_task(get_serving_backend(router))
    await wait_until(lambda: gpu.running)
    request.cancel()
    await asyncio.wait([request])
    assert gpu.running == (await router.get_health())["m"].backends[0].in_flight == 0


async def test_model_is_loaded_once_on_first_use():
    early_backend, late_backend = ScriptedBackend("early"), ScriptedBackend("late")
    router = Router({"early": [early_backend], "m": [late_backend]})
    await router.start(["early"])
    assert {name: health.loaded for name, health in (await router.get_health()).items()} == {"early": True, "m": False}
    await asyncio.gather(get_serving_backend(router), get_serving_backend(router))
    assert late_backend.starts == 1
    with pytest.raises(NotFound, match="early, m"):
        await anext(router.generate("other", make_request()))
    await router.aclose()
    assert early_backend.closed and late_backend.closed


async def test_fallback_serves_while_preferred_backend_starts(make_router):
    gpu = ScriptedBackend("gpu")
    gpu.start = (release := asyncio.Event()).wait
    router = make_router(gpu, ScriptedBackend("cpu"))
    start_task = asyncio.create_task(router.start(["m"]))

    async def is_ready():
        return (await router.get_health())["m"].ready

    await wait_until(is_ready)
    assert await get_serving_backend(router) == "cpu"
    release.set()
    await start_task
    assert await get_serving_backend(router) == "gpu"


async def test_failed_start_raises_only_without_fallback(make_router, caplog):
    start_error = ConfigError("no such repository")
    await make_router(ScriptedBackend("gpu", start_error=start_error), ScriptedBackend("cpu")).start(["m"])
    assert "no such repository" in caplog.text

    backend = ScriptedBackend("cpu", start_error=start_error)
    router = make_router(backend)
    with pytest.raises(ConfigError, match="no such repository"):
        await router.start(["m"])

    async def can_serve_request():
        try:
            return await get_serving_backend(router)
        except (ConfigError, BackendUnavailable):
            return False

    backend.start_error = None
    await wait_until(can_serve_request)


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ({"kind": "vllm"}, "NVIDIA GPU"),
        ({"kind": "vllm", "command": ["no-such-vllm"]}, "executable no-such-vllm not found"),
        ({"kind": "openai", "url": "http://127.0.0.1:1", "api_key_env": "NO_SUCH_KEY"}, "NO_SUCH_KEY is not set"),
    ],
)
async def test_invalid_backend_config_raises_config_error(backend, message, monkeypatch):
    monkeypatch.setattr("serving.backends.vllm.launcher.find_vllm_command", tuple)
    router = Router.from_config(Config(models={"m": {"source": "s", "backends": [backend]}}))
    with pytest.raises(ConfigError, match=message):
        await router.start(["m"])
    await router.aclose()


def test_remote_backends_are_not_imported_without_gpu():
    program = """
import sys
from serving.config import ModelConfig
from serving.router import build
build.find_vllm_command = tuple
print([spec.name for spec in build.build_pool_specs("s", ModelConfig(source="s").backends)], "aiohttp" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['llamacpp'] False\n"
