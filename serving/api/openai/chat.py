"""`/v1/chat/completions`."""

from collections.abc import Iterator, Sequence
from functools import partial

import fastapi

from serving.api.chat.exchange import PreparedChatRequest
from serving.api.chat.reports import Json, serialize_logprobs
from serving.api.chat.tools import Answer, ChatEvent, ToolCall
from serving.api.http import StrictJSONRoute
from serving.api.openai.chat_body import ChatBody
from serving.api.openai.choices import ChoiceFormat, create_choices_response
from serving.pipeline.request import generate_request_id
from serving.types.generation import Delta, Token

routes = fastapi.APIRouter(route_class=StrictJSONRoute)


@routes.post("/v1/chat/completions", name="chat_completions")
async def create_chat_completion(body: ChatBody, request: fastapi.Request) -> fastapi.Response:
    prepared = await PreparedChatRequest.from_conversation(body.to_conversation(), request)
    serialize, create_serializer = partial(_serialize_choice, body), partial(_ChoiceSerializer, body)
    choice_format = ChoiceFormat("chatcmpl", "chat.completion", "chat.completion.chunk", serialize, create_serializer)
    return await create_choices_response([prepared], body, choice_format)


def _serialize_choice(body: ChatBody, answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.content, "refusal": None}
    if answer.calls:
        message["tool_calls"] = [_format_tool_call(call) for call in answer.calls]
    return {"message": message | _format_reasoning(answer.result.reasoning)} | _format_logprobs(body, answer.tokens)


class _ChoiceSerializer:
    def __init__(self, body: ChatBody) -> None:
        self._body = body
        self._role_sent = False
        self._call_count = 0

    def __call__(self, event: ChatEvent) -> Iterator[Json]:
        if not self._role_sent:  # a separate chunk, since the SDK does not parse a choice's first chunk
            self._role_sent = True
            yield {"delta": {"role": "assistant"}}
        match event:
            case Delta():
                delta = {"content": event.text} | _format_reasoning(event.reasoning)
                yield {"delta": delta} | _format_logprobs(self._body, event.tokens)
            case ToolCall():
                # Clients concatenate every string in a tool call's deltas, so its name and id are sent once.
                is_new_call = event.index == self._call_count
                call = _format_tool_call(event) if is_new_call else {"function": {"arguments": event.arguments}}
                self._call_count = event.index + 1
                yield {"delta": {"tool_calls": [{"index": event.index} | call]}}
            case Answer():
                yield {"delta": {}}


def _format_tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{generate_request_id()}", "type": "function", "function": function}


def _format_reasoning(text: str) -> Json:
    """Return `text` under both keys: vLLM's clients read `reasoning`, and llama.cpp's read `reasoning_content`."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _format_logprobs(body: ChatBody, tokens: Sequence[Token]) -> Json:
    return {"logprobs": {"content": serialize_logprobs(tokens), "refusal": None}} if body.logprobs else {}
