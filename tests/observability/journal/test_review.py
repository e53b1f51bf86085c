import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import serving
from serving.cli.review import app
from serving.errors import ConfigError, InvalidRequest, NotFound, OutputLimit
from serving.observability.journal import Store
from tests.observability.journal.support import make_entry

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}


@pytest.fixture
def run_review(tmp_path, gguf):
    model_config = {"source": str(gguf), "backends": [{"kind": "llamacpp", "threads": 1, "context": 1024}]}
    tasks = {"city": {"schema": CITY, "prompt": "Name the city: {{ input }}"}}
    config = tmp_path / "models.yaml"
    config.write_text(json.dumps({"models": {"small": model_config}, "tasks": tasks, "journal": "journal.db"}))

    def run_review(*arguments, input=None):
        arguments = [*map(str, arguments), "--config", str(config)]
        return CliRunner().invoke(app, arguments, input=input, catch_exceptions=False)

    return run_review


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "journal.db")


def parse_json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_real_failure_is_replayed_corrected_and_exported(run_review, tmp_path):
    with serving.load(config=tmp_path / "models.yaml") as model:
        with pytest.raises(OutputLimit):
            model.generate("city", "我住在北京。", max_tokens=2)
        low_confidence = model.generate("city", "I live in Paris.", min_confidence=1)
        model.generate("city", "I live in Rome.")
    listing = parse_json_lines(run_review("list", "--json"))
    assert [(row["id"], row["reason"]) for row in listing] == [(2, "low_confidence"), (1, "output_limit")]
    assert "Name the city: 我住在北京。" in run_review("show", 1).stdout

    with pytest.raises(OutputLimit):
        run_review("replay", 1)
    assert parse_json_lines(run_review("replay", 1, "--max-tokens", 200))[0].keys() == {"city"}
    assert len(parse_json_lines(run_review("list", "--json"))) == 2

    with pytest.raises(InvalidRequest, match="no valid value to accept"):
        run_review("resolve", 1, "--accept")
    with pytest.raises(InvalidRequest, match="does not match the schema"):
        run_review("resolve", 1, "--expected", '{"city": 3}')
    run_review("resolve", 1, "--expected", "-", input='\ufeff{"city": "北京"}\r\n'.encode())
    run_review("resolve", 2, "--accept")
    assert "Nothing to review" in run_review("list").stderr
    assert parse_json_lines(run_review("export")) == [
        {"id": "journal-1", "input": "我住在北京。", "expected": {"city": "北京"}},
        {"id": "journal-2", "input": "I live in Paris.", "expected": low_confidence},
    ]


def test_entries_are_flushed_at_exit_without_close(run_review, tmp_path):
    script = "import serving; model = serving.load(); model.generate('city', 'Oslo', min_confidence=1)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)
    assert [row["input"] for row in parse_json_lines(run_review("list", "--json"))] == ["Oslo"]


def test_export_includes_schema_without_task_and_omits_dismissed(run_review, store):
    store.add_entries([make_entry("one"), make_entry("two"), make_entry("three")], 2**20)
    run_review("resolve", 1, "--expected", "[1]", "--note", "a repeat")
    run_review("resolve", 2, "--dismiss")
    [case] = parse_json_lines(run_review("export"))
    assert case == {"id": "journal-1", "input": "one", "schema": {"type": "array"}, "expected": [1]}
    [entry] = parse_json_lines(run_review("show", 1, "--json"))
    assert (entry["note"], entry["status"]) == ("a repeat", "corrected")
    assert [row["id"] for row in parse_json_lines(run_review("list", "--json", "--status", "dismissed"))] == [2]
    assert "raise --limit" in run_review("list", "--status", "all", "--limit", 2).stderr
    assert run_review("resolve", 3).exit_code == 2
    run_review("delete", 3)
    with pytest.raises(NotFound, match="no entry 3"):
        run_review("show", 3)


def test_output_escapes_markup_and_control_sequences(run_review, store):
    text = "[/b]\x1b[2J:smile:"
    store.add_entries([make_entry(text).model_copy(update={"message": text})], 2**20)
    for output in (run_review("list").stdout, run_review("show", 1).stdout):
        assert r"[/b]\x1b[2J:smile:" in output


def test_missing_journal_raises_and_is_not_created(run_review, store, tmp_path):
    with pytest.raises(ConfigError, match="no journal at"):
        run_review("list")
    assert not store.path.exists()
    (tmp_path / "models.yaml").write_text("models: {m: {source: lab/m}}")
    with pytest.raises(ConfigError, match="add `journal: "):
        run_review("list")
