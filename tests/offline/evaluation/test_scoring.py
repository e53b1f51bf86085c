"""Leaf scoring, and the cases in which accuracy could be overestimated."""

import json

import pytest

from grammars import lossless_json
from serving.offline.evaluation.report import compute_leaf_accuracy
from serving.offline.evaluation.scoring import compare_leaves
from tests.api.support import ScriptedBackend
from tests.cli.support import command_fixture  # noqa: F401

DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string"}]}
MUG, LAMP = {"name": "Mug", "price": 4}, {"name": "Lamp", "price": 20}


@pytest.mark.parametrize(
    ("expected", "value", "schema", "accuracy"),
    [
        (["Ann"], ["Ann", "Bob", "Cy"], {}, 1 / 3),
        (["Cy", "Ann", "Bob"], ["ann", "Bob", "Cy"], {}, 1),
        (["Ann", "Bob"], ["Ann", "Ann", "Ann"], {}, 1 / 3),
        (["Ann", "Bob"], ["Bob"], {}, 1 / 2),
        ({"a": [], "b": []}, {"a": ["x", "y", "z"], "b": []}, {}, 1 / 4),
        ([MUG, LAMP], [LAMP | {"price": 2}, MUG], {}, 3 / 4),
        ([{"name": "Mug"}], [LAMP, MUG], {}, 1 / 3),
        ([1, 2], [2, 1], {"prefixItems": [{}, {}]}, 0),
        ("910.50", 910.5, {}, 1),
        (910.5, "910.50", {"type": "string"}, 1),
        ("910.5", "910.50", DECIMAL, 1),
        ("1.1", "1.10", {"type": "string"}, 0),
        (lossless_json.parse_float("1.000000000000000001"), 1, {}, 0),
        ({"a": True, "b": None}, {"a": 1}, {}, 0),
    ],
)
def test_leaf_accuracy_matches_expected_fraction(expected, value, schema, accuracy):
    assert compute_leaf_accuracy(compare_leaves(expected, value, schema)) == accuracy


def test_ordered_comparison_matches_items_by_index():
    assert compute_leaf_accuracy(compare_leaves(["a", "b", "c"], ["a", "c", "b"], ordered=True)) == 1 / 3


def test_report_includes_confusion_matrix_results_and_leak_warning(command):
    command.use_backend(ScriptedBackend('"good"', '"good"', '"bad"'))
    command.write_config(schema={"enum": ["good", "bad"]}, examples=[{"input": "lovely  mug", "output": "good"}])
    command.write_file("cases.csv", "input,expected\nLovely mug,Good\nIt broke,bad\nIt leaks,bad\n")
    result = command("eval", "cases.csv", "--task", "t", "-o", "report.json", "--worst", 0)
    assert "warning: 1 of 3 cases, such as 'line 2', are also the task's examples" in result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ['"bad"', "1", "1"] in lines
    assert ['"good"', ".", "1"] in lines
    [score] = json.loads((command.directory / "report.json").read_text())["scores"]
    assert score["confusions"] == {"": {'"good"': {'"good"': 1}, '"bad"': {'"good"': 1, '"bad"': 1}}}
    results = [(case["input"], case["accuracy"]) for case in score["results"]]
    assert results == [("Lovely mug", 1), ("It broke", 0), ("It leaks", 1)]


@pytest.mark.parametrize(
    ("name", "cases", "accuracies"),
    [
        ("cases.jsonl", '{"input": "Shut", "expected": null}\n{"input": "Paid 5", "expected": 5}\n', [0, 1]),
        ("cases.csv", "input,expected\nShut,null\nPaid 5,\n", [0, None]),
        ("batch.csv", "input,data,error,notes\nShut,,,\nPaid 5,,timed out,\n", [0, None]),
        (
            "batch.jsonl",
            '{"input": "Shut", "data": null, "error": null}\n{"input": "Paid 5", "data": null, "error": {"code": "x"}}',
            [0, None],
        ),
    ],
)
def test_non_null_output_for_null_label_is_incorrect(command, name, cases, accuracies):
    command.use_backend(ScriptedBackend("5"))
    command.write_config(schema={"type": ["integer", "null"]})
    command.write_file(name, cases)
    command("eval", name, "--task", "t", "-o", "report.json")
    [score] = json.loads((command.directory / "report.json").read_text())["scores"]
    assert [case["accuracy"] for case in score["results"]] == accuracies
