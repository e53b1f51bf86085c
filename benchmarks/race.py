"""`scripts/bench`: compare strictserve with llama-server and its forks, interleaved on the same cases."""

import json
import platform
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from itertools import product, starmap
from pathlib import Path
from typing import Annotated, Literal

import psutil
import typer
from rich.console import Console
from typer import Argument, Option

from benchmarks import report, servers
from benchmarks.llama_server import build_llama_server
from benchmarks.measure import measure_workload
from benchmarks.report import Comparison, Run
from benchmarks.workloads import read_workload
from serving.config import load_config
from serving.config.llamacpp import Quantization
from serving.errors import ServingError
from serving.models import prepare_model

_STRICTSERVE = "strictserve"


def run_benchmark(
    files: Annotated[list[Path], Argument(help="Workloads: JSON lines of id, messages, schema and expected")],
    model: Annotated[str, Option(help="A name from models.yaml, a hub repository or a path")] = "smollm2-360m",
    quantization: Quantization = "q4_0",
    clients: Annotated[int, Option(min=1, help="Requests in flight")] = 1,
    limit: Annotated[int | None, Option(min=1, help="Cases from each workload")] = None,
    offset: Annotated[int, Option(min=0, help="Cases to skip")] = 0,
    threads: Annotated[int, Option(min=1)] = psutil.cpu_count(logical=False) or 1,
    context: Annotated[int, Option(min=256)] = 8192,
    plain: Annotated[bool, Option("--plain", help="Plain chat, with no schema")] = False,
    ours_only: Annotated[bool, Option("--ours-only", help="Run no peer")] = False,
    drafts: Annotated[bool, Option(help="Speculative decoding in strictserve")] = True,
    peer: Annotated[
        list[Path] | None, Option(exists=True, dir_okay=False, help="A llama-server or ik_llama.cpp's; may be repeated")
    ] = None,
    peer_cache: Annotated[bool, Option(help="The peers' prompt cache in RAM")] = True,
    peer_drafts: Annotated[Literal["both", "on", "off"], Option(help="The peers' n-gram drafts")] = "both",
    output: Annotated[Path, Option(dir_okay=False, help="JSON file for all results")] = Path("build/bench.json"),
) -> None:
    """Compare servers on one GGUF file with equal threads and context. Without --peer, llama-server is built."""
    workloads = [read_workload(file, offset=offset, limit=limit) for file in files]
    if len({workload.name for workload in workloads}) < len(workloads):
        raise ValueError(f"workload file names must be unique, got {[workload.name for workload in workloads]}")
    output.parent.mkdir(parents=True, exist_ok=True)
    (model_config,) = load_config().with_single_model(model).models.values()
    settings = servers.ServerSettings(prepare_model(model_config.source, quantization), threads, context, clients)
    programs = [] if ours_only else peer or [build_llama_server()]
    peers = [servers.BaselineServer.from_program(program.absolute()) for program in programs]
    launchers = {_STRICTSERVE: partial(servers.run_cpu_server, settings, drafts=drafts)}
    for baseline, with_drafts in product(peers, {"off": [False], "on": [True], "both": [False, True]}[peer_drafts]):
        name = baseline.name + ", n-gram drafts" * with_drafts
        launchers[name] = partial(baseline.start_server, settings, drafts=with_drafts, ram_cache=peer_cache)

    method = asdict(settings) | {"offset": offset, "limit": limit, "plain": plain, "platform": platform.platform()}
    method |= {"drafts": drafts, "peer_cache": peer_cache, "llama_cpp_python": version("llama-cpp-python")}
    runs = {name: Run(name, 0, {}) for name in launchers}
    for workload in workloads:
        print(f"{len(workload.cases)} cases of {workload.name}", file=sys.stderr)
        with ExitStack() as stack:  # restart per workload, or the peers' prompt caches would exhaust memory
            started = {name: stack.enter_context(start()) for name, start in launchers.items()}
            urls = {name: server.url for name, server in started.items()}
            results = measure_workload(urls, servers.MODEL, workload, clients=clients, plain=plain)
        for name, server in started.items():
            runs[name] = replace(runs[name], peak_bytes=max(runs[name].peak_bytes, server.peak_bytes))
            runs[name].workloads[workload.name] = results[name]
        breakdown = report.compute_breakdown(results[_STRICTSERVE], started[_STRICTSERVE].passes)
        runs[_STRICTSERVE].splits[workload.name] = breakdown
        comparisons = {
            baseline.name: report.compare_runs(
                runs[_STRICTSERVE], [run for run in runs.values() if run.server.startswith(baseline.name)], plain=plain
            )
            for baseline in peers
        }
        _save_results(output, method, runs, comparisons)  # per workload, in case a later one fails
    tables = [*map(report.build_run_table, runs.values()), report.build_breakdown_table(runs[_STRICTSERVE].splits)]
    Console(markup=False).print(*tables, *starmap(report.build_comparison_table, comparisons.items()))
    print(f"Wrote all responses to {output}", file=sys.stderr)


def _save_results(
    output: Path, method: dict[str, object], runs: dict[str, Run], comparisons: dict[str, Comparison]
) -> None:
    document = {
        "version": 2,
        "method": method,
        "comparisons": {name: asdict(comparison) for name, comparison in comparisons.items()},
        "runs": [asdict(run) for run in runs.values()],
    }
    output.write_text(json.dumps(document, indent=1, ensure_ascii=False, default=str), encoding="utf-8")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(run_benchmark)
    try:
        app(prog_name="scripts/bench")
    except (OSError, ValueError, ServingError, servers.ServerFailed) as error:
        sys.exit(str(error))
