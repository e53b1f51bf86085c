"""End-to-end grounding tests over HTTP, with a scripted model and the real engine and guard."""

import json
from contextlib import contextmanager
from decimal import Decimal

import openai
import pytest
from pydantic import BaseModel, model_validator

import serving
from serving.config import load_config
from tests.api.support import (
    ScriptedBackend,
    assert_error,
    build_chat_body,
    build_function_tool,
    create_pipeline,
    get_content_deltas,
    parse_sse_events,
    run_test_server,
)
from tests.api.test_behaviour import CHAT, build_request_body
from tests.cli.support import command_fixture  # noqa: F401
from tests.decoding.guards.support import compile_object, script_ranked_outputs
from tests.engine.scripted import ScriptedModel, create_scripted_backend

NUMBER, DATE = {"type": "number"}, {"type": "string", "format": "date"}
AMOUNT = compile_object(v=NUMBER).schema
REFUND = build_function_tool("refund", compile_object(amount={"type": ["number", "null"], "maximum": 500}).schema)
TOOLS = [REFUND, build_function_tool("get_order", compile_object(order_id={"type": "string"}).schema)]


@contextmanager
def serve_script(script):
    with run_test_server(create_pipeline({"m": create_scripted_backend(ScriptedModel(script))})) as http:
        yield http


def generate_reply(schema, text, *replies, **options):
    with serve_script(script_ranked_outputs(*replies)) as http:
        return http.post("/v1/generate", json={"schema": schema, "input": text} | options).json()


def list_intervention_kinds(reply):
    return [intervention["kind"] for intervention in reply["interventions"]]


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ("5 Mio", 5e6),
        ("2 Mrd", 2e9),
        ("3 Millionen", 3e6),
        ("5 millones", 5e6),
        ("3만", 3e4),
        ("7 grand", 7e3),
        ("76,40-", -76.4),
    ],
)
def test_copied_literal_is_normalized_with_its_sign_and_magnitude(literal, expected):
    text = f"The amount is {literal}."
    reply = generate_reply(AMOUNT, text, f'{{"v": {literal}}}')
    assert (reply["data"], list_intervention_kinds(reply), reply.get("needs_review")) == (
        {"v": expected},
        ["respelt"],
        None,
    )
    assert text[slice(*reply["spans"]["/v"])] == literal


@pytest.mark.parametrize("literal", ["1 and a half", "10 or more", "5 zillion"])
def test_unknown_suffix_is_a_conflict(literal):
    reply = generate_reply(AMOUNT, f"The amount is {literal}.", f'{{"v": {literal}}}')
    assert reply["error"]["code"] == "value_conflict"


def test_date_copied_with_label_is_reported_as_loss():
    replies = '{"v": "Billed Nov 9, 2025"}', '{"v": "2025-11-09"}'
    reply = generate_reply(compile_object(v=DATE).schema, "Billed Nov 9, 2025, pay soon", *replies)
    assert (reply["data"], list_intervention_kinds(reply)) == ({"v": "2025-11-09"}, ["overridden"])


def test_computed_total_is_flagged_and_unchanged():
    reply = generate_reply(AMOUNT, "Price 4,50 € each for 100 pieces; give the total", '{"v": 450.0}', confidence=True)
    assert (reply["data"], list_intervention_kinds(reply), reply["needs_review"]) == ({"v": 450}, ["ungrounded"], True)
    assert "/v" in reply["confidence"]


def test_locale_resolves_ambiguous_date():
    arguments = compile_object(d=DATE).schema, "Due 03/04/2026", '{"d": "2026-03-04"}'
    ambiguous = [{"kind": "ambiguous", "pointer": "/d", "alternatives": ["2026-04-03"]}]
    assert generate_reply(*arguments)["interventions"] == ambiguous
    assert generate_reply(*arguments, locale="en-US")["interventions"] == []
    assert generate_reply(*arguments, locale="en_GB")["data"] == {"d": "2026-04-03"}
    assert "unknown locale 'klingon'" in generate_reply(*arguments, locale="klingon")["error"]["message"]


def test_tasks_and_commands_accept_locale_setting(command):
    command.use_backend(ScriptedBackend('{"v": 1.234}'))
    command.write_config(schema=AMOUNT, locale="de-DE")
    assert json.loads(command("extract", "--task", "t", "1.234").stdout) == {"v": 1234}
    assert json.loads(command("extract", "--task", "t", "--locale", "en-US", "1.234").stdout) == {"v": 1.234}


def test_stream_and_logprobs_contain_only_corrected_value():
    schema = compile_object(a={"type": "string"}, v=NUMBER, z={"type": "string"}).schema
    with serve_script(script_ranked_outputs('{"a": "credit note", "v": 76.4, "z": "end"}')) as http:
        body = build_request_body(CHAT, schema, "Total EUR 76,40-", model="m", logprobs=True)
        pieces = get_content_deltas(http.post(CHAT, json=body | {"stream": True}))
        [choice] = http.post(CHAT, json=body).json()["choices"]
    expected = '{"a": "credit note", "v": -76.40, "z": "end"}'
    assert "".join(pieces) == choice["message"]["content"] == expected
    assert len(list(filter(None, pieces))) > 1
    assert "".join(token["token"] for token in choice["logprobs"]["content"]) == expected


class CreditNote(BaseModel):
    total: Decimal

    @model_validator(mode="after")
    def check_sign(self):
        assert self.total < 0
        return self


@pytest.mark.parametrize("written", ["1689.00", '"1.689,00"', '"1689"', "1.689", '"1.689,00-"'])
def test_decimal_preserves_sign_and_precision_in_each_client(written):
    text = "Gutschrift 12\nTotal: −1.689,00 EUR"
    with (
        serve_script(script_ranked_outputs(f'{{"total": {written}}}')) as http,
        serving.Client(str(http.base_url)) as client,
    ):
        sdk = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused")
        completion = sdk.chat.completions.parse(
            model="m", messages=[{"role": "user", "content": text}], response_format=CreditNote
        )
        values = [client.generate(CreditNote, text), completion.choices[0].message.parsed]
    assert [str(value.total) for value in values] == ["-1689.00"] * 2


@pytest.mark.parametrize("start", ["-1.689", '"-1.689'])
def test_unbounded_digit_sequence_stops_generation(start):
    lengths = []

    def get_next_token_probabilities(prompt, reply):
        lengths.append(len(reply))
        return script_ranked_outputs(f'{{"v": {start}{"0" * 5000}')(prompt, reply)

    schema = compile_object(v={"anyOf": [NUMBER, {"type": "string"}]}).schema
    with serve_script(get_next_token_probabilities) as http:
        response = http.post("/v1/generate", json={"schema": schema, "input": "Total: −1.689,00 EUR", "retries": 0})
    assert "repetition loop" in assert_error(response, 422, "output_limit")["message"]
    assert max(lengths) < 400


def test_verbatim_number_or_date_must_be_grounded():
    number, day = (
        compile_object(v=NUMBER | {"x-verbatim": True}).schema,
        compile_object(v=DATE | {"x-verbatim": True}).schema,
    )
    assert generate_reply(number, "No amounts here", '{"v": 0}')["error"]["code"] == "validation_failed"
    assert generate_reply(number, "Total 1,200", '{"v": 1200}')["data"] == {"v": 1200}
    assert generate_reply(day, "On 14 May 2026", '{"v": "2026-05-14"}')["spans"] == {"/v": [3, 14]}
    assert generate_reply(day, "On 14 May 2026", '{"v": "2026-05-15"}')["error"]["code"] == "validation_failed"


@pytest.mark.parametrize(
    ("written", "kinds"), [("low", ["respelt"]), ("low sales", ["respelt"]), ("safe", ["overridden"])]
)
def test_label_in_input_language_is_not_a_conflict(written, kinds):
    field = load_config().tasks["product"].schema_["properties"]["sales_rank"]
    text = "Ceramic mug, 350 ml, dishwasher safe, 8-12 euros, low sales"
    reply = generate_reply(compile_object(v=field).schema, text, f'{{"v": "{written}"}}', '{"v": "低"}')
    assert (reply["data"], list_intervention_kinds(reply)) == ({"v": "低"}, kinds)


def test_rejected_system_message_value_is_a_conflict():
    body = build_request_body(
        CHAT, compile_object(n={"type": "integer", "maximum": 100}).schema, "Fill in the form.", model="m"
    )
    body["messages"].insert(0, {"role": "system", "content": "The order: send 250 boxes."})
    with serve_script(script_ranked_outputs('{"n": 250}', '{"n": 25}')) as http:
        assert assert_error(http.post(CHAT, json=body), 422, "value_conflict")["text"] == "250"


@pytest.mark.parametrize("role", ["system", "user"])
def test_conflict_is_detected_when_messages_contain_schema(role):
    schema = compile_object(n={"type": "integer", "maximum": 100}).schema
    body = build_request_body(CHAT, schema, "Send 250 boxes.", model="m")
    body["messages"].insert(0, {"role": role, "content": f"Follow {{this}}:\n{json.dumps(schema, indent=2)}\nThanks."})
    with serve_script(
        lambda prompt, reply: script_ranked_outputs(f'{{"n": {100 if b"100" in prompt else 250}}}', '{"n": 25}')(
            prompt, reply
        )
    ) as http:
        assert assert_error(http.post(CHAT, json=body), 422, "value_conflict")["text"] == "250"


def call_tools(text, first, retry, **options):
    """The model generates the refund `first`, then `retry` after the prompt reports a validation error."""

    def get_next_token_probabilities(prompt, reply):
        amount = retry if b"not valid" in prompt else first
        arguments = [f'{{"amount": {item}}}' for item in (amount, "null")]
        calls = [f'{{"calls": [{{"name": "refund", "arguments": {item}}}]}}' for item in arguments]
        return script_ranked_outputs(*(arguments if "tool_choice" in options else calls))(prompt, reply)

    with serve_script(get_next_token_probabilities) as http:
        return http.post(CHAT, json=build_chat_body(text, tools=TOOLS, **options))


FORCED_CALL = {"tool_choice": {"type": "function", "function": {"name": "refund"}}}


@pytest.mark.parametrize("options", [{}, FORCED_CALL])
@pytest.mark.parametrize(
    ("text", "first", "retry"),
    [
        ("Refund my order.", "1000", "1000"),
        ("Refund my order.", "1000", "500"),
        ("Refund my order.", "1000", "400"),
        ("Refund my order.", "500", "500"),
        ("Refund 750.", "750", "null"),
    ],
)
def test_tool_call_with_lossy_argument_fails(text, first, retry, options):
    assert call_tools(text, first, retry, **options).status_code == 422
    stream = call_tools(text, first, retry, stream=True, **options)
    assert "validation_failed" in stream.text
    chunks = [event for _, event in parse_sse_events(stream) if "choices" in event] if stream.is_success else []
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert not "".join(call["function"].get("arguments", "") for call in calls).endswith("}")


def test_tool_call_is_retried_or_forced():
    [retried] = call_tools("Refund the 120 that I paid.", "1000", "120").json()["choices"]
    [forced] = call_tools("Refund my order.", "1000", "1000", on_conflict="force").json()["choices"]
    arguments = [json.loads(item["message"]["tool_calls"][0]["function"]["arguments"]) for item in (retried, forced)]
    assert arguments == [{"amount": 120}, {"amount": 500}]
    assert (retried["attempts"], forced["needs_review"]) == (2, True)
