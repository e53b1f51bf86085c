"""Malformed schemas, patterns and grammars get a 400, never a 500. `tests/grammars` fuzzes the well-formed ones."""

# ruff: noqa: SIM905

import os
import random

import pytest

from tests.api.support import build_chat_body

SEED = int(os.environ.get("STRICTSERVE_FUZZ_SEED", "0"))
EXAMPLES = int(os.environ.get("STRICTSERVE_FUZZ_EXAMPLES", "300"))

PATTERN_FRAGMENTS = [
    *"ab中🧭\0\n.^$|*+?()[]{}-,\\",
    *r"(?: (?= (?! (?<= (?<n> (?i) (?P<n> \k<n> \1 \b \B \d \W \s \p{L} \P{Han} \p{ \u{110000} \ud800 \x \cA".split(),
    *"[^ [a-z] [z-a] [[:alpha:]] [] [^] && {2} {0} {2,1} {,3} {1,} {99999} *? ++".split(),
]
GBNF_FRAGMENTS = [
    *'()|*+?"[]^-\\#\n. ',
    *r'root a "x" "" [a-z] [^"] {2} {2,1} {0,} \x4 \u4e2d ::= "\U00110000"'.split(),
]
ATOMS = [None, True, False, 0, -1, 1, 2, 0.5, 1e-300, 1e308, 2**64, "", "#", "#/$defs/a", "#/properties/a", "a", "date"]
TYPES = ["string", "number", "integer", "object", "array", "null", "boolean"]
NUMERIC = "minimum maximum exclusiveMinimum multipleOf minLength maxLength minItems maxItems minContains maxProperties"
APPLICATORS = (
    "items not if then else contains propertyNames additionalProperties unevaluatedItems unevaluatedProperties"
)


def generate_pattern(rng):
    return "".join(rng.choices(PATTERN_FRAGMENTS, k=rng.randint(1, 6)))


def generate_grammar(rng):
    return f'root ::= {" ".join(rng.choices(GBNF_FRAGMENTS, k=rng.randint(1, 5)))}\na ::= "y" root?'


def generate_schema(rng, depth=3):
    """Generate a schema of random keywords, whose values usually have the correct type."""
    if not depth or rng.random() < 0.05:
        return rng.choice([True, {}, {"type": rng.choice(TYPES)}, rng.choice(ATOMS)])
    generators = {
        "type": lambda: rng.choice(TYPES),
        NUMERIC: lambda: rng.choice(ATOMS[3:11]),
        APPLICATORS: lambda: generate_schema(rng, depth - 1),
        "allOf anyOf oneOf prefixItems": lambda: [generate_schema(rng, depth - 1) for _ in range(rng.randrange(4))],
        "properties $defs dependentSchemas": lambda: {"a": generate_schema(rng, depth - 1)},
        "patternProperties": lambda: {generate_pattern(rng): generate_schema(rng, depth - 1)},
        "pattern": lambda: generate_pattern(rng),
        "enum required": lambda: rng.choices(ATOMS, k=rng.randrange(3)),
        "$ref $dynamicRef $id $anchor $schema const format uniqueItems x-verbatim": lambda: rng.choice(ATOMS),
    }
    return {rng.choice(keywords.split()): generators[keywords]() for keywords in rng.choices(list(generators), k=3)}


@pytest.mark.parametrize(
    ("field", "generate_source"),
    [("guided_json", generate_schema), ("guided_regex", generate_pattern), ("guided_grammar", generate_grammar)],
)
@pytest.mark.slow
def test_malformed_constraint_never_causes_500(http, field, generate_source):
    rng, statuses = random.Random(SEED), set()
    for _ in range(EXAMPLES):
        source = generate_source(rng)
        # This `tool_choice` is rejected only after the format has compiled, so no backend is called.
        response = http.post("/v1/chat/completions", json=build_chat_body(tool_choice="required") | {field: source})
        assert response.status_code == 400, source
        statuses.add((response.json()["error"]["code"], response.json()["error"]["param"] == "tools"))
    assert statuses >= {("invalid_request", True), ("unsupported_schema", False)}
