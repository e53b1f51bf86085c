"""A short soak test, and checks that the soak test detects invalid responses."""

import json
import random

import pytest

from benchmarks import soak

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_short_soak_run_has_no_failures(gguf):
    failures = await soak.run_soak_test(200, seed=0)
    assert failures.keys() <= {"memory grew"}  # in a short run, the KV cache's pages are still being faulted in


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        (json.dumps({"attempts": 1, "data": {"ticket": "TK1", "notes": []}}), "valid"),
        (json.dumps({"attempts": 1, "data": {"ticket": "TK1"}}), "an invalid 200"),
        (json.dumps({"attempts": 1, "data": {"ticket": "TK2", "notes": []}}), "the wrong ticket"),
        ('event: partial\ndata: {"data": {"ticket": "TK1", "notes": []}}\n\n', "an unreadable reply"),
    ],
)
def test_responses_are_classified(text, outcome):
    client = soak.SoakClient(None, random.Random())
    assert client._classify_output(text, soak._build_schema(), ["TK1"], real=False) == outcome
