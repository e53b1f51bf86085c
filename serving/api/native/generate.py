"""`/v1/generate`, `/v1/generate/batch`, the per-task routes, and `/v1/grammar`."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import fastapi
from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from serving.api import http
from serving.api.bodies import BatchBody, ErrorBody, GenerateBody, JobBody, SchemaOrTask, TaskBody
from serving.errors import ServingError, TooLarge
from serving.pipeline.jobs.job import Job
from serving.pipeline.jobs.replies import build_reply, stream_partials
from serving.pipeline.request import Result, Retry
from serving.types.error_codes import build_error_body
from serving.types.generation import Delta
from serving.types.reply import Partial, Reply

routes = APIRouter(route_class=http.StrictJSONRoute)


class BatchReply(BaseModel):
    results: list[Reply[Any] | ErrorBody]


@routes.post("/v1/generate", name="generate", response_model=Reply[Any])
async def generate_value(body: GenerateBody, request: fastapi.Request) -> Response:
    """Generate a value that matches the schema, or return an error that names the cause."""
    return await _run_job(await _create_job(body, request), body)


@routes.post("/v1/generate/batch", response_model=BatchReply)
async def generate_batch(body: BatchBody, request: fastapi.Request) -> Response:
    """Return a result or an error for each of `inputs`, in order."""
    max_inputs = http.get_pipeline(request).config.limits.batch_inputs
    if len(body.inputs) > max_inputs:
        raise TooLarge(f"{len(body.inputs)} inputs exceed limits.batch_inputs ({max_inputs})", param="inputs")
    job = await _create_job(body, request)

    def serialize_outcome(outcome: Result | ServingError) -> dict[str, Any]:
        try:
            if isinstance(outcome, ServingError):
                raise outcome
            return build_reply(outcome, job.caller.request_id, body.format).model_dump()
        except ServingError as error:
            return build_error_body(error)

    results = [serialize_outcome(outcome) for outcome in await job.run_batch(body.inputs)]
    return http.build_json_response(http.dump_lossless_json({"results": results}))


def create_task_endpoint(name: str) -> Callable[[TaskBody, fastapi.Request], Awaitable[Response]]:
    """Return `/v1/generate` bound to the task `name`, so that the OpenAPI document can declare its types."""

    async def run_task(body: TaskBody, request: fastapi.Request) -> Response:
        job = Job.from_task(http.get_pipeline(request), name, body, http.get_request_context(request))
        return await _run_job(job, body)

    return run_task


async def _create_job(body: JobBody, request: fastapi.Request) -> Job:
    pipeline, caller = http.get_pipeline(request), http.get_request_context(request)
    if body.task is not None:
        return Job.from_task(pipeline, body.task, body, caller)
    contract = await http.get_tenant_contracts(request).compile_schema(body.schema_, "schema")
    return Job(pipeline, contract, body, caller=caller)


async def _run_job(job: Job, body: TaskBody) -> Response:
    if body.stream:
        events = _stream_job(job, body)
        return http.SSEResponse(events, lambda error: http.encode_sse_event(build_error_body(error), "error"))
    result = await job.run(body.input_or_messages, rejected=body.rejected)
    return http.build_json_response(_encode_result(result, job, body))


def _encode_result(result: Result, job: Job, body: TaskBody) -> bytes:
    return http.dump_lossless_json(build_reply(result, job.caller.request_id, body.format).model_dump())


async def _stream_job(job: Job, body: TaskBody) -> AsyncGenerator[bytes, None]:
    events = job.stream(body.input_or_messages, stream=True, rejected=body.rejected)
    async with aclosing(stream_partials(events)) as updates:
        async for update in updates:
            match update:
                case Partial():
                    yield http.encode_sse_event(update, "partial")
                case Delta():
                    yield http.encode_sse_event({"text": update.reasoning}, "reasoning")
                case Retry():
                    yield http.encode_sse_event(update, "retry")
                case Result():
                    yield http.encode_sse_event(_encode_result(update, job, body), "result")


class Deferred(BaseModel):
    pointer: str
    keyword: str


class GrammarReport(BaseModel):
    gbnf: str
    deferred: list[Deferred] = Field(description="Keywords enforced by validation, not by the grammar")
    warnings: tuple[str, ...] = Field(description="Keywords that look like constraints but have no effect")


@routes.post("/v1/grammar", name="grammar", response_model=GrammarReport)
async def get_grammar(body: SchemaOrTask, request: fastapi.Request) -> Response:
    """Return the GBNF grammar that constrains decoding. No model is called."""
    if body.task is not None:
        contract = http.get_pipeline(request).tasks.get_task(body.task).contract
    else:
        contract = await http.get_tenant_contracts(request).compile_schema(body.schema_, "schema")
    deferred = [Deferred(pointer=pointer, keyword=keyword) for pointer, keyword in contract.deferred]
    gbnf = await asyncio.to_thread(lambda: contract.gbnf)  # serializing a large grammar is slow
    return http.build_json_response(GrammarReport(gbnf=gbnf, deferred=deferred, warnings=contract.warnings))
