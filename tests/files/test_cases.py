"""Reading cases from tables, batch output and journal exports."""

import json

import pytest

from serving.errors import ConfigError, InvalidRequest
from serving.files.cases import read_cases
from serving.files.table import TableLayout
from tests.api.support import NOTE_SCHEMA, ScriptedBackend, ScriptedOutput
from tests.cli.support import command_fixture  # noqa: F401
from tests.files import samples

ORDER = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "total": {"type": ["number", "null"]},
        "is_paid": {"type": "boolean"},
        "size": {"enum": ["Small", 2, None]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "buyer": {"type": "object", "properties": {"age": {"type": "integer"}}},
    },
}
VALUE = {"code": "=007", "total": 12.5, "is_paid": True, "size": None, "tags": ["红"], "buyer": {"age": 7}}


def read_labelled_inputs(file, schema=ORDER, **options):
    return [(case.input, case.expected) for case in read_cases(file, schema, **options)]


def test_table_columns_map_to_schema_fields(tmp_path):
    file = tmp_path / "cases.csv"
    header = "Text;Code;Total;Is paid;Size;Buyer.Age\n"
    file.write_text(header + "One;007;12.50;YES;small;07\nTwo;12;;;2;7.0\nThree;;;;;\n")
    assert read_labelled_inputs(file) == [
        ("One", {"code": "007", "total": 12.5, "is_paid": True, "size": "Small", "buyer": {"age": 7}}),
        ("Two", {"code": "12", "total": None, "size": 2, "buyer": {"age": 7}}),
        ("Three", None),
    ]
    file.write_text(header + "One;a;1,234\n")
    with pytest.raises(InvalidRequest, match=r"line 2: in the column 'Total', cannot parse '1,234': expected a num"):
        read_labelled_inputs(file)


@pytest.mark.parametrize("cell", ["-1234.5", "-1,234.50", "-1.234,5", "-1234,5", "\u22121\xa0234,5", "－１２３４．５"])
def test_unambiguous_localized_number_is_parsed(tmp_path, cell):
    (tmp_path / "cases.tsv").write_text(f"input\ttotal\nOne\t{cell}\n", encoding="utf-8")
    assert read_labelled_inputs(tmp_path / "cases.tsv") == [("One", {"total": -1234.5})]


def test_xlsx_cells_are_parsed_by_field_type(tmp_path):
    rows = [["input", "code", "total", "is_paid"], ["One", (417, "00000"), (0.15, "0%"), False]]
    file = samples.write_workbook(tmp_path / "cases.xlsx", Cases=rows)
    assert read_labelled_inputs(file) == [("One", {"code": "00417", "total": 0.15, "is_paid": False})]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("input,label\na,b\n", "has no labels"),
        ("input,expected.cost\na,1\n", "no field for the column 'expected.cost'"),
        ("input,tags\na,red\n", "expected a JSON array"),
        ("input,buyer.age\na,1.000\n", "expected an integer"),
        ("code,size\na,Small\n", "has only labels"),
    ],
)
def test_invalid_table_raises_specific_error(tmp_path, content, message):
    (tmp_path / "cases.csv").write_text(content)
    with pytest.raises(InvalidRequest, match=message):
        read_labelled_inputs(tmp_path / "cases.csv")


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.tsv", "out.xlsx"])
def test_batch_output_is_readable_as_cases(command, tmp_path, name):
    command.use_backend(ScriptedBackend(json.dumps(VALUE), ScriptedOutput("{", finish_reason="length")))
    command.write_config(schema=ORDER, min_confidence=0.5)
    command.write_file("in.csv", "text,notes,error\n-a mug,mine,none\nA lamp,,\n")
    command("batch", "in.csv", "-o", name, "--task", "t", "--concurrency", 1)
    assert read_labelled_inputs(tmp_path / name, layout=TableLayout(["text"])) == [("-a mug", VALUE), ("A lamp", None)]
    assert read_labelled_inputs(tmp_path / name)[0][0] == {"text": "-a mug", "notes": "mine", "error": "none"}


def test_file_column_resolves_in_document_directory(command, tmp_path):
    backend = command.use_backend(ScriptedBackend('{"note": "wrong"}', '{"note": "right"}'))
    (tmp_path / "in").mkdir()
    samples.write_docx(tmp_path / "in/a.docx", "A mug")
    command("batch", "in", "-o", "out.csv", "--task", "t")
    command.write_file("out.csv", (tmp_path / "out.csv").read_text().replace("wrong", "right"))
    assert command("eval", "out.csv", "--task", "t", "--folder", "in", "--min-accuracy", 1).exit_code == 0
    assert backend.requests[-1].input_text == "A mug"


def test_task_examples_load_from_file_and_support_nearest(command):
    backend = command.use_backend(ScriptedBackend('{"note": "x"}'))
    command.write_file("shots.csv", "input,note\nPlay some jazz,music\nBook a table,food\n明天的天气,weather\nLater,\n")

    def list_prompt_examples(text, **task):
        command.write_config(schema=NOTE_SCHEMA, examples="shots.csv", **task)
        command("extract", "--task", "t", text)
        messages = backend.requests[-1].messages
        return [json.loads(message.content)["note"] for message in messages if message.role == "assistant"]

    assert list_prompt_examples("Book a taxi") == ["music", "food", "weather"]
    assert list_prompt_examples("Book a table for jazz", nearest=2) == ["music", "food"]
    assert list_prompt_examples("今天天气好", nearest=1) == ["weather"]
    command.write_file("shots.jsonl", '{"id": "odd", "input": "a", "expected": {"note": 5}}')
    command.write_config(examples="shots.jsonl")
    with pytest.raises(ConfigError, match=r"tasks.t.examples, case odd: /note"):
        command("extract", "--task", "t", "a")


def test_review_field_corrections_export_as_case(command, tmp_path):
    command.use_backend(ScriptedBackend(json.dumps(VALUE)))
    command.write_config(schema=ORDER, min_confidence=0.5)
    command("extract", "--task", "t", "A mug")
    command("review", "resolve", 1, "--set", "code=12", "--set", "/buyer/age=8")
    command("review", "resolve", 1, "--set", "/tags/1=a=b", "--set", "total=null")
    errors = {
        "cost=1": "no field 'cost'",
        "/tags/5=a": "no field",
        "total=x": "expected a num",
        "size=Big": "not match",
    }
    for correction, message in (errors | {"total": "FIELD=VALUE"}).items():
        with pytest.raises(InvalidRequest, match=message):
            command("review", "resolve", 1, "--set", correction)
    command.write_file("cases.jsonl", command("review", "export").stdout)
    corrections = {"code": "12", "buyer": {"age": 8}, "tags": ["红", "a=b"], "total": None}
    assert read_labelled_inputs(tmp_path / "cases.jsonl") == [("A mug", VALUE | corrections)]


def parse_temporal_label(directory, format, cell):
    (file := directory / "cases.csv").write_text(f'input,expected\nText,"{cell}"\n', encoding="utf-8")
    [case] = read_cases(file, {"type": ["string", "null"], "format": format})
    return case.expected


@pytest.mark.parametrize(
    ("format", "cell", "value"),
    [
        *(("date", cell, "2026-03-14") for cell in ("2026-03-14", "14/03/2026", "3/14/2026", "14.03.2026")),
        *(("date", cell, "2026-03-14") for cell in ("2026/3/14", "14 Mar 2026", "2026年3月14日")),
        ("date", "null", None),
        ("time", "9:30 PM", "21:30:00"),
        ("date-time", "14/03/2026 09:30", "2026-03-14T09:30:00"),
        ("date-time", "2026-03-14T09:30:00Z", "2026-03-14T09:30:00Z"),
        ("email", "14/03/2026", "14/03/2026"),
    ],
)
def test_localized_date_is_normalized_to_iso(tmp_path, format, cell, value):
    assert parse_temporal_label(tmp_path, format, cell) == value


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("03/04/2026", "expected 2026-03-04 or 2026-04-03"),
        ("46095", "such as 2026-01-31"),
        ("14 March", "such as 2026-01-31"),
    ],
)
def test_ambiguous_date_is_rejected(tmp_path, cell, message):
    with pytest.raises(InvalidRequest, match=f"line 2: .*{message}"):
        parse_temporal_label(tmp_path, "date", cell)
