"""The `strictserve extract` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from serving.cli import options

if TYPE_CHECKING:
    from serving.config import Config
    from serving.pipeline.jobs.job import Job
    from serving.pipeline.request import Result


def extract_value(
    context: typer.Context,
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="The input; - reads standard input.")] = None,
    file: Annotated[Path | None, typer.Option(metavar="PATH", help="A PDF, Word, HTML or text file.")] = None,
    schema: options.SchemaOption = None,
    task: options.TaskOption = None,
    model: options.ModelOption = None,
    config: options.ConfigOption = None,
    max_tokens: options.MaxTokensOption = None,
    on_limit: options.OnLimitOption = None,
    on_conflict: options.OnConflictOption = None,
    locale: options.LocaleOption = None,
    temperature: options.TemperatureOption = None,
    seed: options.SeedOption = None,
    format: Annotated[Literal["json", "yaml", "xml"], typer.Option()] = "json",
    encoding: options.EncodingOption = "utf-8",
    split: options.SplitOption = None,
    part_size: options.PartSizeOption = None,
    details: Annotated[bool, typer.Option("--details", help="Print the full reply, with spans and pages.")] = False,
) -> None:
    """Print one value that matches the schema, without starting a server."""
    import asyncio

    from grammars import lossless_json
    from serving.files.documents import Document, read_document
    from serving.pipeline.jobs.replies import build_reply
    from serving.pipeline.pipeline import Pipeline

    if (text is None) == (file is None):
        raise typer.BadParameter("pass exactly one of TEXT and --file")
    document = read_document(file, encoding) if file else Document(options.read_text_argument(text or ""))
    settings = options.build_settings(context, for_files=file is not None)
    pipeline = Pipeline(_optimize_for_single_request(options.load_command_config(config, model)))
    job = options.build_job(pipeline, schema, task, settings)
    result = asyncio.run(_run_job(job, document.text))
    reply = document.annotate_reply(build_reply(result, job.caller.request_id, format))
    options.print_reply_notes(reply)
    if details or not (output := reply.text):
        output = lossless_json.dumps(reply.model_dump() if details else reply.data, indent=2)
    sys.stdout.buffer.write(output.removesuffix("\n").encode() + b"\n")


def _optimize_for_single_request(config: "Config") -> "Config":
    """Return `config` with minimal startup time: vLLM takes minutes, so launch it only if it is the only backend.

    Clearing a full-size KV cache can take longer than generation, so the CPU engine reserves a small one.
    """
    models = {}
    for name, model in config.models.items():
        backends = tuple(
            backend.model_copy(update={"reserve": backend.reserve or 1024}) if backend.kind == "llamacpp" else backend
            for backend in model.backends
            if backend.kind != "vllm" or backend.url
        )
        models[name] = model.model_copy(update={"backends": backends or model.backends})
    return config.model_copy(update={"models": models})


async def _run_job(job: "Job", text: str) -> "Result":
    pipeline = job.pipeline
    try:
        await job.build_request(text)  # reject invalid input before the model loads
        # Load the model first, so that a download does not count against the request deadline.
        await pipeline.start(job.settings.model)
        return await job.run(text)
    finally:
        await pipeline.aclose()
