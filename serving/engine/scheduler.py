"""The scheduler: admits sequences and builds each batch.

Prompt, forced and draft tokens are all tokens that are not yet in the KV cache, so they share one code path.
"""

import heapq
from bisect import insort
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, cycle

from serving.decoding.spec_decode import DraftSpan, DraftStatistics
from serving.engine.cache import KVCacheSlot, PrefixCache, get_common_prefix_length
from serving.engine.costs import ATTENTION_TILE_TOKENS, BatchCostModel
from serving.engine.model import ModelRunner, SequenceInput
from serving.engine.sequence import Sequence

_PREFILL_CHUNK_TOKENS = 128  # per pass while other sequences are decoding, to bound their latency
_MAX_DECODE_TOKENS = 16  # a sequence with more uncomputed tokens counts as a prefill
_RESERVED_TOKENS = 64  # expected growth of each running sequence
_MIN_PENDING_PREFIX_TOKENS = 16  # shortest prefix worth waiting for another sequence to compute
_INITIAL_OVERHEAD_FRACTION = 0.4  # of a pass's overhead; the prior until a tenant has statistics
_MAX_TENANTS = 32  # with draft statistics
_OVERHEAD_DECAY = 0.95  # per forward pass


@dataclass(slots=True)
class ScheduledSequence:
    sequence: Sequence
    segment: SequenceInput
    draft_spans: list[DraftSpan] = field(default_factory=list)  # the draft at the end of `segment`


class Scheduler:
    def __init__(self, model: ModelRunner, costs: BatchCostModel | None, max_num_seqs: int) -> None:
        self.waiting: list[Sequence] = []  # in order of arrival
        self.running: list[Sequence] = []
        self.cache = PrefixCache(model)
        self._model = model
        self._speculator = costs and _Speculator(model, costs)
        self._max_num_seqs = max_num_seqs
        self._arrival_order: dict[Sequence, int] = {}  # in order of arrival
        self._arrival_counter = count()
        self._step_cycle = cycle(range(4))
        self._preempted: set[Sequence] = set()  # not readmitted until another sequence finishes
        self._needs_admission = False  # a waiting sequence may have become admissible

    def add_sequence(self, sequence: Sequence) -> None:
        self._arrival_order[sequence] = next(self._arrival_counter)
        self.waiting.append(sequence)
        self._needs_admission = True

    def schedule(self, *, speculate: bool) -> list[ScheduledSequence]:
        if self._needs_admission:
            self._admit_waiting_sequences()
        batch = self._schedule_running_sequences()
        if self._speculator and speculate:
            self._speculator.add_drafts(batch)
            self._speculator.pad_batch(batch)
        return batch

    def remove_sequence(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
            self._preempted.discard(sequence)
        else:
            self._release_slot(sequence)
            self._preempted.clear()
        del self._arrival_order[sequence]
        self._needs_admission = True

    def preempt_newest(self) -> None:
        """Move the newest running sequence to the waiting queue. It keeps its tokens, which are recomputed later."""
        sequence = max(self.running, key=self._arrival_order.__getitem__)
        self._release_slot(sequence)
        insort(self.waiting, sequence, key=self._arrival_order.__getitem__)
        self._preempted.add(sequence)

    def _release_slot(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.cache.release_slot(sequence.slot)
        sequence.slot = None

    def _admit_waiting_sequences(self) -> None:
        """Admit the waiting sequences that fit in the KV cache, oldest first.

        A sequence that does not fit is skipped only while older running sequences alone would block it.
        """
        self._needs_admission, free_slots = False, self._max_num_seqs - len(self.running)
        for sequence in list(self.waiting):
            if not free_slots:
                return
            if self.running and not self._can_allocate(sequence, self.running):
                older = [other for other in self.running if self._arrival_order[other] < self._arrival_order[sequence]]
                if not older or self._can_allocate(sequence, older):
                    return
                continue
            free_slots -= 1
            if self._should_wait_for_prefix(sequence):
                self._needs_admission = True
                continue
            sequence.slot = self.cache.acquire_slot(sequence.get_tokens(), sequence.request.tenant)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = len(sequence.slot.tokens)
            self.waiting.remove(sequence)
            self.running.append(sequence)

    def _can_allocate(self, sequence: Sequence, others: list[Sequence]) -> bool:
        if sequence in self._preempted:
            return False
        group = [*others, sequence]
        needed = sum(len(member) + _RESERVED_TOKENS for member in group)
        for index, member in enumerate(group):
            if needed > self._model.capacity:
                shared = _find_shared_prefix(member, group[:index])[1]
                needed -= shared if self._model.supports_rollback else min(shared, self._count_cached_tokens(member))
        return needed <= self._model.capacity

    def _should_wait_for_prefix(self, sequence: Sequence) -> bool:
        """Return whether a running sequence is about to compute a prefix that `sequence` can reuse."""
        slot, shared = _find_shared_prefix(sequence, self.running)
        if slot is None or shared < self._count_cached_tokens(sequence) + _MIN_PENDING_PREFIX_TOKENS:
            return False
        return self._model.supports_rollback or self.cache.plan_checkpoint(slot, shared)

    def _count_cached_tokens(self, sequence: Sequence) -> int:
        """Return the prefix cache hit length of `sequence`: actual if it is running, otherwise prospective."""
        if sequence.slot is not None:
            return sequence.cached_tokens or 0
        return self.cache.match_prefix(sequence.get_tokens(), sequence.request.tenant)[1]

    def _schedule_running_sequences(self) -> list[ScheduledSequence]:
        """Batch the uncomputed tokens, shortest sequence first, so that a long prefill never starves a decode.

        So that short prefills do not starve a long one, every fourth pass puts the oldest prefill right after the
        decodes.
        """
        batch: list[ScheduledSequence] = []
        slots = [(sequence, sequence.slot) for sequence in self.running if sequence.slot is not None]
        token_budget = self._model.batch_size if len(slots) == 1 else min(_PREFILL_CHUNK_TOKENS, self._model.batch_size)
        pending = {sequence: len(sequence) - len(slot.tokens) for sequence, slot in slots}
        prompts = [sequence for sequence in pending if pending[sequence] > _MAX_DECODE_TOKENS]
        if next(self._step_cycle) == 0 and prompts:
            pending[min(prompts, key=self._arrival_order.__getitem__)] = _MAX_DECODE_TOKENS
        for sequence, slot in sorted(slots, key=lambda pair: pending[pair[0]]):
            start = len(slot.tokens)
            tokens = sequence.get_tokens(start)
            checkpoints = slot.checkpoint_positions
            if checkpoints and (size := checkpoints[0] - start) < len(tokens) and size <= token_budget:
                batch.append(ScheduledSequence(sequence, SequenceInput(slot.seq_id, start, tokens[:size], [])))
                token_budget -= size
            elif len(tokens) <= token_budget:
                batch.append(ScheduledSequence(sequence, SequenceInput(slot.seq_id, start, tokens, [len(tokens) - 1])))
                token_budget -= len(tokens)
            elif token_budget:
                # Avoid a short final chunk.
                is_full_chunk = batch or len(tokens) >= token_budget + ATTENTION_TILE_TOKENS
                size = token_budget if is_full_chunk else max(token_budget // 2, 1)
                batch.append(ScheduledSequence(sequence, SequenceInput(slot.seq_id, start, tokens[:size], [])))
                break
        return batch


def _find_shared_prefix(sequence: Sequence, others: list[Sequence]) -> tuple[KVCacheSlot | None, int]:
    """Return the slot among `others` with the longest prefix in common with `sequence`, and that length."""
    tokens, tenant = sequence.get_tokens(), sequence.request.tenant
    same_tenant = (other for other in others if other.request.tenant == tenant)
    matches = ((other.slot, get_common_prefix_length(tokens, other.get_tokens())) for other in same_tenant)
    return max(matches, key=lambda pair: pair[1], default=(None, 0))


class _Speculator:
    """Selects how many draft tokens of each sequence enter a batch, using the cost model."""

    def __init__(self, model: ModelRunner, costs: BatchCostModel) -> None:
        self._model = model
        self._costs = costs
        self._get_statistics = lru_cache(_MAX_TENANTS)(lambda tenant: DraftStatistics())
        # A batch of this size costs little more than one token, so it may include low-probability drafts.
        sizes, base = range(1, len(costs.batches) + 1), costs.estimate_seconds(1)
        self._free_token_count = max(n for n in sizes if costs.estimate_seconds(n) <= base + n * costs.token / 3)

    def add_drafts(self, batch: list[ScheduledSequence]) -> None:
        """Add draft spans to `batch` in descending probability, maximizing the expected time saved.

        An accepted token must be computed in any case. The rest is overhead: each pass's fixed cost, and rejected
        tokens. So an accepted span saves the current mean overhead per sampled token, which is low for good drafts.
        """
        ready = [(item, self._get_statistics(item.sequence.request.tenant)) for item in batch if item.segment.outputs]
        if not ready:
            return
        costs, size, depth = self._costs, _count_tokens(batch), _get_mean_length(batch)
        token_seconds, tenants = costs.token + depth * costs.attention, {stats for _, stats in ready}
        overhead_seconds, sample_count = map(sum, zip(*(stats.overhead for stats in tenants), strict=True))
        sample_overhead = (overhead_seconds + _INITIAL_OVERHEAD_FRACTION * costs.overhead) / (sample_count + 1)
        for stats in tenants:
            stats.min_probability = token_seconds / (token_seconds + sample_overhead) if token_seconds else 0.0
            stats.free_tokens = max((self._free_token_count - size) // len(ready), 0)
        drafts = [[(item, span) for span in item.sequence.decoder.propose_draft(stats)] for item, stats in ready]
        proposals = list(heapq.merge(*drafts, key=lambda proposal: -proposal[1].probability))
        expected_tokens, expected_samples = float(size), float(len(ready))
        best = (expected_tokens * token_seconds - costs.find_cheapest_size(size, depth)[0], expected_samples)
        span_count = 0
        for rank, (_, span) in enumerate(proposals[: self._model.max_outputs - len(ready)], start=1):
            size += len(span.tokens)
            expected_tokens += span.probability * len(span.tokens)
            expected_samples += span.probability
            if size > self._model.batch_size:
                break
            net_seconds = expected_tokens * token_seconds - costs.find_cheapest_size(size, depth)[0]
            net_seconds -= (len(ready) + rank - expected_samples) * costs.row
            if net_seconds + expected_samples * sample_overhead > best[0] + best[1] * sample_overhead:
                best, span_count = (net_seconds, expected_samples), rank
        for stats in tenants:
            seconds, samples = stats.overhead
            stats.overhead = (_OVERHEAD_DECAY * seconds + max(-best[0], 0), _OVERHEAD_DECAY * samples + best[1])
        for item, span in proposals[:span_count]:
            item.draft_spans.append(span)
            item.segment.tokens += span.tokens
            item.segment.outputs.append(len(item.segment.tokens) - 1)

    def pad_batch(self, batch: list[ScheduledSequence]) -> None:
        """Pad `batch` to a larger size if that is cheaper. Padding is discarded like a rejected draft."""
        size = _count_tokens(batch)
        padding = min(self._costs.find_cheapest_size(size, _get_mean_length(batch))[1], self._model.batch_size) - size
        segment = next((item.segment for item in batch if item.segment.outputs), None)
        if segment is not None:
            segment.tokens += segment.tokens[-1:] * padding


def _count_tokens(batch: list[ScheduledSequence]) -> int:
    return sum(len(item.segment.tokens) for item in batch)


def _get_mean_length(batch: list[ScheduledSequence]) -> int:
    return sum(item.segment.start + len(item.segment.tokens) for item in batch) // len(batch)
