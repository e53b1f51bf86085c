"""The response types of `/v1/generate` and the Python clients."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from grammars import lossless_json
from serving.types.generation import Intervention

Value = TypeVar("Value")

_MAX_LISTED_VALUES = 4


class TokenCounts(BaseModel):
    """Summed over the attempts."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int
    reasoning_tokens: int


class Reading(BaseModel):
    """A value that some parts of a split text gave for a field."""

    model_config = ConfigDict(frozen=True)

    value: Any
    parts: tuple[tuple[int, int], ...] = Field(description="The start and end of each such part, in characters")


def format_disagreement(pointer: str, readings: Sequence[Reading]) -> str:
    kept, *others = (lossless_json.dumps(reading.value) for reading in readings)
    more = f" and {len(others) - _MAX_LISTED_VALUES} more" if len(others) > _MAX_LISTED_VALUES else ""
    return f"{pointer or 'the value'}: parts disagree (kept {kept}, not {', '.join(others[:_MAX_LISTED_VALUES])}{more})"


def _create_optional_field(description: str) -> Any:
    return Field(default=None, description=description, exclude_if=lambda value: value is None)


class Reply(BaseModel, Generic[Value]):
    model_config = ConfigDict(frozen=True)

    id: str
    data: Value
    model: str
    backend: str
    usage: TokenCounts
    attempts: int
    interventions: tuple[Intervention, ...]
    text: str | None = _create_optional_field("The value as YAML or XML, if `format` asked")
    reasoning: str | None = _create_optional_field("What a thinking model wrote first")
    confidence: dict[str, float] | None = _create_optional_field("The probability of each leaf, by JSON Pointer")
    needs_review: bool | None = _create_optional_field(
        "Whether something is lost, replaced, unverified or below `min_confidence`"
    )
    spans: dict[str, tuple[int, int]] | None = _create_optional_field(
        "Where each number, date and verbatim string is in the input"
    )
    pages: dict[str, int] | None = _create_optional_field(
        "The page that each span starts on, if form feeds end the input's pages"
    )
    disagreements: dict[str, tuple[Reading, ...]] | None = _create_optional_field(
        "Where a split text's parts differ; the first is kept"
    )
    unread_pages: tuple[int, ...] | None = _create_optional_field(
        "The pages of a file that are scans. Whoever read the file sets it"
    )
    warnings: tuple[str, ...] | None = _create_optional_field(
        "Parts of the schema that look like constraints and have no effect"
    )

    @property
    def losses(self) -> list[str]:
        """A description of each intervention, disagreement and unread page that needs review."""
        losses = [str(each) for each in self.interventions if each.needs_review]
        losses += [format_disagreement(*each) for each in (self.disagreements or {}).items()]
        if self.unread_pages:
            losses.append(f"pages that are scans were not read: {', '.join(map(str, self.unread_pages))}")
        return losses

    @property
    def notes(self) -> list[str]:
        """`losses`, followed by the lossless interventions."""
        return [*self.losses, *(str(each) for each in self.interventions if not each.needs_review)]


class LossWarning(UserWarning):
    """`generate` returned a valid value in which something was lost or replaced. `reply` has the details."""

    def __init__(self, reply: Reply[Any]) -> None:
        super().__init__(reply)
        self.reply = reply

    def __str__(self) -> str:
        return f"the value needs review: {'; '.join(self.reply.losses)}"


class Partial(BaseModel):
    """An incomplete, unvalidated value in a stream. Each `Partial` replaces the previous one."""

    model_config = ConfigDict(frozen=True)

    data: Any
