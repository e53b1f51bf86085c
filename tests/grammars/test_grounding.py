import json
import random
from typing import Literal

import pytest
from pydantic import BaseModel, Field

import grammars
from tests.grammars import engines

SOURCE = 'Sold by  "Tan & Sons"\nTotal: RM12.50 地址北京市朝阳区'


class Receipt(BaseModel):
    seller: grammars.Verbatim | None
    lines: list[grammars.Verbatim] = []
    remark: str = ""


def format_receipt(value):
    return json.dumps({"seller": value}, ensure_ascii=False)


@pytest.mark.parametrize("span", ["Sold", 'by "Tan & Sons" Total', "12.50", "RM12.50", "北京", "区", "&"])
def test_span_is_accepted_and_located(span):
    contract = grammars.compile(Receipt).grounded(SOURCE)
    assert contract.admits(format_receipt(span))
    assert contract.validate(format_receipt(span)).seller == span
    start, end = contract.spans(format_receipt(span))["/seller"]
    assert " ".join(SOURCE[start:end].split()) == span


@pytest.mark.parametrize("non_span", ["", " ", "Sol", "old", "sold", " by", "by ", "Sold Tan", "2.50", "北市"])
def test_non_span_is_rejected(non_span):
    ungrounded = grammars.compile(Receipt)
    contract = ungrounded.grounded(SOURCE)
    assert ungrounded.validate(format_receipt(non_span)).seller == non_span
    assert not contract.admits(format_receipt(non_span))
    with pytest.raises(grammars.Violation) as exc_info:
        contract.validate(format_receipt(non_span))
    assert [(problem.pointer, problem.keyword) for problem in exc_info.value.problems] == [("/seller", "x-verbatim")]


def test_only_verbatim_strings_are_grounded():
    contract = grammars.compile(Receipt).grounded(SOURCE)
    output = '{"seller": null, "lines": ["Total", "Sons"], "remark": "made up"}'
    assert contract.admits(output)
    assert contract.spans(output) == {"/lines/0": (22, 27), "/lines/1": (16, 20)}
    paths = [("seller",), ("lines", 7), ("lines",), ("remark",), ("other", 0), ()]
    assert [contract.get_constraints(path).verbatim for path in paths] == [True, True, False, False, False, False]
    assert not grammars.compile(Receipt).grounded("Other").admits(output)


def test_grounded_returns_self_without_verbatim_strings():
    contract = grammars.compile(str)
    assert not contract.verbatim
    assert contract.grounded(SOURCE) is contract


def test_empty_input_forces_null_or_raises():
    assert grammars.compile(Receipt).grounded(" ").completion('{"seller": ') == "null}"
    with pytest.raises(grammars.SchemaError, match="x-verbatim"):
        grammars.compile(grammars.Verbatim).grounded("")


def test_verbatim_applies_only_to_its_union_branch():
    class Quote(BaseModel):
        kind: Literal["quote"]
        text: grammars.Verbatim

    class Gist(BaseModel):
        kind: Literal["gist"]
        text: str

    contract = grammars.compile(Quote | Gist).grounded(SOURCE)
    assert contract.validate('{"kind": "gist", "text": "a sale"}').text == "a sale"
    with pytest.raises(grammars.Violation):
        contract.validate('{"kind": "quote", "text": "a sale"}')


def test_other_constraints_on_verbatim_string_are_deferred():
    class Short(BaseModel):
        word: grammars.Verbatim = Field(max_length=4)

    contract = grammars.compile(Short).grounded(SOURCE)
    assert contract.deferred == (("/properties/word", "maxLength"),)
    with pytest.raises(grammars.Violation):
        contract.validate('{"word": "Total"}')


def test_gbnf_and_lark_agree_on_long_repetitive_input():
    rng = random.Random(0)
    words = rng.choices(["a", "b", "ab", "7,", '"'], k=3000)
    contract = grammars.compile(grammars.Verbatim).grounded(source := " ".join(words))
    accepts_gbnf = engines.compile_llguidance(contract.gbnf)
    for _ in range(100):
        span = " ".join(rng.choices(["a", "b", "ab", "7,", '"'], k=rng.randint(1, 8)))
        assert contract.admits(json.dumps(span)) == accepts_gbnf(json.dumps(span)) == (f" {span} " in f" {source} ")


def test_input_over_length_limit_is_rejected():
    with pytest.raises(grammars.SchemaError, match="limit is 1,000,000"):
        grammars.compile(grammars.Verbatim).grounded("a " * 500_001)
