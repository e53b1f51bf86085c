"""The response format shared by chat and text completions: a list of choices, streamed or not, and their usage."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

import fastapi

from serving.api.chat.exchange import PreparedChatRequest
from serving.api.chat.reports import Json, serialize_extensions
from serving.api.chat.tools import Answer, ChatEvent
from serving.api.http import SSEResponse, build_json_response, encode_sse_event
from serving.api.openai.choices_body import ChoicesBody
from serving.types.error_codes import build_error_body
from serving.types.generation import Usage


@dataclass(frozen=True, slots=True)
class ChoiceFormat:
    """The object names and choice serializers of chat completions or text completions."""

    id_prefix: str
    response_object: str
    chunk_object: str
    serialize: Callable[[Answer], Json]
    create_serializer: Callable[[], Callable[[ChatEvent], Iterable[Json]]]  # called once per streamed choice


async def create_choices_response(
    prompts: Sequence[PreparedChatRequest], body: ChoicesBody, choice_format: ChoiceFormat
) -> fastapi.Response:
    requests = [prepared.copy_for_choice(choice_index) for prepared in prompts for choice_index in range(body.n)]
    request_id = prompts[0].request.caller.request_id
    envelope = {"id": f"{choice_format.id_prefix}-{request_id}", "created": int(time.time()), "model": prompts[0].model}
    if body.stream:
        chunks = _encode_stream(requests, body, envelope | {"object": choice_format.chunk_object}, choice_format)
        return SSEResponse(chunks, lambda error: encode_sse_event(build_error_body(error)))
    answers = await _run_concurrently(requests)
    choices = [_build_choice(index, choice_format.serialize(answer), answer) for index, answer in enumerate(answers)]
    usage = _build_usage(answers, body.n)
    return build_json_response(envelope | {"object": choice_format.response_object, "choices": choices, "usage": usage})


async def _run_concurrently(requests: Sequence[PreparedChatRequest]) -> list[Answer]:
    if len(requests) == 1:
        return [await requests[0].generate_answer()]
    tasks = [asyncio.create_task(prepared.generate_answer()) for prepared in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:  # one error fails the request, so cancel the remaining choices
            task.cancel()


async def _encode_stream(
    requests: Sequence[PreparedChatRequest], body: ChoicesBody, envelope: Json, choice_format: ChoiceFormat
) -> AsyncGenerator[bytes, None]:
    answers: list[Answer] = []
    for index, prepared in enumerate(requests):
        serialize_chunk = choice_format.create_serializer()
        async with aclosing(prepared.stream_events()) as events:
            async for event in events:
                *leading, fields = serialize_chunk(event)
                choices = [*(_build_choice(index, extra) for extra in leading), _build_choice(index, fields, event)]
                if isinstance(event, Answer):
                    answers.append(event)
                yield b"".join(encode_sse_event(envelope | {"choices": [choice]}) for choice in choices)
    if body.stream_options.include_usage:
        yield encode_sse_event(envelope | {"choices": [], "usage": _build_usage(answers, body.n)})
    yield b"data: [DONE]\n\n"


def _build_choice(index: int, fields: Json, event: ChatEvent | None = None) -> Json:
    choice = {"index": index, "logprobs": None, "finish_reason": None} | fields
    if not isinstance(event, Answer):
        return choice
    # A value truncated to valid JSON still reports "stop", since the SDK discards any response with "length".
    finish_reason = "tool_calls" if event.calls else "length" if event.result.truncated else "stop"
    return choice | {"finish_reason": finish_reason} | serialize_extensions(event.result)


def _build_usage(answers: Sequence[Answer], choices_per_prompt: int) -> Json:
    """Sum the usage of `answers`. As in OpenAI's API, a prompt is counted once for all its choices."""
    usages = [answer.result.usage for answer in answers]
    prompt_usage, total = sum(usages[::choices_per_prompt], Usage()), sum(usages, Usage())
    return {
        "prompt_tokens": prompt_usage.prompt_tokens,
        "completion_tokens": total.completion_tokens,
        "total_tokens": prompt_usage.prompt_tokens + total.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": prompt_usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": total.reasoning_tokens},
    }
