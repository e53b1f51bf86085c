"""Validation of a text against the original schema, independently of the grammar."""

import json
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NoReturn

import jsonschema_rs
from jsonschema_rs import ValidationError

from grammars import lossless_json
from grammars.cache import build_with_size_estimate
from grammars.errors import KeywordLocation, Problem, SchemaError, Violation, format_pointer
from grammars.lexemes import dialects, formats
from grammars.lexemes.strings import encode_json
from grammars.schema import diagnostics, specs
from grammars.schema.document import SchemaDocument
from grammars.schema.specs import Spec

_MAX_PROBLEMS = 20
_MAX_MESSAGE_CHARS = 300
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]|[\ud800-\udfff]")
_EXPONENT_IN_RANGE = re.compile(r"[-.\d]+([eE][+-]?0*([12]?\d?\d|308))?")  # the grammar limits only exponents
_VALIDATORS = {
    Spec.V4: (jsonschema_rs.Draft4Validator, jsonschema_rs.Draft4),
    Spec.V6: (jsonschema_rs.Draft6Validator, jsonschema_rs.Draft6),
    Spec.V7: (jsonschema_rs.Draft7Validator, jsonschema_rs.Draft7),
    Spec.V2019: (jsonschema_rs.Draft201909Validator, jsonschema_rs.Draft201909),
    Spec.V2020: (jsonschema_rs.Draft202012Validator, jsonschema_rs.Draft202012),
}
_APPLICATORS = specs.ONE_SCHEMA | specs.SCHEMA_LISTS | specs.SCHEMA_MAPS | set(specs.REFERENCES)


class Validator:
    """The constructor validates `schema`. Without `$schema`, it uses the newest draft in which `schema` is valid."""

    def __init__(self, schema: Any, *, lenient: bool = False) -> None:
        declared = specs.get_declared_spec(schema)
        if declared is None and isinstance(schema, dict) and "$schema" in schema:
            schema = {key: value for key, value in schema.items() if key != "$schema"}
        oldest = min(specs.find_specs(repr(schema)), default=Spec.V2020)  # a subschema may declare its own draft
        self._lenient = lenient
        self._originals: dict[str, str] = {}  # maps each translated pattern to the user's original
        translated = self._translate_patterns(lossless_json.convert_to_decimals(schema))
        errors = []
        for self.spec in [declared] if declared else [Spec.V2020, Spec.V2019, Spec.V7, Spec.V4]:
            checkers = _get_custom_formats(min(self.spec, oldest), lenient)
            build = partial(_VALIDATORS[self.spec][0], translated, formats=checkers, validate_formats=True)
            try:
                self._validator, self.memory_bytes = build_with_size_estimate(partial(build, offline=True))
                return
            except ValueError as error:
                errors.append(error)
        raise _build_schema_error(errors[0], SchemaDocument(schema, declared or Spec.V2020), self._originals)

    def check_value(self, value: Any, deferred: tuple[KeywordLocation, ...]) -> None:
        try:
            value = lossless_json.convert_to_decimals(value)
            if self._validator.is_valid(value):
                return
            errors = list(self._validator.iter_errors(value))[:_MAX_PROBLEMS]
        except RecursionError:
            _raise_syntax_error("the value is nested too deeply", preventable=False)
        except ValueError as error:
            _raise_syntax_error(str(error), preventable=False)
        raise Violation(self._build_problem(error, deferred) for error in errors)

    def _build_problem(self, error: ValidationError, deferred: tuple[KeywordLocation, ...]) -> Problem:
        pointer, message = format_pointer(error.instance_path), _format_message(error, self._originals)
        return Problem(pointer, _get_keyword(error), message, not _is_deferred(error, deferred, self._originals))

    def _translate_patterns(self, schema: Any) -> Any:
        """Copy `schema`, translating each pattern to the validator's regex dialect."""
        if not isinstance(schema, dict):
            return [*map(self._translate_patterns, schema)] if isinstance(schema, list) else schema
        copy = dict(schema)
        for key, value in schema.items():
            if key == "pattern" and isinstance(value, str):
                copy[key] = self._translate_pattern(value)
            elif key in specs.SCHEMA_MAPS and isinstance(value, dict):
                rename = self._translate_pattern if key == "patternProperties" else str
                copy[key] = {rename(name): self._translate_patterns(part) for name, part in value.items()}
            elif key not in ("const", "enum"):
                copy[key] = self._translate_patterns(value)
        return copy

    def _translate_pattern(self, pattern: str) -> str:
        if (translated := dialects.translate_for_validator(pattern, lenient=self._lenient)) != pattern:
            self._originals[translated] = pattern
        return translated


def parse_json(text: str) -> Any:
    """Parse `text` as strict JSON, rejecting duplicate keys, unpaired surrogates and out-of-range numbers."""
    try:
        value = _DECODER.decode(text)
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except Violation:
        raise
    except UnicodeEncodeError:
        _raise_syntax_error("a string contains an unpaired surrogate")
    except RecursionError:
        _raise_syntax_error("the value is nested too deeply", preventable=False)
    except ValueError as error:
        _raise_syntax_error(f"not JSON: {error}")
    return value


def _raise_syntax_error(message: str, *, preventable: bool = True) -> NoReturn:
    raise Violation([Problem("", "syntax", message, preventable)]) from None


def _build_unique_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                # A context-free grammar cannot enforce the uniqueness of arbitrary keys.
                _raise_syntax_error(f"the key {_truncate_text(encode_json(key))} appears twice", preventable=False)
            seen.add(key)
    return members


def _parse_float(text: str) -> float:
    if not lossless_json.is_in_float_range(text):
        message = f"{_truncate_text(text)} is outside the range of a 64-bit float"
        _raise_syntax_error(message, preventable=not _EXPONENT_IN_RANGE.fullmatch(text))
    return lossless_json.parse_float(text)


def _parse_int(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        _raise_syntax_error(f"{_truncate_text(text)} exceeds the digit limit for integers", preventable=False)


_DECODER = json.JSONDecoder(
    object_pairs_hook=_build_unique_object, parse_float=_parse_float, parse_int=_parse_int, parse_constant=_parse_float
)


def _is_deferred(error: ValidationError, deferred: tuple[KeywordLocation, ...], originals: dict[str, str]) -> bool:
    """Return whether `error` comes from a keyword in `deferred` or from one of its subschemas."""
    for cause in _iter_causes(error) if deferred else ():
        *location, last = _restore_path(cause.schema_path, originals) or [""]
        for pointer, keyword in deferred:
            # The validator's paths start at the nearest $id, so they are a suffix of ours.
            if last == keyword and pointer.endswith(format_pointer(location)):
                return True
            if keyword in _APPLICATORS and keyword in cause.evaluation_path:
                return True
    return False


def _iter_causes(error: ValidationError) -> Iterator[ValidationError]:
    yield error
    if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.PropertyNames):
        yield from _iter_causes(error.kind.error)
    for branch in getattr(error.kind, "context", ()):
        for cause in branch:
            yield from _iter_causes(cause)


def _get_keyword(error: ValidationError) -> str:
    last = error.schema_path[-1] if error.schema_path else None
    return last if isinstance(last, str) and last in specs.ANY_CONSTRAINT else error.kind.name


def _restore_path(steps: list[str | int], originals: dict[str, str]) -> list[str | int]:
    return [originals.get(step, step) if isinstance(step, str) else step for step in steps]


def _format_message(error: ValidationError, originals: dict[str, str]) -> str:
    message = error.message
    for translated, pattern in originals.items():
        message = message.replace(f'"{translated}"', f'"{pattern}"')
        message = message.replace(encode_json(translated), encode_json(pattern))
    return _truncate_text(message)


def _truncate_text(message: str) -> str:
    """Truncate the middle of a long `message`, preserving the leading value and the trailing reason."""
    half = _MAX_MESSAGE_CHARS // 2
    return message if len(message) <= _MAX_MESSAGE_CHARS else f"{message[:half]} … {message[-half:]}"


@cache
def _get_custom_formats(spec: Spec, lenient: bool) -> dict[str, Any]:
    """Return checkers for the lenient formats and for formats newer than `spec`, which are also enforced."""
    known = set(jsonschema_rs.known_formats(_VALIDATORS[spec][1])) - (formats.LENIENT_FORMATS if lenient else set())
    return {name: formats.get_checker(name, lenient=lenient) for name in formats.PATTERNS if name not in known}


def _build_schema_error(error: ValueError, document: SchemaDocument, originals: dict[str, str]) -> SchemaError:
    """Convert the validator's `error` to a `SchemaError` with the offending keyword and subschema pointer."""
    if not isinstance(error, ValidationError):
        return SchemaError(str(error), "schema")
    if not error.instance_path:
        for node, keyword in document.iter_references():
            document.resolve_reference(node, keyword)
            if (reference := node.keywords[keyword].removeprefix("#")) and f"'{reference}'" in error.message:
                return SchemaError(_truncate_text(error.message), keyword, node.pointer)
    error = max(_iter_causes(error), key=lambda cause: len(cause.instance_path))
    path, message = _restore_path(error.instance_path, originals), _format_message(error, originals)
    for depth in range(len(path) - 1, -1, -1):
        if (pointer := format_pointer(path[:depth])) in document.nodes:
            suffix = f" (at {format_pointer(path)})" if depth < len(path) - 1 else ""
            message = diagnostics.describe_keyword_error(str(path[depth]), path[depth + 1 :], error.instance) or message
            return SchemaError(message + suffix, str(path[depth]), pointer)
    return SchemaError(message, "$ref" if error.kind.name == "$ref" else "schema")
