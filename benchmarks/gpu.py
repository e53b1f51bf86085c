"""Compare strictserve on vLLM with stock vLLM, with and without n-gram speculative decoding.

Run `python -m benchmarks.gpu WORKLOAD...`. The four servers share one GPU and run in interleaved rounds.
"""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Option

from benchmarks import servers
from benchmarks.measure import Measurement, measure_workload
from benchmarks.report import build_rate_table
from benchmarks.workloads import read_workload
from serving.backends.vllm.launcher import NGRAM_SPECULATIVE_CONFIG

# A fixed KV cache size stops vLLM from profiling free memory while the other servers are allocating it.
_SHARED_GPU_ARGS = "--max-model-len=4096 --gpu-memory-utilization=0.2 --kv-cache-memory-bytes=8G"


def _create_launchers(
    source: str, command: list[str], args: list[str]
) -> dict[str, AbstractContextManager[servers.Server]]:
    backend = {"kind": "vllm", "command": command, "args": args}
    drafts = f"--speculative-config={json.dumps(NGRAM_SPECULATIVE_CONFIG)}"
    return {
        "vLLM": servers.run_stock_vllm(command, source, args),
        "vLLM, drafts": servers.run_stock_vllm(command, source, [*args, drafts]),
        "strictserve": servers.run_strictserve(source, backend),
        "strictserve, drafts": servers.run_strictserve(source, backend | {"drafts": True}),
    }


def main(
    files: list[Path],
    source: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    alone: Annotated[int, Option(min=1, help="Cases for one client. The rest run with --clients")] = 30,
    clients: Annotated[int, Option(min=2)] = 32,
    limit: Annotated[int | None, Option(min=2, help="Cases from each workload")] = None,
    command: str = "vllm serve",
    args: Annotated[str, Option(help="Passed to every vLLM process")] = _SHARED_GPU_ARGS,
    output: Annotated[Path, Option(help="JSON file for all results")] = Path("build/gpu.json"),
) -> None:
    workloads = [read_workload(file, limit=limit) for file in files]
    launchers = _create_launchers(source, shlex.split(command), shlex.split(args))
    output.parent.mkdir(parents=True, exist_ok=True)
    rounds: dict[int, dict[str, dict[str, Measurement]]] = {}
    with ExitStack() as stack:
        with ThreadPoolExecutor(len(launchers)) as executor:  # each server takes minutes to start
            started = executor.map(stack.enter_context, launchers.values())
            urls = {name: server.url for name, server in zip(launchers, started, strict=True)}
        for concurrency, case_slice in {1: slice(alone), clients: slice(alone, None)}.items():
            results = rounds[concurrency] = {
                workload.name: measure_workload(
                    urls, servers.MODEL, replace(workload, cases=workload.cases[case_slice]), clients=concurrency
                )
                for workload in workloads
            }
            Console(markup=False).print(build_rate_table(f"Valid replies/s, {concurrency} concurrent", results))
            output.write_text(json.dumps(rounds, default=asdict, ensure_ascii=False), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
