"""Chunk boundaries, partial schemas and merging, with no model."""

import json
import random
import re
from datetime import date
from itertools import pairwise
from typing import Literal

import pytest
from pydantic import BaseModel, Field

import grammars
from serving.decoding.grounding.index import InputIndex
from serving.pipeline.chunking.chunks import Chunk, Chunker
from serving.pipeline.chunking.layout import SchemaHints
from serving.pipeline.chunking.merging import MergedValue, MergeInput
from serving.pipeline.chunking.partial_schema import build_partial_schema


def split_text(text, size):
    return [chunk.span for chunk in Chunker(text, SchemaHints()).split_span((0, len(text)), size)]


@pytest.mark.parametrize("seed", range(20))
def test_chunks_cover_input_within_size_limit(seed):
    rng = random.Random(seed)
    pieces = rng.sample(["word ", "Stop. ", "\n", "\n\n", "很好。", "x" * 300, " " * 50, "\f"], 3)
    text, size = "".join(rng.choices(pieces, k=2000)), rng.randint(200, 900)
    chunks = split_text(text, size)
    assert (chunks[0][0], chunks[-1][1]) == (0, len(text))
    assert all(stop - start <= size for start, stop in chunks)
    assert all(a < c <= b < d for (a, b), (c, d) in pairwise(chunks))


def test_boundaries_are_between_sentences_and_not_after_titles():
    text = "It was signed by Dr. J. Okafor in Leeds. " * 100
    for start, stop in split_text(text, 500):
        assert re.fullmatch(r"(It was .*? Leeds\. )+", text[start:stop])


@pytest.mark.parametrize(
    ("first_line", "row", "is_header"),
    [
        ("Name | Hours\n", "Ann | 12\n", True),
        ("Region | 2025 | 2026\n", "North | 12 | 14\n", True),
        ("| Name | City |\n|---|---|\n", "| Ann | Leeds |\n", True),
        ("Date  Payee  Amount\n", "1 Jan 2026  Tram  2.80\n", True),
        ("Bob | 7\n", "Ann | 12\n", False),
        ("Bob | n/a\n", "Ann | 12\n", False),
        ("Bob | York\n", "Ann | Leeds\n", False),
    ],
)
def test_only_header_is_repeated_across_chunks(first_line, row, is_header):
    text = first_line + row * 60
    _, *chunks = Chunker(text, SchemaHints()).split_span((0, len(text)), 200)
    assert {text[slice(*chunk.header)] for chunk in chunks} == {first_line * is_header}
    assert all(text[chunk.start : chunk.stop].replace(row, "") == "" for chunk in chunks)


def merge_texts(schema, texts, values):
    offsets = [len("".join(texts[:count])) for count in range(len(texts) + 1)]
    chunks = [Chunk(*span) for span in pairwise(offsets)]
    return MergedValue(MergeInput(InputIndex("".join(texts)), schema, chunks, values))


def merge_values(schema, *values):
    return merge_texts(schema, ["."] * len(values), values)


def merge_overlapping_chunks(prefix, overlap, suffix, values, overlap_values):
    text = prefix + overlap + suffix
    chunks = [Chunk(0, len(prefix + overlap)), Chunk(len(prefix), len(text))]
    return MergedValue(MergeInput(InputIndex(text), {}, chunks, values, overlap_values=overlap_values))


def test_only_unique_items_deduplicates():
    assert merge_values({}, ["Ann"], [], ["Ann", "ann"]).value == ["Ann", "Ann", "ann"]
    names = merge_values({"uniqueItems": True}, ["Ann", "Bob"], [], ["ann", "Ann"])
    assert (names.value, names.map_pointer(2, "/1"), names.map_pointer(2, "/0")) == (["Ann", "Bob", "ann"], "/0", "/2")
    assert merge_values({"uniqueItems": True}, [{"a": 1}], [{"a": 1.0}, {"a": True}]).value == [{"a": 1}, {"a": True}]


def test_conflicting_items_at_one_offset_merge_with_disagreement():
    values = [[{"name": "Ann", "fee": 21}], [{"name": "Ann", "fee": 12}]]
    result = merge_overlapping_chunks("Hello. ", "Ann paid 12. ", "Goodbye.", values, {})
    assert (result.value, list(result.disagreements)) == (values[1], ["/0"])


def test_number_word_counts_as_overlap_occurrence():
    result = merge_overlapping_chunks("Paid 12. ", "Paid twelve. ", "Paid 12.", [[12, 12], [12, 12]], {1: [12]})
    assert result.value == [12, 12, 12]


def test_truncated_item_is_replaced_without_disagreement():
    values = [[{"name": "Ann", "fee": None}], [{"name": "Ann", "fee": 12}]]
    result = merge_overlapping_chunks("Hello. ", "Ann came. ", "She paid 12.", values, {})
    assert (result.value, result.disagreements) == (values[1], {})


@pytest.mark.parametrize(
    ("overlap_values", "item_count", "is_marked"),
    [({}, 2, True), ({1: []}, 2, False), ({1: ["tea"]}, 1, False), ({1: ["tea"] * 3}, 2, True)],
)
def test_unresolved_overlap_is_reported_as_ambiguous(overlap_values, item_count, is_marked):
    result = merge_overlapping_chunks("A tea. ", "B tea. ", "C tea.", [["tea"], ["tea"]], overlap_values)
    assert (len(result.value), bool(result.interventions)) == (item_count, is_marked)


@pytest.mark.parametrize(
    "label", ["Total", "Grand total: EUR", "Gesamtbetrag", "合计：", "Total\n", "Total (incl. 19% VAT)"]
)
def test_labelled_total_takes_precedence(label):
    texts = ["Taxi 42.00\n", "Subtotal 42.00\n", "Sub-total 42.00\n", f"{label} 1020.00\n"]
    result = merge_texts({}, texts, [{"total": 42}] * 3 + [{"total": 1020}])
    assert (result.value, list(result.disagreements)) == ({"total": 1020}, ["/total"])


def test_items_exceeding_max_items_are_reported():
    result = merge_values({"maxItems": 2}, [1], [2, 3])
    assert (result.value, [*map(str, result.interventions)]) == (
        [1, 2],
        ["the value: shortened (the model wanted '[3]')"],
    )


def test_majority_value_is_kept_and_others_are_reported():
    result = merge_values({}, {"a": 1, "b": "X"}, {"a": 2, "b": None}, {"a": 2, "b": "x"}, {"a": None, "b": ""})
    assert result.value == {"a": 2, "b": "X"}
    [(pointer, candidates)] = result.disagreements.items()
    assert (pointer, [(candidate.value, len(candidate.parts)) for candidate in candidates]) == ("/a", [(2, 2), (1, 1)])


class Party(BaseModel):
    name: str
    kind: Literal["firm", "person"]


class Deal(BaseModel):
    buyer: Party
    agent: Party | None
    signed: date = Field(description="When it was signed")
    witnesses: list[Party] = Field(min_length=1)
    note: str = ""
    earlier: "Deal | None" = None


def test_empty_chunk_merges_into_valid_value():
    full_contract = grammars.compile(Deal)
    partial = grammars.compile(build_partial_schema(full_contract.schema))
    null_party, named_party = {"name": None, "kind": None}, {"name": "Ann", "kind": "person"}
    empty_chunk_value = {"buyer": null_party, "agent": null_party, "signed": None, "witnesses": [], "note": None}
    values = [
        empty_chunk_value,
        empty_chunk_value | {"buyer": named_party | {"kind": None}, "witnesses": [named_party]},
    ]
    values += [empty_chunk_value | {"buyer": named_party | {"name": None}, "signed": "2026-01-14", "agent": None}]
    for value in values:
        partial.validate(json.dumps(value))
    with pytest.raises(grammars.Violation):
        partial.validate(json.dumps(empty_chunk_value | {"witnesses": [null_party]}))
    assert "When it was signed" in partial.outline
    validated_value = full_contract.validate(json.dumps(merge_values(full_contract.schema, *values).value))
    assert validated_value == Deal(buyer=named_party, agent=None, signed="2026-01-14", witnesses=[named_party])


def test_nullable_root_is_null_if_all_chunks_are_empty():
    schema = grammars.compile(Party | None).schema
    assert merge_values(schema, {"name": None, "kind": None}, {"name": None, "kind": None}).value is None


def test_each_definition_is_relaxed_once():
    def build_definition(number):
        return {"type": "object", "properties": {key: {"$ref": f"#/$defs/{number + 1}"} for key in "ab"}}

    schema = build_definition(-1) | {
        "$defs": {str(number): build_definition(number) for number in range(40)} | {"40": {"type": "string"}}
    }
    assert len(json.dumps(build_partial_schema(schema))) < 3 * len(json.dumps(schema))


def test_grounded_value_is_preferred_to_ungrounded():
    chunks = ["Invoice from Alder. ", "Terms apply. ", "Total: GBP 3,420.00"]
    values = [{"total": 1000, "in": "USD"}] * 2 + [{"total": 3420.0, "in": "GBP"}]
    result = merge_texts({}, chunks, values)
    assert (result.value, list(result.disagreements)) == (values[2], ["/total", "/in"])
