"""`python -m benchmarks.chart RESULTS.json... --output docs/speed.svg` plots the results of `scripts/bench`."""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib import rc_context
from matplotlib.figure import Figure


def plot_speedups(files: list[Path], output: Annotated[Path, typer.Option()]) -> None:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    results = [json.loads(path.read_bytes()) for path in files]
    series = {
        f"{Path(result['method']['gguf']).stem.replace('-Instruct', '')} over {peer}": comparison
        for result in results
        for peer, comparison in result["comparisons"].items()
    }
    axes, width = figure.subplots(), 0.85 / len(series)
    for index, (label, comparison) in enumerate(series.items()):
        speeds = comparison["speeds"] | {"geometric mean": comparison["geometric_mean"]}
        positions = np.arange(len(speeds)) + (index - (len(series) - 1) / 2) * width
        axes.bar_label(axes.bar(positions, list(speeds.values()), width, label=label), fmt="%.1f", fontsize=8)
        axes.set_xticks(range(len(speeds)), list(speeds))
    axes.axhline(1, color="black", linewidth=1, linestyle="--")
    axes.set_ylabel("valid replies a second,\nover the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):  # makes the SVG deterministic
        figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    typer.run(plot_speedups)
