"""The batch loop: validate saved progress, process the remaining rows and save periodically."""

import asyncio
import hashlib
from contextlib import aclosing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Protocol

from pydantic_core import to_json

from serving.errors import InvalidRequest, ServingError
from serving.files.documents import Document
from serving.files.writing import check_distinct_files
from serving.offline.batch.executors import BatchExecutor
from serving.offline.batch.formats import LineFormat, Outcome, WorkbookFormat, create_format
from serving.offline.batch.inputs import BatchInputs, Row
from serving.offline.batch.output import OutputWriter, Progress, StagedOutputWriter
from serving.offline.batch.retry import OutageRetrier
from serving.pipeline.ordering import map_ordered

_SAVE_INTERVAL_SECONDS = 0.5


class BatchListener(Protocol):
    def on_progress(self, progress: Progress) -> None:
        """Report `progress` when the model is ready and after each save."""

    def on_row_finished(self, row_number: int, outcome: Outcome) -> None:
        """Report the `outcome` of a row. `row_number` is 1-based."""


async def run_batch(
    inputs: BatchInputs,
    executor: BatchExecutor,
    path: Path,
    *,
    listener: BatchListener,
    max_concurrency: int | None = None,
    restart: bool = False,
) -> Progress:
    """Write one result per row of `inputs` to `path`. `max_concurrency` defaults to the executor's capacity."""
    check_distinct_files(path, inputs.reader.path)
    schema, job = await executor.describe_job()
    format = create_format(path, inputs, schema)
    job |= {"schema": schema, "input": inputs.digest, "choice of columns": inputs.selected_columns}
    digests = {name: hashlib.sha256(to_json(component)).hexdigest() for name, component in job.items()}
    writer = partial(StagedOutputWriter, format.write_workbook) if isinstance(format, WorkbookFormat) else OutputWriter
    initial = Progress(job=digests, total=inputs.row_count)
    with writer(path, initial, format.header, restart=restart, mode=inputs.reader.mode) as output:
        if output.row_count < inputs.row_count:
            default_concurrency = await executor.load_model()
            listener.on_progress(output.saved)
            await _process_rows(output, format, inputs, executor, max_concurrency or default_concurrency, listener)
        output.finalize_output()
        return output.saved


async def _process_rows(
    output: OutputWriter,
    format: LineFormat,
    inputs: BatchInputs,
    executor: BatchExecutor,
    concurrency: int,
    listener: BatchListener,
) -> None:
    retrier = OutageRetrier(executor.run_input)

    async def run_row(row: Row) -> Outcome:
        try:
            input = await asyncio.to_thread(inputs.get_model_input, row) if row.file else inputs.get_model_input(row)
        except InvalidRequest as error:
            return error
        if not isinstance(input, Document):
            return await retrier.run_with_retries(input)
        outcome = await retrier.run_with_retries(input.text)
        return outcome if isinstance(outcome, ServingError) else input.annotate_reply(outcome)

    async def write_rows() -> None:
        async with aclosing(map_ordered(run_row, islice(inputs, output.row_count, None), concurrency)) as outcomes:
            async for row, outcome in outcomes:
                failed = isinstance(outcome, ServingError)
                lossy = not isinstance(outcome, ServingError) and bool(outcome.losses)
                output.append_row(format.format_row(row, outcome), failed=failed, lossy=lossy)
                listener.on_row_finished(output.row_count, outcome)

    writer_task = asyncio.create_task(write_rows())
    try:
        while not writer_task.done():
            try:
                await asyncio.wait([writer_task], timeout=_SAVE_INTERVAL_SECONDS)
            finally:  # also on SIGINT
                output.flush_rows()
                listener.on_progress(output.saved)
        writer_task.result()
    finally:
        writer_task.cancel()
        await asyncio.wait([writer_task])
