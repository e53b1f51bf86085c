"""Valid output is returned unchanged, regardless of repetition and chunk boundaries."""

import json
import os
import random
from pathlib import Path

import pytest

import grammars
from serving.backends.vllm.guarded_stream import generate_with_guard
from tests.api.support import ScriptedBackend, ScriptedOutput
from tests.decoding.guards.support import GuardMode, run_guard, script_ranked_outputs
from tests.outcome import collect_events
from tests.router.support import make_request

pytestmark = pytest.mark.anyio

_PIECES = ['"', "\\", "\n", ", ", ",", "12", "0", " ", "海", "🧭", "ha ", "}", "]", "\t", "é", "n", ":", "C"]


def generate_random_case(rng, depth=0):
    """Return a random schema and a value that is valid under it."""
    repeat_count = rng.choice([1, 1, 2, 12, 60])
    match rng.choice("sssnnibe" + "aao" * (3 - depth)):
        case "s":
            text = "".join(rng.choices(_PIECES, k=rng.randrange(6))) * repeat_count
            return {"type": "string"} | rng.choice([{}, {"maxLength": len(text)}, {"minLength": len(text)}]), text
        case "n":
            number = rng.choice([0.0, -0.5, 3e-5, 1.6726e-24, 6.022e23, 0.1 + 0.2, 12.48, rng.random()])
            return {"type": "number"} | rng.choice([{}, {"minimum": -1}, {"exclusiveMaximum": 1e30}]), number
        case "i":
            number = rng.choice([0, 12, 480, -7, 10**19, int("7" * repeat_count)])
            return {"type": "integer"} | rng.choice([{}, {"maximum": number}, {"minimum": number}]), number
        case "b":
            return {"type": ["boolean", "null"]}, rng.choice([True, False, None])
        case "e":
            return {"enum": ["a", 'b"', "海", 5]}, rng.choice(["a", 'b"', "海", 5])
        case "a":
            schema, item = generate_random_case(rng, depth + 1)
            repeat_count = min(repeat_count, 1 + 600 // len(json.dumps(item)))
            return {"type": "array", "items": schema} | rng.choice([{}, {"maxItems": repeat_count}]), [
                item
            ] * repeat_count
    members = {f"k{index}": generate_random_case(rng, depth + 1) for index in range(rng.randrange(1, 4))}
    properties = {key: schema for key, (schema, _) in members.items()}
    value = {key: member for key, (_, member) in members.items()}
    return {"type": "object", "properties": properties, "required": list(members)}, value


async def assert_output_unchanged(schema, text, output, rng):
    contract = grammars.compile(schema)
    for stream, split_count in [(False, 0), (True, len(output)), (True, len(output) // 7), (False, len(output) // 3)]:
        split_offsets = sorted(rng.sample(range(len(output)), split_count))
        backend = ScriptedBackend(
            ScriptedOutput(
                [output[start:stop] for start, stop in zip([0, *split_offsets], [*split_offsets, None], strict=True)]
            )
        )
        outcome = await collect_events(
            generate_with_guard(backend.generate, make_request(contract=contract, input_text=text, stream=stream), "it")
        )
        assert (outcome.text, outcome.interventions, len(backend.requests)) == (output, [], 1)
        assert (
            outcome.finish_event.finish_reason,
            outcome.finish_event.conflict,
            outcome.finish_event.guard_verified,
        ) == ("stop", None, True)


async def assert_output_unchanged_by_engine(schema, text, value):
    output = json.dumps(value, ensure_ascii=False)
    mode = GuardMode(stream=len(output) % 2 == 0)
    outcome = await run_guard(script_ranked_outputs(output), grammars.compile(schema), text, mode=mode, context=32768)
    assert (outcome.text, outcome.interventions) == (output, [])


@pytest.mark.parametrize("seed", range(150))
async def test_random_valid_output_is_unchanged(seed):
    rng = random.Random(seed)
    schema, value = generate_random_case(rng)
    dump_options = rng.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
    output = json.dumps(value, ensure_ascii=False, **dump_options)
    text = rng.choice(["Go.", output, str(value)])
    await assert_output_unchanged(schema, text, output, rng)
    if seed % 3 == 0:
        await assert_output_unchanged_by_engine(schema, text, value)


def load_recorded_cases():
    file = Path(os.environ.get("STRICTSERVE_CORPORA", ""), "cases", "right-replies.jsonl")
    return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []


@pytest.mark.parametrize("case", load_recorded_cases(), ids=lambda case: case["id"])
async def test_recorded_valid_output_is_unchanged(case):
    await assert_output_unchanged(case["schema"], case["input"], case["reply"], random.Random(0))
    await assert_output_unchanged_by_engine(case["schema"], case["input"], json.loads(case["reply"]))
