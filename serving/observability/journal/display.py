"""Renders entries in a terminal. Their text is untrusted, so markup and control sequences are escaped."""

import json
import re
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from grammars import lossless_json
from serving.observability.journal.entry import Entry, StoredEntry
from serving.types.inputs import get_input_text

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_PREVIEW_CHARACTERS = 200


def serialize_entry(stored: StoredEntry) -> dict[str, Any]:
    review = {"id": stored.id, "status": stored.status, "note": stored.note}
    expected = {} if stored.expected is None else {"expected": lossless_json.loads(stored.expected)}
    return review | expected | stored.entry.to_dict()


def print_table(entries: Iterable[StoredEntry]) -> int:
    """Print `entries` as a table and return the row count."""
    fixed_columns = (Column(name, no_wrap=True) for name in ("id", "time", "status", "reason", "task"))
    table = Table(*fixed_columns, Column("input", no_wrap=True, ratio=1), box=None, pad_edge=False, expand=True)
    for stored in entries:
        entry = stored.entry
        time = f"{entry.time.astimezone():%m-%d %H:%M}"
        cells = (str(stored.id), time, stored.status, entry.reason, entry.task or "", _format_preview(entry))
        table.add_row(*map(_escape_text, cells))
    if table.row_count:
        Console().print(table)
    return table.row_count


def print_entry(stored: StoredEntry) -> None:
    console, entry = Console(), stored.entry

    def print_section(title: str, body: str | None) -> None:
        if body is not None:
            console.print(_escape_text(f"\n{title}", "bold"), Padding(_escape_text(body), (0, 0, 0, 2), expand=False))

    heading = f"Entry {stored.id}: {entry.reason} ({stored.status})"
    console.print(_escape_text(heading, "bold"), _escape_text(entry.message), sep="\n")
    metadata = {
        "time": f"{entry.time.astimezone():%Y-%m-%d %H:%M:%S %Z}",
        "request": entry.request_id,
        "tenant": entry.tenant,
        "task": entry.task,
        "model": entry.model,
        "settings": entry.settings and json.dumps(entry.settings, ensure_ascii=False),
    }
    print_section("Request", "\n".join(f"{name:<9}{value}" for name, value in metadata.items() if value))
    for message in entry.prompt:
        print_section(f"Prompt: {message.role}", message.content)
    for number, attempt in enumerate(entry.attempts, 1):
        print_section(f"Attempt {number}: {attempt.model} on {attempt.backend}", attempt.raw)
        print_section(f"Attempt {number}, cleaned", attempt.cleaned)
        print_section(f"Attempt {number}, errors", "\n".join(attempt.problems) or None)
    print_section("Value", None if entry.attempts else entry.value)  # a chunked input has no attempts
    ascending = sorted((entry.confidence or {}).items(), key=lambda leaf: leaf[1])
    print_section("Confidence", "\n".join(f"{value:.2f}  {pointer}" for pointer, value in ascending) or None)
    print_section("Interventions", "\n".join(map(str, entry.interventions)) or None)
    print_section("Expected", stored.expected)
    print_section("Note", stored.note or None)


def _format_preview(entry: Entry) -> str:
    input = entry.input
    text = (input[-1].content if input else "") if isinstance(input, tuple) else get_input_text(input)
    return " ".join(text[:_PREVIEW_CHARACTERS].split())


def _escape_text(text: str, style: str = "") -> Text:
    return Text(_CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text), style)
