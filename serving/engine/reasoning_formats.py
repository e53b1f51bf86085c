"""Reasoning tags of each model family, and message normalization for chat templates."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from serving.types.generation import BackendRequest, Message, convert_system_messages


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """A reasoning block is `opening`, the reasoning text and `closing`. The answer follows it."""

    start: str  # the tag that `opening` begins with
    end: str  # the tag that `closing` begins with
    opening: str
    closing: str
    answer_prefix: str = ""  # starts the answer directly, in a format where every output names its channel

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start)

    def get_answer_suffix(self, prompt: str) -> str | None:
        """Return the suffix for `prompt` that skips the reasoning block, or None if opening it depends on the model."""
        if self.is_open(prompt):
            return f"\n{self.closing}"
        return self.answer_prefix or ("" if prompt.rstrip().endswith(self.end) else None)


def _create_format(start: str, end: str, *, inside: str = "", after: str = "") -> ReasoningFormat:
    return ReasoningFormat(start, end, start + inside, end + after)


_FINAL_CHANNEL = "<|channel|>final<|message|>"
_HARMONY_CLOSING = f"<|end|><|start|>assistant{_FINAL_CHANNEL}"
HARMONY = ReasoningFormat("<|channel|>", "<|end|>", "<|channel|>analysis<|message|>", _HARMONY_CLOSING, _FINAL_CHANNEL)
REASONING_FORMATS = (
    HARMONY,  # gpt-oss
    _create_format("<think>", "</think>", inside="\n", after="\n\n"),
    _create_format("[THINK]", "[/THINK]"),  # Mistral
    _create_format("<|channel>", "<channel|>", inside="thought\n"),  # Gemma 4
    _create_format("<seed:think>", "</seed:think>"),
)


def is_reasoning_allowed(request: BackendRequest) -> bool:
    """Return whether reasoning is enabled for `request`. A `prefix` disables it, and a grammar requires a budget."""
    budget = request.reasoning_tokens
    return not request.prefix and (request.contract is None if budget is None else budget > 0)


def normalize_messages(messages: Sequence[Message], *, has_system_role: bool) -> tuple[Message, ...]:
    """Merge the leading system messages and convert later ones to user messages: many templates allow only one."""
    if not has_system_role:
        return convert_system_messages(messages)
    leading = [message.content for message in takewhile(lambda message: message.role == "system", messages)]
    rest = tuple(messages[len(leading) :])
    if any(message.role == "system" for message in rest):
        rest = convert_system_messages(rest)
    return (Message("system", "\n\n".join(leading)), *rest) if leading else rest
