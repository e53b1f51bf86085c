"""Engine output: forced tokens, whitespace, token limits, streaming, logprobs and reasoning."""

import json
import math

import pytest

import grammars
from tests.engine.scripted import END_TOKEN, TEMPLATE, ScriptedModel, generate_output, run_backend, script_outputs

pytestmark = pytest.mark.anyio

NOTE = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
NESTED = {
    "type": "object",
    "properties": {
        "tags": {"type": "array", "items": {"type": "integer"}},
        "inner": {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]},
    },
    "required": ["tags", "inner"],
}


async def run_script(script, schema=NOTE, settings=None, **options):
    async with run_backend(ScriptedModel(script), **settings or {}) as backend:
        return await generate_output(backend, contract=schema and grammars.compile(schema), **options)


async def test_forced_tokens_need_no_logits():
    schema = {"type": "object", "properties": {"k" * 40: {"type": "boolean"}}, "required": ["k" * 40]}
    text = json.dumps({"k" * 40: False})
    model = ScriptedModel(script_outputs(text))
    async with run_backend(model, drafts=False) as backend:
        assert (await generate_output(backend, contract=grammars.compile(schema))).text == text
    assert sum(outputs for batch in model.batches for _, _, outputs in batch) == 1


async def test_fully_forced_output_skips_forward_pass():
    model = ScriptedModel(script_outputs(""))
    async with run_backend(model) as backend:
        assert (await generate_output(backend, contract=grammars.compile({"const": "only"}))).text == '"only"'
    assert model.batches == []


async def test_token_healing_allows_token_across_forced_boundary():
    words = [b'{"', b'":', b' "', b' "$', b'"}']
    async with run_backend(ScriptedModel(script_outputs('{"note": "$5"}', words=words), words=words)) as backend:
        outcome = await generate_output(backend, contract=grammars.compile(NOTE), logprobs=0)
    assert b' "$' in [token.piece for delta in outcome.deltas for token in delta.tokens]


@pytest.mark.parametrize("indent", [None, 2, 4, "\t"])
async def test_model_indentation_is_preserved(indent):
    text = json.dumps([{"tags": [1, 22], "inner": {"ok": True}}], indent=indent)
    assert (await run_script(script_outputs(text), {"type": "array", "items": NESTED})).text == text


async def test_optional_key_is_not_forced():
    assert (await run_script(script_outputs("{}"), NOTE | {"required": []})).text == "{}"


@pytest.mark.parametrize("top_piece", [b"\n", b" ", END_TOKEN])
async def test_whitespace_and_eos_cannot_corrupt_value(top_piece):
    def get_next_token_probabilities(prompt, output):
        return {top_piece: 0.9, b'"}': 0.05, b'"': 0.04} if not output.endswith(b'" ') else {b'"}': 1.0}

    outcome = await run_script(
        get_next_token_probabilities, {"type": "object", "properties": {"n": {"enum": ["a", ""]}}, "required": ["n"]}
    )
    assert (json.loads(outcome.text), outcome.finish_event.finish_reason) == ({"n": ""}, "stop")


@pytest.mark.parametrize("limit", range(1, 13))
async def test_max_tokens_is_exact_within_forced_tokens(limit):
    text = '{"note": "abcd"}'  # 12 tokens
    outcome = await run_script(script_outputs(text), max_tokens=limit)
    assert text.startswith(outcome.text)
    assert outcome.finish_event.usage.completion_tokens == limit
    assert outcome.finish_event.finish_reason == ("stop" if limit == 12 else "length")


async def test_deltas_contain_complete_characters():
    outcome = await run_script(script_outputs('{"note": "𠮷野 🧭"}'), settings={"drafts": False}, stream=True)
    assert len(outcome.deltas) > 4
    assert outcome.text == '{"note": "𠮷野 🧭"}'


async def test_output_continues_from_prefix():
    outcome = await run_script(script_outputs('{"note": "海 and more"}'), prefix='{"note": "海 a')
    assert outcome.text == 'nd more"}'
    assert outcome.finish_event.usage.completion_tokens == 8


async def test_only_sampled_tokens_have_logprobs():
    def get_next_token_probabilities(prompt, output):
        return {b"x": 0.5, b"y": 0.3, b"n": 0.2}

    async with run_backend(ScriptedModel(get_next_token_probabilities)) as backend:
        outcome = await generate_output(backend, contract=grammars.choice(['"yes"', '"no"']), logprobs=2)
    tokens = [token for delta in outcome.deltas for token in delta.tokens]
    assert b"".join(token.piece for token in tokens) == b'"yes"'
    [sampled] = [token for token in tokens if token.logprob is not None]
    assert (sampled.piece, sampled.logprob) == (b"y", pytest.approx(math.log(0.3)))
    assert [piece for piece, _ in sampled.alternatives] == [b"x", b"y"]


OPEN_TEMPLATE = TEMPLATE + "{{ '<think>\n' }}"
THINKING_SWITCH_TEMPLATE = TEMPLATE + "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"


def script_reasoning(prompt, output):
    reasoning, closed, answer = output.partition(b"</think>\n\n")
    text = '{"note": "ok"}' if closed else "<think>\nHmm, {so}.</think>"
    return script_outputs(text)(prompt, answer if closed else reasoning)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("template", [OPEN_TEMPLATE, THINKING_SWITCH_TEMPLATE])
@pytest.mark.parametrize(
    ("budget", "reasoning", "interventions"),
    [(99, "Hmm, {so}.", []), (None, "", []), (0, "", []), (3, "Hmm", [("reasoning_cut", "")])],
)
async def test_reasoning_is_unconstrained_and_in_separate_field(template, budget, reasoning, interventions, stream):
    outcome = await run_script(
        script_reasoning, settings={"template": template}, reasoning_tokens=budget, stream=stream
    )
    assert (outcome.reasoning, outcome.text, outcome.interventions) == (reasoning, '{"note": "ok"}', interventions)
    assert outcome.finish_event.usage.completion_tokens - outcome.finish_event.usage.reasoning_tokens == 10


async def test_reasoning_exhausting_max_tokens_finishes_with_length():
    outcome = await run_script(
        script_reasoning, settings={"template": OPEN_TEMPLATE}, reasoning_tokens=50, max_tokens=5
    )
    assert (outcome.reasoning, outcome.text, outcome.finish_event.finish_reason) == ("Hmm, ", "", "length")


async def test_many_optional_properties_fit_matcher_limits():
    schema = {"type": "object", "properties": {f"k{n}": {"type": "integer"} for n in range(1500)}}
    assert (await run_script(script_outputs('{"k7": 1, "k1499": 2}'), schema)).text == '{"k7": 1, "k1499": 2}'
