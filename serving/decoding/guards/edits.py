"""The interface between a decoder and the code that edits its output: the guard and the logits processors."""

from typing import NamedTuple, Protocol

from grammars import Contract
from serving.types.generation import Intervention


class Edit(NamedTuple):
    """Keep the first `length` bytes of the output, append `text`, and continue decoding under `grammar`."""

    length: int
    text: bytes
    grammar: Contract
    stop: int | None = None  # if set, `text` replaces bytes [`length`, `stop`), and later bytes may be kept
    logprob: float | None = None  # the model's logprob for the value that `text` represents
    intervention: Intervention | None = None  # reported if the edit is applied; the guard keeps its own list


class PartialOutput(Protocol):
    """The guard's view of an incomplete output. Rolled-back text is excluded from usage and the token limit."""

    text: bytearray

    def count_tokens(self, length: int) -> int:
        """Return the completion token count, including reasoning, when `text` had `length` bytes."""

    def get_logprob(self, start: int, stop: int) -> float:
        """Return the summed logprob of the tokens that overlap bytes [`start`, `stop`). Unscored tokens count as 0."""
