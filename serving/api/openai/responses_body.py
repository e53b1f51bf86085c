"""The body of a request to `/v1/responses`. The route is stateless, so each request has the whole conversation."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from serving.api.bodies import Content, TextMessage
from serving.api.chat.exchange import Constraint, Conversation, ToolConfig
from serving.api.chat.fields import MAX_TOOL_COUNT, Effort, Function, TopLogprobCount, get_logprob_count
from serving.api.chat.tools import ToolCall, Turn, TurnList
from serving.api.openai.common import OpenAIBody, ResponseFormat
from serving.types.generation import Message

ID_PREFIXES = {"reasoning": "rs_", "message": "msg_", "function_call": "fc_"}


class MessageItem(TextMessage):
    type: Literal["message"]


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: Content


class ReasoningItem(BaseModel):
    """Accepted because clients send it back, but omitted from the prompt, as chat templates omit earlier reasoning."""

    type: Literal["reasoning"]


class ItemReference(BaseModel):
    type: Literal["item_reference"]
    id: str


def _normalize_input(input: Any) -> Any:
    if isinstance(input, str):
        input = [{"role": "user", "content": input}]
    if not isinstance(input, list):
        return input
    return [{"type": _infer_item_type(item)} | item if isinstance(item, dict) else item for item in input]


def _infer_item_type(item: dict[str, Any]) -> str:
    return "item_reference" if item.keys() == {"id"} else "message"


def _validate_not_empty(items: list[Any]) -> list[Any]:
    if all(isinstance(item, MessageItem) and not item.content.strip() for item in items):
        raise ValueError("every message in `input` is empty")
    return items


Item = Annotated[MessageItem | CallItem | CallOutputItem | ReasoningItem | ItemReference, Field(discriminator="type")]
Items = Annotated[
    list[Item],
    Field(min_length=1),
    BeforeValidator(_normalize_input, json_schema_input_type=str | list[Item]),
    AfterValidator(_validate_not_empty),
]


class FunctionTool(Function):
    type: Literal["function"]
    strict: bool | None = None
    allowed_callers: list[Literal["direct"]] | None = Field(default=None, exclude=True)


class NamedChoice(BaseModel):
    type: Literal["function"]
    name: str


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


class TextOptions(BaseModel, extra="forbid"):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(BaseModel):
    effort: Effort | None = None


class ResponsesBody(OpenAIBody):
    field_aliases: ClassVar[Mapping[str, str]] = {"max_output_tokens": "max_tokens"}

    input: Items
    instructions: str | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOL_COUNT)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool | None = None
    top_logprobs: TopLogprobCount | None = None
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(default=[])

    # Accepted only with their no-op values.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    max_tool_calls: int | None = None  # applies only to built-in tools
    stream_options: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_stateful_fields(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and (fields.get("previous_response_id") or fields.get("conversation")):
            raise ValueError("`previous_response_id` and `conversation` are unsupported: send earlier items in `input`")
        return fields

    @property
    def logprobs(self) -> bool:
        return "message.output_text.logprobs" in self.include or bool(self.top_logprobs)

    def to_conversation(self, resolve_reference: Callable[[str], str]) -> Conversation:
        """Build the conversation. `resolve_reference` returns the text of an earlier output message by its id."""
        return Conversation(
            self,
            self._build_turns(resolve_reference),
            Constraint("text.format", self.text.format.get_schema() if self.text.format else None),
            self._build_tool_config(),
            logprobs=get_logprob_count(self.logprobs, self.top_logprobs),
            reasoning_tokens=self.get_reasoning_budget(self.reasoning.effort),
        )

    def _build_turns(self, resolve_reference: Callable[[str], str]) -> list[Turn]:
        turns = TurnList()
        if self.instructions:
            turns.append(Message("system", self.instructions))
        for item in self.input:
            match item:
                case MessageItem():
                    turns.append(item.to_message())
                case CallItem():
                    turns.add_call(ToolCall(item.name, item.arguments), item.call_id)
                case CallOutputItem():
                    turns.add_result(item.output, item.call_id, item.name)
                case ItemReference() if not item.id.startswith(ID_PREFIXES["reasoning"]):
                    turns.append(Message("assistant", resolve_reference(item.id)))
        return turns

    def _build_tool_config(self) -> ToolConfig:
        choice = self.tool_choice
        if isinstance(choice, NamedChoice):
            return ToolConfig.from_forced_function(self.tools, choice.name)
        if isinstance(choice, AllowedChoice):
            return ToolConfig(self.tools, choice.mode, [tool.name for tool in choice.tools], self.parallel_tool_calls)
        return ToolConfig(self.tools, choice, parallel=self.parallel_tool_calls)
