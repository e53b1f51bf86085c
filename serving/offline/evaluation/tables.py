"""Renders the report as tables. User text is JSON-escaped to prevent terminal escape injection."""

import io
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from grammars import lossless_json
from serving.offline.evaluation.report import CaseReport, Report, Score

_MAX_CHOICES = 10
_MAX_VALUE_CHARACTERS = 300  # the JSON report is not truncated


def print_report(report: Report) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # CI often runs in a locale that cannot encode Chinese
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # avoid line wrapping in logs
    console.print(_build_summary_table(report.scores))
    if any(score.fields for score in report.scores):
        console.print(_build_field_table(report.scores))
    for score in report.scores:
        for pointer, rows in score.confusions.items():
            console.print(f"Choices at {_format_pointer(pointer)} by {score.model}, {score.method}", style="bold")
            console.print(_build_confusion_table(rows))
        if score.worst:
            console.print(f"Worst cases of {score.model}, {score.method}", style="bold")
        for failure in score.worst:
            console.print("\n".join(_format_failure(failure)), end="\n\n", soft_wrap=True)


def _build_summary_table(scores: Sequence[Score]) -> Table:
    metrics = ["valid", "first\ntry", "accuracy", "exact", "retries", "p50\ns", "p95\ns"]
    table = _create_table(["model", "method"], metrics)
    table.title = f"{scores[0].cases} cases"
    for score in scores:
        rates = map(_format_percent, (score.valid, score.valid_first_try, score.accuracy, score.exact))
        seconds = f"{score.latency.p50:.2f}", f"{score.latency.p95:.2f}"
        table.add_row(score.model, score.method, *rates, str(score.retries), *seconds)
    return table


def _build_field_table(scores: Sequence[Score]) -> Table:
    table = _create_table(["field"], (f"{score.model}\n{score.method}" for score in scores))
    for pointer in dict.fromkeys(pointer for score in scores for pointer in score.fields):
        table.add_row(_format_pointer(pointer), *(_format_percent(score.fields.get(pointer)) for score in scores))
    return table


def _build_confusion_table(rows: dict[str, dict[str, int]]) -> Table:
    """Build a confusion matrix, or list the most frequent errors if there are more than `_MAX_CHOICES` values."""
    choices = sorted({*rows, *(actual for row in rows.values() for actual in row)})
    if len(choices) <= _MAX_CHOICES:
        table = _create_table(["expected \\ got"], choices)
        for label in filter(rows.__contains__, choices):
            table.add_row(label, *(str(rows[label].get(actual, ".")) for actual in choices))
        return table
    table = _create_table(["expected", "got"], ["cases"])
    errors = [(count, label, actual) for label, row in rows.items() for actual, count in row.items() if actual != label]
    for count, label, actual in sorted(errors, reverse=True)[:_MAX_CHOICES]:
        table.add_row(label, actual, str(count))
    return table


def _format_pointer(pointer: str) -> str:
    return _format_value(pointer)[1:-1] or "the value"


def _create_table(text_columns: Iterable[str], numeric_columns: Iterable[str]) -> Table:
    left = [Column(name, overflow="fold") for name in text_columns]
    right = [Column(name, justify="right", overflow="fold") for name in numeric_columns]
    return Table(*left, *right, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, title_justify="left")


def _format_failure(failure: CaseReport) -> list[str]:
    reason = failure.error or f"wrong at {', '.join(failure.wrong) or 'the root'}"
    heading = f"  {_format_value(failure.id)}: " + _format_value(reason)[1:-1].replace('\\"', '"')
    values = {"input": failure.input, "expected": failure.expected, "got": failure.got}
    return [heading, *(f"    {name:9}{_format_value(value)}" for name, value in values.items())]


def _format_value(value: Any) -> str:
    text = lossless_json.dumps(value)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}…{text[-1]}"


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"
