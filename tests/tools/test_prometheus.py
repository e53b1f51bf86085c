"""The metrics, alerts and dashboard, against a real Prometheus."""

import json
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest
import yaml

from serving.api.access import AccessControl
from serving.types.generation import Delta, FinishEvent, Intervention, Usage
from tests.api.support import TAGS_SCHEMA, ScriptedBackend, ScriptedOutput, create_pipeline, run_test_server, wait_until

pytestmark = pytest.mark.tools

MONITORING = Path(__file__).parents[2] / "monitoring"
VARIABLES = {"$model": ".*", "$backend": ".*", "$task": ".*", "$__rate_interval": "1m", "$__range": "1m"}


class SpeculativeBackend(ScriptedBackend):
    async def generate(self, request):
        async for event in super().generate(request):
            usage = Usage(10, 5, cached_tokens=5, drafted_tokens=4, accepted_tokens=3)
            yield FinishEvent("stop", usage, self.name) if isinstance(event, FinishEvent) else event


def run_promtool(*arguments, input=None):
    process = subprocess.run(["promtool", *arguments], input=input, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """An HTTP client for a server, and a function that sends it one request of each kind."""
    backend, journal = SpeculativeBackend(), tmp_path_factory.mktemp("journal") / "journal.db"
    with run_test_server(create_pipeline({"m": backend}, journal=str(journal)), AccessControl(["secret"])) as http:
        http.headers["authorization"] = "Bearer secret"

        def send_requests():
            delta = Delta('["a"]', interventions=(Intervention("shortened", ""),))
            backend.set_outputs(ScriptedOutput([delta]), '["a", "a"]')
            for extra in ({"stream": True, "min_confidence": 0.5}, {}):
                http.post("/v1/generate", json={"schema": TAGS_SCHEMA, "input": "text"} | extra)

        send_requests()
        yield http, send_requests


def test_alert_rules_pass_lint_and_unit_tests():
    run_promtool("check", "rules", "--lint-fatal", MONITORING / "alerts.yaml")
    run_promtool("test", "rules", cases := Path(__file__).with_name("alerts.test.yaml"))
    [group] = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == set(re.findall(r"alertname: (\w+)", cases.read_text()))


def test_metrics_pass_lint_and_alerts_reference_existing_metrics(server):
    exposition = server[0].get("/metrics").text
    run_promtool("check", "metrics", input=exposition)
    referenced = set(re.findall(r"strictserve_\w+", (MONITORING / "alerts.yaml").read_text()))
    assert referenced <= set(re.findall(r"^\w+", exposition, re.MULTILINE))


def test_valid_rate_queries_include_every_outcome(server):
    outcomes = set(re.findall(r'outcome="(\w+)"', server[0].get("/metrics").text))
    for file in ("alerts.yaml", "dashboard.json"):
        totals = re.findall(r'outcome=~\\?"(valid\|[\w|]+)', (MONITORING / file).read_text())
        assert {frozenset(total.split("|")) for total in totals} == {frozenset(outcomes)}


def test_every_dashboard_panel_has_data(server, tmp_path):
    http, send_requests = server
    job = {
        "job_name": "strictserve",
        "authorization": {"credentials": "secret"},
        "static_configs": [{"targets": [http.base_url.netloc.decode()]}],
    }
    config = tmp_path / "prometheus.yaml"
    config.write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"

    def run_query(expression):
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        response = httpx2.get(f"http://{address}/api/v1/query", params={"query": expression}).raise_for_status()
        return [float(series["value"][1]) for series in response.json()["data"]["result"]]

    def count_scrapes():
        with suppress(httpx2.HTTPError):  # Prometheus is still starting
            return sum(run_query('sum_over_time(up{job="strictserve"}[1h])'))
        return 0

    def wait_for_scrapes(count):
        expected_count = count_scrapes() + count
        wait_until(lambda: count_scrapes() >= expected_count)

    options = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *options]) as prometheus:
        try:
            # A rate is computed from the first and last scrapes, so neither may overlap a request.
            wait_for_scrapes(1)
            send_requests()
            wait_for_scrapes(3)
            panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
            panel_values = {
                panel["title"]: [run_query(target["expr"]) for target in panel["targets"]] for panel in panels
            }
        finally:
            prometheus.kill()
    assert [
        title for title, targets in panel_values.items() if not all(values and sum(values) >= 0 for values in targets)
    ] == []
    assert panel_values["Cache hit rate"] == [[pytest.approx(0.5)]]
    assert panel_values["Draft hit rate"] == [[pytest.approx(0.75)]]
    assert panel_values["Final valid rate"] == [[pytest.approx(0.5)]]
    assert panel_values["First-try valid rate"] == [[pytest.approx(0.5)]]
