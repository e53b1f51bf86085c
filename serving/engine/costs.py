"""The cost model of a forward pass on this machine.

With the custom kernels, reading the weights dominates for the first few tokens, and the cost then rises linearly. With
llama.cpp's kernels it is a step function: four tokens may be cheaper than three.
"""

import hashlib
import platform
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from serving.engine.model import ModelRunner, SequenceInput

_TILE_ROWS = 16  # row count of the widest kernels, and so the period of the step function
ATTENTION_TILE_TOKENS = 64  # batch size from which llama.cpp computes attention in tiles
_TILED_COST_RATIO = 0.4  # tiled attention cost relative to untiled
_CONTEXT_TOKENS = 192  # context length for measuring the attention cost
_ROUND_COUNT = 3


class BatchCostModel(BaseModel, frozen=True):
    """Costs in seconds. The field names are the format of the cache file."""

    batches: tuple[float, ...]  # for 1 to `_TILE_ROWS` tokens, one row of logits and no context
    token: float  # for each further token of a large batch
    row: float  # for each further row of logits
    attention: float  # for each token, and each token of its context
    stepped: bool = True  # whether a larger batch can be cheaper, as with llama.cpp's kernels

    @property
    def overhead(self) -> float:
        """The fixed cost of a forward pass in seconds, which is saved per accepted draft."""
        return max(self.batches[0] - self.token, 0.0)

    def estimate_seconds(self, size: int) -> float:
        if not self.stepped:
            return self.batches[min(size, _TILE_ROWS) - 1] + max(size - _TILE_ROWS, 0) * self.token
        periods, step = divmod(size - 1, _TILE_ROWS)
        return self.batches[step] + periods * _TILE_ROWS * self.token

    def find_cheapest_size(self, size: int, depth: int) -> tuple[float, int]:
        """Return `(seconds, padded_size)` of the cheapest batch of at least `size` tokens at mean position `depth`."""
        attention = depth * self.attention
        if not self.stepped:
            return self.estimate_seconds(size) + size * attention, size
        return min(
            (self.estimate_seconds(n) + n * attention * (1 if n < ATTENTION_TILE_TOKENS else _TILED_COST_RATIO), n)
            for n in (size, size + -size % 4, size + -size % _TILE_ROWS, max(size, ATTENTION_TILE_TOKENS))
        )


def measure_cost_model(model: ModelRunner, *, stepped: bool) -> BatchCostModel:
    """Time `model` on sequence 0, which must be empty and is left empty."""

    def time_forward(size: int, *, rows: int = 1, depth: int = 0) -> float:
        started = time.perf_counter()
        model.forward([SequenceInput(0, depth, [1] * size, list(range(size - rows, size)))])
        elapsed = time.perf_counter() - started
        model.truncate_sequence(0, depth)
        return elapsed

    # Each timing is the minimum over rounds, which are interleaved so that a latency spike affects no result.
    sizes = [*range(1, _TILE_ROWS + 1), 2 * _TILE_ROWS]
    rounds = [[*map(time_forward, sizes), time_forward(_TILE_ROWS, rows=_TILE_ROWS)] for _ in range(_ROUND_COUNT)]
    *batches, double, all_rows = map(min, zip(*rounds, strict=True))
    model.forward([SequenceInput(0, 0, [1] * _CONTEXT_TOKENS, [])])
    with_context = min(time_forward(_TILE_ROWS, depth=_CONTEXT_TOKENS) for _ in range(_ROUND_COUNT))
    model.truncate_sequence(0, 0)
    if not stepped:  # the true cost is monotonic, so a decrease is noise
        batches = [min(batches[index:]) for index in range(_TILE_ROWS)]
    return BatchCostModel(
        batches=tuple(batches),
        token=max(double - batches[-1], batches[-1] / 4) / _TILE_ROWS,
        row=max(all_rows - batches[-1], 0) / (_TILE_ROWS - 1),
        attention=max(with_context - batches[-1], 0) / (_TILE_ROWS * _CONTEXT_TOKENS),
        stepped=stepped,
    )


def get_cost_model_path(gguf: Path, threads: int, cache_directory: Path, *, kernels: bool) -> Path:
    """Return the cache path, which is keyed by model file, machine, `threads` and `kernels`."""
    identity = (gguf.resolve(), gguf.stat().st_size, threads, kernels, platform.node(), platform.machine())
    return cache_directory / "costs" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.json"


def load_cost_model(model: ModelRunner, threads: int, path: Path, *, stepped: bool) -> BatchCostModel:
    """Read the cost model from `path`, or measure it and write it there."""
    with suppress(OSError, ValidationError):
        return BatchCostModel.model_validate_json(path.read_bytes())
    started, cpu_started = time.perf_counter(), time.process_time()
    costs = measure_cost_model(model, stepped=stepped)
    # Do not cache timings taken under CPU contention, which would skew every later run.
    if time.process_time() - cpu_started > 0.9 * threads * (time.perf_counter() - started):
        with suppress(OSError):  # with a read-only cache, each start measures again
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(costs.model_dump_json())
    return costs
