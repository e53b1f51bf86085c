"""Tasks, and the settings that a task and a request share."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Discriminator, Field, Tag

from serving.types.generation import SamplingParams
from serving.types.question import Question


def _check_locale(identifier: str) -> str:
    from serving.decoding.grounding.conventions import get_locale_conventions

    get_locale_conventions(identifier)
    return identifier


class Settings(BaseModel):
    """Generation settings. A request's settings override its task's, field by field."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float = Field(default=0.0, ge=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=0, description="0 keeps every token")
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, gt=0, le=10)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    model: str | None = Field(default=None, description="A name from models.yaml; by default, its `default`")
    max_tokens: int | None = Field(default=None, ge=1, description="Per attempt; by default, the context is the limit")
    on_limit: Literal["error", "close"] = Field(default="error", description="`close` shortens the value to fit")
    on_conflict: Literal["error", "force"] = Field(
        default="error", description="`force` replaces a fact that breaks the schema with a value that fits"
    )
    locale: Annotated[str, AfterValidator(_check_locale)] | None = Field(
        default=None,
        max_length=35,
        description="How the input writes numbers and dates, such as de-DE; by default, inferred",
    )
    retries: int = Field(default=2, ge=0, le=8, description="Further attempts after a value fails validation")
    reasoning_tokens: int | None = Field(default=None, ge=0, description="A thinking model's budget; 0 turns it off")
    confidence: bool = Field(default=False, description="Report the probability of each leaf")
    min_confidence: float | None = Field(default=None, ge=0, le=1, description="A leaf below this asks for review")
    split: bool | None = Field(default=None, description="Read a text that is too long in parts, and merge the values")
    part_size: int | None = Field(default=None, ge=200, description="Split any text of more characters than this")

    @property
    def sampling(self) -> SamplingParams:
        return SamplingParams(**{name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_FIELDS})

    @property
    def needs_confidence(self) -> bool:
        return self.confidence or self.min_confidence is not None

    @property
    def chunking_enabled(self) -> bool:
        return self.part_size is not None if self.split is None else self.split

    def with_file_defaults(self) -> "Settings":
        return self.with_defaults(Settings(split=True))

    def with_defaults(self, defaults: "Settings") -> "Settings":
        """Return these settings, with unset fields taken from `defaults`."""
        return Settings(**defaults._get_explicit_values() | self._get_explicit_values())

    def _get_explicit_values(self) -> dict[str, Any]:
        names = self.model_fields_set & _SETTINGS_FIELDS
        return {name: value for name in names if (value := getattr(self, name)) is not None}


_SAMPLING_FIELDS = frozenset(field.name for field in fields(SamplingParams))
_SETTINGS_FIELDS = frozenset(Settings.model_fields)


class Example(Question):
    model_config = ConfigDict(frozen=True, extra="forbid")

    output: Any = Field(validation_alias=AliasChoices("output", "expected"))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude={"messages" if self.messages is None else "input"})


class TaskConfig(Settings):
    schema_: str | dict[str, Any] = Field(
        alias="schema", description="A JSON Schema, a file that holds one, `file.py:Class` or `module:Class`"
    )
    description: str = ""
    system: str = Field(default="", description="Instructions, which come before the schema")
    prompt: str = Field(default="{{ input }}", description="A Jinja2 template of the user's message")
    examples: Annotated[
        Annotated[tuple[Example, ...], Tag("list")] | Annotated[str, Tag("file")],
        Discriminator(lambda value: "file" if isinstance(value, str) else "list"),
    ] = Field(default=(), description="The examples, or a file of labelled cases")
    nearest: int | None = Field(default=None, ge=1, description="Use only the N examples most similar to the input")
    fallback: str | None = Field(default=None, description="The model to use after the retries are exhausted")
