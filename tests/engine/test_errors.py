"""An error in one request is reported correctly and does not affect other requests."""

import asyncio

import pytest

import grammars
from serving.decoding.buffer import OutputBuffer
from serving.decoding.sampler import Sampler
from serving.decoding.spec_decode import DraftProposer
from serving.decoding.vocabulary import Vocabulary
from serving.errors import ServingError, UnsupportedSchema
from serving.types.generation import SamplingParams
from tests.engine.scripted import ScriptedModel, generate_output, run_backend, script_outputs

pytestmark = pytest.mark.anyio


async def test_decoding_error_does_not_affect_other_requests(monkeypatch):
    sample = Sampler.sample_token
    monkeypatch.setattr(
        Sampler, "sample_token", lambda self, row, output: sample(self, row, output) // (not output.is_json)
    )
    async with run_backend(ScriptedModel(script_outputs("abc" * 50))) as backend:
        failed, succeeded = await asyncio.gather(
            generate_output(backend, contract=grammars.compile(int)), generate_output(backend), return_exceptions=True
        )
        assert (await backend.get_health()).ready
    assert type(failed) is ServingError
    assert succeeded.text == "abc" * 50


@pytest.mark.parametrize("method", ["predict_token", "record_output"])
async def test_proposer_error_does_not_fail_request(monkeypatch, method):
    monkeypatch.setattr(DraftProposer, method, lambda *_: 1 / 0)
    async with run_backend(ScriptedModel(script_outputs("abc"))) as backend:
        engine = backend._state.engine
        assert [(await generate_output(backend)).text for _ in range(2)] == ["abc"] * 2
        assert engine.is_alive


async def test_exceeding_matcher_limits_raises():
    model = ScriptedModel(script_outputs(""))
    contract = grammars.compile({"enum": [f"value {n * n}" for n in range(200)]})
    with pytest.raises(UnsupportedSchema, match="grammar matcher failed"):
        OutputBuffer(
            model.vocabulary, contract.matcher(model.vocabulary.tokenizer, budget=1), is_json=True
        ).append_forced_tokens(100)


async def test_forced_tokens_stop_at_max_tokens(monkeypatch):
    append_tokens = OutputBuffer.append_tokens

    def append_tokens_with_limit(self, tokens):
        assert len(self.tokens) < 1000
        append_tokens(self, tokens)

    monkeypatch.setattr(OutputBuffer, "append_tokens", append_tokens_with_limit)
    rows = {"type": "array", "items": {"const": "k" * 20}, "minItems": 100, "maxItems": 100}
    async with run_backend(ScriptedModel(lambda prompt, output: {b'"': 0.6, b"[": 0.4})) as backend:
        outcome = await generate_output(backend, contract=grammars.compile(rows), max_tokens=50)
    assert (outcome.finish_event.finish_reason, outcome.finish_event.usage.completion_tokens) == ("length", 50)


async def test_tiny_repetition_penalty_does_not_overflow():
    model = ScriptedModel(lambda prompt, output: {b"x": 1000.0})
    async with run_backend(model) as backend:
        outcome = await generate_output(
            backend, sampling=SamplingParams(temperature=1, repetition_penalty=1e-300), max_tokens=3
        )
    assert outcome.text == "xxx"


def test_unencodable_text_is_rejected_not_truncated():
    pieces = [b"<end>", b"a", b"b"]

    def tokenize_text(text):  # drops unknown bytes, like llama.cpp's tokenizer
        return [pieces.index(piece) for byte in text if (piece := bytes([byte])) in pieces]

    output = OutputBuffer(Vocabulary(pieces, tokenize_text, special_tokens=[0], eog_tokens=[0]))
    assert not output.try_rewrite(0, b"ab\x04ab")
    assert output.text == b""
