import json

import pytest

import grammars
from serving.decoding.values.scanner import Cursor, State, advance_cursor, iter_cursors
from tests.decoding.guards.support import (
    NOTE,
    STRING,
    build_array_schema,
    compile_object,
    parse_outcome,
    run_guard,
    script_ranked_outputs,
)

pytestmark = pytest.mark.anyio

PROSE = (
    "Grey boats lean on the quay while gulls quarrel over a dropped herring, and beyond the mole a red ferry turns "
    'slowly for the islands, its "horn" answered by dogs in 海上明珠 and every yard of the waking town.'
)
VENUE = {
    "intro": PROSE,
    "points": ["Quiet rooms above the water", "Bread baked daily", "Moorings"],
    "rating": 42.5,
    "audience": "everyone",
    "owner": {"name": "Mae Holt", "local": False},
}
VENUE_CONTRACT = compile_object(
    intro=STRING,
    points=build_array_schema(STRING, minItems=2),
    rating={"type": "number"},
    audience={"enum": ["all", "everyone"]},
    owner=compile_object(name=STRING, local={"type": "boolean"}).schema,
)


def script_value(value, **dump_options):
    """Script a model that generates each member of `value`, regardless of edits to earlier members."""
    text = json.dumps(value, ensure_ascii=False, **dump_options).encode()
    cursors = [Cursor(), *iter_cursors(text)]
    cursors_by_position = {(cursor.path, cursor.state): cursor for cursor in reversed(cursors)}

    def predict_token(prompt, output):
        cursor = advance_cursor(Cursor(), output)
        target = cursors_by_position.get((cursor.path, cursor.state))
        if target is None:
            return {b"]": 0.5, b"}": 0.3, b'"': 0.2}
        is_in_token = cursor.state in (State.IN_STRING, State.IN_KEY, State.IN_SCALAR)
        remaining_text = (
            text[target.start + len(output) - cursor.start :] if is_in_token else text[target.offset :].lstrip()
        )
        return {b'"': 0.05, b"]": 0.03, b"}": 0.02} | {remaining_text[:1] or b"}": 0.9}

    return predict_token


def find_changed_pointers(actual, expected, pointer=""):
    """Return the JSON Pointers at which `actual` differs from `expected`."""
    if isinstance(expected, dict | list):
        keys = list(actual) if isinstance(actual, dict) else range(len(actual))
        pointers = {
            child for key in keys for child in find_changed_pointers(actual[key], expected[key], f"{pointer}/{key}")
        }
        return pointers | ({pointer} if len(actual) != len(expected) else set())
    return set() if actual == expected else {pointer}


async def test_token_limit_finishes_with_length_by_default(mode):
    outcome = await run_guard(script_value({"note": PROSE}), NOTE, max_tokens=30, mode=mode)
    assert (outcome.finish_event.finish_reason, outcome.interventions) == ("length", [])
    assert outcome.text.replace(": ", ":").startswith('{"note":"Grey boats')


async def test_string_is_truncated_at_word_boundary(mode):
    outcome = await run_guard(script_value({"note": PROSE}), NOTE, max_tokens=30, on_limit="close", mode=mode)
    assert parse_outcome(outcome, NOTE) == {"note": "Grey boats lean on"}
    assert outcome.interventions == [("shortened", "/note")]


@pytest.mark.parametrize("max_tokens", range(92, 380, 41))
@pytest.mark.slow
async def test_every_truncated_value_is_reported(max_tokens, mode):
    outcome = await run_guard(script_value(VENUE), VENUE_CONTRACT, max_tokens=max_tokens, on_limit="close", mode=mode)
    value = parse_outcome(outcome, VENUE_CONTRACT)
    reported = {pointer for kind, pointer in outcome.interventions if kind == "shortened"}
    assert find_changed_pointers(value, VENUE) <= reported <= find_changed_pointers(value, VENUE) | {"/points"}
    assert PROSE.startswith(value["intro"])


async def test_model_generates_values_after_truncation(mode):
    outcome = await run_guard(script_value(VENUE), VENUE_CONTRACT, max_tokens=220, on_limit="close", mode=mode)
    value = parse_outcome(outcome, VENUE_CONTRACT)
    assert [value[key] for key in ("rating", "audience", "owner")] == [42.5, "everyone", VENUE["owner"]]
    assert len(value["intro"]) > 20
    assert all(value["points"])


async def test_output_at_exact_token_limit_is_unchanged(mode):
    unlimited = await run_guard(script_value(VENUE), VENUE_CONTRACT)
    limit = unlimited.finish_event.usage.completion_tokens
    outcome = await run_guard(script_value(VENUE), VENUE_CONTRACT, max_tokens=limit, on_limit="close", mode=mode)
    assert (parse_outcome(outcome, VENUE_CONTRACT), outcome.interventions) == (VENUE, [])


async def test_limit_below_shortest_value_finishes_with_length(mode):
    outcome = await run_guard(script_value(VENUE), VENUE_CONTRACT, max_tokens=20, on_limit="close", mode=mode)
    assert (outcome.finish_event.finish_reason, outcome.interventions) == ("length", [])


async def test_number_is_never_truncated(mode):
    numbers, contract = (
        [1000003 * n**3 % 999331 for n in range(1, 40)],
        grammars.compile(build_array_schema({"type": "integer"})),
    )
    outcome = await run_guard(
        script_ranked_outputs(json.dumps(numbers)), contract, max_tokens=50, on_limit="close", mode=mode
    )
    value = parse_outcome(outcome, contract)
    assert len(value) > 5
    assert (value, outcome.interventions) == (numbers[: len(value)], [("shortened", "")])


async def test_omitted_optional_property_is_reported():
    contract = grammars.compile({"properties": {"a" * 40: STRING, "b": STRING}, "required": ["b"], "type": "object"})
    outcome = await run_guard(
        script_ranked_outputs('{"' + "a" * 40, '{"b": "ok"}'), contract, max_tokens=30, on_limit="close"
    )
    assert (parse_outcome(outcome, contract), outcome.interventions) == ({"b": "ok"}, [("shortened", "")])


async def test_output_is_truncated_at_context_length_without_max_tokens(mode):
    outcome = await run_guard(
        script_value(VENUE), VENUE_CONTRACT, context=200, on_limit="close", mode=mode, max_total_tokens=400
    )
    assert PROSE.startswith(parse_outcome(outcome, VENUE_CONTRACT)["intro"])
    assert outcome.interventions[0] == ("shortened", "/intro")


async def test_min_length_padding_does_not_prevent_truncation(mode):
    contract, script = compile_object(note={"type": "string", "minLength": 100}), script_value({"note": PROSE})
    outcome = await run_guard(script, contract, max_tokens=130, on_limit="close", mode=mode)
    assert PROSE.startswith(parse_outcome(outcome, contract)["note"].rstrip())
    assert outcome.interventions == [("shortened", "/note")]


async def test_output_with_prefix_is_truncated(mode):
    prefix = '{"note": "Grey'
    outcome = await run_guard(
        script_value({"note": PROSE}), NOTE, mode=mode, prefix=prefix, max_tokens=40, on_limit="close"
    )
    assert PROSE.startswith(json.loads(prefix + outcome.text)["note"])
    assert outcome.interventions == [("shortened", "/note")]
