"""A session backed by an in-process pipeline."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from serving.client.session import Session
from serving.config import Settings
from serving.errors import ServingError
from serving.pipeline.contracts.schema_cache import compile_eagerly
from serving.pipeline.jobs.job import Job
from serving.pipeline.jobs.replies import build_reply, stream_partials
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.request import RequestContext, Result
from serving.types.inputs import Input
from serving.types.reply import Partial, Reply


class LocalSession(Session):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def _generate_updates(
        self, schema: object, input: Input, settings: Settings, *, stream: bool
    ) -> AsyncGenerator[Partial | Reply[Any], None]:
        job = await self._create_job(schema, settings)
        async with aclosing(stream_partials(job.stream(input, stream=stream))) as updates:
            async for update in updates:
                if isinstance(update, Partial):
                    yield update
                elif isinstance(update, Result):
                    yield _build_reply(update, job, schema)

    async def _generate_batch(
        self, schema: object, inputs: Sequence[Input], settings: Settings
    ) -> list[Reply[Any] | ServingError]:
        job = await self._create_job(schema, settings)
        outcomes = await job.run_batch(inputs)
        return [_build_reply(outcome, job, schema) if isinstance(outcome, Result) else outcome for outcome in outcomes]

    async def aclose(self) -> None:
        await self._pipeline.aclose()

    async def _create_job(self, schema: object, settings: Settings) -> Job:
        if isinstance(schema, str):
            return Job.from_task(self._pipeline, schema, settings, RequestContext())
        return Job(self._pipeline, await asyncio.to_thread(compile_eagerly, schema, "schema"), settings)


def _build_reply(result: Result, job: Job, schema: object) -> Reply[Any]:
    """Convert `result` to a `Reply`. For a task or a JSON Schema, `data` is plain JSON, as it is over HTTP."""
    reply = build_reply(result, job.caller.request_id)
    return reply if isinstance(schema, str | dict | bool) else reply.model_copy(update={"data": result.value})
