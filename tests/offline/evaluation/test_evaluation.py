import json
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest

import grammars
from examples.feedback.schema import Feedback
from serving.config import Settings
from serving.errors import InvalidRequest
from serving.files.cases import Case, read_cases
from serving.files.table import TableLayout
from serving.offline.evaluation.methods import METHODS
from serving.offline.evaluation.report import Report, Trial, compute_score, find_shortfalls
from serving.offline.evaluation.run import Evaluation
from serving.offline.evaluation.tables import print_report
from serving.pipeline.jobs.job import Job
from serving.pipeline.request import RequestContext
from tests.api.support import NOTE_SCHEMA, ScriptedBackend, ScriptedOutput, create_pipeline

pytestmark = pytest.mark.anyio

CASES = Path("examples/feedback/cases.jsonl")
HELLO = '{"note": "hello"}'


async def run_trials(backend, method, *cases):
    task = {"schema": NOTE_SCHEMA, "prompt": "Note this: {{ input }}"}
    pipeline = create_pipeline({"m": backend}, tasks={"note": task})
    job = Job.from_task(pipeline, "note", Settings(), RequestContext())
    cases = [Case.model_validate(case) for case in cases or [{"input": "Hello", "expected": {"note": "hello"}}]]
    async with aclosing(Evaluation(pipeline, job, Settings(), cases, None)) as evaluation:
        await evaluation.load_model()
        return [trial async for trial in evaluation.run_trials(METHODS[method], 1)]


@pytest.mark.parametrize(
    ("method", "first", "valid", "retries"),
    [
        ("prompt", HELLO, True, 0),
        ("prompt", f"```json\n{HELLO}\n```", False, 0),
        ("repair", f"```json\n{HELLO}\n```", True, 0),
        ("repair", '{"text": "hello"}', True, 1),
        ("json", '{"text": "hello"}', False, 0),
        ("json", HELLO, True, 0),
    ],
)
async def test_method_determines_repair_and_retry(method, first, valid, retries):
    [trial] = await run_trials(ScriptedBackend(first, HELLO), method)
    assert (trial.error is None, trial.retries) == (valid, retries)
    assert trial.value == ({"note": "hello"} if valid else first)


async def test_methods_share_prompt_but_not_grammar_or_cache():
    backend = ScriptedBackend(HELLO)
    for method in METHODS:
        await run_trials(backend, method)
    assert len({request.messages for request in backend.requests}) == 1
    assert len({request.tenant for request in backend.requests}) == 4
    schemas = [request.contract and request.contract.schema for request in backend.requests]
    assert schemas == [None, None, {"type": "object"}, NOTE_SCHEMA]


async def test_case_can_override_messages_and_schema():
    backend = ScriptedBackend("true", HELLO, ScriptedOutput('{"note": "he', finish_reason="length"))
    custom, default, truncated = await run_trials(
        backend,
        "grammar",
        {"messages": [{"role": "user", "content": "Is ice cold?"}], "schema": {"type": "boolean"}, "expected": True},
        {"input": "Hello", "schema": NOTE_SCHEMA, "expected": None},
        {"input": "Bye", "expected": None},
    )
    prompts = [request.messages[-1].content for request in backend.requests]
    assert prompts == ["Is ice cold?", "Note this: Hello", "Note this: Bye"]
    assert (custom.value, default.value, truncated.value) == (True, {"note": "hello"}, '{"note": "he')
    assert truncated.error.startswith("output_limit: ")


def test_label_that_violates_schema_is_reported():
    pipeline = create_pipeline({"m": ScriptedBackend()})
    labels = [{"note": "a"}, {}, None, {"note": 5}]
    cases = [Case(id=id, input="", schema=NOTE_SCHEMA, expected=label) for id, label in enumerate(labels)]
    [message] = Evaluation(pipeline, None, Settings(), cases, None).find_invalid_labels()
    assert message.startswith("the label of case 3 does not match its schema: /note")
    with pytest.raises(InvalidRequest, match="case 7 has no `schema` field"):
        Evaluation(pipeline, None, Settings(), [Case(id=7, input="", expected=1)], None)


@pytest.fixture
def sample_score():
    def make_trial(id, expected, value, error=None, retries=0):
        return Trial(Case(id=id, input="[red]\x1b[2J", expected=expected), value, error, retries, seconds=id)

    trials = [
        make_trial(1, {"name": "The Mill", "tags": ["a"]}, {"name": "the  mill", "tags": ["a"], "other": 1}),
        make_trial(2, {"name": None, "tags": ["a", "b", "c"]}, {"name": None, "tags": ["a", "x"]}, retries=1),
        make_trial(3, {"name": None}, "{", "validation_failed: no", retries=2),
        make_trial(4, None, {}),
    ]
    return compute_score("m", "grammar", trials, max_worst=5)


def test_score_aggregates_metrics(sample_score):
    assert (sample_score.valid, sample_score.valid_first_try, sample_score.retries) == (0.75, 0.5, 3)
    assert (sample_score.accuracy, sample_score.exact) == (0.5, 1 / 3)
    assert sample_score.fields == {"/name": 2 / 3, "/tags/*": 0.5}
    assert sample_score.latency.model_dump() == {"mean": 2.5, "p50": 2, "p95": 4}
    assert [(failure.id, failure.wrong) for failure in sample_score.worst] == [
        (3, ["/name"]),
        (2, ["/tags/1", "/tags/2"]),
    ]


def test_metrics_below_threshold_are_reported(sample_score):
    assert find_shortfalls([sample_score], 0.75, 0.5) == find_shortfalls([sample_score], None, None) == []
    assert find_shortfalls([sample_score], 0.7, 0.51) == ["m, grammar: accuracy 0.5 is below 0.51"]
    assert find_shortfalls([sample_score], 1, None) == ["m, grammar: valid rate 0.75 is below 1"]


def test_report_table_escapes_markup_and_control_characters(sample_score, capsys):
    print_report(Report(scores=[sample_score], shortfalls=[]))
    output = capsys.readouterr().out
    lines = [line.split() for line in output.splitlines()]
    assert ["m", "grammar", "75.0%", "50.0%", "50.0%", "33.3%", "3", "2.00", "4.00"] in lines
    assert ["/tags/*", "50.0%"] in lines
    assert r'"[red]\u001b[2J"' in output


def test_read_cases_handles_encoding_and_invalid_lines(tmp_path):
    file, line = tmp_path / "cases.jsonl", '{"input": "你好", "expected": 1, "source": "mine"}'
    file.write_text(f"\ufeff\r\n{line}\r\n", encoding="gb18030")
    [case] = read_cases(file, layout=TableLayout(encoding="gb18030"))
    assert (case.id, case.input) == ("line 2", "你好")
    with pytest.raises(InvalidRequest, match="--encoding"):
        read_cases(file)
    invalid_files = {
        '{"input": "a", "Expected": 1}': "line 1: expected",
        '{"expected": 1}': "exactly one of `input` or `messages`",
        "\n": "no cases",
    }
    for content, message in invalid_files.items():
        file.write_text(content)
        with pytest.raises(InvalidRequest, match=message):
            read_cases(file)


def test_example_labels_match_schema():
    cases = read_cases(CASES)
    assert {case.id.partition("-")[0] for case in cases} == {"en", "zh", "empty", "injection"}
    for case in cases:
        label = grammars.compile(Feedback).validate(json.dumps(case.expected))
        assert label.product is None or label.product in case.input


@pytest.mark.slow
def test_eval_command_with_real_model(tmp_path, gguf):
    (tmp_path / "cases.jsonl").write_bytes(b"".join(CASES.read_bytes().splitlines(keepends=True)[:13:12]))
    command = [sys.executable, "-m", "serving", "eval", tmp_path / "cases.jsonl", "-o", tmp_path / "report.json"]
    command += ["--config", "examples/feedback/models.yaml", "--task", "feedback", "--model", gguf]
    result = subprocess.run([*command, "--method", "all", "--min-accuracy", "1"], capture_output=True, text=True)
    assert (result.returncode, "is below 1" in result.stderr) == (3, True), result.stderr
    assert "/sentiment" in result.stdout
    scores = Report.model_validate_json((tmp_path / "report.json").read_bytes()).scores
    assert [score.method for score in scores] == list(METHODS)
    assert (scores[-1].valid, scores[-1].accuracy > 0.25) == (1, True)

    result = subprocess.run([*command, "--min-valid", "1", "--format", "json"], capture_output=True, check=True)
    assert json.loads(result.stdout)["shortfalls"] == []
