"""The `strictserve eval` command."""

import sys
from collections.abc import Sequence
from contextlib import aclosing, closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from serving.cli import options
from serving.errors import InvalidRequest

if TYPE_CHECKING:
    from serving.offline.evaluation.report import Score
    from serving.offline.evaluation.run import Evaluation

_EXIT_BELOW_THRESHOLD = 3  # 1 is a runtime error, 2 a usage error


class MethodName(StrEnum):
    PROMPT = "prompt"
    REPAIR = "repair"
    JSON = "json"
    GRAMMAR = "grammar"
    ALL = "all"


def evaluate_cases(
    context: typer.Context,
    file: options.CasesArgument,
    schema: options.SchemaOption = None,
    task: options.TaskOption = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="M", help=f"{options.MODEL_HELP} Repeat to compare.")
    ] = None,
    method: Annotated[list[MethodName] | None, typer.Option(help="By default grammar. Repeat to compare.")] = None,
    min_valid: Annotated[float | None, typer.Option(min=0, max=1, help="Fail below this valid rate.")] = None,
    min_accuracy: Annotated[float | None, typer.Option(min=0, max=1, help="Fail below this accuracy.")] = None,
    format: Annotated[Literal["table", "json"], typer.Option()] = "table",
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the JSON too.")] = None,
    worst: Annotated[int, typer.Option(metavar="N", min=0, help="How many of the worst cases to show.")] = 3,
    concurrency: Annotated[int, typer.Option(min=1, help="Higher is faster, but adds queue time to latency.")] = 1,
    ordered: options.OrderedOption = False,
    column: options.ColumnOption = None,
    header_line: options.HeaderLineOption = None,
    sheet: options.SheetOption = None,
    folder: options.DocumentDirectoryOption = None,
    split: options.SplitOption = None,
    part_size: options.PartSizeOption = None,
    encoding: options.EncodingOption = "utf-8",
    config: options.ConfigOption = None,
    max_tokens: options.MaxTokensOption = None,
    on_limit: options.OnLimitOption = None,
    on_conflict: options.OnConflictOption = None,
    locale: options.LocaleOption = None,
    temperature: options.TemperatureOption = None,
    seed: options.SeedOption = None,
) -> None:
    """Score a task or a schema on labelled cases, and compare models and methods."""
    import asyncio

    from grammars import lossless_json
    from serving.files.table import TableLayout
    from serving.files.writing import check_distinct_files, derive_file_mode, write_atomically
    from serving.offline.evaluation.methods import METHODS
    from serving.offline.evaluation.report import Report, find_shortfalls
    from serving.offline.evaluation.run import Evaluation
    from serving.offline.evaluation.tables import print_report
    from serving.pipeline.pipeline import Pipeline

    if output:
        check_distinct_files(output, file)
    settings = options.build_settings(context, for_files=folder is not None)
    requested = method or [MethodName.GRAMMAR]
    methods = list(METHODS if MethodName.ALL in requested else dict.fromkeys(map(str, requested)))

    # Build every pipeline first, so that an invalid model name fails early. The journal is disabled, so that it does
    # not collect the expected failures of the baseline methods.
    names: list[str | None] = [*dict.fromkeys(model or ())] or [None]
    configs = (options.load_command_config(config, name) for name in names)
    pipelines = [Pipeline(loaded.model_copy(update={"journal": None})) for loaded in configs]
    jobs = [options.build_job(pipeline, schema, task, settings) if schema or task else None for pipeline in pipelines]
    contract = jobs[0].contract if jobs[0] else None
    layout = TableLayout(column or (), encoding, header_line=header_line, sheet=sheet)
    cases = options.load_cases(file, contract and contract.schema, layout, folder)
    if min_accuracy is not None and not any(case.is_labelled for case in cases):
        raise InvalidRequest(f"--min-accuracy requires labels, but `expected` is null in every case of {file}")
    runs = zip(pipelines, jobs, names, strict=True)
    evaluations = [Evaluation(pipeline, job, settings, cases, name) for pipeline, job, name in runs]
    options.print_warnings(contract.warnings if contract else ())
    options.report_invalid_labels(evaluations[0])
    if leaked := evaluations[0].find_leaked_cases():
        overlap = f"{len(leaked)} of {len(cases)} cases, such as {leaked[0].id!r}, are also the task's examples"
        options.print_warnings([f"{overlap}: their labels leak into the prompt, so the scores are inflated"])
    scores = []
    for evaluation in evaluations:
        scores += asyncio.run(_run_evaluation(evaluation, methods, concurrency, worst, ordered))

    report = Report(scores=scores, shortfalls=find_shortfalls(scores, min_valid, min_accuracy))
    document = lossless_json.dumps(report.model_dump(), indent=2).encode() + b"\n"
    if format == "json":
        sys.stdout.buffer.write(document)
    else:
        print_report(report)
    if output:
        with write_atomically(output, derive_file_mode(file)) as report_file:
            report_file.write(document)
    if report.shortfalls:
        print("\n".join(report.shortfalls), file=sys.stderr)
        raise typer.Exit(_EXIT_BELOW_THRESHOLD)


async def _run_evaluation(
    evaluation: "Evaluation", methods: Sequence[str], concurrency: int, worst_count: int, ordered: bool
) -> list["Score"]:
    """Score each of `methods`, then unload the model, so that only one model is in memory at a time."""
    from serving.cli.progress import ProgressReporter
    from serving.offline.evaluation.methods import METHODS
    from serving.offline.evaluation.report import compute_score

    scores = []
    async with aclosing(evaluation):
        await evaluation.load_model()
        for method in methods:
            trials = []
            with closing(ProgressReporter()) as reporter:
                async for trial in evaluation.run_trials(METHODS[method], concurrency):
                    trials.append(trial)
                    reporter.update(len(trials), len(evaluation), f"{evaluation.name}, {method}")
            scores.append(compute_score(evaluation.name, method, trials, worst_count, ordered=ordered))
    return scores
