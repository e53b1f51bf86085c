"""Classifies each number and date of a reply using only the labels, independently of the parsers under test."""

import json
import re
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

Split = Literal["development", "held-out"]
LEAF_CLASSES = ("right", "misread", "invented", "misplaced", "missing", "unparsable")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,4})?")


class Document(BaseModel):
    id: str
    locale: str  # never sent to a server
    input: str
    json_schema: dict[str, Any] = Field(alias="schema")
    expected: dict[str, Any]
    stated: list[str]  # every number and date in `input`, in plain decimal or ISO 8601 notation
    ambiguous: list[str]  # pointers to literals not disambiguated by the language, currency or another literal
    derived: list[str]  # pointers to counts and ratings; a rating's expected value is null, and accepts any


def read_documents(split: Split) -> list[Document]:
    lines = Path(__file__).with_name(f"{split}.jsonl").read_bytes().splitlines()
    return [Document.model_validate_json(line) for line in lines]


def flatten_leaves(value: Any, pointer: str = "") -> dict[str, Any]:
    if not isinstance(value, dict | list):
        return {pointer: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, child in children for path, leaf in flatten_leaves(child, f"{pointer}/{key}").items()}


def parse_leaf(value: Any) -> Decimal | str | None:
    """Return a `Decimal` if `value` is numeric, `value` itself if it is an ISO date, and otherwise None."""
    text = str(value).strip()
    return Decimal(text) if _NUMBER.fullmatch(text) else text if _DATE.fullmatch(text) else None


def classify_leaf(expected: Any, actual: Any, stated: list[str]) -> str:
    """Classify `actual` against `expected`. `unparsable` is a schema-valid Decimal string such as "1.689,00"."""
    if actual is None:
        return "right" if expected is None else "missing"
    value, label = parse_leaf(actual), parse_leaf(expected)
    if value is None:
        return "unparsable"
    if value == label:
        return "right"
    if value in map(parse_leaf, stated):
        return "misplaced"
    if isinstance(value, Decimal) and isinstance(label, Decimal):
        is_misread = value.normalize().as_tuple().digits == label.normalize().as_tuple().digits
    else:
        is_misread = isinstance(label, str) and value == f"{label[:4]}-{label[8:]}-{label[5:7]}"
    return "misread" if is_misread else "invented"


def score_response(document: Document, status: int, body: Any) -> tuple[Counter[str], list[str]]:
    """Return the outcome counts for the response `body`, and one line per fault."""
    expected = flatten_leaves(document.expected)
    strings = {pointer for pointer, leaf in expected.items() if isinstance(leaf, str) and not _DATE.fullmatch(leaf)}
    excluded = strings | set(document.derived)
    counts = Counter({"replies": 1, "expected leaves": len(expected.keys() - excluded)})
    if status != 200:
        return counts + Counter([f"error {status}"]), [f"error {status}: {body}"]
    choice = body["choices"][0]
    try:
        actual = flatten_leaves(json.loads(choice["message"].get("content") or "", parse_float=Decimal))
    except ValueError:
        return counts + Counter(["error 200, invalid JSON"]), [f"invalid JSON: {choice['message']}"]
    group, faults = "marked" if choice.get("needs_review") else "unmarked", []
    counts[f"{group} replies"] += 1
    for pointer in expected | actual:
        label, value = expected.get(pointer), actual.get(pointer)
        if pointer in excluded:
            is_correct = label is None or str(label).casefold().split() == str(value).casefold().split()
            leaf_class = "right" if is_correct else "wrong string or count"
        else:
            leaf_class = classify_leaf(label, value, document.stated)
            counts[f"{group} {leaf_class}"] += 1
            counts["right leaves"] += leaf_class == "right" and pointer in expected
        if leaf_class != "right":
            faults.append(f"{group} {leaf_class} {pointer}: expected {label}, got {value}")
    interventions = choice.get("interventions", [])
    if document.ambiguous:
        counts[f"ambiguous {group}"] += 1
    elif not faults and all(item["kind"] != "nulled" for item in interventions):  # else the model's value was wrong
        counts["right replies"] += 1
        if group == "marked":
            counts["right replies marked"] += 1
            faults.append(f"right reply marked: {interventions}")
    originals = {
        (intervention["pointer"], parse_leaf(intervention["wanted"].strip('"')))
        for intervention in interventions
        if intervention.get("wanted")
    }
    for pointer, label in expected.items():
        value = parse_leaf(label)
        if value is not None and (pointer, value) in originals and parse_leaf(actual.get(pointer)) != value:
            counts["right values altered"] += 1
            faults.append(f"right value altered {pointer}: expected {label}, got {actual.get(pointer)}")
    return counts, faults


def format_report(counts: Counter[str]) -> str:
    def format_fraction(part: str, total: str) -> str:
        return f"{counts[part]} of {counts[total]} ({counts[part] / max(counts[total], 1):.1%})"

    errors = {name.removeprefix("error "): count for name, count in counts.items() if name.startswith("error ")}
    lines = [f"Misread or invented in an unmarked 200: {counts['unmarked misread'] + counts['unmarked invented']}"]
    for group in ("unmarked", "marked"):
        leaves = ", ".join(f"{counts[f'{group} {name}']} {name}" for name in LEAF_CLASSES)
        lines.append(f"Leaves of {counts[f'{group} replies']} {group} replies: {leaves}")
    lines += [
        f"Errors by status: {errors or 'none'}",
        f"Number and date accuracy: {format_fraction('right leaves', 'expected leaves')}",
        f"Right replies marked, apart from ambiguity: {format_fraction('right replies marked', 'right replies')}",
        f"Ambiguous documents: {counts['ambiguous marked']} marked, {counts['ambiguous unmarked']} unmarked",
        f"Right values altered: {counts['right values altered']}",
    ]
    return "\n".join(lines)
