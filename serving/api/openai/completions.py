"""`/v1/completions`. The served models are chat-tuned, so each prompt is sent as a user message."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, Literal, Self

import fastapi
from pydantic import BeforeValidator, Field, model_validator

from serving.api.chat.exchange import Conversation, PreparedChatRequest
from serving.api.chat.fields import TopLogprobCount, ensure_list
from serving.api.chat.reports import Json, serialize_logprobs
from serving.api.chat.tools import Answer, ChatEvent
from serving.api.http import StrictJSONRoute
from serving.api.openai.choices import ChoiceFormat, create_choices_response
from serving.api.openai.choices_body import ChoicesBody
from serving.types.generation import Delta, Message, Token

routes = fastapi.APIRouter(route_class=StrictJSONRoute)

_MAX_CHOICES = 32


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        list[str], Field(min_length=1), BeforeValidator(ensure_list, json_schema_input_type=str | list[str])
    ]
    logprobs: TopLogprobCount | None = None

    # Accepted only with their no-op values.
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _validate_prompts(self) -> Self:
        if not all(prompt.strip() for prompt in self.prompt):
            raise ValueError("`prompt` is empty")
        if len(self.prompt) * self.n > _MAX_CHOICES:
            raise ValueError(f"{len(self.prompt)} prompts times n={self.n} exceeds the limit of {_MAX_CHOICES} choices")
        return self

    def to_conversation(self, prompt: str) -> Conversation:
        turns, constraint = [Message("user", prompt)], self.get_constraint()
        budget = self.reasoning_token_budget
        return Conversation(self, turns, constraint, stop=self.stop, logprobs=self.logprobs, reasoning_tokens=budget)


@routes.post("/v1/completions", name="completions")
async def create_completion(body: CompletionBody, request: fastapi.Request) -> fastapi.Response:
    conversations = map(body.to_conversation, body.prompt)
    prepared = [await PreparedChatRequest.from_conversation(each, request) for each in conversations]
    serialize, create_serializer = partial(_serialize_choice, body), partial(_ChoiceSerializer, body)
    choice_format = ChoiceFormat("cmpl", "text_completion", "text_completion", serialize, create_serializer)
    return await create_choices_response(prepared, body, choice_format)


def _serialize_choice(body: CompletionBody, answer: Answer) -> Json:
    return _format_text(body, answer.content or "", answer.tokens, 0)


class _ChoiceSerializer:
    def __init__(self, body: CompletionBody) -> None:
        self._body = body
        self._offset = 0

    def __call__(self, event: ChatEvent) -> Iterator[Json]:
        if isinstance(event, Delta):
            yield _format_text(self._body, event.text, event.tokens, self._offset)
            self._offset += len(event.text)
        else:
            yield {"text": ""}


def _format_text(body: CompletionBody, text: str, tokens: Sequence[Token], offset: int) -> Json:
    if body.logprobs is None:
        return {"text": text}
    rows = serialize_logprobs(tokens)
    columns = {
        "tokens": [row["token"] for row in rows],
        "token_logprobs": [row["logprob"] for row in rows],
        "top_logprobs": [{top["token"]: top["logprob"] for top in row["top_logprobs"]} for row in rows],
        "text_offset": [*accumulate((_count_utf8_lead_bytes(token) for token in tokens), initial=offset)][:-1],
    }
    return {"text": text, "logprobs": columns}


def _count_utf8_lead_bytes(token: Token) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in token.piece)
