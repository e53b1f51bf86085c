"""KV cache slots and prefix caching. A finished request leaves its tokens in its slot for reuse.

A recurrent or hybrid model cannot be truncated at an arbitrary position, so it rolls back to saved checkpoints.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from serving.engine.model import ModelRunner, SequenceInput

_MIN_SHARED_TOKENS = 32  # a shorter match is only the chat template
_GENERATION_PROMPT_TOKENS = 16  # templates render these differently once the turn is history
_MAX_COPIED_CHECKPOINTS = 2  # from earlier requests; each takes tens of megabytes in a real model
_MAX_PLANNED_CHECKPOINTS = 3
_MAX_CHECKPOINTS = 6  # per slot; at the limit, a new checkpoint replaces the latest


@dataclass(slots=True, eq=False)
class KVCacheSlot:
    seq_id: int
    tenant: str = ""
    tokens: list[int] = field(default_factory=list)  # exactly the tokens in the model's KV cache
    checkpoints: dict[int, bytes] = field(default_factory=dict)  # recurrent state, keyed by token count
    checkpoint_positions: list[int] = field(default_factory=list)  # planned checkpoints, ascending


def get_common_prefix_length(first: Sequence[int], second: Sequence[int], min_length: int = 0) -> int:
    """Return the common prefix length, known to be at least `min_length`. Slices compare faster than a loop."""
    low, high = min_length, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class PrefixCache:
    def __init__(self, model: ModelRunner) -> None:
        self._model = model
        self._slots = [KVCacheSlot(index) for index in range(model.slot_count)]
        self._idle = list(self._slots)  # in eviction order

    def match_prefix(self, tokens: list[int], tenant: str, *, usable: bool = True) -> tuple[KVCacheSlot | None, int]:
        """Return the slot, busy or idle, with the longest prefix of `tokens`, and that length.

        The last token is excluded, since its logits are needed.
        """
        best, length = None, 0
        for slot in self._slots:
            # One comparison determines whether this slot has a longer match.
            if slot.tenant != tenant or length >= len(slot.tokens):
                continue
            if slot.tokens[: length + 1] == tokens[: length + 1]:
                common = min(get_common_prefix_length(slot.tokens, tokens, length + 1), len(tokens) - 1)
                if (matched := self._get_restorable_length(slot, common) if usable else common) > length:
                    best, length = slot, matched
        return best, length

    def acquire_slot(self, tokens: list[int], tenant: str) -> KVCacheSlot:
        if self._model.supports_rollback:
            return self._allocate_slot(tokens, tenant)
        _, common_length = self.match_prefix(tokens, tenant, usable=False)  # later prompts may diverge here too
        slot = self._allocate_slot(tokens, tenant)
        self.plan_checkpoint(slot, min(common_length, len(tokens) - _GENERATION_PROMPT_TOKENS))
        self.plan_checkpoint(slot, len(tokens) - _GENERATION_PROMPT_TOKENS)
        return slot

    def plan_checkpoint(self, slot: KVCacheSlot, length: int) -> bool:
        """Schedule a checkpoint at `length`, or merge it with a nearby one. Return False if none is scheduled."""
        if self._model.supports_rollback or length <= len(slot.tokens):
            return False
        positions, distance = slot.checkpoint_positions, length - max(slot.checkpoints, default=0)
        nearby = next((position for position in positions if abs(position - length) < _MIN_SHARED_TOKENS), None)
        if nearby is not None:
            positions[positions.index(nearby)] = min(nearby, length)
        elif len(positions) < _MAX_PLANNED_CHECKPOINTS and distance >= _MIN_SHARED_TOKENS:
            positions.append(length)
        else:
            return False
        positions.sort()
        return True

    def _allocate_slot(self, tokens: list[int], tenant: str) -> KVCacheSlot:
        source, length = self.match_prefix(tokens, tenant)
        prefix = tokens[:length]
        matching = [slot for slot in self._idle if slot.tenant == tenant and slot.tokens[:length] == prefix]
        # Requests with a common prefix reuse their own slots, and do not evict the only copy of another prompt.
        can_reuse = length >= _MIN_SHARED_TOKENS and len(matching) >= max(len(self._slots) // 4, 1)
        slot = matching[0] if can_reuse else self._idle[0]
        self._idle.remove(slot)
        checkpoints = self._copy_checkpoints(source, length) if source else {}
        if slot in matching:
            slot.checkpoints = checkpoints
            self.truncate_slot(slot, length)
            return slot
        self.truncate_slot(slot, 0)
        slot.tenant = tenant
        if source is not None:
            self._model.copy_prefix(source.seq_id, slot.seq_id, length)
            slot.tokens, slot.checkpoints = prefix, checkpoints
            if checkpoints:
                self._restore_prefix(slot, length)  # `copy_prefix` copied the source's latest state
        return slot

    def _copy_checkpoints(self, source: KVCacheSlot, length: int) -> dict[int, bytes]:
        if self._model.supports_rollback:
            return {}
        states = source.checkpoints | {length: source.checkpoints.get(length) or self._model.save_state(source.seq_id)}
        positions = sorted(position for position in states if position <= length)
        return {position: states[position] for position in positions[-_MAX_COPIED_CHECKPOINTS:]}

    def release_slot(self, slot: KVCacheSlot) -> None:
        slot.checkpoint_positions.clear()
        self._idle.insert(len(self._idle) if slot.tokens else 0, slot)

    def evict_slot(self) -> bool:
        """Clear the least recently used idle slot that holds tokens. Return False if there is none."""
        slot = next((slot for slot in self._idle if slot.tokens), None)
        if slot is not None:
            self.truncate_slot(slot, 0)
        return slot is not None

    def append_segment(self, segment: SequenceInput) -> None:
        """Record that the model has computed `segment`."""
        slot = self._slots[segment.seq_id]
        assert len(slot.tokens) == segment.start
        slot.tokens += segment.tokens
        if slot.checkpoint_positions and slot.checkpoint_positions[0] == len(slot.tokens):
            if len(slot.checkpoints) >= _MAX_CHECKPOINTS:
                del slot.checkpoints[max(slot.checkpoints)]
            slot.checkpoints[slot.checkpoint_positions.pop(0)] = self._model.save_state(slot.seq_id)

    def truncate_slot(self, slot: KVCacheSlot, length: int) -> None:
        """Keep at most `length` tokens. A recurrent model rolls back to a checkpoint and recomputes the rest."""
        if length < len(slot.tokens):
            self._restore_prefix(slot, self._get_restorable_length(slot, length))
            self.plan_checkpoint(slot, length)  # otherwise each edit would recompute the whole output

    def _get_restorable_length(self, slot: KVCacheSlot, length: int) -> int:
        if self._model.supports_rollback or length == len(slot.tokens):
            return length
        return max((count for count in slot.checkpoints if count <= length), default=0)

    def _restore_prefix(self, slot: KVCacheSlot, length: int) -> None:
        if slot.checkpoints:
            if length and not self._model.restore_state(slot.seq_id, slot.checkpoints[length]):
                length = 0
            slot.checkpoints = {count: state for count, state in slot.checkpoints.items() if count <= length}
        self._model.truncate_sequence(slot.seq_id, length)
        del slot.tokens[length:]
