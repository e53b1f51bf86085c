"""Measure the precision and recall of null detection: `python -m benchmarks.absent`.

The cases in absent.yaml are model-labelled. The `tuning` and `held-out` sets use object-or-null schemas, and the
`fields` set uses objects with nullable fields.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import serving
from serving.client.blocking import BlockingClient
from serving.config.loader import read_yaml

_CASES_PATH = Path(__file__).with_suffix(".yaml")
_NULL_SCHEMA = {"type": "null"}
_TYPE_SCHEMAS = {"date": {"type": "string", "format": "date"}, "array": {"type": "array", "items": {"type": "string"}}}


def _build_object_schema(group: dict[str, Any], *, nullable: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, type in group["fields"].items():
        schema = {"enum": type} if isinstance(type, list) else _TYPE_SCHEMAS.get(type, {"type": type})
        fields[name] = {"anyOf": [schema, _NULL_SCHEMA]} if nullable and fields else schema
    annotations = {key: group[key] for key in ("title", "description") if key in group}
    return annotations | {"type": "object", "properties": fields, "required": list(fields)}


def iter_outcomes(model: BlockingClient, group: dict[str, Any]) -> Iterator[tuple[bool, bool]]:
    """Yield `(expected_null, actual_null)` for each value in `group`. A failed request counts as non-null."""
    if "texts" in group:
        replies = model.batch(_build_object_schema(group, nullable=True), list(group["texts"]), max_tokens=120)
        for present_fields, reply in zip(group["texts"].values(), replies, strict=True):
            for name in list(group["fields"])[1:]:
                yield name not in present_fields, isinstance(reply, serving.Reply) and reply.data[name] is None
        return
    texts = group["present"] + group["absent"]
    replies = model.batch({"anyOf": [_build_object_schema(group, nullable=False), _NULL_SCHEMA]}, texts, max_tokens=120)
    for text, reply in zip(texts, replies, strict=True):
        yield text in group["absent"], isinstance(reply, serving.Reply) and reply.data is None


def main() -> None:
    cases = read_yaml(_CASES_PATH)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(cases), default=["held-out", "fields"])
    parser.add_argument("--model")
    parser.add_argument("--config", type=Path)
    arguments = parser.parse_args()
    print("| set | answer | correct | precision | recall |\n" + "| --- " * 5 + "|")
    with serving.load(arguments.model, config=arguments.config) as model:
        for name in arguments.sets:
            counts = Counter(outcome for group in cases[name] for outcome in iter_outcomes(model, group))
            for answer, is_null in (("null", True), ("a value", False)):
                correct_count = counts[is_null, is_null]
                predicted, expected = (
                    correct_count + counts[not is_null, is_null],
                    correct_count + counts[is_null, not is_null],
                )
                scores = f"{correct_count / max(predicted, 1):.2f} | {correct_count / expected:.2f}"
                print(f"| {name} | {answer} | {correct_count} of {expected} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
