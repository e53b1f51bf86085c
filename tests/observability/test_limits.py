import pytest

from benchmarks import limits


@pytest.mark.anyio
@pytest.mark.slow
async def test_each_limit_is_enforced_under_memory_cap(gguf):
    assert await limits.check_limits() == []
