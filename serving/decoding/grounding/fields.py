"""Schema-derived properties of a number or date field: its unit, its sign, and whether it is extracted."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from grammars.errors import JsonPath
from grammars.schema.specs import VERBATIM
from grammars.schema.subschemas import Schemas, get_subschemas
from serving.decoding.grounding.affixes import find_unit_exponents
from serving.decoding.grounding.conventions import Conventions, parse_declarations
from serving.decoding.grounding.numbers import NumberFormat
from serving.decoding.grounding.text import split_words
from serving.decoding.values.trees import get_enum_values, get_schema_types, is_number

_SCALE_MAXIMUMS = (1, 3, 4, 5, 7, 10)  # of a rating or a probability
_GENERATED_DESCRIPTION = re.compile(
    r"^(?:rate|score|grade|count|estimate|guess|predict|calculate|compute|invent|generate|make up) "
    r"(?:the|this|that|an?|it|how|all|each|every|from|on)\b"
    r"|\b(?:your (?:own |best )?(?:rating|score|estimate|guess|confidence)|confidence|probability|likelihood|sentiment"
    r"|on a scale|calculated|computed|sum of|random|fictional|made[- ]up|invented)\b"
    r"|\b(?:[01]|-1)(?:\.0)? ?(?:\(\w+\) )?(?:-|to|and) ?(?:1|5|10|100)(?:\.0)?\b"
    r"|评分|打分|估计|估算|置信度|计算|随机|虚构"
)
_COUNT_DESCRIPTION = re.compile(r"\b(?:how many|number of|count of)\b|个数|条数|多少[个条]")
_EXTRACTED_DESCRIPTION = re.compile(
    r"\b(?:as (?:printed|stated|written|shown|given)|(?:printed|stated|shown) (?:in|on))\b"
)
_ABSOLUTE_DESCRIPTION = re.compile(
    r"\b(?:absolute|unsigned|(?:always|be|a) positive|^positive|without (?:a |the |its )?sign)|绝对值"
)
_MAX_UNIT_LENGTH = 20
# A field whose name has one of these words may hold the absolute value of a negative amount.
_DIRECTION_WORDS = frozenset(
    "discount discounts rebate deduction deductions debit debits debited withdrawal withdrawals loss losses refund "  # noqa: SIM905
    "refunded credit credited paid spent expense expenses outflow outgoing out savings decrease decline drop deficit "
    "coupon voucher rabatt skonto soll remise descuento desconto sconto korting 折扣 优惠 支出 退款 亏损".split()
)
_DIRECTION_KEY = re.compile("(?i)type|kind|direction|side|debit|credit")
_DIRECTION_VALUES = _DIRECTION_WORDS | {"dr", "purchase", "payment", "charge", "fee"}
_DATE_PART_WORDS = frozenset({"year", "month", "day", "jahr", "monat", "tag", "年", "月", "日", "年份", "月份"})
_GENERIC_WORDS = frozenset({"num", "number", "count", "value", "the", "and"})


@dataclass(frozen=True, slots=True)
class FieldSpec:
    label_words: frozenset[str]  # words of the key and title, matched against input labels
    conventions: Conventions
    number_format: NumberFormat
    string_format: str  # date, date-time, time, decimal, code (any other pattern), or empty
    is_decimal: bool  # a number or a string, as Pydantic writes a `Decimal`
    is_nullable: bool
    is_verbatim: bool
    is_generated: bool  # a rating, count, computed or synthetic value
    is_date_part: bool
    allows_imprecise_date: bool  # the description specifies a default for a missing day
    defaults: tuple[Any, ...]
    maximum: float | None

    def with_siblings(self, siblings: Mapping[str, Any]) -> "FieldSpec":
        """Return a copy with the unit (`million`) or direction (`debit`) that `siblings` specify."""
        exponents, sign = self.number_format.exponents, self.number_format.sign
        for key, value in siblings.items():
            if isinstance(value, str) and len(value) <= _MAX_UNIT_LENGTH and not any(map(str.isdigit, value)):
                exponents |= find_unit_exponents(value)
            if isinstance(value, str | bool) and not sign and _DIRECTION_KEY.search(key):
                is_direction = isinstance(value, bool) or not _DIRECTION_VALUES.isdisjoint(
                    split_words(value[:_MAX_UNIT_LENGTH])
                )
                sign = "directed" if is_direction else ""
        return replace(self, number_format=replace(self.number_format, exponents=exponents, sign=sign))


def build_field_spec(root_schema: Any, path: JsonPath) -> FieldSpec:
    """Build the `FieldSpec` at `path` of `root_schema`. A scalar item inherits its list's key and description."""
    schemas, named_path = get_subschemas(root_schema, path), path
    while named_path and isinstance(named_path[-1], int):
        named_path = named_path[:-1]
    described = schemas + (get_subschemas(root_schema, named_path) if named_path != path else [])
    description = " ".join(_get_strings(described, "description")).lower()
    name = " ".join([*map(str, named_path[-1:]), *_get_strings(described, "title")])
    name_words, types = split_words(name), get_schema_types(schemas)
    is_nullable, is_verbatim = "null" in types, any(schema.get(VERBATIM) is True for schema in schemas)
    minimum, maximum = (
        _get_bound(schemas, "minimum", "exclusiveMinimum"),
        _get_bound(schemas, "maximum", "exclusiveMaximum"),
    )

    is_scale = (
        minimum is not None
        and maximum is not None
        and ((maximum in _SCALE_MAXIMUMS and minimum in (0, 1, -maximum)) or (minimum, maximum) == (0, 100))
    )
    is_count = not is_nullable and "number" not in types and _COUNT_DESCRIPTION.search(description)
    is_generated = bool(is_scale or is_count or get_enum_values(schemas) or _GENERATED_DESCRIPTION.search(description))

    exponents = frozenset(find_unit_exponents(f"{name} {description}"))
    is_decimal = types - {"null"} == {"number", "string"}
    return FieldSpec(
        label_words=frozenset(word for word in name_words if len(word) > 2 or not word.isascii()) - _GENERIC_WORDS,
        conventions=parse_declarations(description),
        number_format=NumberFormat(
            exponents, _get_sign_policy(name_words, description, minimum), "integer" in types and "number" not in types
        ),
        string_format=_get_string_format(schemas, is_decimal),
        is_decimal=is_decimal,
        is_nullable=is_nullable,
        is_verbatim=is_verbatim,
        is_generated=is_generated and not is_verbatim and not _EXTRACTED_DESCRIPTION.search(description),
        is_date_part=not _DATE_PART_WORDS.isdisjoint(name_words),
        allows_imprecise_date=re.search(r"\b(?:first|last|1st) (?:day|of)\b", description) is not None,
        defaults=tuple(schema["default"] for schema in schemas if "default" in schema),
        maximum=maximum,
    )


def _get_strings(schemas: Schemas, keyword: str) -> list[str]:
    return [text for schema in schemas if isinstance(text := schema.get(keyword), str)]


def _get_bound(schemas: Schemas, *keywords: str) -> float | None:
    return next((schema[key] for schema in schemas for key in keywords if is_number(schema.get(key))), None)


def _get_sign_policy(
    name_words: list[str], description: str, minimum: float | None
) -> Literal["", "absolute", "directed", "signed"]:
    if re.search(r"(?<!non-)(?<!never )(?<!not )\bnegativ|\bsigned\b|负", description):
        return "signed"
    is_directed = not _DIRECTION_WORDS.isdisjoint(name_words)
    if _ABSOLUTE_DESCRIPTION.search(description) or (is_directed and minimum == 0):
        return "absolute"
    return "directed" if is_directed else ""


def _get_string_format(schemas: Schemas, is_decimal: bool) -> str:
    if formats := {"date", "date-time", "time"}.intersection(_get_strings(schemas, "format")):
        return min(formats)
    has_point = any(r"\." in pattern for pattern in _get_strings(schemas, "pattern"))
    return "decimal" if is_decimal or has_point else "code" if _get_strings(schemas, "pattern") else ""
