"""The journal's entry format. It is persisted, so any change requires a new file version."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from grammars import lossless_json
from serving.types.generation import Intervention, Message

Status = Literal["open", "dismissed", "corrected"]


class StoredAttempt(BaseModel):
    model_config = ConfigDict(frozen=True)

    model: str
    backend: str
    raw: str
    cleaned: str | None  # the repaired text, if it differs from `raw`
    problems: tuple[str, ...]


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True)

    time: datetime
    request_id: str
    tenant: str
    reason: str  # the error's code, the kind of the first loss, disagreement or low_confidence
    message: str
    task: str | None
    model: str
    input: str | dict[str, Any] | tuple[Message, ...]  # the caller's input, before prompt rendering
    prompt: tuple[Message, ...]  # the rendered messages
    source: str  # the text that verbatim strings are copied from
    json_schema: Any  # None unless JSON output was requested
    grammar: str | None  # the GBNF of a pattern, a choice or a grammar
    settings: dict[str, Any]
    stop: tuple[str, ...]
    attempts: tuple[StoredAttempt, ...]
    value: str | None  # the JSON text of a valid reply
    confidence: dict[str, float] | None
    interventions: tuple[Intervention, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the entry as JSON values. Pydantic's serializer would round long numbers in `input` and the schema."""
        lossless = {"json_schema": self.json_schema} | ({"input": self.input} if isinstance(self.input, dict) else {})
        return self.model_dump(mode="json") | lossless

    def to_json(self) -> str:
        return lossless_json.dumps(self.to_dict(), separators=(",", ":"))


@dataclass(frozen=True, slots=True)
class StoredEntry:
    id: int
    entry: Entry
    status: Status
    expected: str | None  # the corrected value, as JSON
    note: str
