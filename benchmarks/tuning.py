"""Run `strictserve tune` on workloads: `python -m benchmarks.tuning WORKLOAD.jsonl...`.

Each schema of a workload becomes a task with the workload's instruction and no examples. A workload's time budget is
divided among its schemas in proportion to their case counts.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

from serving.cli import app
from serving.config.loader import read_yaml

_SCHEMA_PREAMBLE = " Reply with JSON that follows this schema:"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--minutes", type=float, default=10, help="time budget per workload")
    parser.add_argument("--schemas", type=int, help="maximum number of schemas per workload")
    arguments, extra_arguments = parser.parse_known_args()
    models = read_yaml(Path(__file__).parents[1] / "models.yaml")

    for workload in arguments.workloads:
        groups = defaultdict(list)
        for case in map(json.loads, workload.read_bytes().splitlines()):
            groups[case["messages"][0]["content"]].append(case)
        selected = list(groups.items())[: arguments.schemas]
        for system, cases in selected:
            task = {"schema": cases[0]["schema"], "system": system.partition(_SCHEMA_PREAMBLE)[0]}
            rows = [{"input": case["messages"][-1]["content"], "expected": case["expected"]} for case in cases]
            minutes = arguments.minutes * len(cases) / sum(len(group) for _, group in selected)
            print(f"\n{workload.stem}, {len(cases)} cases: {task['system']}", flush=True)
            with tempfile.TemporaryDirectory() as directory:
                config, file, output = (Path(directory, name) for name in ("models.yaml", "cases.jsonl", "tuned.yaml"))
                config.write_text(json.dumps(models | {"tasks": {"t": task}}))
                file.write_text("".join(json.dumps(row) + "\n" for row in rows))
                options = [file, "--task", "t", "--config", config, "--output", output, "--minutes", minutes]
                app(["tune", *map(str, options), *extra_arguments], standalone_mode=False)


if __name__ == "__main__":
    main()
