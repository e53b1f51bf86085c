"""Backend requests and events. `serving.decoding` imports this module, so it must not import Pydantic."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, get_args

from grammars import Contract


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str


def convert_system_messages(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Convert system messages to user messages, and merge adjacent ones: such templates require alternating roles."""
    turns = groupby(messages, lambda message: message.role == "assistant")
    return tuple(
        Message("assistant" if is_assistant else "user", "\n\n".join(m.content for m in turn))
        for is_assistant, turn in turns
    )


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The defaults are greedy decoding. Penalties count only output tokens. `Settings` validates the ranges."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 disables the filter
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None


@dataclass(frozen=True, slots=True)
class BackendRequest:
    """The request for one attempt. `messages` already contain the schema, tools and retry feedback."""

    messages: tuple[Message, ...]
    contract: Contract | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None  # new tokens, `prefix` apart; None leaves the context as the limit
    on_limit: Literal["error", "close"] = "error"
    on_conflict: Literal["error", "force"] = "error"
    prefix: str = ""  # output already generated; the backend continues it and does not repeat it
    input_text: str = ""  # the user's own text, which values are usually copied from
    context: str = ""  # the caller's other text, such as a system message, which may state facts too
    locale: str | None = None  # how `input_text` writes numbers and dates
    logprobs: int | None = None  # report each token's log-probability, with this many alternatives
    reasoning_tokens: int | None = None  # a thinking model's budget; 0 turns thinking off
    stream: bool = False  # if False, a backend may merge deltas
    tenant: str = ""  # caches and statistics are isolated per tenant

    @property
    def lookup_text(self) -> str:
        """The text for prompt lookup: `input_text`, or the last message if that is empty."""
        return self.input_text or self.messages[-1].content


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0  # reasoning included
    cached_tokens: int = 0  # of the prompt
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))


@dataclass(frozen=True, slots=True)
class Token:
    piece: bytes
    logprob: float | None  # None for a forced token
    alternatives: tuple[tuple[bytes, float], ...] = ()


LosslessKind = Literal["quote_escaped", "respelt", "deduplicated", "repaired", "reasoning_cut"]
# Only old journals hold `loop_cut`.
LossyKind = Literal["nulled", "overridden", "shortened", "dropped", "span_restarted", "loop_cut"]
Unverified = Literal["ambiguous", "ungrounded"]  # the value is unchanged, but the input does not confirm it


@dataclass(frozen=True, slots=True)
class Intervention:
    """Something that we did to a reply, beyond holding it to its grammar."""

    kind: LosslessKind | LossyKind | Unverified
    pointer: str  # the JSON Pointer of the value concerned
    # Pydantic reads `metadata` as arguments of `Field`. `wanted` is the model's original text.
    wanted: str | None = field(default=None, metadata={"exclude_if": lambda text: text is None})
    alternatives: tuple[str, ...] = field(default=(), metadata={"exclude_if": lambda texts: not texts})

    @property
    def lossy(self) -> bool:
        """Whether this intervention dropped or replaced data."""
        return self.kind in get_args(LossyKind)

    @property
    def needs_review(self) -> bool:
        return self.kind not in get_args(LosslessKind)

    def __str__(self) -> str:
        wanted = "" if self.wanted is None else f" (the model wanted {self.wanted!r})"
        alternatives = f" (it may also be {' or '.join(self.alternatives)})" if self.alternatives else ""
        return f"{self.pointer or 'the value'}: {self.kind}{wanted}{alternatives}"


@dataclass(frozen=True, slots=True)
class Conflict:
    """An input value that the schema's `keyword` forbids at `pointer`."""

    pointer: str
    keyword: str
    text: str


@dataclass(frozen=True, slots=True)
class Delta:
    """An increment of output, in whole characters. It is never retracted."""

    text: str = ""
    reasoning: str = ""
    tokens: tuple[Token, ...] = ()  # the tokens of `text`, when log-probabilities were asked for
    interventions: tuple[Intervention, ...] = ()
    usage: Usage = Usage()  # the total so far, for a reader that stops early
    backend: str = field(default="", compare=False)  # likewise; the router fills it in, on streams


@dataclass(frozen=True, slots=True)
class FinishEvent:
    finish_reason: Literal["stop", "length"]
    usage: Usage
    backend: str
    constrained: bool = True  # whether decoding enforced the contract; if not, the text may need repair
    guard_verified: bool = False  # the guard verified that the output follows the backend's grammar
    conflict: Conflict | None = None  # the conflict that aborted generation
