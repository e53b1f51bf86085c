"""Detects string fields whose labels are substrings of the input, and marks them `x-verbatim`."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

from grammars import lossless_json
from grammars.errors import JsonPath
from grammars.lexemes.spans import SpanIndex
from grammars.schema.specs import VERBATIM
from grammars.schema.subschemas import Schemas, get_subschemas
from serving.decoding.values.trees import get_pointer_pattern, iter_leaves
from serving.files.cases import Case
from serving.pipeline.prompts.tasks import extract_input_text

_MIN_COPY_RATE = 0.9  # of a field's labels; `x-verbatim` makes the other labels unreachable
_MIN_SAMPLES = 3
_COMPATIBLE_KEYWORDS = {"type", "description", "title", "default", "examples"}  # others may conflict with `x-verbatim`


def find_copied_fields(cases: Sequence[Case], schema: Any) -> dict[str, JsonPath]:
    """Return the candidate verbatim fields, as a map from JSON Pointer pattern to one matching path."""
    schema = _copy_without_aliases(schema)
    copied: dict[str, list[bool]] = defaultdict(list)
    paths: dict[str, JsonPath] = {}
    for case in cases:
        spans = SpanIndex(extract_input_text(case.input_or_messages))
        for path, leaf in iter_leaves(case.expected):
            if isinstance(leaf, str):
                copied[get_pointer_pattern(path)].append(spans.find_span(leaf) is not None)
                paths[get_pointer_pattern(path)] = path
    candidates = {name for name, hits in copied.items() if len(hits) >= _MIN_SAMPLES and fmean(hits) >= _MIN_COPY_RATE}
    # Marking a shared definition affects every field that references it.
    excluded = {id(node) for name in paths.keys() - candidates for node in _find_string_schemas(schema, paths[name])}
    return {
        name: path
        for name, path in paths.items()
        if (nodes := _find_string_schemas(schema, path))
        and all(id(node) not in excluded and node.keys() <= _COMPATIBLE_KEYWORDS for node in nodes)
    }


def mark_verbatim(schema: Any, paths: Collection[JsonPath]) -> Any:
    schema = _copy_without_aliases(schema)
    for path in paths:
        for node in _find_string_schemas(schema, path):
            node[VERBATIM] = True
    return schema


def _find_string_schemas(schema: Any, path: JsonPath) -> Schemas:
    return [node for node in get_subschemas(schema, path) if "string" in node.get("type", ())]


def _copy_without_aliases(schema: Any) -> Any:
    """Deep-copy `schema`, so that YAML aliases no longer share one object."""
    return lossless_json.loads(lossless_json.dumps(schema))
