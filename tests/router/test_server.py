"""Fault injection through a real server process."""

import asyncio

import pytest

from benchmarks.fake_vllm import SCHEMA
from benchmarks.router import configure_fake_server, create_session, run_fake_replicas, run_fault_scenario, run_server
from tests.router.support import wait_until

pytestmark = pytest.mark.anyio

BODY = {"schema": SCHEMA, "input": "A steel flask for 99 yuan"}


@pytest.mark.parametrize("fault", ["kill", "freeze", "stall", "corrupt", "wrong_shape"])
@pytest.mark.slow
async def test_backend_fault_causes_no_errors_for_16_clients(fault):
    settings = {"stall_seconds": 2} if fault == "stall" else {}
    async with run_fake_replicas() as fallback:
        outcome = await run_fault_scenario(fault, {"kind": "vllm", "url": fallback.url}, seconds=0.5, **settings)
    assert (outcome.errors, outcome.invalid) == ({}, 0)
    assert outcome.backends.keys() == {"vllm", "vllm-2"}


async def test_killed_vllm_fails_over_to_cpu_engine(gguf):
    outcome = await run_fault_scenario("kill", {"kind": "llamacpp", "source": str(gguf)}, seconds=0.5)
    assert (outcome.errors, outcome.invalid) == ({}, 0)
    assert outcome.backends.keys() == {"vllm", "llamacpp"}


async def test_overload_returns_429_disconnect_cancels_and_sigterm_drains():
    async with (
        run_fake_replicas() as fake,
        run_server([{"kind": "vllm", "url": fake.url, "slots": 1}]) as server,
        create_session() as session,
    ):

        async def post_request():
            async with session.post(f"{server.url}/v1/generate", json=BODY) as response:
                return response.status, response.headers, await response.json()

        async def has_running_count(count):
            return (await configure_fake_server(session, fake.url))["running"] == count

        await configure_fake_server(session, fake.url, fault="stall")
        cancelled_request = asyncio.create_task(post_request())
        await wait_until(lambda: has_running_count(1))
        status, headers, _ = await post_request()
        assert status == 429
        assert "Retry-After" in headers

        cancelled_request.cancel()
        await wait_until(lambda: has_running_count(0))

        await configure_fake_server(session, fake.url, fault="", delay=1)
        draining_request = asyncio.create_task(post_request())
        await wait_until(lambda: has_running_count(1))
        server.process.terminate()
        status, _, reply = await draining_request
        assert (status, reply["backend"], reply["model"]) == (200, "vllm", "fake")
        assert await server.process.wait() == 0
