"""Logits processors keep the grammar from forcing a spurious null or a wrong verbatim span."""

import json
import math
from collections import Counter

import pytest

import grammars
from tests.engine.scripted import WORDS, ScriptedModel, generate_output, run_backend, script_outputs

pytestmark = pytest.mark.anyio


def make_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


async def test_compact_json_model_is_not_forced_to_null():
    def get_next_token_probabilities(prompt, output):
        distribution = script_outputs('{"a": "x"}')(prompt, output)
        return {b"null": 0.9, b' "': 0.09, b" null": 0.01} if output.endswith(b":") else distribution

    async with run_backend(ScriptedModel(get_next_token_probabilities)) as backend:
        outcome = await generate_output(backend, contract=grammars.compile(make_schema(a={"type": ["string", "null"]})))
    assert json.loads(outcome.text) == {"a": "x"}


SPAN = {"type": "string", "x-verbatim": True}
INPUT_TEXT = "Book the CORNER CAFE\n12 HIGH ST for nine people"
PHRASES = [b"Corner", b" Cafe", b"Moroc", b"nine"]


async def generate_grounded_object(model, input_text, field, **options):
    """Generate an object with one `field`, and assert that it is valid and independent of draft acceptance."""
    contract = grammars.compile(make_schema(a=field)).grounded(input_text)
    async with run_backend(model) as backend:
        # The last output is entirely drafted.
        outcomes = [await generate_output(backend, input_text, contract, **options) for _ in range(3)]
    assert len({outcome.text for outcome in outcomes}) == 1
    contract.validate(outcomes[-1].text)
    return outcomes[-1]


async def generate_span(intended, field, **options):
    """Run a model that generates `intended`, ignoring case and punctuation changes, and otherwise ends the string."""

    def get_next_token_probabilities(prompt, output):
        remaining_bytes = f'{{"a": "{intended}"}}'.encode()
        while output and remaining_bytes:  # skip the generated prefix, ignoring case and commas
            matches_first_byte = output[:1].lower() == remaining_bytes[:1].lower()
            output, remaining_bytes = output[matches_first_byte:], remaining_bytes[1:]
        return {b'"}': 0.05, b"B": 0.01} | script_outputs(remaining_bytes.decode(), words=WORDS + PHRASES)(prompt, b"")

    outcome = await generate_grounded_object(
        ScriptedModel(get_next_token_probabilities, words=WORDS + PHRASES), INPUT_TEXT, field, **options
    )
    return json.loads(outcome.text)["a"], outcome.interventions


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("intended", ["Morocco", "nine guests", ""])
async def test_ungrounded_span_becomes_null(intended, stream):
    result = await generate_span(intended, {"anyOf": [SPAN, {"type": "null"}]}, stream=stream)
    assert result == (None, [("nulled", "/a")])


@pytest.mark.parametrize("field", [SPAN, {"anyOf": [SPAN, {"type": "null"}]}])
@pytest.mark.parametrize(
    ("intended", "expected"),
    [("nine", "nine"), ("Corner Cafe", "CORNER CAFE"), ("CORNER CAFE, 12 HIGH ST", "CORNER CAFE 12 HIGH ST")],
)
async def test_span_uses_input_case_and_punctuation(intended, expected, field):
    assert await generate_span(intended, field) == (expected, [])


async def generate_from_weighted_values(input_text, *weighted_values, **options):
    """Run a model whose distribution over complete values is `weighted_values`."""

    def get_next_token_probabilities(prompt, output):
        probabilities = Counter({b'"': 1e-4})
        for value, weight in weighted_values:
            if (text := f'{{"a": "{value}"}}'.encode()).startswith(output):
                probabilities[next(iter(script_outputs(text.decode())(prompt, output)))] += weight
        return probabilities

    return await generate_grounded_object(ScriptedModel(get_next_token_probabilities), input_text, SPAN, **options)


@pytest.mark.parametrize("stream", [False, True])
async def test_ungrounded_span_backtracks_to_next_candidate(stream):
    outcome = await generate_from_weighted_values(
        "Milk RM18.80. Total 177.20", ("RM177.20", 0.7), ("177.20", 0.3), stream=stream
    )
    assert json.loads(outcome.text) == {"a": "177.20"}
    assert outcome.interventions == [("span_restarted", "/a")]


async def test_backtracking_does_not_inflate_logprob():
    outcome = await generate_from_weighted_values(
        "Milk RM18.80. Total 177.20", ("RM177.20", 0.7), ("177.20", 0.3), logprobs=0
    )
    logprob = sum(token.logprob or 0 for token in outcome.tokens)
    assert math.exp(logprob) == pytest.approx(0.3, abs=0.01)


async def test_grounded_top_span_is_kept():
    outcome = await generate_from_weighted_values("Milk RM18.80. Total 177.20", ("RM18.80", 0.51), ("177.20", 0.49))
    assert json.loads(outcome.text) == {"a": "RM18.80"}
    assert outcome.interventions == []


async def test_backtracking_terminates_when_all_candidates_are_ungrounded():
    input_text = "a1 b2 c3 d4 e5 f6 g7"
    outcome = await generate_from_weighted_values(input_text, *((f"{letter}9", 0.1) for letter in "abcdefg"))
    assert json.loads(outcome.text)["a"] in input_text


async def test_extra_space_after_comma_does_not_backtrack():
    outcome = await generate_from_weighted_values(
        "At 12,HIGH ST today", ("12, HIGH ST", 0.6), ("12,HIGH ST", 1e-3), ("HIGH ST", 0.4)
    )
    assert json.loads(outcome.text) == {"a": "12,HIGH ST"}
