import asyncio

import pytest

from serving.backends.connection import StallTimeout

pytestmark = pytest.mark.anyio


async def test_progress_resets_timeout_only_for_queued_requests():
    stall_timeout = StallTimeout(0.5)
    queued = asyncio.create_task(stall_timeout.wait_for(asyncio.Future(), queued=True))
    running = asyncio.create_task(stall_timeout.wait_for(asyncio.Future(), queued=False))
    for _ in range(20):
        stall_timeout.record_progress()
        await asyncio.sleep(0.04)
    assert isinstance(running.exception(), TimeoutError)
    assert not queued.done()
    with pytest.raises(TimeoutError):
        await queued
