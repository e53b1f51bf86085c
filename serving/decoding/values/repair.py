"""Syntax repair for JSON from a backend without constrained decoding.

json-repair may add, drop or complete values. Its result is therefore accepted only if the text matches it token by
token, apart from punctuation.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import json_repair

from serving.decoding.values.scanner import STRING_BODY

_MAX_REPAIR_CHARS = 20_000  # json-repair is slow, and this runs on the event loop

_FENCED = re.compile(r"```[\w-]*[ \t]*\r?\n(.*)```", re.DOTALL)
_BRACKETED = re.compile(r"([^{}\[\]｛｝［］]*)([{\[｛［].*[}\]｝］])([^{}\[\]｛｝［］]*)", re.DOTALL)
_STRING_OR_FULLWIDTH = re.compile(rf""""{STRING_BODY}"|'(?:[^'\\]|\\.)*'|“[^”]*”|[｛｝［］，：]""", re.DOTALL)
_FULLWIDTH_TO_ASCII = dict(zip("｛｝［］，：", "{}[],:", strict=True))
_CLOSING_QUOTES = {'"': '"', "'": "'", "“": "”", "＂": "＂"}
_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?", re.ASCII)
_ESCAPE = re.compile(r"""\\u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]""")
# After a quote inside a string, these suggest that the string really ended there.
_STRUCTURE = re.compile(
    r"""\s* (?: [:：}\]]                                  # the end of a key or a container
              | ["'“] \w [^"'”]* ["'”] \s* [:：,，\]}]    # another string, with a missing comma
              | [,，] \s* (?: ["'“{\[\d-] | true | false | null | \w+ \s* [:：] )  # another member
            )""",
    re.VERBOSE,
)
_LITERALS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}


class _MismatchError(Exception):
    """Raised when the source text does not match the repaired value."""


def repair_json(text: str) -> str | None:
    """Return well-formed JSON for the single unambiguous value in `text`, or None."""
    if (unwrapped := _strip_surrounding_text(text)) is None:
        return None
    try:
        json.loads(unwrapped)
    except (ValueError, RecursionError):
        return _repair_syntax(unwrapped) if len(unwrapped) <= _MAX_REPAIR_CHARS else None
    return unwrapped


def _strip_surrounding_text(text: str) -> str | None:
    """Strip a code fence and prose. Return None if the prose has brackets, which could be a second value."""
    fenced = _FENCED.search(text)
    if fenced and text.count("```") == 2 and not text.lstrip().startswith(("{", "[", '"')):
        prose, text = text[: fenced.start()] + text[fenced.end() :], fenced[1].strip()
        if not text.startswith(("{", "[", "｛", "［")):
            return text
        if text[0] in prose:
            return None
    match = _BRACKETED.fullmatch(text)
    # A comma or quote next to a bracket means that the value extends beyond the brackets.
    if match is None or match[1].rstrip().endswith(('"', '":')) or match[3].lstrip().startswith((",", "，", '"')):
        return None
    return match[2]


def _repair_syntax(text: str) -> str | None:
    normalized = _STRING_OR_FULLWIDTH.sub(lambda match: _FULLWIDTH_TO_ASCII.get(match[0], match[0]), text)
    for candidate in dict.fromkeys((normalized, text)):
        try:
            matcher = _ValueMatcher(text)
            repaired = "".join(matcher.match_value(json_repair.loads(candidate)))
        except (_MismatchError, ValueError, RecursionError):
            continue
        if matcher.offset == len(text):
            return repaired
    return None


class _ValueMatcher:
    """Matches a value against the text, and yields its JSON tokens."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.offset = 0

    def match_value(self, value: Any) -> Iterator[str]:
        if isinstance(value, dict | list):
            yield from self._match_container(value)
        elif isinstance(value, str):
            yield self._match_string(value)
        elif value is None or isinstance(value, bool):
            yield self._expect_token(*_LITERALS[value])
        else:
            yield self._match_number(value)

    def _match_container(self, value: dict[str, Any] | list[Any]) -> Iterator[str]:
        is_object = isinstance(value, dict)
        yield self._expect_token("{", "｛") if is_object else self._expect_token("[", "［")
        for index, member in enumerate(value):
            if index:
                yield self._expect_token(",", "，") + " "
            if isinstance(value, dict):
                is_unquoted = member.isidentifier() and self._accept_token(member)
                yield json.dumps(member, ensure_ascii=False) if is_unquoted else self._match_string(member)
                yield self._expect_token(":", "：") + " "
            yield from self.match_value(value[member] if isinstance(value, dict) else member)
        if value:
            self._accept_token(",", "，")
        yield self._expect_token("}", "｝") if is_object else self._expect_token("]", "］")

    def _match_string(self, value: str) -> str:
        closing_quote = _CLOSING_QUOTES.get(self._accept_token(*_CLOSING_QUOTES))
        if closing_quote is None:
            raise _MismatchError
        for character in value:
            if escape := _ESCAPE.match(self._text, self.offset):
                actual, self.offset = json.loads(f'"{escape[0]}"'), escape.end()
            elif self._text.startswith("\\'", self.offset):
                actual, self.offset = "'", self.offset + 2
            else:
                actual, self.offset = self._text[self.offset : self.offset + 1], self.offset + 1
                if actual == closing_quote and _STRUCTURE.match(self._text, self.offset):
                    raise _MismatchError
            if actual != character:
                raise _MismatchError
        if not self._text.startswith(closing_quote, self.offset):
            raise _MismatchError
        self.offset += 1
        return json.dumps(value, ensure_ascii=False)

    def _match_number(self, value: float) -> str:
        self._skip_whitespace()
        number = _NUMBER.match(self._text, self.offset)
        if number is None or json.loads(number[0]) != value:
            raise _MismatchError
        self.offset = number.end()
        return number[0]

    def _expect_token(self, *tokens: str) -> str:
        """Consume any of `tokens`, and return the first, which is the JSON form."""
        if not self._accept_token(*tokens):
            raise _MismatchError
        return tokens[0]

    def _accept_token(self, *tokens: str) -> str:
        self._skip_whitespace()
        found = next((token for token in tokens if self._text.startswith(token, self.offset)), "")
        self.offset += len(found)
        return found

    def _skip_whitespace(self) -> None:
        space = _SPACE.match(self._text, self.offset)
        assert space  # it matches the empty string
        self.offset = space.end()
