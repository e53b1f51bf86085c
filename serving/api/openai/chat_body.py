"""The body of a request to `/v1/chat/completions`."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from serving.api.bodies import Content
from serving.api.chat.exchange import Conversation, ToolConfig
from serving.api.chat.fields import MAX_TOOL_COUNT, Function, TopLogprobCount, get_logprob_count
from serving.api.chat.tools import ToolCall as Call
from serving.api.chat.tools import Turn, TurnList
from serving.api.openai.choices_body import ChoicesBody
from serving.types.generation import Message


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str = ""
    function: CalledFunction


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    refusal: str | None = None  # replaces `content` in an assistant message
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = Field(default=None, description="Replaced by `tool_calls`")
    audio: None = None


class ChatTool(BaseModel):
    type: Literal["function"]
    function: Function


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatBody(ChoicesBody):
    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: TopLogprobCount | None = None
    tools: list[ChatTool] = Field(default=[], max_length=MAX_TOOL_COUNT)
    tool_choice: Literal["none", "auto", "required"] | ChatTool | AllowedChoice = "auto"
    parallel_tool_calls: bool | None = None

    # Accepted only with their no-op values.
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    prediction: dict[str, Any] | None = None

    def to_conversation(self) -> Conversation:
        logprobs = get_logprob_count(self.logprobs, self.top_logprobs)
        turns, constraint, tool_config = self._build_turns(), self.get_constraint(), self._build_tool_config()
        return Conversation(self, turns, constraint, tool_config, self.stop, logprobs, self.reasoning_token_budget)

    def _build_turns(self) -> list[Turn]:
        turns = TurnList()
        for message in self.messages:
            if message.role == "tool":
                turns.add_result(message.content, message.tool_call_id, message.name)
                continue
            if (text := message.content or message.refusal or "") or not message.tool_calls:
                content = f"{message.name}: {text}" if message.name else text
                turns.append(Message("system" if message.role == "developer" else message.role, content))
            for call in message.tool_calls or ():
                turns.add_call(Call(call.function.name, call.function.arguments), call.id)
        return turns

    def _build_tool_config(self) -> ToolConfig:
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(choice, ChatTool):
            return ToolConfig.from_forced_function(functions, choice.function.name)
        if isinstance(choice, AllowedChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolConfig(functions, choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return ToolConfig(functions, choice, parallel=self.parallel_tool_calls)
