"""The `strictserve batch` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serving.cli import options
from serving.errors import ServingError

if TYPE_CHECKING:
    from serving.offline.batch.executors import BatchExecutor
    from serving.offline.batch.formats import Outcome
    from serving.offline.batch.inputs import BatchInputs
    from serving.offline.batch.output import Progress

_EXIT_ROWS_FAILED = 3  # 1 is a runtime error, 2 a usage error
_MAX_FAILURES_PRINTED = 3


def run_batch_command(
    context: typer.Context,
    input: Annotated[Path, typer.Argument(metavar="INPUT", help="JSON Lines, a table, or a directory of documents.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .jsonl, .xlsx, .csv or .tsv file.")],
    schema: options.SchemaOption = None,
    task: options.TaskOption = None,
    column: options.ColumnOption = None,
    encoding: options.EncodingOption = "utf-8",
    delimiter: Annotated[str | None, typer.Option(metavar="C", help="By default a comma, semicolon or tab.")] = None,
    header_line: options.HeaderLineOption = None,
    quotes: Annotated[bool | None, typer.Option(help="Whether quotes enclose cells, or are only text.")] = None,
    sheet: options.SheetOption = None,
    split: options.SplitOption = None,
    part_size: options.PartSizeOption = None,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="Send requests to this server.")] = None,
    model: options.ModelOption = None,
    config: options.ConfigOption = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help="By default, enough to saturate the engine.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Replace the output, rather than resume it.")] = False,
    max_tokens: options.MaxTokensOption = None,
    on_limit: options.OnLimitOption = None,
    on_conflict: options.OnConflictOption = None,
    locale: options.LocaleOption = None,
    temperature: options.TemperatureOption = None,
    seed: options.SeedOption = None,
) -> None:
    """Write a value or an error for each row of INPUT. Rerun the same command to resume an interrupted run."""
    import asyncio

    from serving.config.schemas import load_schema
    from serving.files.table import TableLayout
    from serving.offline.batch.executors import LocalExecutor, RemoteExecutor
    from serving.offline.batch.inputs import BatchInputs, RowReader
    from serving.pipeline.pipeline import Pipeline

    options.require_schema_or_task(schema, task)
    if url and config:
        raise typer.BadParameter("--url and --config are mutually exclusive: the server uses its own models.yaml")
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n '):
        message = f"expected `tab` or one character other than a quote or space, got {delimiter!r}"
        raise typer.BadParameter(message, param_hint="--delimiter")
    settings = options.build_settings(context, for_files=input.is_dir())
    executor: BatchExecutor
    if url:
        remote_settings = settings.model_copy(update={"model": model} if model else {})
        executor = RemoteExecutor(url, task if schema is None else load_schema(schema), remote_settings)
    else:
        pipeline = Pipeline(options.load_command_config(config, model))
        executor = LocalExecutor(options.build_job(pipeline, schema, task, settings))

    inputs = BatchInputs(RowReader(input, TableLayout(column or (), encoding, delimiter, header_line, quotes, sheet)))
    for note in inputs.reader.notes.values():
        options.print_note(note)
    if not input.is_dir() and not column:
        options.print_note(f"the model reads {', '.join(map(repr, inputs.selected_columns))}; choose with --column")
    progress = asyncio.run(_run_with_progress(inputs, executor, output, concurrency, restart))
    lossy = f", and {progress.lossy:,} had something lost or replaced" if progress.lossy else ""
    print(f"{output}: {progress.rows:,} rows, of which {progress.failed:,} failed{lossy}", file=sys.stderr)
    if progress.failed:
        raise typer.Exit(_EXIT_ROWS_FAILED)


async def _run_with_progress(
    inputs: "BatchInputs", executor: "BatchExecutor", path: Path, concurrency: int | None, restart: bool
) -> "Progress":
    from serving.offline.batch.run import run_batch

    listener = _ConsoleListener(path, restart)
    try:
        return await run_batch(inputs, executor, path, listener=listener, max_concurrency=concurrency, restart=restart)
    finally:
        listener.close()
        await executor.aclose()


class _ConsoleListener:
    def __init__(self, output: Path, restart: bool) -> None:
        from serving.cli.progress import ProgressReporter

        self._output, self._restart = output, restart
        self._reporter = ProgressReporter()
        self._progress: Progress | None = None
        self._failure_count, self._warned = 0, False

    def on_progress(self, progress: "Progress") -> None:
        if self._progress is None and progress.rows:
            options.print_note(f"resuming after row {progress.rows:,}")
        self._progress = progress
        self._reporter.update(progress.rows, progress.total, f"{progress.failed:,} failed")

    def on_row_finished(self, row_number: int, outcome: "Outcome") -> None:
        """Print the first failures immediately, since an incorrect option may cause every row to fail."""
        if isinstance(outcome, ServingError):
            self._failure_count += 1
            if self._failure_count <= _MAX_FAILURES_PRINTED:
                print(f"row {row_number:,} failed: {str(outcome)!r}", file=sys.stderr)
        elif outcome.warnings and not self._warned:  # schema warnings are identical for every row
            self._warned = True
            options.print_warnings(outcome.warnings)

    def close(self) -> None:
        self._reporter.close()
        if (progress := self._progress) and progress.rows < progress.total:
            flag_hint = "without --restart" if self._restart else "again"
            status = f"{progress.rows:,} of {progress.total:,} rows are saved in {self._output}"
            print(f"{status}: to resume, run the same command {flag_hint}", file=sys.stderr)
