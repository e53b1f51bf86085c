import asyncio
import json
import math

import pytest

import grammars
from serving.config import Settings
from serving.decoding.values.rendering import render_yaml
from serving.errors import (
    Attempt,
    Cancelled,
    ConfigError,
    ContextLengthExceeded,
    InvalidRequest,
    OutputLimit,
    ValidationFailed,
)
from serving.pipeline.jobs.job import Job
from serving.pipeline.prompts.prompt import parse_stored_prompt
from serving.pipeline.request import RequestContext, build_request
from serving.pipeline.results import compute_leaf_probabilities
from serving.types.generation import Delta, Message, Token
from tests.api.support import HANG, NOTE_SCHEMA, TAGS_SCHEMA, ScriptedBackend, ScriptedOutput, create_pipeline

pytestmark = pytest.mark.anyio


@pytest.fixture
async def run_task():
    """Runs a task on the model `m`, or `big`. `run_task.records` holds the recorded requests."""
    pipelines = []

    async def run_task_request(backend, task, input="Hello", big=None, **settings):
        pipelines.append(
            pipeline := create_pipeline({"m": backend, "big": big or ScriptedBackend()}, tasks={"t": task})
        )
        pipeline.recorders += [
            lambda record: 1 / 0,
            run_task_request.records.append,
        ]  # a failing recorder must not affect the request
        job = Job.from_task(pipeline, "t", Settings(**settings), RequestContext("id-1"))
        return await pipeline.run(await job.build_request(input))

    run_task_request.records = []
    yield run_task_request
    for pipeline in pipelines:
        await pipeline.aclose()


@pytest.mark.parametrize("options", [{}, {"indent": 2}, {"separators": (",", ":")}, {"ensure_ascii": False}], ids=str)
def test_schema_in_prompt_is_not_duplicated(options):
    schema = NOTE_SCHEMA | {"description": "便条"}
    messages = (Message("system", f"Follow this:\n{json.dumps(schema, **options)}"), Message("user", "Hi"))
    assert build_request(messages, "Hi", grammars.compile(schema), None).prompt.render_messages() == messages


def test_schema_is_appended_to_system_message():
    contract = grammars.compile(NOTE_SCHEMA)
    turns = [Message("system", "Be brief {}."), Message("user", "Hi")]
    system, user = build_request(turns, "Hi", contract, None).prompt.render_messages()
    assert system.content.startswith("Be brief {}.")
    assert system.content.endswith(contract.outline)
    assert user.content == "Hi"


@pytest.mark.parametrize("system", [[], [Message("system", "")], [Message("system", "Be brief.\n\nBe exact.")]])
def test_stored_prompt_round_trips(system):
    contract = grammars.compile({"type": "integer", "maximum": 99})
    rejected = [Attempt("100", ("too large", "not\nstated"), "", "")]
    prompt = build_request([*system, Message("user", "Hi")], "Hi", contract, None, rejected=rejected).prompt
    parsed = parse_stored_prompt(prompt.render_messages(), contract)
    assert (parsed.turns, parsed.rejected, parsed.context) == (prompt.turns, prompt.rejected, prompt.context)
    assert parsed.render_messages() == prompt.render_messages()
    assert parsed.render_without_constraints(contract) == prompt.render_without_constraints(contract)
    assert "99" not in parsed.render_without_constraints(contract)[0].content


async def test_retry_appends_validation_errors_to_prompt(run_task):
    backend = ScriptedBackend('["a", "a"]', '["b", "b"]', '["c"]')
    result = await run_task(backend, {"schema": TAGS_SCHEMA})
    assert (result.value, result.attempts, result.usage.prompt_tokens) == (["c"], 3, 30)
    first, second, third = (request.messages for request in backend.requests)
    assert (second[:-2], third[:-2]) == (first, second)
    assert second[-2] == Message("assistant", '["a", "a"]')
    assert "unique" in second[-1].content
    [record] = run_task.records
    assert (record.request.caller.request_id, record.request.task, record.result) == ("id-1", "t", result)
    assert (record.model, record.backend, record.usage) == ("m", "scripted", result.usage)
    assert [bool(attempt.problems) for attempt in record.attempts] == [True, True, False]


async def test_fallback_model_runs_after_retries(run_task):
    task = {"schema": TAGS_SCHEMA, "fallback": "big", "retries": 1}
    result = await run_task(ScriptedBackend('["a", "a"]'), task, big=ScriptedBackend('["a"]', name="gpu"))
    assert (result.model, result.backend, result.attempts) == ("big", "gpu", 3)
    with pytest.raises(ValidationFailed) as failed:
        await run_task(ScriptedBackend('["a", "a"]'), task, big=ScriptedBackend('["b", "b"]'))
    assert [attempt.model for attempt in failed.value.attempts] == ["m", "m", "big"]
    assert run_task.records[-1].error is failed.value


async def test_feedback_overflow_raises_validation_failed(run_task):
    with pytest.raises(ValidationFailed):
        await run_task(ScriptedBackend('["a", "a"]', [ContextLengthExceeded("long")]), {"schema": TAGS_SCHEMA})


async def test_truncated_output_is_neither_retried_nor_repaired(run_task):
    backend = ScriptedBackend(ScriptedOutput('{"note": "half', finish_reason="length", constrained=False))
    with pytest.raises(OutputLimit, match="context"):
        await run_task(backend, {"schema": NOTE_SCHEMA})
    assert len(backend.requests) == 1
    assert run_task.records[0].attempts[0].text == '{"note": "half'


@pytest.mark.parametrize("on_limit", ["error", "close"])
async def test_output_limit_suggests_on_limit_unless_set(run_task, on_limit):
    with pytest.raises(OutputLimit) as raised:
        await run_task(
            ScriptedBackend(ScriptedOutput('{"note": "half', finish_reason="length")),
            {"schema": NOTE_SCHEMA},
            on_limit=on_limit,
        )
    assert ("on_limit" in str(raised.value)) == (on_limit == "error")


async def test_repair_is_reported_and_the_raw_text_recorded(run_task):
    result = await run_task(
        ScriptedBackend(ScriptedOutput("Here: {'note': 'hi'}", constrained=False)), {"schema": NOTE_SCHEMA}
    )
    assert (result.text, result.interventions[0].kind, result.attempts) == ('{"note": "hi"}', "repaired", 1)
    assert run_task.records[0].attempts[0].text == "Here: {'note': 'hi'}"


async def test_cancelled_request_is_recorded(run_task):
    backend = ScriptedBackend([HANG])
    task = asyncio.create_task(run_task(backend, {"schema": NOTE_SCHEMA}))
    while not backend.active:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    task.cancel()
    await asyncio.wait([task])
    assert isinstance(run_task.records[0].error, Cancelled)
    assert backend.active == 0


def test_confidence_is_product_of_leaf_token_probabilities():
    pieces = [
        ('{"a":', None),
        (' "海', -1),
        ('",', -0.5),
        (' "b": [', -9),
        ("1", -0.25),
        (", ", -9),
        ("null", None),
        ("]}", -9),
    ]
    tokens = [Token(piece.encode(), logprob) for piece, logprob in pieces]
    expected = {"/a": math.exp(-1.5), "/b/0": math.exp(-0.25), "/b/1": 1}
    text = "".join(piece for piece, _ in pieces)
    assert compute_leaf_probabilities(text, tokens) == expected
    assert compute_leaf_probabilities(text, [Token(b"```json\n", -9), *tokens, Token(b"```", -9)]) == expected


async def test_min_confidence_sets_needs_review(run_task):
    task = {"schema": NOTE_SCHEMA, "min_confidence": 0.5}
    confident_backend = ScriptedBackend([Delta('{"note": "a"}', tokens=(Token(b'{"note": "a"}', -0.1),))])
    assert (await run_task(confident_backend, task)).needs_review is False
    assert confident_backend.requests[0].logprobs == 0
    reply_without_logprobs = await run_task(ScriptedBackend('{"note": "a"}'), task)
    assert (reply_without_logprobs.confidence, reply_without_logprobs.needs_review) == (None, True)


async def test_task_applies_template_examples_and_settings(run_task):
    task = {
        "schema": NOTE_SCHEMA,
        "system": "Be brief.",
        "prompt": "{{ input.title }}: {{ input.items }}",
        "examples": [{"input": {"title": "A", "items": "b"}, "output": {"note": "好"}}],
        "temperature": 0.7,
        "max_tokens": 50,
    }
    backend = ScriptedBackend('{"note": "a"}')
    await run_task(backend, task, {"title": "{{ 7 * 7 }}", "items": [True, "茶"]}, temperature=0)
    [request] = backend.requests
    assert request.messages[0].content.startswith("Be brief.")
    assert [message.content for message in request.messages[1:]] == [
        "A: b",
        '{"note": "好"}',
        '{{ 7 * 7 }}: [true, "茶"]',
    ]
    assert (request.sampling.temperature, request.max_tokens) == (0, 50)


@pytest.mark.parametrize("template", ["{{ input.price }}", "{{ input.title }}", "{{ input.__class__.__mro__ }}"])
async def test_template_can_access_only_input_fields(run_task, template):
    with pytest.raises(InvalidRequest, match="does not match"):
        await run_task(ScriptedBackend(), {"schema": NOTE_SCHEMA, "prompt": template}, "a plain text")


@pytest.mark.parametrize(
    ("task", "key"),
    [
        ({"schema": "nowhere.json"}, "tasks.t.schema"),
        ({"schema": {"$ref": "#/nowhere"}}, "tasks.t.schema"),
        ({"schema": NOTE_SCHEMA, "prompt": "{{ input"}, "tasks.t.prompt"),
        ({"schema": NOTE_SCHEMA, "prompt": "Describe {input}"}, "tasks.t.prompt"),
        ({"schema": NOTE_SCHEMA, "prompt": "{{ input }} {{ text }}"}, "tasks.t.prompt"),
        ({"schema": NOTE_SCHEMA, "examples": [{"input": "a", "output": {"note": 7}}]}, "tasks.t.examples.0: /note"),
    ],
)
def test_invalid_task_fails_startup(task, key):
    with pytest.raises(ConfigError, match=key):
        create_pipeline({"m": ScriptedBackend()}, tasks={"t": task})


def test_yaml_quotes_ambiguous_scalars():
    assert render_yaml(["N", "1e3", "089", "north"]) == '- "N"\n- "1e3"\n- "089"\n- north\n'
