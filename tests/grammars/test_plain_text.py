import random

import pytest

import grammars
from grammars.gbnf_parser.parser import parse_gbnf
from grammars.rules.prefixes import PrefixCompleter
from tests.grammars import engines
from tests.grammars.examples import CALLS_GBNF
from tests.grammars.generators import generate_texts, mutate_text


def test_regex_requires_full_match():
    contract = grammars.regex(r'\d{2}|"a+')
    assert contract.schema is None
    assert [contract.admits(text) for text in ("12", '"aa', "123", 'x"a', "")] == [True, True, False, False, False]
    assert contract.validate("12") == "12"
    with pytest.raises(grammars.Violation):
        contract.validate("123")


def test_backreference_is_deferred():
    contract = grammars.regex(r"(\w)\1")
    assert contract.deferred == (("", "pattern"),)
    assert contract.validate("aa") == "aa"
    with pytest.raises(grammars.Violation) as exc_info:
        contract.validate("ab")
    assert not exc_info.value.preventable


def test_choices_are_literal():
    contract = grammars.choice(["a.c", "a", "是\n"])
    assert [contract.admits(text) for text in ("a.c", "a", "是\n", "abc", "a.")] == [True, True, True, False, False]


def test_gbnf_is_not_lexed_greedily():
    contract = grammars.gbnf(CALLS_GBNF)
    assert all(map(contract.admits, ["1..2", "1.5..2", "if(iffy, [(])", "é\n"]))
    assert not any(map(contract.admits, ["1...2", "f()", "[]]"]))


def generate_gbnf(rng):
    def generate_item():
        atom = rng.choice(['"a"', '"ab"', '"b"', "[ab]", "x", "y", '("ba" | "a" "c")'])
        return atom + rng.choice(["", "", "*", "+", "?"])

    def generate_rule(*extra):
        return " | ".join([*extra, *(" ".join(generate_item() for _ in range(rng.randint(1, 3))) for _ in range(2))])

    return f'root ::= {generate_rule()}\nx ::= "a" | "c" ({generate_rule()})\ny ::= "b"+ "a"? | "aab"'


def test_llguidance_preserves_language_of_random_grammars():
    rng = random.Random(0)
    for _ in range(60):
        source = generate_gbnf(rng)
        contract, reference = grammars.gbnf(source), PrefixCompleter(parse_gbnf(source)).create_completer()
        accepts_gbnf = engines.compile_llguidance(contract.gbnf)
        for derivation in generate_texts(source, rng, 8, 6):
            for text in (derivation, mutate_text(derivation, rng)):
                try:
                    expected = reference(text) == ""
                except grammars.Violation:
                    expected = False
                assert contract.admits(text) == accepts_gbnf(text) == expected, (source, text)


@pytest.mark.parametrize(
    ("factory", "source", "message"),
    [
        (grammars.regex, "a)(b", "regex"),
        (grammars.regex, "a^b", "no text"),
        (grammars.choice, [], "one or more"),
        (grammars.choice, "ab", "list"),
        (grammars.gbnf, "", "root is not defined"),
        (grammars.gbnf, "root ::= a", "a is not defined"),
        (grammars.gbnf, 'root ::= "a"\nb ::= ("c"', r"line 2: expected '\)'"),
        (grammars.gbnf, 'root ::= "a', "unexpected"),
        (grammars.gbnf, r'root ::= "\q"', "not a character"),
        (grammars.gbnf, 'root ::= "b"? root "a" | "a"', "left-recursive"),
        (grammars.gbnf, 'root ::= ("a"?)*', "can be empty"),
        (grammars.gbnf, 'root ::= "a" root', "no text"),
        (grammars.gbnf, "root ::= " + "(" * 5000, "nesting depth exceeds the recursion limit"),
        (grammars.gbnf, "root ::= r0\nr2000 ::= .\n" + "".join(f"r{n} ::= . r{n + 1}\n" for n in range(2000)), "deep"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:30]),
)
def test_invalid_definition_raises_schema_error(factory, source, message):
    with pytest.raises(grammars.SchemaError, match=message):
        factory(source)
