"""llama.cpp, xgrammar and llguidance accept the same texts for a given grammar."""

import json
import random

import pytest

import grammars
from tests.grammars import engines
from tests.grammars.examples import CALLS_GBNF, EXAMPLES, make_object
from tests.grammars.generators import generate_texts, mutate_text

SOURCE = 'Paid 12.50 to "Li\'s shop" 李记商店,\n\tpaid 3 to the shop \\ 12'
CONTRACT_FACTORIES = {
    "regex": lambda: grammars.regex(r"(\d+|é.)(-[^\W_]{1,3})*\n?"),
    "choice": lambda: grammars.choice(["a", "ab", "", '"\\', "\x01f", "是"]),
    "gbnf": lambda: grammars.gbnf(CALLS_GBNF),
    "grounded": lambda: grammars.compile(make_object(who={"type": "string", "x-verbatim": True})).grounded(SOURCE),
}


@pytest.fixture(scope="module")
def llama(gguf):
    return engines.LlamaCppEngine(gguf)


@pytest.fixture(params=["llguidance", "llama.cpp", pytest.param("xgrammar", marks=pytest.mark.torch)])
def engine(request):
    """A `(compile_grammar, can_tokenize)` pair for one grammar engine."""
    if request.param == "llama.cpp":
        llama = request.getfixturevalue("llama")
        return llama.compile_grammar, llama.can_tokenize
    return engines.compile_llguidance if request.param == "llguidance" else engines.compile_xgrammar, lambda text: True


def assert_engine_agrees(engine, contract, texts):
    compile_grammar, can_tokenize = engine
    rng = random.Random(0)
    derived = list(generate_texts(contract.gbnf, rng, 8, 60))
    accepts = compile_grammar(contract.gbnf)
    for text in filter(can_tokenize, [*texts, *derived, *(mutate_text(text, rng) for text in derived * 2)]):
        assert accepts(text) == contract.admits(text), text
    for text in filter(can_tokenize, derived[:2]):
        offset = rng.randrange(len(text) + 1)
        accepts_suffix = compile_grammar(contract.remainder(text[:offset]))
        for suffix in filter(can_tokenize, [text[offset:], mutate_text(text[offset:], rng)]):
            assert accepts_suffix(suffix) == contract.admits(text[:offset] + suffix), (text[:offset], suffix)


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize("name", EXAMPLES)
def test_engine_agrees_on_schema_grammars(engine, name, closed):
    schema, valid, invalid = EXAMPLES[name]
    texts = [json.dumps(value, ensure_ascii=False) for value in valid + invalid]
    assert_engine_agrees(engine, grammars.compile(schema, closed=closed), texts)


@pytest.mark.parametrize("name", CONTRACT_FACTORIES)
def test_engine_agrees_on_plain_text_and_grounded_grammars(engine, name):
    assert_engine_agrees(engine, CONTRACT_FACTORIES[name](), ["", "1..2", "f(if, 1.5..2)", "[a(]"])
