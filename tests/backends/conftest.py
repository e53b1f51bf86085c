import pytest

from benchmarks.fake_vllm import FakeVllm


@pytest.fixture
async def fake():
    server = FakeVllm()
    await server.start()
    yield server
    await server.stop()
