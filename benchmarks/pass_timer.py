"""Time the model's forward passes in this process.

`python -m benchmarks.pass_timer FILE ARGS` runs `strictserve ARGS`, then writes its forward passes to FILE.
"""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from serving.decoding.vocabulary import Logits
from serving.engine.model import SequenceInput
from serving.engine.scheduler import ScheduledSequence, Scheduler


class ForwardPass(NamedTuple):
    start: float  # `time.perf_counter`, which is comparable across the processes of a machine
    seconds: float
    prompt_share: float  # fraction of the batch's tokens that are prompt tokens


def record_passes() -> list[ForwardPass]:
    """Patch the engine to time each forward pass, and return the list that it appends to."""
    from serving.engine.llama import LlamaModel  # the GPU benchmark imports this module without llama.cpp

    passes: list[ForwardPass] = []
    schedule, forward, prompt_fraction = Scheduler.schedule, LlamaModel.forward, 0.0

    def record_schedule(scheduler: Scheduler, *, speculate: bool) -> list[ScheduledSequence]:
        nonlocal prompt_fraction
        batch = schedule(scheduler, speculate=speculate)
        prompt_tokens = sum(
            len(item.segment.tokens[: max(len(item.sequence.prefix_token_ids) - item.segment.start, 0)])
            for item in batch
        )
        prompt_fraction = prompt_tokens / sum(len(item.segment.tokens) for item in batch)
        return batch

    def record_forward(model: LlamaModel, segments: Sequence[SequenceInput]) -> Logits:
        start = time.perf_counter()
        logits = forward(model, segments)
        passes.append(ForwardPass(start, time.perf_counter() - start, prompt_fraction))
        return logits

    Scheduler.schedule, LlamaModel.forward = record_schedule, record_forward  # type: ignore[method-assign,assignment]
    return passes


def get_timed_command(file: Path) -> list[str]:
    """Return a replacement for the `strictserve` command that writes its forward passes to `file`."""
    return [sys.executable, "-m", "benchmarks.pass_timer", str(file)]


def read_passes(file: Path) -> list[ForwardPass]:
    return [ForwardPass(*fields) for fields in json.loads(file.read_text())]


if __name__ == "__main__":
    from serving.cli import main

    file, passes = Path(sys.argv.pop(1)), record_passes()
    try:
        main()
    finally:
        file.write_text(json.dumps(passes))
