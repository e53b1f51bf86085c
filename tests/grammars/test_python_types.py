import json
import random
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Generic, Literal, TypeVar

import pytest
from pydantic import UUID4, BaseModel, Field, NaiveDatetime, StringConstraints, model_validator
from typing_extensions import TypedDict

import grammars
from examples.emotion import Emotion, EmotionAnalysis
from examples.product import ProductInfo
from tests.grammars.generators import generate_texts

T = TypeVar("T")


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    born: date = Field(alias="date of birth")


class Page(BaseModel, Generic[T]):
    rows: list[T] = Field(max_length=2)


class Tree(BaseModel):
    label: str = Field(description="What the\nnode is called")
    children: list["Tree"] = []


class Point(TypedDict):
    x: float
    y: float


@dataclass
class Segment:
    ends: tuple[Point, Point]


class Stay(BaseModel):
    first: int
    last: int

    @model_validator(mode="after")
    def check_order(self):
        if self.first > self.last:
            raise ValueError("first must not exceed last")
        return self


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Money = Annotated[Decimal, Field(max_digits=5, decimal_places=2)]
Code = Annotated[str, StringConstraints(pattern="^[a-z]{9}$")]


@pytest.mark.parametrize(
    "annotation",
    [
        ProductInfo,
        EmotionAnalysis,
        Page[Pet],
        Tree,
        Segment,
        Money,
        Decimal,
        UUID4,
        NaiveDatetime,
        set[Emotion],
        dict[int, bool],
        dict[Emotion, int],
        dict[Code, int],
        int | None,
    ],
    ids=str,
)
def test_generated_texts_validate_as_python_type(annotation):
    contract = grammars.compile(annotation)
    assert contract.deferred == ()
    failures = []
    for text in generate_texts(contract.gbnf, random.Random(1), 40):
        try:
            contract.validate(text)
        except grammars.Violation as violation:
            failures.append(str(violation))
    # A generated key can be duplicated, and Python has no year 0.
    assert [failure for failure in failures if "twice" not in failure and "year 0" not in failure] == []


def test_validate_returns_model_instance():
    output = '{"rows": [{"kind": "dog", "date of birth": "2020-02-29"}]}'
    contract = grammars.compile(Page[Pet])
    assert contract.admits(output)
    assert contract.validate(output).rows[0].born == date(2020, 2, 29)
    assert not contract.admits('{"rows": [{"kind": "dog", "lives": 1}]}')


@pytest.mark.parametrize("output", ['"12345678901234567890.12"', "12345678901234567890.12", "0.1"])
def test_decimal_preserves_precision(output):
    assert grammars.compile(Decimal).validate(output) == Decimal(output.strip('"'))


def test_model_validators_run_after_schema_validation():
    with pytest.raises(grammars.Violation, match="first must not exceed last") as exc_info:
        grammars.compile(list[Stay | int]).validate('[1, {"first": 2, "last": 1}]')
    assert {(problem.pointer, problem.keyword) for problem in exc_info.value.problems} == {("/1", "validator")}
    assert not exc_info.value.preventable


def test_validation_does_not_coerce_types():
    with pytest.raises(grammars.Violation):
        grammars.compile(Stay).validate('{"first": "1", "last": 2}')


def test_product_example_constraints_are_enforced():
    value = {"product_name": "保温杯", "short_intro": "Hot", "selling_points": ["a", "b", "c"], "price_range": "99-199"}
    value |= {"sales_rank": "高", "category": "Kitchen"}
    contract = grammars.compile(ProductInfo)
    assert contract.schema == ProductInfo.model_json_schema()
    assert contract.admits(json.dumps(value, ensure_ascii=False))
    for change in ({"selling_points": ["a", "b"]}, {"price_range": "99"}, {"sales_rank": "high"}):
        assert not contract.admits(json.dumps(value | change, ensure_ascii=False))


def test_outline_renders_types_limits_and_descriptions():
    assert grammars.compile(Page[Pet]).outline == (
        '{"rows": [{"kind": "cat", "lives": integer (1 to 9)} | '
        '{"kind": "dog", "date of birth": string (date as YYYY-MM-DD)}, ...] (at most 2 items)}'
    )
    assert grammars.compile(Tree).outline == (
        'Tree\nTree is {\n"label": string, // What the node is called\n"children"?: [Tree, ...]\n}'
    )


def test_outline_includes_every_constraint():
    outline = grammars.compile({"type": "integer", "exclusiveMinimum": 0, "not": {"const": 13}}).outline
    assert outline == 'integer (above 0, not: {"const": 13})'


def test_contracts_are_cached_by_content_and_key_order():
    schema = {"properties": {"a": {"const": 1}, "b": {}}}
    contract = grammars.compile(schema)
    assert grammars.compile(json.loads(json.dumps(schema))) is contract
    assert grammars.compile(Tree) is grammars.compile(Tree)
    other_contracts = [
        grammars.compile(schema, closed=False),
        grammars.compile({"properties": {"b": {}, "a": {"const": 1}}}),
        grammars.compile({"properties": {"a": {"const": True}, "b": {}}}),
    ]
    assert len({other.gbnf for other in [contract, *other_contracts]}) == 4
    schema["properties"].clear()
    assert list(contract.schema["properties"]) == ["a", "b"]
