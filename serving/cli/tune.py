"""The `strictserve tune` command."""

import time
from contextlib import aclosing, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from serving.cli import options
from serving.errors import InvalidRequest

if TYPE_CHECKING:
    from serving.config import Config
    from serving.files.cases import Case
    from serving.offline.tuning.search import TuningOptions, TuningResult
    from serving.pipeline.pipeline import Pipeline

_MAX_EXAMPLE_BYTES = 6000


def tune_task(
    file: options.CasesArgument,
    task: Annotated[str, typer.Option(metavar="NAME", help="The task to tune; --schema creates it.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The new models.yaml.")],
    schema: options.SchemaOption = None,
    examples: Annotated[
        Literal["fixed", "nearest"], typer.Option(help="nearest picks them for each input, which is slower.")
    ] = "fixed",
    precision: Annotated[float, typer.Option(min=0, max=1, help="Target accuracy of unreviewed replies.")] = 0.9,
    minutes: Annotated[
        float, typer.Option(min=0.01, max=10**6, help="The time budget, once the model is loaded.")
    ] = 10,
    seed: Annotated[int, typer.Option(help="Random seed for the held-out split.")] = 0,
    ordered: options.OrderedOption = False,
    column: options.ColumnOption = None,
    header_line: options.HeaderLineOption = None,
    sheet: options.SheetOption = None,
    folder: options.DocumentDirectoryOption = None,
    encoding: options.EncodingOption = "utf-8",
    model: Annotated[str | None, typer.Option(metavar="NAME", help="A model from models.yaml, for the task.")] = None,
    config: options.ConfigOption = None,
) -> None:
    """Choose a task's examples, verbatim strings and min_confidence from labelled cases, and write a models.yaml."""
    import asyncio

    from serving.config.loader import read_yaml
    from serving.config.schemas import is_class_reference
    from serving.files.table import TableLayout
    from serving.files.writing import check_distinct_files, check_writable, derive_file_mode, write_atomically
    from serving.offline.tuning.search import TuningOptions
    from serving.offline.tuning.summary import format_summary, render_config
    from serving.pipeline.pipeline import Pipeline

    loaded = options.load_command_config(config, None)
    config_path = config or next(filter(Path.is_file, (Path("models.yaml"), loaded.directory / "models.yaml")))
    document = read_yaml(config_path)
    task_fields = _build_task_fields(document, loaded, task, schema, model)
    pipeline = Pipeline(_isolate_task(loaded, task, task_fields))
    contract = pipeline.tasks[task].contract
    layout = TableLayout(column or (), encoding, header_line=header_line, sheet=sheet)
    cases = options.load_cases(file, contract.schema, layout, folder)
    if mismatch := next((case for case in cases if case.schema_ not in (None, contract.schema)), None):
        raise InvalidRequest(f"case {mismatch.id} has a `schema` other than the task's: tuning requires one schema")
    for input in (file, config_path):  # overwriting models.yaml would drop its comments
        check_distinct_files(output, input)
    check_writable(output)

    can_mark = not (isinstance(task_fields["schema"], str) and is_class_reference(task_fields["schema"]))
    byte_budget = _compute_example_budget(pipeline.config, task)
    tuning = TuningOptions(minutes * 60, precision, byte_budget, examples == "nearest", can_mark, seed)
    result = asyncio.run(_run_search(pipeline, task, cases, tuning, ordered))
    print(format_summary(result, tuning))
    text = render_config(document, task, task_fields | result.changes, loaded.directory, output)
    with write_atomically(output, derive_file_mode(file, config_path)) as output_file:
        output_file.write(text.encode())
    print(f"Wrote {output}. Use it with --config {output} --task {task}.")


def _build_task_fields(
    document: Any, config: "Config", name: str, schema: str | None, model: str | None
) -> dict[str, Any]:
    """Return the fields of task `name` in `document`, overridden by `schema` and `model`."""
    from serving.config.schemas import is_class_reference, load_schema

    task_fields: dict[str, Any] = dict(document.get("tasks", {}).get(name, {}))
    if schema:
        file, _, cls = schema.rpartition(":")
        if not is_class_reference(schema):
            task_fields["schema"] = load_schema(schema)
        else:
            task_fields["schema"] = f"{Path(file).resolve()}:{cls}" if file.endswith(".py") else schema
    if not task_fields:
        hint = f"use one of {', '.join(config.tasks)}, or " if config.tasks else ""
        raise InvalidRequest(f"no task is named {name!r}: {hint}pass --schema to create it")
    return task_fields | ({"model": config.resolve_model_name(model)} if model else {})


def _isolate_task(config: "Config", name: str, task: dict[str, Any]) -> "Config":
    """Return `config` with only `task`, and with the journal disabled so that candidates' failures are not stored."""
    from pydantic import ValidationError

    from serving.config import Config
    from serving.config.loader import format_validation_errors

    try:
        return Config.model_validate(dict(config) | {"tasks": {name: task}, "journal": None})
    except ValidationError as error:
        raise InvalidRequest(format_validation_errors(error.errors())) from error


def _compute_example_budget(config: "Config", task: str) -> int:
    """Return the byte budget for examples. One byte per context token is about a third of the context."""
    backends = config.models[config.resolve_model_name(config.tasks[task].model)].backends
    return min([_MAX_EXAMPLE_BYTES, *(backend.context for backend in backends if backend.kind == "llamacpp")])


async def _run_search(
    pipeline: "Pipeline", name: str, cases: "list[Case]", tuning: "TuningOptions", ordered: bool
) -> "TuningResult":
    from serving.cli.progress import ProgressReporter
    from serving.config import Settings
    from serving.offline.evaluation.run import Evaluation
    from serving.offline.tuning.runner import CandidateRunner
    from serving.offline.tuning.search import TaskSearch
    from serving.pipeline.jobs.job import Job
    from serving.pipeline.request import RequestContext

    def report_step(step: str) -> None:
        reporter.update(round(time.monotonic() - started), round(tuning.seconds), f"seconds; trying {step}")

    job = Job.from_task(pipeline, name, Settings(), RequestContext())
    async with aclosing(Evaluation(pipeline, job, job.settings, cases, None)) as evaluation:
        options.report_invalid_labels(evaluation)
        runner = CandidateRunner(pipeline, name, ordered=ordered, on_progress=report_step)
        search = TaskSearch(pipeline.tasks[name], cases, tuning, runner)
        await evaluation.load_model()
        with closing(ProgressReporter()) as reporter:
            started = time.monotonic()
            return await search.run_search()
