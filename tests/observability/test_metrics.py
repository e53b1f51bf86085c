import pytest
from prometheus_client.parser import text_string_to_metric_families

from serving.api.access import AccessControl
from serving.errors import Overloaded
from serving.types.generation import Delta, Intervention
from tests.api.support import (
    NOTE_SCHEMA,
    TAGS_SCHEMA,
    ScriptedBackend,
    ScriptedOutput,
    build_chat_body,
    create_pipeline,
    run_test_server,
    wait_until,
)


class MetricsClient:
    def __init__(self, http, small, large):
        self.http, self.small, self.large = http, small, large

    def post_generate(self, **body):
        return self.http.post("/v1/generate", json={"input": "text"} | body)

    def get_samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def sum_samples(self, name, **labels):
        matching_samples = (sample for sample in self.get_samples() if sample.name == f"strictserve_{name}")
        return sum(sample.value for sample in matching_samples if labels.items() <= sample.labels.items())


@pytest.fixture
def server():
    small, large = ScriptedBackend('{"note": "a"}', name="cpu"), ScriptedBackend('["a"]', name="gpu")
    tasks = {"tags": {"schema": TAGS_SCHEMA, "fallback": "large", "retries": 1}}
    with run_test_server(create_pipeline({"small": small, "large": large}, tasks=tasks)) as http:
        yield MetricsClient(http, small, large)


def test_first_attempt_and_final_valid_rates_are_separate(server):
    server.small.set_outputs('["a"]', '["a", "a"]', '["b"]', '["a", "a"]')
    assert [server.post_generate(schema=TAGS_SCHEMA).status_code for _ in range(3)] == [200, 200, 422]
    assert server.sum_samples("attempts_total", attempt="first", valid="true") == 1
    assert server.sum_samples("attempts_total", attempt="first") == 3
    assert server.sum_samples("attempts_total", attempt="retry") == 3
    assert server.sum_samples("requests_total", model="small", backend="cpu", outcome="valid") == 2
    assert server.sum_samples("requests_total", outcome="validation_failed") == 1
    assert server.sum_samples("request_seconds_count") == 2


def test_attempts_are_attributed_to_their_own_model(server):
    server.small.set_outputs('["a", "a"]')
    assert server.post_generate(task="tags").json()["model"] == "large"
    assert server.sum_samples("attempts_total", model="small", task="tags", valid="false") == 2
    assert server.sum_samples("attempts_total", model="large", valid="false") == 0
    assert server.sum_samples("requests_total", model="large", backend="gpu", task="tags", outcome="valid") == 1


def test_text_stream_intervention_and_token_metrics(server):
    server.http.post("/v1/chat/completions", json=build_chat_body())
    assert (server.sum_samples("requests_total", outcome="text"), server.sum_samples("attempts_total")) == (1, 0)
    server.small.set_outputs([Delta('{"note": "a"}', interventions=(Intervention("loop_cut", "/note"),))])
    server.post_generate(schema=NOTE_SCHEMA, stream=True)
    wait_until(lambda: server.sum_samples("interventions_total", kind="loop_cut") == 1)
    assert server.sum_samples("first_output_seconds_count") == 1
    assert server.sum_samples("prompt_tokens_total") == 20


def test_gauges_reflect_backend_state(server):
    assert server.sum_samples("replicas_ready", model="small", backend="cpu") == 1
    server.small.set_outputs(ScriptedOutput([Overloaded("full")]))
    assert server.post_generate(schema=NOTE_SCHEMA).status_code == 429
    assert server.sum_samples("requests_total", model="small", outcome="overloaded") == 1
    assert server.sum_samples("http_requests_total", route="/v1/generate", status="429") == 1
    assert server.sum_samples("in_flight") == 0


def test_client_input_cannot_create_series(server):
    def send_unknown_name(name):
        server.post_generate(schema=NOTE_SCHEMA, model=name)
        server.post_generate(task=name)
        server.http.get(f"/{name}")
        server.http.get(f"/v1/models/{name}")
        return server.http.get("/metrics").text

    send_unknown_name("intruder")
    count = len(server.get_samples())
    assert not any("intruder" in send_unknown_name(f"intruder-{number}") for number in range(5))
    assert len(server.get_samples()) == count


def test_metrics_require_api_key():
    with run_test_server(create_pipeline({"m": ScriptedBackend()}), AccessControl(["secret"])) as http:
        assert http.get("/metrics").status_code == 401
        assert 'status="401"} 1' in http.get("/metrics", headers={"authorization": "Bearer secret"}).text
