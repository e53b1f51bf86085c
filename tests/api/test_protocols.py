"""Behaviour common to all OpenAI-, Anthropic- and Ollama-compatible routes."""

import json

import pytest

from serving.api.access import AccessControl
from serving.config import Config
from serving.errors import BackendUnavailable, ValueConflict
from serving.pipeline.pipeline import Pipeline
from serving.router import Router
from serving.types.generation import Delta, Intervention
from tests.api.support import (
    NOTE_SCHEMA,
    ScriptedBackend,
    ScriptedOutput,
    assert_error,
    build_chat_body,
    build_function_tool,
    build_response_format,
    run_test_server,
)

ROUTES = {
    "/v1/chat/completions": (build_chat_body, lambda schema: {"response_format": build_response_format(schema)}),
    "/v1/completions": (lambda text: {"prompt": text}, lambda schema: {"guided_json": schema}),
    "/v1/responses": (
        lambda text: {"input": text},
        lambda schema: {"text": {"format": {"type": "json_schema", "schema": schema}}},
    ),
    "/v1/messages": (
        build_chat_body,
        lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    ),
    "/api/chat": (build_chat_body, lambda schema: {"format": schema}),
    "/api/generate": (lambda text: {"prompt": text}, lambda schema: {"format": schema}),
}
TASKS = {
    "note": {
        "schema": NOTE_SCHEMA,
        "system": "You take notes.",
        "prompt": "Note this: {{ input }}",
        "examples": [{"input": "Milk", "output": {"note": "milk"}}],
        "model": "other",
        "temperature": 0.5,
    },
    "near": {
        "schema": NOTE_SCHEMA,
        "examples": [{"input": text, "output": {"note": text}} for text in ("Milk", "Brown eggs")],
        "nearest": 1,
    },
    "mail": {"schema": NOTE_SCHEMA, "prompt": "From {{ input.sender }}"},
    "other": {"schema": NOTE_SCHEMA, "system": "A model has this name."},
}
parametrize_route = pytest.mark.parametrize("route", ROUTES)
parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def build_body(route, schema=None, text="Hello", **fields):
    build_input, format = ROUTES[route]
    return build_input(text) | (format(schema) if schema else {}) | {"stream": False} | fields


def find_last_value(key, response):
    """Return the last value of `key` at any depth in `response`, streamed or not."""
    values = []
    for line in response.text.splitlines():
        if (data := line.removeprefix("data: ")).startswith("{"):
            json.loads(data, object_hook=lambda fields: values.extend([fields[key]] if key in fields else []) or fields)
    return values[-1]


@pytest.fixture(scope="module")
def scripted_server():
    """Overrides the package's fixture with a server that has API keys, an alias and tasks."""
    backend = ScriptedBackend()
    models = {"m": {"source": "lab/m"}, "other": {"source": "lab/other", "aliases": ["gpt-4o-mini"]}}
    config = Config(models=models, tasks=TASKS, limits={"body_bytes": 4096})
    pipeline = Pipeline(config, Router({"m": [backend], "other": [backend]}))
    with run_test_server(pipeline, AccessControl(["first", "second"])) as http:
        http.headers["x-api-key"] = "first"
        yield backend, http


@parametrize_route
def test_admission_checks_apply_to_every_route(http, backend, route):
    responses = {
        (401, "invalid_api_key"): http.post(route, json=build_body(route), headers={"x-api-key": "wrong"}),
        (403, "forbidden"): http.post(route, json=build_body(route), headers={"origin": "https://site.example"}),
        (413, "too_large"): http.post(route, json=build_body(route, text="x" * 5000)),
        (415, "unsupported_media_type"): http.post(route, content=json.dumps(build_body(route))),
        (404, "not_found"): http.post(route, json=build_body(route, model="absent")),
        (400, "invalid_request"): http.post(route, json=build_body(route, unknown_field=1)),
        (400, "unsupported_schema"): http.post(route, json=build_body(route, {"type": "text"})),
    }
    actual = [(response.status_code, find_last_value("code", response)) for response in responses.values()]
    assert actual == list(responses)
    assert not backend.requests


@parametrize_route
def test_request_is_counted_and_logged_per_tenant(http, backend, route, caplog):
    caplog.set_level("INFO", "serving.requests")
    response = http.post(route, json=build_body(route, NOTE_SCHEMA), headers={"authorization": "Bearer second"})
    assert (backend.requests[0].tenant, backend.requests[0].contract.schema) == ("key-2", NOTE_SCHEMA)
    assert f'route="{route}",status="200"' in http.get("/metrics").text
    [log_fields] = [record.fields for record in caplog.records if record.message == "generation"]
    assert (log_fields["request_id"], log_fields["outcome"]) == (response.headers["x-request-id"], "valid")


@parametrize_route
@parametrize_stream
def test_lossy_intervention_is_reported(http, backend, route, stream):
    backend.set_outputs([Delta('{"note": "hi"}', interventions=(Intervention("overridden", "/note", "hello"),))])
    response = http.post(route, json=build_body(route, NOTE_SCHEMA, stream=stream, on_conflict="force"))
    assert find_last_value("interventions", response) == [{"kind": "overridden", "pointer": "/note", "wanted": "hello"}]
    assert find_last_value("needs_review", response) is True
    assert backend.requests[0].on_conflict == "force"


@parametrize_route
@parametrize_stream
def test_conflict_error_includes_pointer(http, backend, route, stream):
    backend.set_outputs(['{"note": ', ValueConflict("too long", pointer="/note", keyword="maxLength", text="hello")])
    response = http.post(route, json=build_body(route, NOTE_SCHEMA, stream=stream))
    assert response.status_code == (200 if stream else 422)
    assert '"code":"value_conflict","keyword":"maxLength","pointer":"/note","text":"hello"' in response.text


@parametrize_route
def test_error_before_first_event_sets_http_status(http, backend, route):
    backend.set_outputs(ScriptedOutput(['{"note": "cut'], finish_reason="length"))
    assert http.post(route, json=build_body(route, NOTE_SCHEMA)).status_code == 422
    backend.set_outputs([ValueConflict("no", pointer="", keyword="type", text="x")])
    assert http.post(route, json=build_body(route, NOTE_SCHEMA, stream=True)).status_code == 422
    backend.set_outputs(["Half", BackendUnavailable("gone")])
    assert "gone" in http.post(route, json=build_body(route, stream=True)).text


@parametrize_route
def test_alias_resolves_to_model(http, route):
    assert find_last_value("model", http.post(route, json=build_body(route, model="gpt-4o-mini"))) == "other"


def test_aliases_and_tasks_are_listed(http):
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["m", "other", "gpt-4o-mini"]
    assert [http.get(f"/v1/models/{name}").json()["id"] for name in ("gpt-4o-mini", "note")] == ["other", "other"]
    names = [tag["model"] for tag in http.get("/api/tags").json()["models"]]
    assert names[2:] == ["gpt-4o-mini", "note", "near", "mail"]


@pytest.mark.parametrize("alias", ["a", "b", "note", "twice"])
def test_duplicate_alias_is_rejected(alias):
    models = {"a": {"source": "x", "aliases": ["twice"]}, "b": {"source": "y", "aliases": [alias]}}
    with pytest.raises(ValueError, match=r"models\.b\.aliases"):
        Config(models=models, tasks={"note": {"schema": NOTE_SCHEMA}})


@parametrize_route
def test_task_name_is_accepted_as_model(http, backend, route):
    assert find_last_value("model", http.post(route, json=build_body(route, text="Eggs", model="note"))) == "other"
    http.post("/v1/tasks/note", json={"input": "Eggs"})
    client_request, task_request = backend.requests
    assert client_request.messages[-1].content == "Note this: Eggs"
    for part in ("messages", "contract", "input_text", "sampling"):
        assert getattr(client_request, part) == getattr(task_request, part)


def test_task_selects_nearest_examples(http, backend):
    http.post("/v1/chat/completions", json=build_chat_body("Six eggs", model="near"))
    user_texts = [message.content for message in backend.requests[0].messages if message.role == "user"]
    assert user_texts == ["Brown eggs", "Six eggs"]


def test_client_settings_merge_with_task(http, backend):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Eggs"}]
    body = {"model": "note", "messages": messages, "temperature": 1}
    for format in ({"type": "json_object"}, build_response_format(NOTE_SCHEMA | {"title": "Own"})):
        assert http.post("/v1/chat/completions", json=body | {"response_format": format}).status_code == 200
    assert [request.contract.schema for request in backend.requests] == [NOTE_SCHEMA, NOTE_SCHEMA | {"title": "Own"}]
    system, *other_contents = (message.content for message in backend.requests[1].messages)
    assert system.startswith("You take notes.\n\nBe brief.")
    assert system.count("follows this schema") == 1
    assert other_contents == ["Note this: Milk", '{"note": "milk"}', "Note this: Eggs"]
    assert backend.requests[1].sampling.temperature == 1


def test_message_is_parsed_as_json_only_for_task_with_fields(http, backend):
    for model in ("mail", "note", "other"):
        http.post("/v1/chat/completions", json=build_chat_body('{"sender":"Ann"}', model=model))
    prompts = [request.messages[-1].content for request in backend.requests]
    assert prompts == ["From Ann", 'Note this: {"sender":"Ann"}', '{"sender":"Ann"}']
    assert backend.requests[2].contract is None
    assert_error(http.post("/v1/chat/completions", json=build_chat_body("Ann", model="mail")), 400, "invalid_request")
    assert_error(http.post("/v1/chat/completions", json=build_chat_body(" ", model="note")), 400, "invalid_request")


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/completions", "/api/generate"])
@pytest.mark.parametrize("text", ["", " \n"])
def test_empty_input_is_rejected(http, backend, route, text):
    response = http.post(route, json=build_body(route, NOTE_SCHEMA, text))
    assert (response.status_code, "empty" in response.text, backend.requests) == (400, True, [])


@parametrize_stream
def test_stop_string_applies_to_text_but_not_json(http, backend, stream):
    def get_content(**fields):
        response = http.post("/v1/chat/completions", json=build_chat_body(stream=stream, stop=["ll", "}"], **fields))
        chunks = [json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if "{" in line]
        parts = [(choice := chunk["choices"][0]).get("delta", choice.get("message")) for chunk in chunks]
        calls = [call["function"]["arguments"] for part in parts for call in part.get("tool_calls", [])]
        return "".join([*calls, *(part.get("content") or "" for part in parts)])

    assert get_content(guided_json=NOTE_SCHEMA) == '{"note": "hello"}'
    assert get_content(tools=[build_function_tool("file", NOTE_SCHEMA)], tool_choice="required") == '{"note": "hello"}'
    backend.set_outputs('{"answer": "Oh hello there"}')
    assert get_content(tools=[build_function_tool("file", NOTE_SCHEMA)]) == "Oh he"
    backend.set_outputs('{"answer": "Farewel"}')
    assert get_content(tools=[build_function_tool("file", NOTE_SCHEMA)]) == "Farewel"


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"enable_thinking": False, "reasoning_effort": "low"}, 0),
        ({"enable_thinking": True, "reasoning_effort": "low"}, 512),
        ({"chat_template_kwargs": {"thinking": False}}, 0),
        ({"chat_template_kwargs": {"reasoning_effort": "medium"}}, 2048),
        ({"chat_template_kwargs": {}, "reasoning_tokens": 9, "reasoning_effort": "low"}, 9),
    ],
)
def test_reasoning_parameters_map_to_token_budget(http, backend, fields, budget):
    assert http.post("/v1/chat/completions", json=build_chat_body(max_tokens=-1, **fields)).status_code == 200
    assert (backend.requests[0].reasoning_tokens, backend.requests[0].max_tokens) == (budget, None)


def build_second_turn_body(*ids):
    """Build a second-turn body with item references, as the Vercel AI SDK sends it."""
    first, second = (
        {"role": "user", "content": [{"type": "input_text", "text": text}]} for text in ("Fruit?", "More.")
    )
    return {"model": "m", "input": [first, *({"type": "item_reference", "id": id} for id in ids), second]}


@parametrize_stream
def test_item_reference_resolves_to_cached_message(http, backend, stream):
    backend.set_outputs([Delta(reasoning="Hm."), "Pear"])
    items = find_last_value("output", http.post("/v1/responses", json={"input": "Fruit?", "stream": stream}))
    assert http.post("/v1/responses", json=build_second_turn_body(*(item["id"] for item in items))).status_code == 200
    assert [message.content for message in backend.requests[1].messages] == ["Fruit?", "Pear", "More."]


def test_message_cache_is_per_tenant_and_respects_store_flag(http, backend):
    backend.set_outputs("Pear " * 200)
    stored_id, unstored_id = (
        http.post("/v1/responses", json={"input": "Fruit?", "store": store}).json()["output"][0]["id"]
        for store in (True, False)
    )
    for id, key in ((stored_id, "second"), (unstored_id, "first")):
        response = http.post("/v1/responses", json=build_second_turn_body(id), headers={"x-api-key": key})
        assert "store: false" in assert_error(response, 400, "invalid_request")["message"]
    assert_error(http.post("/v1/responses", json=build_second_turn_body(*[stored_id] * 5)), 413, "too_large")
