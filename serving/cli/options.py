"""Options and helpers shared by several commands."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from serving.errors import InvalidRequest

if TYPE_CHECKING:
    from serving.config import Config, Settings
    from serving.files.cases import Case
    from serving.files.table import TableLayout
    from serving.offline.evaluation.run import Evaluation
    from serving.pipeline.jobs.job import Job
    from serving.pipeline.pipeline import Pipeline
    from serving.types.reply import Reply

_SETTINGS_OPTIONS = ("max_tokens", "on_limit", "on_conflict", "locale", "temperature", "seed", "split", "part_size")
SCHEMA_HELP = "A JSON or YAML file, file.py:Class or module:Class."
MODEL_HELP = "A name from models.yaml, a hub repository or a path."

ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="By default ./models.yaml, or else the packaged one.")
]
ModelOption = Annotated[str | None, typer.Option("--model", metavar="M", help=MODEL_HELP)]
SchemaOption = Annotated[str | None, typer.Option("--schema", metavar="SCHEMA", help=SCHEMA_HELP)]
TaskOption = Annotated[str | None, typer.Option(metavar="NAME", help="A models.yaml task, instead of --schema.")]
MaxTokensOption = Annotated[int | None, typer.Option(min=1, help="By default, the context is the limit.")]
OnLimitOption = Annotated[Literal["error", "close"] | None, typer.Option(help="close shortens the value to fit.")]
OnConflictOption = Annotated[
    Literal["error", "force"] | None, typer.Option(help="force replaces a fact that breaks the schema.")
]
LocaleOption = Annotated[
    str | None, typer.Option(metavar="TAG", help="How the input writes numbers and dates, such as de-DE.")
]
TemperatureOption = Annotated[float | None, typer.Option(min=0, max=2, help="By default 0.")]
SeedOption = Annotated[int | None, typer.Option(min=0, max=2**63 - 1)]
SplitOption = Annotated[bool | None, typer.Option(help="Read a long text in parts. A document is by default.")]
PartSizeOption = Annotated[int | None, typer.Option(metavar="N", min=200, help="Split above N characters.")]
ColumnOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Input column; may be repeated. By default `input`, or all.")
]
HeaderLineOption = Annotated[int | None, typer.Option(metavar="N", min=0, help="Header line number; 0 if none.")]
SheetOption = Annotated[str | None, typer.Option(metavar="NAME", help="The .xlsx sheet; by default the first.")]
EncodingOption = Annotated[str, typer.Option(metavar="NAME", help="Input encoding: utf-8, gb18030, utf-16...")]
CasesArgument = Annotated[Path, typer.Argument(metavar="CASES", help="JSON Lines, a table, or corrected batch output.")]
DocumentDirectoryOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Base directory of the `file` column; by default, that of CASES.")
]
OrderedOption = Annotated[bool, typer.Option("--ordered", help="Compare array items in order.")]


def load_command_config(file: Path | None, model: str | None) -> "Config":
    from serving.config import load_config

    config = load_config(file)
    return config if model is None else config.with_single_model(model)


def read_text_argument(argument: str) -> str:
    """Decode `argument` as UTF-8, or read stdin if it is `-`."""
    try:
        return (sys.stdin.buffer.read() if argument == "-" else argument.encode()).decode("utf-8-sig")
    except UnicodeError as error:
        raise InvalidRequest(f"the text argument is not valid UTF-8: {error}") from error


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def print_reply_notes(reply: "Reply[Any]") -> None:
    """Print the warnings, losses and notes of `reply` to stderr."""
    print_warnings([*(reply.warnings or ()), *reply.losses])
    for note in reply.notes[len(reply.losses) :]:
        print_note(note)
    if reply.needs_review and not reply.losses:
        print_note("a value is below min_confidence")


def require_schema_or_task(schema: str | None, task: str | None) -> None:
    if (schema is None) == (task is None):
        raise typer.BadParameter("pass exactly one of --schema and --task")


def build_settings(context: typer.Context, *, for_files: bool) -> "Settings":
    """Build `Settings` from the `_SETTINGS_OPTIONS` that are set. Unset fields default to the task's settings."""
    from serving.config import Settings

    values = {name: context.params[name] for name in _SETTINGS_OPTIONS}
    settings = Settings(**{name: value for name, value in values.items() if value is not None})
    return settings.with_file_defaults() if for_files else settings


def build_job(pipeline: "Pipeline", schema: str | None, task: str | None, settings: "Settings") -> "Job":
    from serving.config.schemas import load_schema
    from serving.pipeline.contracts.schema_cache import compile_eagerly
    from serving.pipeline.jobs.job import Job
    from serving.pipeline.request import RequestContext

    require_schema_or_task(schema, task)
    if schema is None:
        return Job.from_task(pipeline, task or "", settings, RequestContext())
    return Job(pipeline, compile_eagerly(load_schema(schema), schema), settings)


def load_cases(file: Path, schema: Any, layout: "TableLayout", document_directory: Path | None) -> "list[Case]":
    """Read the cases in `file`, skipping empty inputs, which are rejected before they reach the model."""
    from serving.files.cases import read_cases
    from serving.pipeline.jobs.job import is_empty

    cases = read_cases(file, schema, layout, document_directory, print_note)
    nonempty = [case for case in cases if not is_empty(case.input_or_messages)]
    if not nonempty:
        raise InvalidRequest(f"every input in {file} is empty")
    if len(nonempty) < len(cases):
        print_note(f"cases skipped because their input is empty: {len(cases) - len(nonempty)}")
    return nonempty


def report_invalid_labels(evaluation: "Evaluation") -> None:
    if messages := list(evaluation.find_invalid_labels()):
        print_note(messages[0] + f" (and {len(messages) - 1} more)" * (len(messages) > 1))


def print_note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)
