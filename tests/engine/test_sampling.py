"""Sampling follows the model's distribution under the sampling parameters, with or without drafts."""

import math
import zlib
from collections import Counter

import pytest

import grammars
from serving.types.generation import SamplingParams
from tests.engine.scripted import END_TOKEN, ScriptedModel, generate_output, run_backend

pytestmark = pytest.mark.anyio


def assert_frequencies(counts, expected):
    sample_count = sum(counts.values())
    assert set(counts) == set(expected)
    for outcome, probability in expected.items():
        deviation = math.sqrt(sample_count * probability * (1 - probability))
        assert abs(counts[outcome] - sample_count * probability) < 4.5 * deviation + 1e-9, outcome


def normalize_weights(**weights):
    return {outcome: weight / sum(weights.values()) for outcome, weight in weights.items()}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, normalize_weights(a=4, b=3, c=2, d=1)),
        ({"temperature": 0.5}, normalize_weights(a=16, b=9, c=4, d=1)),
        ({"temperature": 1e-30}, normalize_weights(a=1)),
        ({"top_k": 2}, normalize_weights(a=4, b=3)),
        ({"top_p": 0.75}, normalize_weights(a=4, b=3, c=2)),
        ({"top_p": 0.55, "top_k": 2}, normalize_weights(a=1)),
        ({"min_p": 0.6}, normalize_weights(a=4, b=3)),
    ],
)
async def test_sampling_filters_apply_after_grammar_mask(settings, expected):
    # The top token is masked. If the filters ran before the mask, they would remove the allowed tokens.
    model = ScriptedModel(lambda *_: {b"x": 0.9, b"a": 0.04, b"b": 0.03, b"c": 0.02, b"d": 0.01})
    sampling = SamplingParams(**{"temperature": 1, "seed": 1, **settings})
    async with run_backend(model) as backend:
        outcome = await generate_output(backend, contract=grammars.regex("[a-d]{1500}"), sampling=sampling)
    assert_frequencies(Counter(outcome.text), expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "aaaaaa"),
        ({"presence_penalty": 1}, "abcaaa"),
        ({"frequency_penalty": 0.3}, "aababa"),
        ({"repetition_penalty": 3}, "abcaaa"),
    ],
)
async def test_penalties_reduce_repetition(settings, expected):
    async with run_backend(ScriptedModel(lambda *_: {b"a": 0.5, b"b": 0.3, b"c": 0.2})) as backend:
        outcome = await generate_output(backend, "aaaa bbbb", sampling=SamplingParams(**settings), max_tokens=6)
    assert outcome.text == expected


@pytest.mark.slow
async def test_drafts_preserve_output_distribution():
    transitions = {b"": 0.7, b"a": 0.8, b"b": 0.4}  # probability of `a`, keyed by the previous letter
    model = ScriptedModel(
        lambda _, output: {b"a": transitions.get(output[-1:], 0.5), b"b": 1 - transitions.get(output[-1:], 0.5)}
    )
    counts, drafted_count, accepted = Counter(), 0, 0
    async with run_backend(model) as backend:
        for seed in range(1500):
            outcome = await generate_output(
                backend, "aaa", grammars.regex("[ab]{3}"), sampling=SamplingParams(temperature=1, seed=seed)
            )
            counts[outcome.text] += 1
            drafted_count += outcome.finish_event.usage.drafted_tokens
            accepted += outcome.finish_event.usage.accepted_tokens

    def compute_probability(text):
        steps = [(transitions[text[index - 1 : index].encode() if index else b""], text[index]) for index in range(3)]
        return math.prod(a if letter == "a" else 1 - a for a, letter in steps)

    assert 0.2 * drafted_count < accepted < 0.9 * drafted_count  # drafts were both accepted and rejected
    texts = [a + b + c for a in "ab" for b in "ab" for c in "ab"]
    assert_frequencies(counts, {text: compute_probability(text) for text in texts})


def script_pseudorandom_tokens(prompt, output):
    """Return a distribution that depends on the entire context, but is predictable enough to accept drafts."""
    pieces = [b"a", b"b", b"1", b'",', b'"', b' "', b" null", b",", b"]", b"}", b"[", b"\n", b" ", b'{"', END_TOKEN]
    local_hash, context_hash = zlib.crc32(output[-2:]), zlib.crc32(prompt + output)
    top_probabilities = {pieces[context_hash % len(pieces)]: 0.2, pieces[local_hash % len(pieces)]: 0.7}
    return dict.fromkeys(pieces, 0.01) | top_probabilities


RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": ["string", "null"], "maxLength": 12},
        "kind": {"enum": ["abba", "ab1", "b"]},
        "sizes": {"type": "array", "items": {"type": "integer"}, "maxItems": 4},
    },
    "required": ["name", "kind", "sizes"],
}


@pytest.mark.parametrize("schema", [RECORD, None])
@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_p": 0.95, "frequency_penalty": 0.2}])
async def test_seeded_output_is_identical_with_and_without_drafts(schema, settings):
    contract, texts, accepted = schema and grammars.compile(schema), {}, 0
    for drafts in (True, False):
        async with run_backend(ScriptedModel(script_pseudorandom_tokens), drafts=drafts) as backend:
            outcomes = [
                await generate_output(
                    backend, f"ab{seed}", contract, sampling=SamplingParams(seed=seed, **settings), max_tokens=90
                )
                for seed in range(60)
            ]
        texts[drafts] = [(outcome.text, outcome.finish_event.finish_reason) for outcome in outcomes]
        accepted += sum(outcome.finish_event.usage.accepted_tokens for outcome in outcomes)
    assert accepted > 0
    assert texts[True] == texts[False]
