"""Compare benchmark results, and format them as tables."""

import math
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import fmean

from rich import box
from rich.table import Table

from benchmarks.measure import Measurement
from benchmarks.pass_timer import ForwardPass


@dataclass(frozen=True)
class TimeBreakdown:
    """Fractions of a workload's wall time. A mixed prompt and generation pass is split by token count."""

    prompt: float
    generation: float
    python: float  # time outside forward passes, including the client


def compute_breakdown(result: Measurement, passes: list[ForwardPass]) -> TimeBreakdown:
    """Split `result.seconds` by phase. `passes` must come from a server that ran only this workload."""
    measured_passes = [step for step in passes if step.start >= result.start]
    model = sum(step.seconds for step in measured_passes) / result.seconds
    prompt = sum(step.seconds * step.prompt_share for step in measured_passes) / result.seconds
    return TimeBreakdown(prompt, model - prompt, 1 - model)


@dataclass(frozen=True)
class Run:
    """The measurements of one server on all workloads."""

    server: str
    peak_bytes: int
    workloads: dict[str, Measurement]
    splits: dict[str, TimeBreakdown] = field(default_factory=dict)  # strictserve only


@dataclass(frozen=True)
class Comparison:
    """Ratios of strictserve to a peer, using the peer's fastest configuration on each workload."""

    peers: dict[str, str]
    speeds: dict[str, float | None]  # None if the peer returned no valid reply
    geometric_mean: float | None
    accuracy: float | None
    peer_accuracy: float | None
    memory: float  # relative to the peer configuration with the lowest peak memory


def compare_runs(candidate: Run, peers: list[Run], *, plain: bool = False) -> Comparison:
    """Compare in valid replies per second, or with `plain` in tokens per second, since output lengths differ."""
    get_speed = attrgetter("tokens_per_second" if plain else "valid_per_second")
    fastest = {name: max(peers, key=lambda run: get_speed(run.workloads[name])) for name in candidate.workloads}
    peer_results = {name: run.workloads[name] for name, run in fastest.items()}
    peer_speeds = {name: get_speed(result) for name, result in peer_results.items()}
    speeds = {name: get_speed(candidate.workloads[name]) / peer if peer else None for name, peer in peer_speeds.items()}
    ratios = [speed for speed in speeds.values() if speed is not None]
    return Comparison(
        peers={name: run.server for name, run in fastest.items()},
        speeds=speeds,
        geometric_mean=math.prod(ratios) ** (1 / len(ratios)) if len(ratios) == len(speeds) else None,
        accuracy=_average_accuracy(candidate.workloads),
        peer_accuracy=_average_accuracy(peer_results),
        memory=candidate.peak_bytes / min(run.peak_bytes for run in peers),
    )


def _average_accuracy(workloads: dict[str, Measurement]) -> float | None:
    accuracies = [workload.accuracy for workload in workloads.values() if workload.accuracy is not None]
    return fmean(accuracies) if accuracies else None


def build_run_table(run: Run) -> Table:
    title = f"{run.server}: peak memory {run.peak_bytes / 2**20:,.0f} MiB"
    table = Table("workload", "valid/s", "tokens/s", "valid", "accuracy", title=title, box=box.MARKDOWN)
    for name, result in run.workloads.items():
        speeds = f"{result.valid_per_second:.3f}", f"{result.tokens_per_second:.1f}"
        table.add_row(name, *speeds, f"{result.valid_share:.0%}", _format_number(result.accuracy, ".3f"))
    table.add_row("mean", "", "", "", _format_number(_average_accuracy(run.workloads), ".3f"))
    return table


def build_rate_table(title: str, results: dict[str, dict[str, Measurement]]) -> Table:
    """Build a table with one row per server. `results` maps workload name to server name to measurement."""
    table = Table("server", *results, "valid", "accuracy", title=title, box=box.MARKDOWN)
    for server in next(iter(results.values())):
        row = {name: servers[server] for name, servers in results.items()}
        valid = [reply.valid for result in row.values() for reply in result.replies]
        rates = (f"{result.valid_per_second:.2f}" for result in row.values())
        table.add_row(server, *rates, f"{sum(valid)} of {len(valid)}", _format_number(_average_accuracy(row), ".3f"))
    return table


def build_breakdown_table(splits: dict[str, TimeBreakdown]) -> Table:
    table = Table("workload", "prompt", "generation", "Python", title="strictserve wall time", box=box.MARKDOWN)
    for name, breakdown in splits.items():
        table.add_row(name, f"{breakdown.prompt:.0%}", f"{breakdown.generation:.0%}", f"{breakdown.python:.1%}")
    return table


def build_comparison_table(peer: str, comparison: Comparison) -> Table:
    table = Table("", "strictserve / peer", "peer", title=f"Against {peer}", box=box.MARKDOWN)
    for name, speed in comparison.speeds.items():
        table.add_row(name, _format_number(speed, ".2f"), comparison.peers[name])
    table.add_row("geometric mean", _format_number(comparison.geometric_mean, ".2f"))
    accuracies = (_format_number(accuracy, ".3f") for accuracy in (comparison.accuracy, comparison.peer_accuracy))
    table.add_row("mean accuracy", " / ".join(accuracies))
    table.add_row("peak memory", f"{comparison.memory:.2f}")
    return table


def _format_number(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
