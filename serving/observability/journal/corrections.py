"""Field-level corrections of journal entries, and their export as cases for `strictserve eval`."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from grammars import lossless_json
from grammars.errors import JsonPath
from grammars.schema.subschemas import get_subschemas
from serving.decoding.values.trees import split_pointer
from serving.errors import InvalidRequest
from serving.files.cells import parse_cell
from serving.observability.journal.entry import StoredEntry


def apply_corrections(stored: StoredEntry, schema: Any, corrections: list[str]) -> str:
    """Apply each `FIELD=VALUE` in `corrections` to the entry's latest value, and return it as JSON."""
    value = _parse_latest_value(stored)
    for correction in corrections:
        field, equals, text = correction.partition("=")
        if not (field and equals):
            raise InvalidRequest(f"--set expects FIELD=VALUE, such as total=12.5 or /items/0/id=7, got {correction!r}")
        *segments, last = split_pointer(field) if field.startswith("/") else [field]
        parent, path = value, JsonPath()
        try:
            for segment in segments:
                path += (key := _parse_path_segment(parent, segment),)
                parent = parent[key]
            key = _parse_path_segment(parent, last)
            schemas = get_subschemas(schema, (*path, key))
            if isinstance(parent, list) and key == len(parent):
                parent.append(None)
            elif isinstance(parent, dict) and key not in parent and not schemas:  # probably a typo
                raise KeyError(key)
            parent[key] = parse_cell(text, schemas)
        except (LookupError, TypeError) as error:
            raise InvalidRequest(f"the value of entry {stored.id} has no field {field!r}") from error
        except ValueError as error:
            raise InvalidRequest(f"--set {field}: {error}") from error
    return lossless_json.dumps(value)


def _parse_latest_value(stored: StoredEntry) -> Any:
    """Parse the previous correction, else the valid output, else the last attempt that is well-formed JSON."""
    attempts = [attempt.cleaned or attempt.raw for attempt in reversed(stored.entry.attempts)]
    for text in filter(None, [stored.expected, stored.entry.value, *attempts]):
        with suppress(ValueError):
            return lossless_json.loads(text)
    raise InvalidRequest(f"entry {stored.id} has no complete JSON value for --set: pass the value with --expected")


def _parse_path_segment(parent: Any, segment: str) -> Any:
    return int(segment) if isinstance(parent, list) and segment.isdecimal() else segment


def build_case(stored: StoredEntry, *, with_schema: bool) -> dict[str, Any]:
    entry = stored.entry
    assert stored.expected is not None
    case: dict[str, Any] = {"id": f"journal-{stored.id}"}
    if isinstance(entry.input, str | dict):
        case["input"] = entry.input
    else:
        case["messages"] = [asdict(message) for message in entry.input]
    if with_schema:
        case["schema"] = entry.json_schema
    return case | {"expected": lossless_json.loads(stored.expected)}
