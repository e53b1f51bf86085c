"""`Contract` factories. Only `compile` is cached: a server keeps its own cache per tenant."""

import json
import marshal
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from grammars import lossless_json
from grammars.cache import LruCache
from grammars.compiler.values import Grammar
from grammars.contract import Contract, JsonContract
from grammars.errors import InexactGrammarError, KeywordLocation, SchemaError
from grammars.gbnf_parser.lexing import split_into_lexemes
from grammars.gbnf_parser.parser import parse_gbnf
from grammars.lexemes import patterns, string_constraints
from grammars.rules.tree import NOTHING, build_choice, lexeme
from grammars.schema import diagnostics, repairs
from grammars.schema.document import SchemaDocument
from grammars.schema.normal_form import NormalForm
from grammars.schema.subschemas import register_document
from grammars.validation import Validator

if TYPE_CHECKING:
    from grammars.python_types import PythonType

MAX_DEFINITION_CHARS = 2_000_000  # of a schema, a pattern, a list of choices or a grammar
_MAX_DIGITS = 200  # of a decimal in a schema
_JSON = (dict, bool, str, list, int, float, type(None))

_cache = LruCache[Contract]()


def compile(schema: Any, *, closed: bool = True) -> Contract:
    """Compile `schema`, a JSON Schema or a type that Pydantic's `TypeAdapter` accepts. Raise `SchemaError` if invalid.

    If `closed`, non-standard forms from common schema generators are normalized, required keys follow the schema's
    order, and the grammar forbids undeclared keys. Otherwise `schema` has the standard's exact semantics.
    """
    key = _make_cache_key(schema), closed
    if key[0] is None:
        return _compile_type(schema, closed)
    if (contract := _cache.get(key)) is None:
        contract = json_schema(schema, closed=closed) if isinstance(schema, _JSON) else _compile_type(schema, closed)
        _cache.put(key, contract, contract.memory_bytes)
    return contract


def json_schema(schema: Any, *, closed: bool = True) -> Contract:
    """Compile the JSON Schema `schema` as `compile` does, but without caching."""
    if not isinstance(schema, dict | bool):
        raise SchemaError(diagnostics.describe_non_schema(schema), "schema")
    return _compile_schema(schema, None, closed)


def regex(pattern: str) -> Contract:
    """Compile a plain-text contract that fully matches the ECMA-262 regex `pattern`."""
    with _enforce_limits(pattern, "pattern"):
        validator = Validator({"pattern": pattern})
        anchored, identity = f"^(?:{pattern})$", f"text matching {pattern}"
        try:
            root = lexeme("text", string_constraints.build_plain_text(anchored))
        except InexactGrammarError:
            relaxed = Grammar(lexeme("text", patterns.ANY_TEXT), (KeywordLocation("", "pattern"),))
            return Contract(relaxed, identity, patterns.get_checker(anchored), validator.memory_bytes)
    if root is NOTHING:
        raise SchemaError(f"the pattern {pattern[:40]!r} matches no text", "pattern")
    return Contract(Grammar(root), identity)


def choice(options: Iterable[str]) -> Contract:
    """Compile a plain-text contract that accepts exactly the strings in `options`."""
    choices = () if isinstance(options, str) else tuple(options)
    if not choices or not all(isinstance(option, str) for option in choices):
        raise SchemaError(f"`options` must be a list of one or more strings, got {options!r:.80}", "choice")
    identity = f"one of {json.dumps(choices, ensure_ascii=False)}"
    with _enforce_limits(identity, "choice"):
        return Contract(Grammar(build_choice("choice", [*dict.fromkeys(choices)])), identity)


def gbnf(text: str) -> Contract:
    """Compile a plain-text contract from the GBNF grammar `text`, whose start rule is `root`."""
    with _enforce_limits(text, "gbnf"):
        return Contract(Grammar(split_into_lexemes(parse_gbnf(text))), text)


def _make_cache_key(schema: Any) -> Hashable:
    """Return the cache key of `schema`, or None for an unhashable type."""
    if not isinstance(schema, _JSON):
        try:
            hash(schema)
        except TypeError:
            return None
        return schema, repr(schema)  # `int | str` equals `str | int`, but the order affects the grammar
    try:
        # The fastest exact serialization: it preserves key order and distinguishes 1, 1.0 and true.
        return marshal.dumps(schema, 2)
    except ValueError:  # marshal supports only built-in types
        return _serialize_schema(schema)


def _compile_type(annotation: Any, closed: bool) -> Contract:
    from grammars.python_types import PythonType

    python_type = PythonType(annotation)
    return _compile_schema(python_type.schema, python_type, closed)


def _compile_schema(schema: Any, python_type: "PythonType | None", closed: bool) -> Contract:
    text = _serialize_schema(schema)
    with _enforce_limits(text, "schema"):
        schema = json.loads(text, parse_float=_parse_number)
        if closed and python_type is None:
            diagnostics.reject_sample_value(schema := repairs.unwrap_schema(schema))
            repairs.repair_schema(schema)
        if "Infinity" in text or "NaN" in text:
            _serialize_schema(schema, allow_nan=False)
        lenient = closed or python_type is not None
        validator = Validator(schema, lenient=lenient)
        document = SchemaDocument(schema, validator.spec, lenient=lenient)
        if closed and document.misspelled_keywords:
            raise document.misspelled_keywords[0]
        register_document(document)
        return JsonContract(NormalForm(document), validator, python_type, closed=closed)


def _parse_number(text: str) -> float:
    if len(text) > _MAX_DIGITS or not lossless_json.is_in_float_range(text):
        message = f"the number {text[:40]} exceeds {_MAX_DIGITS} characters or the range of a 64-bit float"
        raise SchemaError(message, "schema")
    return lossless_json.parse_float(text)


def _serialize_schema(schema: Any, *, allow_nan: bool = True) -> str:
    try:
        return lossless_json.dumps(schema, allow_nan=allow_nan, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"the schema is not JSON-serializable: {error}", "schema") from None


@contextmanager
def _enforce_limits(text: str, keyword: str) -> Iterator[None]:
    if len(text) > MAX_DEFINITION_CHARS:
        raise SchemaError(f"the length {len(text):,} exceeds the character limit of {MAX_DEFINITION_CHARS:,}", keyword)
    try:
        text.encode()
        yield
    except UnicodeEncodeError as error:
        message = f"the definition contains an unpaired surrogate: {error.object[error.start]!a}"
        raise SchemaError(message, keyword) from None
    except RecursionError:
        raise SchemaError("the definition's nesting depth exceeds the recursion limit", keyword) from None
