"""Tuning against a fake backend whose accuracy depends deterministically on the prompt."""

import asyncio
import json
import math
import time

import pytest

from serving.config import load_config
from serving.config.loader import read_yaml
from serving.errors import InvalidRequest
from serving.files.cases import Case
from serving.offline.tuning.examples import count_case_bytes, select_diverse_examples
from serving.offline.tuning.verbatim import find_copied_fields
from serving.types.generation import Delta, FinishEvent, Token, Usage
from tests.api.support import ScriptedBackend
from tests.cli.support import command_fixture  # noqa: F401

TEXT = {"type": "string"}
SCHEMA = {"type": "object", "properties": {"city": TEXT, "by": {"enum": ["bus", "train", "ship"]}, "note": TEXT}}
TRIPS = [(f"Town{number}", ["bus", "train", "bus", "ship"][number % 4]) for number in range(60)]


class PromptSensitiveBackend(ScriptedBackend):
    """Needs `x-verbatim` for `city` and an example per `by` value. For "ship", it errs with low confidence."""

    def __init__(self, *, examples_help=True, seconds=0):
        super().__init__()
        self.examples_help, self.seconds = examples_help, seconds

    async def generate(self, generation):
        self.requests.append(generation)
        await asyncio.sleep(self.seconds)
        _, city, _, transport = generation.input_text.split()
        example_values = [
            json.loads(message.content)["by"] for message in generation.messages if message.role == "assistant"
        ]
        value = {
            "city": city if generation.contract.verbatim and self.examples_help else "To",
            "by": transport if (transport in example_values) == self.examples_help else "bus",
            "note": "unsure" if transport == "ship" else "fine",
        }
        text = json.dumps(value)
        yield Delta(text, tokens=(Token(text.encode(), math.log(0.3 if transport == "ship" else 0.8)),))
        yield FinishEvent("stop", Usage(), self.name)


@pytest.fixture
def run_tune(command, tmp_path):
    command.write_config(schema=SCHEMA, system="Read trips.", max_tokens=50)
    rows = "".join(f"To {city} by {transport},{city},{transport},fine\n" for city, transport in TRIPS)
    command.write_file("cases.csv", "input,city,by,note\n" + rows)

    def run_tune(*options, output="tuned.yaml", task="t"):
        return command("tune", "cases.csv", "--task", task, "--output", output, *options).stdout

    return run_tune


def test_tune_selects_examples_verbatim_and_threshold_without_held_out_cases(command, run_tune, tmp_path):
    backend = command.use_backend(PromptSensitiveBackend())
    (tmp_path / "out").mkdir()
    (tmp_path / "cases.csv").chmod(0o600)
    stdout = run_tune("--precision", 0.99, output="out/models.yaml")
    baseline_score, tuned_score = (float(line.split()[1][:-1]) for line in stdout.splitlines()[3:5])
    assert baseline_score < 50 < 85 < tuned_score
    assert "are 100.0% accurate" in stdout

    config = load_config(tmp_path / "out/models.yaml")
    task = config.tasks["t"]
    assert (task.system, task.max_tokens, task.nearest, config.directory) == ("Read trips.", 50, None, tmp_path)
    assert 0.3 < task.min_confidence <= 0.8
    assert [name for name, field in task.schema_["properties"].items() if field.get("x-verbatim")] == ["city"]
    assert {example.output["by"] for example in task.examples} == {"bus", "train", "ship"}
    assert (tmp_path / "out/models.yaml").stat().st_mode & 0o777 == 0o600
    assert not (tmp_path / "journal.db").exists()

    held_out = [request.input_text for request in backend.requests[:18]]
    assert sorted(request.input_text for request in backend.requests[-18:]) == sorted(held_out)
    example_values = {message.content for request in backend.requests[18:-18] for message in request.messages}
    assert example_values.isdisjoint(held_out)
    result = command("extract", "--config", "out/models.yaml", "--task", "t", "To Oslo by train")
    assert json.loads(result.stdout) == {"city": "Oslo", "by": "train", "note": "fine"}


def test_task_is_unchanged_if_no_candidate_is_better(command, run_tune, tmp_path):
    command.use_backend(PromptSensitiveBackend(examples_help=False))
    assert "left as it was" in run_tune()
    assert read_yaml(tmp_path / "tuned.yaml") == read_yaml(tmp_path / "models.yaml")


def test_tune_creates_task_with_nearest_examples(command, run_tune, tmp_path):
    command.use_backend(PromptSensitiveBackend())
    command.write_file("schema.json", json.dumps(SCHEMA))
    run_tune("--schema", "schema.json", "--examples", "nearest", task="trips")
    tasks = load_config(tmp_path / "tuned.yaml").tasks
    assert (list(tasks), len(tasks["trips"].examples), tasks["trips"].nearest) == (["t", "trips"], 42, 4)


def test_class_schema_is_preserved_and_verbatim_fields_are_suggested(command, run_tune, tmp_path):
    command.use_backend(PromptSensitiveBackend())
    source = "from pydantic import BaseModel\nclass Trip(BaseModel):\n city: str\n by: str\n note: str"
    command.write_file("trip.py", source)
    assert "Try grammars.Verbatim on /by, /city" in run_tune("--schema", "trip.py:Trip")
    assert read_yaml(tmp_path / "tuned.yaml")["tasks"]["t"]["schema"].endswith("/trip.py:Trip")


@pytest.mark.slow
def test_tune_respects_time_budget(command, run_tune):
    command.use_backend(PromptSensitiveBackend(seconds=0.2))  # all the steps would take 10 seconds
    started = time.monotonic()
    assert "examples: " in run_tune("--minutes", 0.07)
    assert time.monotonic() - started < 7
    command.use_backend(PromptSensitiveBackend(seconds=60))
    with pytest.raises(InvalidRequest, match="raise --minutes"):
        run_tune("--minutes", 0.01)


def test_invalid_options_raise_before_any_request(command, run_tune):
    backend = command.use_backend(PromptSensitiveBackend())
    invalid_options = [({"output": "models.yaml"}, "is the input"), ({"output": "no/a.yaml"}, "cannot write")]
    for options, message in [*invalid_options, ({"task": "u"}, "use one of t, or pass --schema")]:
        with pytest.raises(InvalidRequest, match=message):
            run_tune(**options)
    command.write_file("cases.csv", "input,city\n" + "To Oslo by bus,Oslo\n" * 20)
    with pytest.raises(InvalidRequest, match=r"at least 10 distinct .* got 1"):
        run_tune()
    assert backend.requests == []


def test_example_selection_covers_enum_values_within_byte_budget():
    cases = [
        Case(input=f"To {city} by {transport}", expected={"city": city, "by": transport}) for city, transport in TRIPS
    ]
    assert {case.expected["by"] for case in select_diverse_examples(cases, SCHEMA, 3, 1000)} == {"bus", "train", "ship"}
    assert 150 < sum(map(count_case_bytes, select_diverse_examples(cases, SCHEMA, 20, 200))) <= 200


def test_definition_shared_with_non_copied_field_is_not_marked():
    shared = {"$ref": "#/$defs/text"}
    properties = {"a": shared, "b": shared, "c": TEXT, "d": TEXT | {"format": "uri"}}
    schema = {"$defs": {"text": TEXT}, "properties": properties}
    cases = [Case(input="one two", expected={"a": "one", "b": "three", "c": "two", "d": "one"})] * 3
    assert list(find_copied_fields(cases, schema)) == ["/c"]
