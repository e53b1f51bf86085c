"""The engine loop, which owns the model: schedule a batch, run the forward pass and verify the drafts."""

import logging
import threading

from serving.decoding.vocabulary import Logits
from serving.engine.cache import get_common_prefix_length
from serving.engine.costs import BatchCostModel
from serving.engine.model import CacheFull, ModelRunner
from serving.engine.scheduler import ScheduledSequence, Scheduler
from serving.engine.sequence import Sequence
from serving.errors import BackendUnavailable, Overloaded, ServingError

logger = logging.getLogger(__name__)


class Engine:
    """Runs the engine thread. Only `check_queue_capacity`, `submit_sequence` and `close` are thread-safe."""

    def __init__(
        self, model: ModelRunner, costs: BatchCostModel | None, *, max_num_seqs: int, max_queue_size: int
    ) -> None:
        """If `costs` is None, speculative decoding is disabled."""
        self._model = model
        self._scheduler = Scheduler(model, costs, max_num_seqs)
        self._max_num_seqs, self._max_requests = max_num_seqs, max_num_seqs + max_queue_size
        self._condition = threading.Condition()
        self._sequences: set[Sequence] = set()  # submitted and unfinished
        self._new_sequences: list[Sequence] = []
        self.is_alive = True
        self._thread = threading.Thread(target=self._run_loop, name="engine", daemon=True)
        self._thread.start()

    @property
    def queue_depth(self) -> int:
        """The number of sequences waiting for a slot or for KV cache capacity."""
        return max(len(self._sequences) - self._max_num_seqs, len(self._scheduler.waiting))

    def check_queue_capacity(self) -> None:
        with self._condition:
            if not self.is_alive:
                raise BackendUnavailable("The engine has stopped.")
            limit = self._max_requests
            if len(self._sequences) >= limit and sum(not s.cancelled for s in self._sequences) >= limit:
                raise Overloaded(f"The engine's queue is full: `slots` + `queue` = {self._max_requests} requests.")

    def submit_sequence(self, sequence: Sequence) -> None:
        with self._condition:
            self.check_queue_capacity()
            self._sequences.add(sequence)
            self._new_sequences.append(sequence)
            self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self.is_alive = False
            self._condition.notify()
        self._thread.join()

    def _run_loop(self) -> None:
        try:
            while self._process_input_queue():
                if self._scheduler.running or self._scheduler.waiting:
                    self._run_step()
        except Exception:
            logger.exception("The engine failed")
        finally:
            with self._condition:
                self.is_alive = False
                for sequence in self._sequences:
                    sequence.emit(BackendUnavailable("The engine has stopped."))
                self._sequences.clear()

    def _process_input_queue(self) -> bool:
        """Wait for a sequence, add new ones and remove cancelled ones. Return False if the engine is closed."""
        with self._condition:
            self._condition.wait_for(lambda: self._sequences or not self.is_alive)
            new_sequences, self._new_sequences = self._new_sequences, []
        for sequence in new_sequences:
            self._scheduler.add_sequence(sequence)
            if sequence.finish_reason:  # the grammar forced the entire output
                self._emit_output(sequence)
        for sequence in [s for s in (*self._scheduler.running, *self._scheduler.waiting) if s.cancelled]:
            self._remove_sequence(sequence)
        return self.is_alive

    def _run_step(self) -> None:
        batch, logits = self._execute_batch()
        row = 0
        for scheduled in batch:
            self._scheduler.cache.append_segment(scheduled.segment)
            if rows := len(scheduled.segment.outputs):
                self._update_from_output(scheduled, logits[row : row + rows])
                row += rows

    def _execute_batch(self) -> tuple[list[ScheduledSequence], Logits]:
        """Run one batch. While the KV cache is full, evict prefixes, then drop drafts, then preempt sequences."""
        batch, speculating = self._scheduler.schedule(speculate=True), True
        while True:
            try:
                return batch, self._model.forward([scheduled.segment for scheduled in batch])
            except CacheFull:
                if self._scheduler.cache.evict_slot():
                    continue
                if not speculating:
                    if len(self._scheduler.running) == 1:
                        raise  # unreachable: one sequence's token limit fits in the KV cache
                    self._scheduler.preempt_newest()
                batch, speculating = self._scheduler.schedule(speculate=False), False

    def _update_from_output(self, scheduled: ScheduledSequence, logits: Logits) -> None:
        sequence, slot = scheduled.sequence, scheduled.sequence.slot
        assert slot is not None
        prefix_length = len(sequence.prefix_token_ids)
        unchanged = min(prefix_length, len(slot.tokens))
        try:
            sequence.verify_draft(scheduled.draft_spans, logits)
        except Exception as error:
            self._fail_sequence(sequence, error)
            return
        # Remove rejected drafts, padding and edited tokens from the KV cache.
        kept_count = unchanged + get_common_prefix_length(slot.tokens[unchanged:], sequence.get_tokens(unchanged))
        max_length = kept_count if sequence.finish_reason else len(sequence) - 1
        self._scheduler.cache.truncate_slot(slot, min(kept_count, max_length))
        if len(sequence.prefix_token_ids) > prefix_length:  # reasoning ended; a rollback should not recompute it
            self._scheduler.cache.plan_checkpoint(slot, len(sequence.prefix_token_ids) - 1)
        self._emit_output(sequence)

    def _emit_output(self, sequence: Sequence) -> None:
        if sequence.finish_reason:
            self._remove_sequence(sequence)  # before emitting, so that the client's next request finds a free slot
        try:
            sequence.emit_output()
        except Exception as error:
            self._fail_sequence(sequence, error)

    def _fail_sequence(self, sequence: Sequence, error: Exception) -> None:
        """Fail only `sequence`. Sequences never modify the model or the KV cache, so the others can continue."""
        if sequence in self._sequences:
            self._remove_sequence(sequence)
        if not isinstance(error, ServingError):
            logger.error("Decoding failed for a request", exc_info=error)
            error = ServingError("The engine failed on this request. The server's log has the cause.")
        sequence.emit(error)

    def _remove_sequence(self, sequence: Sequence) -> None:
        self._scheduler.remove_sequence(sequence)
        with self._condition:
            self._sequences.remove(sequence)
