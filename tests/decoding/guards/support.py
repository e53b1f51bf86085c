"""Helpers that run scripted models through the real engine and the guard."""

import json
from collections import Counter
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import grammars
from serving.backends.vllm.guarded_stream import generate_with_guard
from serving.types.generation import BackendRequest, Message
from tests.engine.scripted import END_TOKEN, WORDS, ScriptedModel, run_backend
from tests.outcome import collect_events

STRING = {"type": "string"}


class GuardMode(NamedTuple):
    """Whether the engine edits the output in place or the request is resumed as on vLLM, and whether it streams."""

    resumes: bool = False
    stream: bool = False

    def __str__(self):
        return f"{'resumed' if self.resumes else 'in-place'}-{'streamed' if self.stream else 'buffered'}"


def compile_object(**properties):
    return grammars.compile({"type": "object", "properties": properties, "required": list(properties)})


def build_array_schema(items, **bounds):
    return {"type": "array", "items": items, **bounds}


NOTE = compile_object(note=STRING)


def script_ranked_outputs(*texts):
    """Script a model that generates the first of `texts` that matches its output. Each later one is far less likely."""
    targets = [text.encode() for text in texts]

    def predict_token(prompt, output):
        suffixes = [target[len(output) :] for target in targets if target.startswith(output)]
        probabilities = Counter({b"}": 4e-9, b"]": 3e-9, b'"': 2e-9, b",": 5e-10, b"0": 3e-10, END_TOKEN: 2e-10})
        for rank, suffix in enumerate(suffixes):
            piece = max((word for word in WORDS if suffix.startswith(word)), key=len, default=suffix[:1] or END_TOKEN)
            probabilities[piece] += 0.001**rank
        return probabilities

    return predict_token


def build_repetition(prefix, piece):
    """Return `prefix` followed by `piece`, or by `piece(0)`, `piece(1)` and so on, beyond any test context."""
    text, indices = prefix, count()
    while len(text) < 9000:
        text += piece(next(indices)) if callable(piece) else piece
    return text


async def run_guard(script, contract, text="Go.", *, mode=GuardMode(), context=8192, max_total_tokens=None, **options):  # noqa: B008
    """Generate an output, assert the invariants that hold for every output, and return the outcome."""
    guarded_request = BackendRequest(
        (Message("user", text),), contract, input_text=text, logprobs=0, stream=mode.stream, **options
    )
    async with run_backend(ScriptedModel(script, context=context)) as backend:

        def generate_without_guard(request):  # a plain GBNF contract bypasses the engine's own guard
            return backend.generate(replace(request, contract=grammars.gbnf(request.contract.gbnf), stream=True))

        outcome = await collect_events(
            generate_with_guard(generate_without_guard, guarded_request, "resumed")
            if mode.resumes
            else backend.generate(guarded_request)
        )
    if outcome.finish_event.finish_reason == "stop" and not outcome.finish_event.conflict:
        assert b"".join(token.piece for token in outcome.tokens) == outcome.text.encode()
    assert "\ufffd" not in outcome.text or outcome.finish_event.finish_reason == "length"
    assert outcome.finish_event.guard_verified
    totals = [event.usage.completion_tokens for event in (*outcome.deltas, outcome.finish_event)]
    assert totals == sorted(totals)
    assert totals[-1] <= options.get("max_tokens", max_total_tokens or context)
    assert outcome.finish_event.usage.prompt_tokens <= len((text + guarded_request.prefix).encode()) + 2
    return outcome


def parse_outcome(outcome, contract):
    assert (outcome.finish_event.finish_reason, outcome.finish_event.conflict) == ("stop", None)
    contract.validate(outcome.text)
    return json.loads(outcome.text)
