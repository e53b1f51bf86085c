"""Function calling, implemented as plain messages and a contract, so it needs no model or backend support.

For a forced function, the model generates only its arguments. Otherwise it generates either
`{"calls": [{"name": ..., "arguments": ...}]}` or `{"answer": ...}`.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic_core import from_json, to_json

from grammars import Contract, lossless_json
from serving.decoding.values.scanner import iter_cursors
from serving.errors import InvalidRequest
from serving.pipeline.contracts.schema_cache import TenantSchemaCache
from serving.pipeline.prompts.prompt import Instructions
from serving.pipeline.request import Event, Result
from serving.pipeline.stops import StopStringMatcher
from serving.types.generation import Delta, Message, Token

_MAX_CALL_COUNT = 16  # in one reply
_CALLS_TEMPLATE = '{"calls": [{"name": NAME, "arguments": {...}}]}'
_ANSWER_HINT = 'If that is enough, now write {"answer": ...}.'  # or a small model repeats its last call indefinitely


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call, or in a stream the next fragment of the call at `index`."""

    name: str
    arguments: str
    index: int = 0


@dataclass(frozen=True, slots=True)
class ToolResult:
    name: str
    content: str


@dataclass(frozen=True, slots=True)
class ToolCallTurn:
    """An earlier assistant turn that consists of tool calls."""

    calls: list[ToolCall]


@dataclass(frozen=True, slots=True)
class Answer:
    """A `Result`, parsed into content and tool calls."""

    result: Result
    content: str | None
    calls: Sequence[ToolCall]
    tokens: tuple[Token, ...]  # of the content
    stop: str | None  # the stop string that ended the content


Turn = Message | ToolCallTurn | ToolResult
ChatEvent = Delta | ToolCall | Answer


class TurnList(list[Turn]):
    """Builds a request's turns. Consecutive calls form one turn, and a result takes its call's function name."""

    def __init__(self) -> None:
        super().__init__()
        self._name_by_call_id: dict[str | None, str] = {}

    def add_call(self, call: ToolCall, id: str | None = None) -> None:
        if id is not None:
            self._name_by_call_id[id] = call.name
        if self and isinstance(earlier := self[-1], ToolCallTurn):
            earlier.calls.append(call)
        else:
            self.append(ToolCallTurn([call]))

    def add_result(self, content: str, id: str | None, name: str | None = None) -> None:
        self.append(ToolResult(self._name_by_call_id.get(id) or name or "It", content))


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """The output format for a set of tools, and its parser."""

    contract: Contract | None
    instructions: Instructions = ()  # empty when no function can be called
    forced_function: str | None = None  # if set, the output is only this function's arguments
    answer_format: Literal["text", "json"] | None = None  # the type of the `answer` property, if it is allowed
    stop: Sequence[str] = ()

    @classmethod
    async def from_tools(
        cls,
        tools: Sequence[Tool],
        choice: Literal["auto", "required"],
        parallel: bool | None,
        answer: Contract | None,
        contracts: TenantSchemaCache,
    ) -> Self:
        """Build the format for the given tools. `answer` is the contract for an output with no tool call."""
        if not tools:
            return cls(answer)
        contracts.cache.check_size(len(to_json(tools)), "tools")
        argument_contracts = [
            await contracts.compile_schema(tool.parameters, f"tools.{tool.name}.parameters") for tool in tools
        ]
        listing: Instructions = ()
        for tool, contract in zip(tools, argument_contracts, strict=True):
            heading = f"{tool.name}: {tool.description}" if tool.description else tool.name
            listing += ("\n\n", heading, "\nArguments: ", contract)
        if choice == "required" and len(tools) == 1 and not parallel:
            prefix = "Call this function. Reply with its arguments, as JSON."
            return cls(argument_contracts[0], (prefix, *listing), tools[0].name)
        calls = _build_calls_schema(tools, argument_contracts, 1 if parallel is False else _MAX_CALL_COUNT)
        instructions: Instructions = ("You can call these functions:", *listing, "\n\n")
        if choice == "required":
            instructions += (f"To call them, write {_CALLS_TEMPLATE}.",)
            return cls(await contracts.compile_schema(calls, "tools"), instructions)
        if answer and answer.schema is None:
            raise InvalidRequest("`tools` requires a JSON output format, not a regex or grammar", param="tools")
        answer_schema = _build_object_schema(answer=answer.embedded("answer") if answer else {"type": "string"})
        # Small models are sensitive to this wording: with "reply" for "answer", they call a function for a greeting.
        instructions += (f'If the request needs a function, write {_CALLS_TEMPLATE}.\nOtherwise write {{"answer": ',)
        instructions += ("VALUE}, where VALUE follows this schema:\n", answer) if answer else ('"your answer"}.',)
        contract = await contracts.compile_schema({"anyOf": [calls, answer_schema]}, "tools")
        return cls(contract, instructions, answer_format="json" if answer else "text")

    def with_stop_strings(self, stop: Sequence[str]) -> Self:
        """Apply `stop` to a text answer only. A JSON value or a call is never truncated."""
        return replace(self, stop=stop) if stop and (self.contract is None or self.answer_format == "text") else self

    def convert_turns(self, turns: Sequence[Turn]) -> list[Message]:
        """Convert `turns` to plain messages, with earlier calls in this output format."""
        messages: list[Message] = []
        previous: Turn | None = None
        for turn in turns:
            message = self._convert_turn(turn)
            # Many chat templates require alternating roles.
            are_both_messages = isinstance(turn, Message) and isinstance(previous, Message)
            if messages and messages[-1].role == message.role and not are_both_messages:
                message = Message(message.role, f"{messages.pop().content}\n\n{message.content}")
            messages.append(message)
            previous = turn
        if self.answer_format and isinstance(previous, ToolResult):
            messages.append(Message("user", f"{messages.pop().content}\n\n{_ANSWER_HINT}"))
        return messages

    def _convert_turn(self, turn: Turn) -> Message:
        if isinstance(turn, Message):
            return turn
        if isinstance(turn, ToolResult):
            return Message("user", f"{turn.name} returned:\n{turn.content}")
        if [call.name for call in turn.calls] == [self.forced_function]:
            return Message("assistant", turn.calls[0].arguments)
        calls = (
            f'{{"name": {lossless_json.dumps(call.name)}, "arguments": {call.arguments or "{}"}}}'
            for call in turn.calls
        )
        return Message("assistant", f'{{"calls": [{", ".join(calls)}]}}')

    def parse_answer(self, result: Result) -> Answer:
        content, calls = self._parse_result(result)
        matcher = StopStringMatcher(self.stop)
        tokens = () if self.instructions else result.tokens
        filtered = matcher.filter_delta(Delta(content or "", tokens=tokens), is_last=True)
        return Answer(result, content and filtered.text, calls, filtered.tokens, matcher.matched_stop)

    def _parse_result(self, result: Result) -> tuple[str | None, list[ToolCall]]:
        """Return the content and the tool calls of `result`."""
        if self.forced_function:
            return None, [ToolCall(self.forced_function, result.text)]
        if not self.instructions:
            return result.text, []
        value = result.data
        if "answer" in value:
            return lossless_json.dumps(value["answer"]) if self.answer_format == "json" else value["answer"], []
        return None, [
            ToolCall(call["name"], lossless_json.dumps(call["arguments"]), index)
            for index, call in enumerate(value["calls"])
        ]

    async def parse_stream(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[ChatEvent, None]:
        """Yield content deltas and tool calls separately, and then the complete `Answer`."""
        text, parsed_length, sent_length, sent_token_count, matcher = "", 0, 0, 0, StopStringMatcher(self.stop)
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Result):
                    answer = self.parse_answer(event)
                    for call in () if self.forced_function else answer.calls:
                        yield call
                    if answer.content and answer.content[sent_length:]:
                        yield Delta(answer.content[sent_length:], tokens=answer.tokens[sent_token_count:])
                    yield answer
                elif isinstance(event, Delta):
                    content = event
                    if self.instructions:
                        text += event.text
                        new_text = _parse_partial_answer(text)[parsed_length:] if self.answer_format == "text" else ""
                        content, parsed_length = replace(event, text=new_text, tokens=()), parsed_length + len(new_text)
                    filtered = matcher.filter_delta(content)
                    sent_length += len(filtered.text)
                    sent_token_count += len(filtered.tokens)
                    if filtered.text or filtered.reasoning or filtered.tokens:
                        yield filtered
                    if self.forced_function and event.text:
                        yield ToolCall(self.forced_function, event.text)


def _parse_partial_answer(text: str) -> str:
    if next((cursor.path for cursor in iter_cursors(text.encode()) if cursor.path), ()) != ("answer",):
        return ""  # calls are parsed once, when they are complete
    try:
        answer = from_json(text, allow_partial="trailing-strings").get("answer")
    except ValueError:
        return ""
    return answer if isinstance(answer, str) else ""


def _build_calls_schema(tools: Sequence[Tool], contracts: Sequence[Contract], max_call_count: int) -> dict[str, Any]:
    calls = [
        _build_object_schema(name={"const": tool.name}, arguments=contract.embedded(f"tool{index}"))
        for index, (tool, contract) in enumerate(zip(tools, contracts, strict=True))
    ]
    array = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "maxItems": max_call_count}
    return _build_object_schema(calls=array)


def _build_object_schema(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
