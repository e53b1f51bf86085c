import json

import pytest

from benchmarks.measure import Measurement
from benchmarks.pass_timer import ForwardPass
from benchmarks.report import Run, compare_runs, compute_breakdown
from benchmarks.workloads import Case, Score, compute_positional_accuracy, read_workload, score_output

SCHEMA = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
CASE = {"id": 0, "messages": [], "schema": SCHEMA, "expected": {"day": "2024-02-29", "place": None}}


@pytest.mark.parametrize(
    ("expected", "value", "accuracy"),
    [
        ({"a": "The  Mill", "b": 5}, {"a": "the mill", "b": 5.0, "extra": 1}, 1),
        ({"a": [1, 2], "b": {"c": None, "d": []}}, {"a": [1, 3], "b": {"c": None, "d": []}}, 0.75),
        ({"a": True, "b": 1, "c": None, "d": None}, {"a": 1, "b": "1", "c": "null"}, 0),
    ],
)
def test_accuracy_is_fraction_of_matching_leaves(expected, value, accuracy):
    assert compute_positional_accuracy(expected, value) == accuracy


def test_invalid_output_scores_zero():
    case = Case.model_validate(CASE)
    assert score_output(case, '{"day": "2024-02-29"}') == Score(valid=True, accuracy=0.5)
    for text in [None, '{"day": "2024-02-29"', '{"day": "soon", "place": null}', '{"day": "2024-02-29", "n": NaN}']:
        assert score_output(case, text) == Score(valid=False, accuracy=0)


def test_read_workload_excludes_warm_up_case(tmp_path):
    path = tmp_path / "days.jsonl"
    path.write_text("\r\n\r\n".join(json.dumps(CASE | {"id": id}) for id in range(4)), encoding="utf-8-sig")

    workload = read_workload(path)
    assert ([case.id for case in workload.cases], workload.warm_up.id) == ([0, 1, 2], 3)
    assert [case.id for case in read_workload(path, offset=1, limit=1).cases] == [1]

    path.write_text('\n{"id": 1}')
    with pytest.raises(ValueError, match="line 2: messages"):
        read_workload(path)


def test_comparison_uses_fastest_peer_per_workload():
    def make_run(server, peak_bytes, **speeds):
        workloads = {name: Measurement(0, 1, speed, 0, 1, None, []) for name, speed in speeds.items()}
        return Run(server, peak_bytes, workloads)

    peers = [make_run("plain", 100, a=2, b=1), make_run("drafts", 200, a=1, b=2)]
    comparison = compare_runs(make_run("strictserve", 120, a=8, b=2), peers)
    assert comparison.peers == {"a": "plain", "b": "drafts"}
    assert (comparison.geometric_mean, comparison.memory) == (2, 1.2)


def test_time_breakdown_excludes_warm_up_passes():
    passes = [ForwardPass(9, 0.5, 1), ForwardPass(10, 1, 0.75), ForwardPass(11.2, 0.8, 0)]
    breakdown = compute_breakdown(Measurement(10, 2, 1, 0, 1, None, []), passes)
    assert (breakdown.prompt, breakdown.generation, breakdown.python) == pytest.approx((0.375, 0.525, 0.1))
