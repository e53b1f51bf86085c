"""The pipeline's requests, results, events and records."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from grammars import Contract
from serving.config import Settings
from serving.decoding.grounding.index import InputIndex
from serving.errors import Attempt, ContextLengthExceeded, InvalidRequest, OutputLimit, ServingError, TooLarge
from serving.pipeline.prompts.prompt import Instructions, Prompt, build_schema_instructions
from serving.pipeline.prompts.tasks import Task
from serving.types.generation import Delta, Intervention, Message, Token, Usage
from serving.types.inputs import Input
from serving.types.reply import Reading

TurnT = TypeVar("TurnT")


def generate_request_id() -> str:
    return secrets.token_hex(12)


@dataclass(frozen=True, slots=True)
class RequestContext:
    request_id: str = field(default_factory=generate_request_id)
    tenant: str = ""


@dataclass(frozen=True, slots=True)
class Request:
    """One caller request, which may take several attempts."""

    prompt: Prompt
    contract: Contract | None = None
    settings: Settings = field(default_factory=Settings)
    input_text: str = ""  # the user's own text, which offsets refer to
    task: str | None = None
    fallback: str | None = None  # the model to use once the retries are exhausted
    stop: tuple[str, ...] = ()  # for plain text, which ends just after the first of them
    logprobs: int | None = None
    stream: bool = False
    revisable: bool = False  # the client handles `Retry` events
    caller: RequestContext = field(default_factory=RequestContext)
    input: Input | tuple[Message, ...] | None = None  # the original input, for native requests only
    is_chunk: bool = False  # of a longer text
    document_index: InputIndex | None = None  # of the whole text, whose conventions a chunk follows
    tool_mode: Literal["arguments", "calls"] | None = None  # the reply is one call's arguments, or may list calls

    def __post_init__(self) -> None:
        if self.settings.needs_confidence and not self.is_json:
            raise InvalidRequest("`confidence` requires JSON output", param="confidence")

    @property
    def is_json(self) -> bool:
        return self.contract is not None and self.contract.schema is not None

    def build_index(self) -> InputIndex:
        """Index the caller's text. A pasted schema is replaced with spaces, so its bounds are not input values."""
        source = self.input_text
        if self.contract and (schema_length := len(source) - len(self.contract.replace_pasted_schema(source, ""))):
            source = self.contract.replace_pasted_schema(source, " " * schema_length)
        return InputIndex(source, self.settings.locale, self.prompt.context, self.document_index)

    def should_split(self, error: ServingError) -> bool:
        """Return whether chunking is enabled for this input, and `error` means that input or output was too long."""
        if not (isinstance(self.input, str) and self.settings.chunking_enabled):
            return False
        is_context_full = isinstance(error, OutputLimit) and self.settings.max_tokens is None
        return is_context_full or isinstance(error, ContextLengthExceeded | TooLarge)


def build_request(
    turns: Sequence[Message | TurnT],
    input_text: str,
    contract: Contract | None,
    task: Task | None,
    *,
    convert_chat_turns: Callable[[Sequence[Message | TurnT]], list[Message]] | None = None,
    tool_instructions: Instructions = (),
    rejected: Sequence[Attempt] = (),
    **request_fields: Any,
) -> Request:
    """Build the prompt and the request for the caller's `turns`, to which `task`'s template is already applied.

    In a chat, which passes `convert_chat_turns`, the task's system message and the caller's are merged.
    """
    messages = [turn for turn in turns if isinstance(turn, Message)]
    system_texts = [message.content for message in messages if message.role == "system"]
    context = "\n".join([task.instruction_text, *system_texts] if task else system_texts)
    preamble: list[Message] = []
    if task:
        system = task.config.system
        if convert_chat_turns:
            system = "\n\n".join(filter(None, [system, *system_texts]))
            turns = [turn for turn in turns if not (isinstance(turn, Message) and turn.role == "system")]
        preamble = [Message("system", system)] * bool(system) + task.select_examples(input_text)
    messages = convert_chat_turns([*preamble, *turns]) if convert_chat_turns else preamble + messages
    is_preamble_separate = task is not None and convert_chat_turns is None  # the schema then belongs to the preamble
    prompt = Prompt(
        tuple(messages),
        tool_instructions or build_schema_instructions(contract, preamble if is_preamble_separate else messages),
        tuple(rejected),
        contract.replace_pasted_schema(context, "") if contract else context,
        merges_system=bool(preamble) or not is_preamble_separate,
    )
    if task:
        request_fields |= {"task": task.name, "fallback": task.config.fallback}
    return Request(prompt, contract, input_text=input_text, **request_fields)


@dataclass(frozen=True, slots=True)
class Result:
    """An output that satisfies its contract, if it has one."""

    text: str
    value: Any  # the converted value, such as an instance of a Pydantic model
    model: str
    backend: str
    usage: Usage  # of all the attempts
    attempts: int
    data: Any = None  # the value as plain JSON
    interventions: tuple[Intervention, ...] = ()
    truncated: bool = False  # plain text that reached the token limit; a value never is
    reasoning: str = ""
    tokens: tuple[Token, ...] = ()
    confidence: dict[str, float] | None = None  # by JSON Pointer
    needs_review: bool | None = None  # None if there is no loss and no `min_confidence`
    spans: dict[str, tuple[int, int]] | None = None  # of the numbers, dates and verbatim strings, in the source
    pages: dict[str, int] | None = None  # that those spans start on
    disagreements: dict[str, tuple[Reading, ...]] | None = None  # among the chunks
    warnings: tuple[str, ...] = ()  # parts of the schema that look like constraints and have no effect


@dataclass(frozen=True, slots=True)
class Retry:
    """An event that invalidates all previous deltas. It is emitted only if `Request.revisable` is set."""

    problems: tuple[str, ...]


Event = Delta | Retry | Result


@dataclass(slots=True)
class RequestRecord:
    """The outcome of one request. A recorder receives it with either `result` or `error` set."""

    request: Request
    model: str  # of the last attempt; empty if the requested model does not exist
    result: Result | None = None
    error: ServingError | None = None
    attempts: list[Attempt] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    first_output_seconds: float | None = None  # of a stream
    seconds: float = 0.0

    @property
    def backend(self) -> str:
        return self.attempts[-1].backend if self.attempts else ""


# Called on the event loop, so it must not block.
Recorder = Callable[[RequestRecord], None]
