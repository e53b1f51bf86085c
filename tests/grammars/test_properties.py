"""Property tests on seeded random schemas, with the validator as the oracle."""

import json
import os
import random
from pathlib import Path

import jsonschema_rs
import pytest

import grammars
from benchmarks import schemas as benchmark
from grammars.schema import specs
from tests.grammars.examples import EXAMPLES
from tests.grammars.generators import generate_schema, generate_texts, generate_value

# The corpora are third-party data and are not in this repository.
CORPORA = Path(os.environ.get("STRICTSERVE_CORPORA", Path(__file__).parents[3] / "shared"))
SUITE_BASELINE = 309  # groups of the official suite that the grammar alone passes; raise it when the score rises


def assert_only_deferred_keywords_fail(contract, text):
    try:
        contract.validate(text)
    except grammars.Violation as violation:
        assert not violation.preventable, (contract.schema, text)
        assert contract.deferred or "appears twice" in str(violation), (contract.schema, text)


def is_valid(contract, text):
    try:
        contract.validate(text)
    except grammars.Violation:
        return False
    return True


@pytest.mark.parametrize("name", EXAMPLES)
def test_random_derivations_validate(name):
    contract = grammars.compile(EXAMPLES[name].schema)
    for text in generate_texts(contract.gbnf, random.Random(name), 20):
        assert contract.admits(text)
        assert_only_deferred_keywords_fail(contract, text)


@pytest.mark.parametrize("seed", range(4))
def test_random_schema_grammars_are_sound_and_complete(seed):
    rng = random.Random(seed)
    for _ in range(80):
        schema = generate_schema(rng, 2)
        values = [generate_value(rng) for _ in range(60)]
        valid = list(filter(jsonschema_rs.validator_for(schema).is_valid, values))
        try:
            contract = grammars.compile(schema, closed=False)
        except grammars.SchemaError:
            assert not valid, schema
            continue
        for value in valid:
            assert contract.admits(json.dumps(value)), (schema, value)
        accepted = filter(contract.admits, map(json.dumps, values))
        for text in [*accepted, *generate_texts(contract.gbnf, rng, 5, 40)]:
            assert_only_deferred_keywords_fail(contract, text)


def generate_pattern(rng, depth=3):
    if not depth:
        return rng.choice(["a", "b", "ab", "[ab]", "[^a]", ".", r"\w", r"\W", '"', "^", "$", r"\b", r"\B", "中", r"\<"])
    left, right = generate_pattern(rng, depth - 1), generate_pattern(rng, rng.randrange(depth))
    count = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}"])
    lookahead = f"(?{rng.choice('=!')}{left}){right}"
    return rng.choice(
        [left + right, left + right, f"({left}|{right})", f"({left}){count}", f"{left}|{right}", lookahead]
    )


def test_random_patterns_agree_with_the_validator():
    rng = random.Random(0)
    for _ in range(250):
        schema = {"pattern": generate_pattern(rng)} | rng.choice([{}, {}, {"maxLength": 3}, {"minLength": 2}])
        contract = grammars.compile(schema)
        assert contract.deferred == ()
        for _ in range(40):
            text = "".join(rng.choices('aab"\n中<', k=rng.randrange(6)))
            text = json.dumps(text, ensure_ascii=False)
            assert contract.admits(text) == is_valid(contract, text), (schema, text)


ARBITRARY_VALUES = [None, True, 0, -1, 1.5, 2.0, 1e300, 2**32, "", "a", "(", "#", "#/enum/0", "#a", "array"]
ARBITRARY_VALUES += [[], ["a", "a"], [1], {}, *(draft.uri for draft in specs.Spec)]
KEYWORDS = sorted(specs.ANY_CONSTRAINT | specs.ANNOTATIONS | specs.DEFINITIONS)
SYNTAX = [*'ab-^$.*+?|()[],\\01中"', "(?:", "(?=", "(?!", "[^", "{2}", "{1,3}", "&&", *(f"\\{c}" for c in "dwsSb<>/-")]


def generate_malformed_schema(rng, depth=2):
    schema = generate_schema(rng, 1)
    value = generate_malformed_schema(rng, depth - 1) if depth and rng.random() < 0.4 else rng.choice(ARBITRARY_VALUES)
    if isinstance(schema, bool) or not schema:
        return value
    return schema | {rng.choice(KEYWORDS): rng.choice([value, value, [value], {"a": value}])}


def generate_malformed_pattern(rng):
    return {"type": "string", "pattern": "".join(rng.choices(SYNTAX, k=rng.randint(1, 6)))}


@pytest.mark.parametrize("generate", [generate_malformed_schema, generate_malformed_pattern])
def test_malformed_schema_is_rejected_or_compiles_to_valid_grammar(generate):
    rng, compiled = random.Random(0), 0
    for _ in range(600):
        try:
            contract = grammars.compile(generate(rng))
        except grammars.SchemaError:
            continue
        compiled += 1
        assert contract.outline
        assert not contract.byte_matcher().is_error(), contract.schema
        if "e+300" not in contract.outline and str(2**32) not in contract.outline:  # too long to generate
            for text in generate_texts(contract.gbnf, rng, 2, 40):
                assert_only_deferred_keywords_fail(contract, text)
    assert compiled > 100


def run_corpus(corpus):
    if not (path := CORPORA / corpus).exists():
        pytest.skip(f"set STRICTSERVE_CORPORA to the directory that contains {corpus}")
    return [(case, benchmark.run_case("strictserve", case)) for case in benchmark.read_corpus(path)]


def test_official_suite_score_meets_baseline():
    scored = run_corpus("schemas/draft2020-12.jsonl")
    assert sum(benchmark.classify_result(result) == "pass" for _, result in scored) >= SUITE_BASELINE
    assert not [case["id"] for case, result in scored if result.refused and case["valid"]]
    assert not [case["id"] for case, result in scored if result.undeclared]
    # The suite treats formats as annotations, whereas the validator asserts them.
    assert not [case["id"] for case, result in scored if result.misjudged and not case["id"].startswith("format-")]


def test_bug_report_schemas_from_other_servers_pass():
    for case, result in run_corpus("cases/schemas.jsonl"):
        assert not (result.refused or result.valid_rejected or result.undeclared or result.misjudged), case["id"]
        closed = grammars.compile(case["schema"])
        assert all(closed.admits(json.dumps(value, ensure_ascii=False)) for value in case["valid"]), case["id"]
