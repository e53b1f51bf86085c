"""Measure the latency of one forward pass, by batch size and kernel implementation.

Rounds are interleaved and the minimum is reported, to cancel drift in host speed.
"""

import argparse
import time
from pathlib import Path

from serving.engine.kernels import Kernels
from serving.engine.kernels.isa import get_supported_isas
from serving.engine.llama import LlamaModel
from serving.engine.model import SequenceInput
from serving.engine.threads import count_usable_cores
from serving.models import get_cache_directory

_BASELINE = "llama.cpp"


def _load_model(path: Path, name: str, threads: int, depth: int) -> LlamaModel:
    context = depth + 512
    isa = next((isa for isa in get_supported_isas() if isa.name == name), None)
    kernels = isa and Kernels(path, get_cache_directory(), threads=threads, cells=context + 256, isa=isa)
    model = LlamaModel(path, context=context, slot_count=32, threads=threads, kernels=kernels)
    for start in range(0, depth, model.batch_size):
        model.forward([SequenceInput(0, start, list(range(start, min(start + model.batch_size, depth))), [])])
    return model


def _time_forward_pass(model: LlamaModel, batch_size: int, depth: int, threads: int) -> float:
    clock = time.thread_time if threads == 1 else time.perf_counter  # CPU time is unaffected by other load
    started = clock()
    model.forward([SequenceInput(0, depth, list(range(1000, 1000 + batch_size)), [batch_size - 1])])
    elapsed = clock() - started
    model.truncate_sequence(0, depth)
    return elapsed


def main() -> None:
    names = [_BASELINE, *(isa.name for isa in get_supported_isas())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--kernels", nargs="+", choices=names, default=names)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32, 128])
    parser.add_argument("--depth", type=int, default=384, help="tokens in the KV cache before the pass")
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    models = {name: _load_model(options.gguf, name, options.threads, options.depth) for name in options.kernels}
    min_latencies = {name: dict.fromkeys(options.sizes, float("inf")) for name in models}
    for _ in range(options.rounds):
        for name, model in models.items():
            for batch_size in options.sizes:
                seconds = _time_forward_pass(model, batch_size, options.depth, options.threads)
                min_latencies[name][batch_size] = min(min_latencies[name][batch_size], seconds)
    print("| tokens in the pass |", " | ".join(map(str, options.sizes)), "|")
    print("| --- " * (len(options.sizes) + 1) + "|")
    for name, times in min_latencies.items():
        print(f"| {name} |", " | ".join(f"{1000 * seconds:.1f}" for seconds in times.values()), "|")


if __name__ == "__main__":
    main()
