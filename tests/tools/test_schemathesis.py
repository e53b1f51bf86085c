"""Requests generated from the OpenAPI document, valid or not, never get a 5xx or an undocumented response."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from serving.types.generation import Delta, FinishEvent, Token, Usage
from tests.api.support import NOTE_SCHEMA, ScriptedBackend, create_pipeline, run_test_server
from tests.api.test_protocols import ROUTES

pytestmark = pytest.mark.tools

EXAMPLES = os.environ.get("STRICTSERVE_FUZZ_EXAMPLES", "300")
SEED = os.environ.get("STRICTSERVE_FUZZ_SEED", "0")


class UnconstrainedBackend(ScriptedBackend):
    """Ignores its grammar, so that some outputs are valid, some are retried and some fail."""

    async def generate(self, request):
        self.requests.append(None)
        text = ('{"note": "好"}', "{}", '{"reply": "hi"}', "7", "```json\n[]\n```")[len(self.requests) % 5]
        yield Delta(text, tokens=() if request.logprobs is None else (Token(text.encode(), -0.1),))
        yield FinishEvent("stop", Usage(1, 1), self.name, constrained=False)


def test_no_request_returns_500(tmp_path):
    backend = UnconstrainedBackend()
    pipeline = create_pipeline({"m": backend}, tasks={"note": {"schema": NOTE_SCHEMA}}, journal=f"{tmp_path}/j.db")
    with run_test_server(pipeline) as http:
        command = [
            Path(os.environ["STRICTSERVE_TEST_TOOLS"], "schemathesis"),
            "run",
            f"{http.base_url.join('/openapi.json')}",
            "--checks=not_a_server_error,status_code_conformance,response_schema_conformance",
            "--phases=coverage,fuzzing",
            f"--max-examples={EXAMPLES}",
            f"--seed={SEED}",
            "--generation-database=none",
            "--suppress-health-check=all",
            "--continue-on-failure",
        ]
        environment = os.environ | {"SCHEMATHESIS_HOOKS": "fuzz_hooks", "PYTHONPATH": str(Path(__file__).parent)}
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=1200)
        metrics = http.get("/metrics").text
    counters = re.findall(r"^strictserve_(?:http_)?requests_total.*", metrics, re.M)
    print(process.stdout, process.stderr, *counters, sep="\n")
    assert process.returncode == 0
    assert "internal_error" not in metrics  # a stream reports it after a 200 status
    for route in ("/v1/generate", "/v1/generate/batch", "/v1/tasks/note", *ROUTES):
        assert f'route="{route}",status="200"' in metrics
