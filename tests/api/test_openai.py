"""Chat Completions and Responses, with every response and event validated against the SDK's types."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from serving.errors import BackendUnavailable
from serving.types.generation import Delta, Token
from tests.api.support import (
    NOTE_SCHEMA,
    TAGS_SCHEMA,
    ScriptedOutput,
    assert_error,
    build_chat_body,
    build_function_tool,
    build_response_format,
    get_content_deltas,
    parse_sse_events,
)

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
PORT_SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [build_function_tool("tide", PORT_SCHEMA), build_function_tool("file_note", NOTE_SCHEMA)]
FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in TOOLS]
TWO_CALLS = json.dumps({"calls": [{"name": "tide", "arguments": {"port": port}} for port in ("Brest", "Cork")]})
EVENT_ADAPTER = TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def sdk(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def post_completion(http, body):
    response = http.post(CHAT, json=body)
    assert response.status_code == 200, response.text
    return ChatCompletion.model_validate_json(response.text, strict=True)


def create_checked_completion(http, sdk, **fields):
    """Create a chat completion with and without streaming, assert that the two are equal, and return it."""
    body = build_chat_body(model="m", **fields)
    non_streamed = post_completion(http, body)
    for _, chunk in parse_sse_events(http.post(CHAT, json=body | {"stream": True})):
        ChatCompletionChunk.model_validate(chunk, strict=True)
    with sdk.chat.completions.stream(**build_chat_body(model="m"), extra_body=fields) as stream:
        streamed = stream.get_final_completion()

    def get_comparable_fields(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        return choice.message.role, choice.message.content or None, calls, choice.finish_reason, choice.logprobs

    assert list(map(get_comparable_fields, streamed.choices)) == list(map(get_comparable_fields, non_streamed.choices))
    return non_streamed


def create_checked_response(http, sdk, **fields):
    body = {"model": "m", "input": "Hello"} | fields
    non_streamed = Response.model_validate_json(http.post(RESPONSES, json=body).text, strict=True)
    response = http.post(RESPONSES, json=body | {"stream": True})
    events = [EVENT_ADAPTER.validate_python(data) for _, data in parse_sse_events(response)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with sdk.responses.stream(model="m", input="", extra_body=body) as stream:
        streamed = stream.get_final_response()
    ids = {"__all__": {"id", "call_id"}}
    dump_options = {"include": {"output"}, "exclude": {"output": ids}}
    assert events[-1].response.model_dump(**dump_options) == non_streamed.model_dump(**dump_options)
    assert streamed.output_text == non_streamed.output_text
    return non_streamed


def test_models_are_listed(sdk):
    assert [model.id for model in sdk.models.list()] == ["m"]
    assert sdk.models.retrieve("m").id == "m"


def test_plain_chat_is_unconstrained(http, sdk, backend):
    backend.set_outputs("Good day")
    reply = create_checked_completion(http, sdk)
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("Good day", 13)
    assert backend.requests[0].contract is None
    assert [message.content for message in backend.requests[0].messages] == ["Hello"]


def test_plain_text_is_truncated_at_token_limit(http, backend):
    backend.set_outputs(ScriptedOutput("Once upon", finish_reason="length"))
    assert post_completion(http, build_chat_body(max_completion_tokens=3)).choices[0].finish_reason == "length"
    assert backend.requests[0].max_tokens == 3
    response = Response(**http.post(RESPONSES, json={"input": "Hi", "max_output_tokens": 3}).json())
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize(
    ("stop", "content"), [("END", "one two "), (["zzz", "two", "e t"], "on"), ("ENDS", "one two END three E")]
)
def test_stop_string_truncates_content(http, sdk, backend, stop, content):
    backend.set_outputs("one two END three E")
    assert create_checked_completion(http, sdk, stop=stop).choices[0].message.content == content
    assert http.post(CHAT, json=build_chat_body(stop=stop)).json()["choices"][0]["backend"] == backend.name
    assert backend.active == 0


def test_multiple_choices_use_distinct_seeds(http, sdk, backend):
    reply = create_checked_completion(http, sdk, n=3, seed=5, temperature=1)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, 18)
    assert len({request.sampling.seed for request in backend.requests}) == 3


def test_usage_chunk_is_last_and_opt_in(http):
    response = http.post(CHAT, json=build_chat_body(stream=True, stream_options={"include_usage": True}))
    assert parse_sse_events(response)[-1][1]["usage"]["completion_tokens"] == 6
    assert response.text.endswith("data: [DONE]\n\n")
    assert "usage" not in http.post(CHAT, json=build_chat_body(stream=True)).text


def test_logprobs_are_reported(http, sdk, backend):
    tokens = (Token(b"Hi", -0.25, ((b"Hi", -0.25), (b"\xe4", float("-inf")))), Token(b"!", None))
    backend.set_outputs([Delta("Hi!", tokens=tokens)])
    first, forced = create_checked_completion(http, sdk, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert (first.token, first.logprob, forced.logprob, backend.requests[0].logprobs) == ("Hi", -0.25, 0, 2)
    assert (first.top_logprobs[1].bytes, first.top_logprobs[1].logprob) == ([0xE4], -9999)
    response = create_checked_response(http, sdk, include=["message.output_text.logprobs"])
    assert response.output[0].content[0].logprobs[0].logprob == -0.25


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {"5": 100}},
        {"modalities": ["audio"]},
        {"best_of": 4},
        {"functions": [{"name": "f"}]},
        {"top_logprobs": 2},
        {"max_tokens": 5, "max_completion_tokens": 6},
        {"guided_json": NOTE_SCHEMA, "guided_regex": "a"},
        {"structured_outputs": {"whitespace_pattern": " "}},
        {"tools": [{"type": "web_search"}]},
        {"tools": TOOLS, "tool_choice": build_function_tool("other", {})},
        {"tools": TOOLS + TOOLS},
        {"tool_choice": "required"},
        {"tools": TOOLS, "guided_choice": ["a"]},
        {"confidence": True},
        {"guided_json": "[" * 2000},
        {"guided_json": '{"const": "\\ud800"}'},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_unsupported_fields_are_rejected(http, backend, fields):
    assert_error(http.post(CHAT, json=build_chat_body(**fields)), 400, "invalid_request")
    assert not backend.requests


def test_no_op_fields_are_accepted(http):
    body = build_chat_body(user="u", metadata={"a": "b"}, store=False, logit_bias={}, stop=None, n=1, top_k=-1)
    post_completion(http, body)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "ye+s"},
        {"guided_choice": ["yes", "no"]},
        {"guided_grammar": 'root ::= "yes"'},
        {"grammar": 'root ::= "yes"'},
        {"structured_outputs": {"regex": "ye+s"}},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"structured_outputs": {"grammar": 'root ::= "yes"'}},
    ],
    ids=json.dumps,
)
def test_patterns_choices_and_grammars_are_enforced(http, backend, fields):
    backend.set_outputs(ScriptedOutput("perhaps", constrained=False), "yes")
    assert post_completion(http, build_chat_body(**fields)).choices[0].message.content == "yes"
    assert len(backend.requests) == 2


def test_stream_buffers_output_that_may_be_retried(http, backend):
    backend.set_outputs('["a", "a"]', '["a", "b"]')
    response = http.post(CHAT, json=build_chat_body(stream=True, guided_json=TAGS_SCHEMA))
    assert get_content_deltas(response) == ['["a", "b"]']


def test_stream_buffers_output_that_needs_repair(http, backend):
    backend.set_outputs(ScriptedOutput('Sure!\n```json\n{"note": "hi",}\n```', constrained=False))
    response = http.post(CHAT, json=build_chat_body(stream=True, guided_json=NOTE_SCHEMA))
    assert get_content_deltas(response) == ['{"note": "hi"}']
    assert parse_sse_events(response)[-1][1]["choices"][0]["interventions"] == [{"kind": "repaired", "pointer": ""}]


def test_stream_ends_with_error_after_invalid_output(http, backend):
    backend.set_outputs(ScriptedOutput('{"note": 7}', constrained=False), '{"note": "hi"}')
    response = http.post(CHAT, json=build_chat_body(stream=True, guided_json=NOTE_SCHEMA))
    assert parse_sse_events(response)[-1][1]["error"]["code"] == "validation_failed"
    assert '"stop"' not in response.text


def test_sdk_raises_on_stream_error(sdk, backend):
    backend.set_outputs(["Half", BackendUnavailable("gone")], "Fine", ["Half", BackendUnavailable("gone")])
    with pytest.raises(openai.APIError, match="gone"):
        list(sdk.chat.completions.create(**build_chat_body(model="m"), stream=True))
    assert sdk.responses.create(model="m", input="Hi").output_text == "Fine"
    with pytest.raises(openai.APIError, match="gone"):
        list(sdk.responses.create(model="m", input="Hi", stream=True))


def test_named_function_generates_only_arguments(http, sdk, backend):
    tool_choice = build_function_tool("file_note", None)
    choice = create_checked_completion(http, sdk, tools=TOOLS, tool_choice=tool_choice).choices[0]
    [call] = choice.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("file_note", '{"note": "hello"}')
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert backend.requests[0].contract.schema == NOTE_SCHEMA


def test_parallel_tool_calls_are_returned(http, sdk, backend):
    backend.set_outputs(TWO_CALLS)
    calls = create_checked_completion(http, sdk, tools=TOOLS).choices[0].message.tool_calls
    assert [json.loads(call.function.arguments)["port"] for call in calls] == ["Brest", "Cork"]
    assert calls[0].id != calls[1].id
    items = create_checked_response(http, sdk, tools=FLAT_TOOLS, tool_choice="required").output
    assert [json.loads(item.arguments)["port"] for item in items] == ["Brest", "Cork"]
    post_completion(http, build_chat_body(tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=True))
    backend.set_outputs(ScriptedOutput(TWO_CALLS, constrained=False))
    response = http.post(CHAT, json=build_chat_body(tools=TOOLS, parallel_tool_calls=False))
    assert_error(response, 422, "validation_failed")


def test_text_answer_streams_with_tools(http, sdk, backend):
    backend.set_outputs(json.dumps({"answer": 'It is "high" 🧭 now.'}))
    assert create_checked_completion(http, sdk, tools=TOOLS).choices[0].message.content == 'It is "high" 🧭 now.'
    assert len(get_content_deltas(http.post(CHAT, json=build_chat_body(tools=TOOLS, stream=True)))) > 3


def test_tool_choice_none_omits_tools(http, backend):
    post_completion(http, build_chat_body(tools=TOOLS, tool_choice="none"))
    assert (backend.requests[0].contract, len(backend.requests[0].messages)) == (None, 1)


def test_tool_definitions_do_not_collide(http, backend):
    def build_parameters(json_type):
        return {"$defs": {"X": {"type": json_type}}, "properties": {"x": {"$ref": "#/$defs/X"}}, "required": ["x"]}

    types = {"word": "string", "count": "integer"}
    tools = [build_function_tool(name, build_parameters(json_type)) for name, json_type in types.items()]
    invalid, valid = (json.dumps({"calls": [{"name": "count", "arguments": {"x": x}}]}) for x in ("one", 1))
    backend.set_outputs(ScriptedOutput(invalid, constrained=False), valid)
    message = post_completion(http, build_chat_body(tools=tools)).choices[0].message
    assert message.tool_calls[0].function.arguments == '{"x": 1}'
    contract = backend.requests[0].contract
    assert contract.admits(valid)
    assert not contract.admits(invalid)


def test_tool_calls_and_results_are_rendered_in_prompt(http, backend):
    backend.set_outputs('{"answer": "5 m and 3 m"}')
    arguments = {"a": '{"port": "Brest"}', "b": '{"port": "Cork"}'}
    calls = [
        {"id": id, "type": "function", "function": {"name": "tide", "arguments": arguments[id]}} for id in arguments
    ]
    user_message = {"role": "user", "content": [{"type": "text", "text": "Tides?"}]}
    results = [{"role": "tool", "tool_call_id": id, "content": f"{id} m"} for id in arguments]
    messages = [user_message, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    post_completion(http, {"messages": messages, "tools": TOOLS})
    items = [{"type": "function_call", "call_id": id, "name": "tide", "arguments": arguments[id]} for id in arguments]
    items += [{"type": "function_call_output", "call_id": id, "output": f"{id} m"} for id in arguments]
    input_items = [user_message, {"type": "reasoning", "summary": []}, *items]
    http.post(RESPONSES, json={"input": input_items, "tools": FLAT_TOOLS})
    chat_messages, responses_messages = (request.messages for request in backend.requests)
    assert chat_messages == responses_messages
    assert [message.content for message in chat_messages[1:]] == [
        "Tides?",
        TWO_CALLS,
        'tide returned:\na m\n\ntide returned:\nb m\n\nIf that is enough, now write {"answer": ...}.',
    ]


def test_response_has_separate_reasoning_item(http, sdk, backend):
    backend.set_outputs([Delta(reasoning="Let me "), Delta(reasoning="see."), '{"note": ', '"hi"}'])
    format = {"type": "json_schema", "name": "note", "schema": NOTE_SCHEMA, "strict": True}
    fields = {"text": {"format": format}, "instructions": "Be brief.", "reasoning": {"effort": "low"}}
    response = create_checked_response(http, sdk, **fields)
    assert (response.output[0].content[0].text, response.output_text) == ("Let me see.", '{"note": "hi"}')
    assert backend.requests[0].messages[0].content.startswith("Be brief.")
    assert backend.requests[0].reasoning_tokens == 512


def test_empty_response_has_message_item(http, sdk, backend):
    backend.set_outputs("")
    assert [item.type for item in create_checked_response(http, sdk).output] == ["message"]


def test_previous_response_id_is_rejected(http):
    response = http.post(RESPONSES, json={"input": "Hi", "previous_response_id": "resp_1"})
    error = assert_error(response, 400, "invalid_request")
    assert "`previous_response_id` and `conversation` are unsupported" in error["message"]


def test_format_description_is_in_prompt(http, backend):
    format = build_response_format(NOTE_SCHEMA)
    format["json_schema"]["description"] = "A reminder for the cook"
    post_completion(http, build_chat_body(response_format=format))
    assert "A reminder for the cook" in backend.requests[0].messages[0].content


def test_response_echoes_text_format(http, sdk):
    format = {"type": "json_schema", "name": "note", "schema": NOTE_SCHEMA}
    response = create_checked_response(http, sdk, text={"format": format}, max_tool_calls=1)
    assert response.text.format.to_dict(exclude_none=True) == format
    assert response.completed_at >= response.created_at
    assert create_checked_response(http, sdk).text.format.type == "text"


def test_langchain_parses_response(http):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{http.base_url}/v1", api_key="unused", model="m", use_responses_api=True)
    assert model.with_structured_output(NOTE_SCHEMA | {"title": "Note"}).invoke("Hello") == {"note": "hello"}


def test_top_p_zero_is_greedy(sdk, backend):
    sdk.chat.completions.create(**build_chat_body(model="m"), top_p=0, temperature=1)
    sdk.responses.create(model="m", input="Hi", top_p=0, temperature=1)
    assert [request.sampling.top_k for request in backend.requests] == [1, 1]


def test_refusal_and_result_without_call_id_are_in_prompt(sdk, backend):
    sdk.chat.completions.create(model="m", messages=[{"role": "assistant", "content": None, "refusal": "I cannot."}])
    sdk.responses.create(model="m", input=[{"type": "function_call_output", "name": "tide", "output": "5 m"}])
    refusal, result = (request.messages[-1].content for request in backend.requests)
    assert refusal == "I cannot."
    assert result.startswith("tide returned:\n5 m")
