"""The output of tuning: a text summary and the updated models.yaml."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from grammars import lossless_json
from serving.decoding.values.rendering import render_yaml
from serving.offline.tuning.runner import RunResult
from serving.offline.tuning.search import TuningOptions, TuningResult


def render_config(document: dict[str, Any], name: str, task: dict[str, Any], directory: Path, output: Path) -> str:
    """Render `document` with `task` as YAML for `output`, keeping `directory` as the base of its relative paths."""
    task = {key: value for key, value in task.items() if value is not None}
    document = document | {"tasks": document.get("tasks", {}) | {name: task}}
    document.pop("directory", None)
    if directory != (output_directory := output.absolute().parent.resolve()):
        document["directory"] = os.path.relpath(directory, output_directory)
    return render_yaml(document)


def format_summary(result: TuningResult, options: TuningOptions) -> str:
    candidate, count = result.candidate, result.candidate_count
    lines = [
        f"On {len(result.after.trials)} held-out cases, after trying {count} version{'s' * (count > 1)}:",
        "",
        f"{'':8}{'accuracy':>10}{'valid':>8}{'seconds a case':>16}",
        _format_row("before", result.before),
        _format_row("after", result.after),
        "",
    ]
    if not result.changes:
        return "\n".join([*lines, "No version did better, so the task is left as it was."])
    retrieval = f", of which each input is shown the nearest {candidate.nearest}" if candidate.nearest else ""
    lines.append(f"examples: {len(candidate.examples)}{retrieval}")
    lines.append(f"verbatim: {_format_patterns(candidate.verbatim) or 'no new marks'}")
    if result.copied_fields and not options.can_mark_verbatim:
        lines[-1] += f", since the schema is a class. Try grammars.Verbatim on {_format_patterns(result.copied_fields)}"
    return "\n".join([*lines, f"min_confidence: {_format_threshold(result, options)}"])


def _format_row(name: str, run: RunResult) -> str:
    return f"{name:8}{run.accuracy:>10.1%}{run.valid_rate:>8.1%}{run.seconds_per_case:>16.2f}"


def _format_patterns(patterns: Iterable[str]) -> str:
    return ", ".join(lossless_json.dumps(pattern)[1:-1] or "the value" for pattern in sorted(patterns))


def _format_threshold(result: TuningResult, options: TuningOptions) -> str:
    if not (effect := result.effect):
        return f"unchanged, since none reaches a precision of {options.precision:.0%}"
    value = result.min_confidence or f"unchanged, since the validation cases reach {options.precision:.0%} with none"
    precision = "" if effect.precision is None else f", and are {effect.precision:.1%} accurate"
    return f"{value}. {effect.passing_count} of {effect.reply_count} held-out replies pass without review{precision}"
