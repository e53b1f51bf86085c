"""Duplicate items in arrays with `uniqueItems`."""

import json

import pytest

import grammars
from tests.decoding.guards.support import (
    STRING,
    build_array_schema,
    compile_object,
    parse_outcome,
    run_guard,
    script_ranked_outputs,
)

pytestmark = pytest.mark.anyio

NAMES = build_array_schema(STRING, uniqueItems=True)


def script_items(*items):
    """Script a model that generates `items`, and resumes after the last unique item if duplicates are removed."""
    first_indices = [index for index, item in enumerate(items) if item not in items[:index]]
    variants = [[*dict.fromkeys(items[: index + 1]), *items[index + 1 :]] for index in first_indices]
    return script_ranked_outputs(
        *(json.dumps({"a": variant, "b": 1}) for variant in [*variants, [*dict.fromkeys(items)]])
    )


@pytest.mark.parametrize(
    ("items", "kinds"),
    [
        (["Ann", "Bo", "Cy"], []),
        (["Ann", "Ann Lee", "An"], []),
        (["Ann", "Bo", "Ann"], ["deduplicated"]),
        (["Ann", "Bo", "Ann", "Bo", "Cy", "Cy", "Di"], ["deduplicated"]),
        (["Ann", "Bo"] * 40, ["shortened"]),
    ],
)
@pytest.mark.parametrize("field", [NAMES, NAMES | {"items": {"enum": ["Ann", "An", "Ann Lee", "Bo", "Cy", "Di"]}}])
async def test_duplicates_are_dropped_without_replacement(field, items, kinds, mode):
    contract = compile_object(a=field, b={"type": "integer"})
    outcome = await run_guard(script_items(*items), contract, mode=mode)
    assert parse_outcome(outcome, contract) == {"a": [*dict.fromkeys(items)], "b": 1}
    assert outcome.interventions == [(kind, "/a") for kind in kinds]


async def test_top_level_array_is_deduplicated(mode):
    contract = grammars.compile(NAMES)
    assert parse_outcome(await run_guard(script_ranked_outputs('["a", "b", "a"]'), contract, mode=mode), contract) == [
        "a",
        "b",
    ]


async def test_duplicates_below_min_items_are_deferred_to_validation(mode):
    outcome = await run_guard(script_ranked_outputs('["a", "a"]'), grammars.compile(NAMES | {"minItems": 2}), mode=mode)
    assert (outcome.text, outcome.interventions) == ('["a", "a"]', [])


async def test_nested_array_without_unique_items_keeps_duplicates(mode):
    contract = grammars.compile(build_array_schema(build_array_schema(STRING), uniqueItems=True))
    assert parse_outcome(
        await run_guard(script_ranked_outputs('[["a", "a"], ["a"]]'), contract, mode=mode), contract
    ) == [
        ["a", "a"],
        ["a"],
    ]
