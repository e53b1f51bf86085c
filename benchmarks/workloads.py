"""Read workloads and score outputs. Validation here is independent of the code under benchmark."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import jsonschema_rs
from pydantic import BaseModel, Field, ValidationError

from serving.offline.evaluation.scoring import compute_positional_accuracy

MAX_TOKENS = 400


class Case(BaseModel):
    id: str | int
    messages: list[dict[str, Any]]
    json_schema: dict[str, Any] = Field(alias="schema")
    expected: Any = None  # None for open-ended generation, which has no accuracy

    def build_request(self, model: str, *, plain: bool = False) -> dict[str, Any]:
        """Return the body for `/v1/chat/completions`. With `plain`, the output is unconstrained."""
        body = {"model": model, "messages": self.messages, "temperature": 0, "max_tokens": MAX_TOKENS}
        if not plain:
            json_schema = {"name": "reply", "schema": self.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return body


@dataclass(frozen=True)
class Workload:
    name: str
    warm_up: Case
    cases: list[Case]


@dataclass(frozen=True)
class Score:
    valid: bool
    accuracy: float | None


def read_workload(path: Path, *, offset: int = 0, limit: int | None = None) -> Workload:
    """Read one case per line of `path`. The last case is the warm-up, and is not scored because it gets cached."""
    cases = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            if text := line.decode("utf-8-sig").strip():
                cases.append(Case.model_validate_json(text))
        except UnicodeDecodeError as error:
            raise ValueError(f"{path}, line {number}: invalid UTF-8") from error
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(": ".join([f"{path}, line {number}", *map(str, first["loc"]), first["msg"]])) from error
    selected = cases[:-1][offset:][:limit]
    if not selected:
        raise ValueError(f"{path} has {len(cases)} cases: none remain after offset={offset} and the warm-up case")
    return Workload(path.stem, cases[-1], selected)


def score_output(case: Case, text: str | None) -> Score:
    """Score `text`, which is None if the request failed. A failed request or a schema violation scores 0."""
    failed = Score(valid=False, accuracy=None if case.expected is None else 0.0)
    if text is None:
        return failed
    validator = jsonschema_rs.validator_for(case.json_schema, validate_formats=True)
    try:
        value = json.loads(text, parse_constant=_reject_constant)
        validator.validate(value)
    except ValueError:
        return failed
    accuracy = None if case.expected is None else compute_positional_accuracy(case.expected, value)
    return Score(valid=True, accuracy=accuracy)


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a valid JSON number")
