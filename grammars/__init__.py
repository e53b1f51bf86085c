"""Compile schemas, regexes and choices into a `Contract`: a decoding grammar and an output validator."""

from typing import TYPE_CHECKING, Any

from grammars.contract import Contract
from grammars.errors import Problem, SchemaError, Violation
from grammars.factories import choice, compile, gbnf, json_schema, regex

if TYPE_CHECKING:
    from grammars.python_types import Verbatim

__all__ = [
    "Contract",
    "Problem",
    "SchemaError",
    "Verbatim",
    "Violation",
    "choice",
    "compile",
    "gbnf",
    "json_schema",
    "regex",
]


def __getattr__(name: str) -> Any:
    """Import `Verbatim` lazily, because it requires Pydantic, which is slow to import."""
    if name != "Verbatim":
        raise AttributeError(f"module 'grammars' has no attribute {name!r}")
    from grammars.python_types import Verbatim

    return Verbatim
