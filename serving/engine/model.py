"""The model interface of the engine. It is minimal so that tests can fake it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from serving.decoding.vocabulary import Logits, Vocabulary


class CacheFull(Exception):
    """Raised, before any computation, when the KV cache has too few free cells for a batch."""


@dataclass(slots=True)
class SequenceInput:
    """Tokens to append to one sequence in the KV cache."""

    seq_id: int
    start: int  # position of the first token
    tokens: list[int]
    outputs: list[int]  # ascending indices into `tokens` that need logits


class ModelRunner(Protocol):
    vocabulary: Vocabulary
    context: int  # maximum sequence length
    capacity: int  # KV cache size in tokens, shared by all slots
    slot_count: int
    batch_size: int
    max_outputs: int
    supports_rollback: bool  # false for recurrent models, which can only restore a saved state

    def forward(self, segments: Sequence[SequenceInput]) -> Logits:
        """Return one row of logits per output, in order. The rows are valid until the next call."""

    def truncate_sequence(self, seq_id: int, length: int) -> None: ...

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        """Share the first `length` tokens of `source` with the empty sequence `target`, without copying cells."""

    def save_state(self, seq_id: int) -> bytes:
        """Return the recurrent state of `seq_id`."""

    def restore_state(self, seq_id: int, state: bytes) -> bool:
        """Load a `state` saved at a prefix of `seq_id`, to allow truncation there. Return False if out of space."""

    def close(self) -> None: ...
