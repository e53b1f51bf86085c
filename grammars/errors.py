"""Exceptions for invalid schemas and invalid outputs, and the locations that they report."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

JsonPath = tuple[str | int, ...]  # the keys and indexes from the root of a JSON value


def format_pointer(path: Iterable[str | int]) -> str:
    """Format `path` as a JSON Pointer (RFC 6901)."""
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


class KeywordLocation(NamedTuple):
    """A keyword and the JSON Pointer of the subschema that contains it."""

    pointer: str
    keyword: str


class SchemaError(ValueError):
    """Raised when a schema, pattern or grammar is malformed, is unsatisfiable or exceeds a limit."""

    def __init__(self, reason: str, keyword: str, pointer: str = "") -> None:
        super().__init__(reason, keyword, pointer)
        self.reason = reason
        self.keyword = keyword
        self.pointer = pointer  # of the subschema that contains the keyword; empty for the root

    def __str__(self) -> str:
        return f"{self.keyword} at {self.pointer or 'the root'}: {self.reason}"


@dataclass(frozen=True, slots=True)
class Problem:
    pointer: str  # into the value
    keyword: str  # a schema keyword, "syntax", or "validator" for a Pydantic model's own
    message: str
    preventable: bool  # the grammar forbids this, so the text was not decoded under the grammar

    def __str__(self) -> str:
        return f"{self.pointer}: {self.message}" if self.pointer else self.message


class Violation(ValueError):
    """Raised when an output fails validation against its contract."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    @property
    def preventable(self) -> bool:
        """Whether constrained decoding would have prevented this violation."""
        return any(problem.preventable for problem in self.problems)

    def __str__(self) -> str:
        return "; ".join(map(str, self.problems))


class InexactGrammarError(Exception):
    """Raised if a constraint has no exact grammar within the size limits. The handler defers it to validation."""
