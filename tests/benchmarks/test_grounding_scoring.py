import json

import jsonschema_rs
import pytest

from benchmarks.grounding.scoring import Document, classify_leaf, format_report, read_documents, score_response

STATED = ["-1689.5", "20", "2026-04-03", "2026-04-17", "1911-03"]
DOCUMENT = Document(
    id="credit",
    locale="de-DE",
    input="",
    schema={},
    expected={"total": -1689.5},
    stated=STATED,
    ambiguous=[],
    derived=[],
)


def build_body(value, **extensions):
    return {"choices": [{"message": {"content": json.dumps(value)}, **extensions}]}


@pytest.mark.parametrize(
    ("expected", "actual", "leaf_class"),
    [
        (-1689.5, "-1689.50", "right"),
        (None, None, "right"),
        (-1689.5, 1689.5, "misread"),
        (-1689.5, -1.6895, "misread"),
        ("2026-04-03", "2026-03-04", "misread"),
        (-1689.5, 1700, "invented"),
        (None, "1911-03-01", "invented"),
        (-1689.5, 20, "misplaced"),
        (None, "2026-04-17", "misplaced"),
        (20, None, "missing"),
        (-1689.5, "1.689,50-", "unparsable"),
    ],
)
def test_classify_leaf_returns_expected_class(expected, actual, leaf_class):
    assert classify_leaf(expected, actual, STATED) == leaf_class


@pytest.mark.parametrize(("needs_review", "fault_count"), [(False, 2), (True, 0)])
def test_fault_count_includes_only_unflagged_replies(needs_review, fault_count):
    counts, _ = score_response(DOCUMENT, 200, build_body({"total": 1689.5, "rows": [7]}, needs_review=needs_review))
    assert f"unmarked 200: {fault_count}\n" in format_report(counts)


@pytest.mark.parametrize(("ambiguous", "false_mark_count"), [([], 1), (["/total"], 0)])
def test_false_positives_exclude_ambiguous_documents(ambiguous, false_mark_count):
    document = DOCUMENT.model_copy(update={"ambiguous": ambiguous})
    counts, _ = score_response(document, 200, build_body(document.expected, needs_review=True))
    assert counts["right replies marked"] == false_mark_count


@pytest.mark.parametrize(
    ("original", "final", "altered_count"), [('"-1689.50"', 20, 1), ("-1689.5", None, 1), ("1689.5", -1689.5, 0)]
)
def test_altered_count_includes_only_originally_correct_values(original, final, altered_count):
    interventions = [{"kind": "respelt", "pointer": "/total", "wanted": original}]
    counts, _ = score_response(DOCUMENT, 200, build_body({"total": final}, interventions=interventions))
    assert counts["right values altered"] == altered_count


def test_error_responses_reduce_accuracy():
    counts, _ = score_response(DOCUMENT, 422, {"error": {}})
    assert counts == {"replies": 1, "expected leaves": 1, "error 422": 1}


@pytest.mark.parametrize("split", ["development", "held-out"])
def test_labels_match_schemas_and_score_as_correct(split):
    for document in read_documents(split):
        ratings = {pointer[1:]: 3 for pointer in document.derived if document.expected[pointer[1:]] is None}
        value = document.expected | ratings
        assert jsonschema_rs.is_valid(document.json_schema, value, validate_formats=True), document.id
        assert not score_response(document, 200, build_body(value))[1], document.id
