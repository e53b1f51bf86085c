import random

import pytest

import grammars
from tests.grammars import engines
from tests.grammars.examples import EXAMPLES, INTEGER, make_array, make_object, make_string
from tests.grammars.generators import generate_texts

ORDER_SCHEMA = make_object(note=make_string(maxLength=5), counts=make_array(INTEGER, minItems=2))
ORDER = grammars.compile(ORDER_SCHEMA | {"title": "Order"})


@pytest.mark.parametrize(
    ("prefix", "completion"),
    [
        ("", '{"note":"","counts":[0,0]}'),
        ('{\n  "no', 'te":"","counts":[0,0]}'),
        ('{"note": "ab', '","counts":[0,0]}'),
        ('{"note": "ab\\', '"","counts":[0,0]}'),
        ('{"note": "", "counts": [-', "0,0]}"),
        ('{"note": "", "counts": [1, 2, 3', "]}"),
        ('{"note": "", "counts": [1, 2]}', ""),
    ],
)
def test_completion_is_shortest(prefix, completion):
    assert ORDER.completion(prefix) == completion


def test_completion_handles_large_quantifier_in_key_pattern():
    schema = {"type": "object", "patternProperties": {"^[a-z]{1,255}$": {"type": "null"}}, "minProperties": 1}
    contract = grammars.compile(schema)
    assert contract.admits(contract.completion(""))


def test_remainder_accounts_for_consumed_length():
    accepts_suffix = engines.compile_llguidance(ORDER.remainder('{"note": "a\\nc'))
    assert accepts_suffix('de", "counts": [1, 2]}')
    assert not accepts_suffix('def", "counts": [1, 2]}')
    assert engines.compile_llguidance(ORDER.remainder('{"note":"","counts":[0,0]}'))("")


@pytest.mark.parametrize("method", [ORDER.remainder, ORDER.completion])
def test_invalid_prefix_raises_violation(method):
    with pytest.raises(grammars.Violation, match="offset 9"):
        method('{"note": 1')


@pytest.mark.parametrize("name", EXAMPLES)
def test_any_prefix_can_be_completed(name):
    contract, rng = grammars.compile(EXAMPLES[name].schema), random.Random(0)
    for text in generate_texts(contract.gbnf, rng, 4, 40):
        offset = rng.randrange(len(text) + 1)
        completion = contract.completion(text[:offset])
        assert contract.admits(text[:offset] + completion)
        assert len(completion) <= len(text) - offset


def test_oversized_completion_raises_violation():
    schema = {"type": "string", "minLength": 1000}
    for _ in range(3):
        schema = {"type": "array", "items": schema, "minItems": 1000}
    with pytest.raises(grammars.Violation, match="over 100,000 characters"):
        grammars.compile(schema).completion("[")


def test_completer_results_are_independent_of_call_order():
    contract = grammars.compile(dict[str, list[bool]])
    completer = contract.completer()
    for prefix in ('{"a": [tr', '{"a": [true, f', '{"a"', '{"a": [true, ', '{"b": [f', "", '{"b": [false]}'):
        assert completer(prefix) == contract.completion(prefix)
        for _ in range(2):
            with pytest.raises(grammars.Violation):
                completer(prefix + "\0a")
