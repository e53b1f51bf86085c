"""An incremental JSON scanner.

The text must be a prefix of well-formed JSON. Cursors are immutable, so a rollback is the reuse of an earlier one.
"""

import json
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from grammars.errors import JsonPath, format_pointer


class State(IntEnum):
    BEFORE_VALUE = 0  # at the start, or after a colon, an array's bracket or an array's comma
    BEFORE_KEY = 1
    IN_KEY = 2
    BEFORE_COLON = 3
    IN_STRING = 4
    IN_SCALAR = 5  # a number, true, false or null
    AFTER_VALUE = 6


class Container(NamedTuple):
    """An unclosed JSON object or array."""

    parent: "Container | None"
    start: int  # the offset of its bracket
    member: str | int | None  # the latest key or index; None before an object's first key

    @property
    def is_array(self) -> bool:
        return isinstance(self.member, int)


class Cursor(NamedTuple):
    offset: int = 0  # bytes scanned, excluding an incomplete escape
    state: State = State.BEFORE_VALUE
    container: Container | None = None
    start: int = 0  # the offset of the latest key or value, including its quote or bracket

    @property
    def path(self) -> JsonPath:
        members: list[str | int] = []
        container = self.container
        while container is not None:
            if container.member is not None:
                members.append(container.member)
            container = container.parent
        return tuple(reversed(members))

    @property
    def pointer(self) -> str:
        return format_pointer(self.path)

    @property
    def parent_cursor(self) -> "Cursor":
        """The cursor after the open object or array is closed, with `offset` set to 0."""
        assert self.container
        return Cursor(0, State.AFTER_VALUE, self.container.parent, self.container.start)


class Leaf(NamedTuple):
    """A string or scalar, as the half-open range of its bytes, quotes included."""

    pointer: str
    start: int
    stop: int


STRING_BODY = r'[^"\\]*+(?:\\.[^"\\]*+)*+'  # the text between the quotes; it never backtracks

_STRING_BODY = re.compile(STRING_BODY.encode(), re.DOTALL)
_SCALAR_END = re.compile(rb"[\s,\]}]")
_NOT_SPACE = re.compile(rb"\S")
_QUOTE, _COMMA, _COLON, _OPEN_ARRAY, _OPEN_OBJECT = b'",:[{'

Utf8 = bytes | bytearray


def advance_cursor(cursor: Cursor, text: Utf8) -> Cursor:
    """Advance `cursor` to the end of `text`, which must start with the bytes already scanned."""
    while cursor.offset < len(text) and (next_cursor := _scan_token(cursor, text)) != cursor:
        cursor = next_cursor
    return cursor


def iter_cursors(text: Utf8, cursor: Cursor = Cursor()) -> Iterator[Cursor]:  # noqa: B008 - a cursor is immutable
    """Yield the cursor after each piece of punctuation, and at the start and the end of each key and leaf."""
    while cursor.offset < len(text) and (next_cursor := _scan_token(cursor, text)) != cursor:
        yield (cursor := next_cursor)


def iter_leaves(text: Utf8) -> Iterator[Leaf]:
    """Yield the leaves of the complete document `text`, in order."""
    state = State.BEFORE_VALUE
    for cursor in iter_cursors(text + b" "):  # the space ends a bare number
        if cursor.state is State.AFTER_VALUE and state in (State.IN_STRING, State.IN_SCALAR):
            yield Leaf(cursor.pointer, cursor.start, cursor.offset)
        state = cursor.state


def exceeds_value_count(text: Utf8, max_count: int) -> bool:
    """Return whether `text` has more than `max_count` members in total, using a single regex match for speed."""
    to_next_member = rf'(?:"{STRING_BODY}"|[^",[{{]++)*+[,[{{]'
    return len(text) > max_count and re.match(f"(?:{to_next_member}){{{max_count + 1}}}+".encode(), text) is not None


def _scan_token(cursor: Cursor, text: Utf8) -> Cursor:
    offset, state, container, start = cursor
    if state is State.IN_STRING or state is State.IN_KEY:
        return _scan_string(cursor, text)
    if state is State.IN_SCALAR:
        end = _SCALAR_END.search(text, offset)
        return Cursor(end.start(), State.AFTER_VALUE, container, start) if end else Cursor(len(text), *cursor[1:])
    match = _NOT_SPACE.search(text, offset)
    if match is None:
        return Cursor(len(text), state, container, start)
    token_start, offset = match.span()
    byte = text[token_start]
    if byte == _QUOTE:
        return Cursor(offset, State.IN_KEY if state is State.BEFORE_KEY else State.IN_STRING, container, token_start)
    if byte == _COLON:
        return Cursor(offset, State.BEFORE_VALUE, container, start)
    if byte == _OPEN_OBJECT:
        return Cursor(offset, State.BEFORE_KEY, Container(container, token_start, None), token_start)
    if byte == _OPEN_ARRAY:
        return Cursor(offset, State.BEFORE_VALUE, Container(container, token_start, 0), token_start)
    if container is None or byte not in b",]}":
        return Cursor(offset, State.IN_SCALAR, container, token_start)
    if byte != _COMMA:
        return Cursor(offset, State.AFTER_VALUE, container.parent, container.start)
    if isinstance(container.member, int):
        return Cursor(offset, State.BEFORE_VALUE, Container(*container[:2], container.member + 1), start)
    return Cursor(offset, State.BEFORE_KEY, container, start)


def _scan_string(cursor: Cursor, text: Utf8) -> Cursor:
    offset, state, container, start = cursor
    body = _STRING_BODY.match(text, offset)
    assert body is not None  # it matches the empty string
    end = body.end()
    if end == len(text) or text[end] != _QUOTE:
        return Cursor(end, state, container, start)
    if state is State.IN_STRING or container is None:
        return Cursor(end + 1, State.AFTER_VALUE, container, start)
    key = text[start + 1 : end].decode()
    key = json.loads(f'"{key}"') if "\\" in key else key
    return Cursor(end + 1, State.BEFORE_COLON, Container(*container[:2], key), start)
