"""Replays journal entries."""

from dataclasses import replace
from typing import Any

import grammars
from grammars import Contract, Violation
from serving.config import Config, Settings
from serving.errors import InvalidRequest
from serving.observability.journal import Entry
from serving.pipeline.contracts.schema_cache import compile_eagerly
from serving.pipeline.jobs.job import Job
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.prompts.prompt import parse_stored_prompt
from serving.pipeline.prompts.tasks import Task
from serving.pipeline.request import Request, RequestContext, Result


async def replay_entry(config: Config, entry: Entry, overrides: dict[str, Any]) -> Result:
    """Run `entry` again, with `overrides` replacing its settings."""
    pipeline = Pipeline(config.model_copy(update={"journal": None}))
    try:
        settings = Settings(**entry.settings | overrides)
        job = _create_job(pipeline, entry, settings)
        await pipeline.router.start([config.resolve_model_name((job.settings if job else settings).model)])
        if job is None:
            contract = _compile_stored_contract(entry)
            prompt = parse_stored_prompt(entry.prompt, contract)
            return await pipeline.run(Request(prompt, contract, settings, entry.source, stop=entry.stop))
        if isinstance(entry.input, tuple):  # they may be a row that was stored as its prompt, with the row's source
            return await pipeline.run(replace(await job.build_request(entry.input), input_text=entry.source))
        return await job.run(entry.input)
    finally:
        await pipeline.aclose()


def get_entry_contract(config: Config, entry: Entry) -> Contract:
    """Return the current contract that a correction of `entry` must satisfy."""
    if entry.json_schema is None:
        raise InvalidRequest("the entry's output is plain text, but a case requires a JSON value: use --dismiss")
    if entry.task in config.tasks:
        return Task.load(entry.task, config.tasks[entry.task], config.directory).contract
    return compile_eagerly(entry.json_schema, "schema")


def validate_output(contract: Contract, text: str) -> None:
    try:
        contract.validate(text)
    except Violation as violation:
        raise InvalidRequest(f"the value does not match the schema: {violation}") from violation


def _create_job(pipeline: Pipeline, entry: Entry, settings: Settings) -> Job | None:
    """Create a job from the task's current definition, or return None to resend the stored prompt."""
    if entry.task in pipeline.tasks:
        return Job.from_task(pipeline, entry.task or "", settings, RequestContext())
    if settings.chunking_enabled and entry.json_schema is not None:
        return Job(pipeline, compile_eagerly(entry.json_schema, "schema"), settings)
    return None


def _compile_stored_contract(entry: Entry) -> Contract | None:
    if entry.grammar is not None:
        return compile_eagerly(entry.grammar, "grammar", grammars.gbnf)
    return None if entry.json_schema is None else compile_eagerly(entry.json_schema, "schema")
