"""Random output under the relaxed grammar ends as valid JSON, a conflict or a token limit, and never raises."""

import random

import pytest

import grammars
from tests.decoding.guards.support import STRING, GuardMode, build_array_schema, compile_object, run_guard
from tests.engine.scripted import END_TOKEN, WORDS

pytestmark = pytest.mark.anyio

INPUT_TEXT = 'On 03/02/2026 Al paid CHF 12,480 for "nab" at C:\\tmp\\new, 7.5 m, -3, 海 00518 ab-12'
PIECES = [*WORDS, END_TOKEN, *(bytes([byte]) for byte in '""",,,}}]][{ \n:\\\\01257-./eabnutfCHF海'.encode())]
FIELDS = [
    STRING,
    {},
    {"type": "integer", "minimum": 1, "maximum": 9},
    {"type": ["number", "null"], "exclusiveMinimum": 0, "maximum": 1},
    {"type": "integer", "multipleOf": 997},
    {"enum": ["ab", "USD", 5, None, 'a"b']},
    {"enum": ["ab", "nab"]},
    {**STRING, "maxLength": 6},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 12},
    {**STRING, "pattern": r"^[ab]{2}-\d$"},
    {**STRING, "format": "date"},
    {**STRING, "x-verbatim": True},
    {"type": "boolean"},
    build_array_schema({"type": "integer"}, minItems=2, maxItems=3),
    build_array_schema({"enum": ["a", "b"]}, uniqueItems=True),
    {"type": "array", "prefixItems": [STRING, {"type": "number"}], "items": False},
    {"type": "object", "additionalProperties": {"type": "integer", "maximum": 5}},
    {"type": "object", "properties": {"a": STRING, "b": {"type": "integer"}}},
    {
        "anyOf": [
            compile_object(a={"enum": ["a", "b"]}, n=STRING).schema,
            compile_object(a={"enum": ["e", "f"]}, t={"const": 1}).schema,
        ]
    },
]


@pytest.mark.parametrize(
    "seed", [*range(20), 163, 223, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 100))]
)
async def test_random_output_is_valid_or_reported(seed):
    rng = random.Random(seed)
    fields = dict(zip("abn", rng.choices(FIELDS, k=rng.randint(1, 3)), strict=False))
    contract = (compile_object(**fields) if seed % 8 else grammars.compile(fields["a"])).grounded(INPUT_TEXT)
    options = rng.choice([{}, {"on_conflict": "force"}, {"on_limit": "close"}])

    def get_next_token_probabilities(prompt, output):
        step_rng = random.Random(bytes([seed % 256]) + output)
        probabilities = {piece: step_rng.random() ** 12 + 1e-6 for piece in PIECES}
        offset = INPUT_TEXT.encode().find(output[-2:]) if step_rng.random() < 0.8 else -1  # usually copy from the input
        return probabilities | (
            {INPUT_TEXT.encode()[offset + 2 : offset + 3] or END_TOKEN: 20.0} if offset >= 0 else {}
        )

    mode = GuardMode(resumes=seed % 3 == 0, stream=seed % 2 == 0)
    outcome = await run_guard(get_next_token_probabilities, contract, INPUT_TEXT, mode=mode, max_tokens=100, **options)
    if outcome.finish_event.finish_reason == "stop" and not outcome.finish_event.conflict:
        assert contract.admits(outcome.text)
    if options == {"on_conflict": "force"}:
        assert outcome.finish_event.conflict is None
