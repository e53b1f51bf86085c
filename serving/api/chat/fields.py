"""Request fields shared by the chat protocols."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from serving.api.bodies import Body
from serving.api.chat.tools import Tool
from serving.errors import InvalidRequest

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ANY_OBJECT = {"type": "object"}
MAX_TOOL_COUNT = 128
_REASONING_TOKENS: dict[Effort | bool, int] = {False: 0, "none": 0, "minimal": 128, "low": 512, "medium": 2048}
# These efforts are capped at half of `max_tokens`, which leaves the rest for the answer.
_CAPPED_REASONING_TOKENS: dict[Effort | bool, int] = {"high": 8192, "xhigh": 16384, "max": 32768, True: 2048}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def ensure_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16), BeforeValidator(ensure_list)
]
TopLogprobCount = Annotated[int, Field(ge=0, le=20)]


def get_logprob_count(logprobs: bool, top_logprobs: int | None) -> int | None:
    """Return the number of alternatives to report per token, or None if `logprobs` is off."""
    if top_logprobs and not logprobs:
        raise InvalidRequest("top_logprobs requires logprobs: true", param="top_logprobs")
    return (top_logprobs or 0) if logprobs else None


class ClientBody(Body):
    """`Settings`, accepting the field aliases and sentinel values of other servers."""

    field_aliases: ClassVar[Mapping[str, str]] = {}

    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        fields: dict[str, Any] = {}
        for key, value in body.items():
            if value is not None and fields.setdefault(name := cls.field_aliases.get(key) or key, value) != value:
                raise ValueError(f"`{name}` is set under two aliases with different values: remove `{key}`")
        if fields.get("max_tokens") == -1:  # no limit
            del fields["max_tokens"]
        if fields.get("top_k") == -1:  # every token
            fields["top_k"] = 0
        if fields.get("top_p") == 0:  # greedy decoding
            fields |= {"top_p": 1.0, "top_k": 1}
        return fields

    def get_reasoning_budget(self, *efforts: Effort | bool | None) -> int | None:
        """Return the budget or None. Precedence: False in `efforts`, `reasoning_tokens`, then the first effort."""
        if False in efforts:
            return 0
        requested = sorted(filter(None, efforts), key=lambda effort: effort is True)
        if self.reasoning_tokens is not None or not requested:
            return self.reasoning_tokens
        if (effort := requested[0]) in _REASONING_TOKENS:
            return _REASONING_TOKENS[effort]
        budget = _CAPPED_REASONING_TOKENS[effort]
        return min(budget, self.max_tokens // 2) if self.max_tokens else budget


class Function(BaseModel):
    """`strict` is not read: arguments always fit their schema."""

    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def to_tool(self) -> Tool:
        parameters = self.parameters or _NO_ARGUMENTS
        if parameters.get("properties") == {}:  # elsewhere that leaves an object open, but here it means no arguments
            parameters = _NO_ARGUMENTS | parameters
        # Arguments are an object, even if their schema omits `type`.
        return Tool(self.name, self.description or "", parameters if "type" in parameters else parameters | ANY_OBJECT)
