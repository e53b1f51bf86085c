"""Prompt lookup: draft candidates copied from the input text and from the output's earlier values."""

import re
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from serving.decoding.buffer import OutputBuffer
from serving.decoding.spec_decode.statistics import Feature, FrequencyTable
from serving.decoding.values.scanner import Cursor, State, iter_cursors

Candidate = tuple[bytes, list[Feature]]  # a possible continuation and its features

_MAX_MATCH_BYTES = 40  # longest suffix of a value that is searched for
_MAX_DELIMITER_BYTES = 12  # between a field's name and its value in the input
_DEFAULT_DELIMITERS = (b": ", b"=", b'": "', b'": ', "：".encode())
_SEPARATORS = (b", ", b" ", "、".encode())
_SPACE = re.compile(rb"\s+")
_WORD = re.compile(rb"\s?(?:[\w\x80-\xff]{1,24}|[^\w\s]{1,4})?")
_LAST_WORD = re.compile(rb"(?:\w+)?\W*\Z")


class LookupPosition(NamedTuple):
    """The offset in the input text from which the output is being copied."""

    offset: int = 0  # end offset of the last match
    member: Hashable = None  # the container member that `label` was computed for
    label: int = -1  # input offset of the value that follows that field's name, or -1


def get_field_name(cursor: Cursor) -> str:
    """Return the key of the innermost object member that contains `cursor`."""
    container = cursor.container
    while container is not None and not isinstance(container.member, str):
        container = container.parent
    return str(container.member) if container else ""


class PromptLookup:
    def __init__(self, text: str, output: OutputBuffer, texts: FrequencyTable[bytes]) -> None:
        self._index = _InputTextIndex(text)
        self._output = output
        self._texts = texts

    def has_text(self, text: bytes) -> bool:
        return self._index.find_end(text) >= 0

    def update_position(self, previous: LookupPosition) -> LookupPosition:
        """Return `previous`, or at a new field, a position with the input offset of that field's label."""
        cursor = self._output.cursor
        if cursor.container is None or cursor.container[1:] == previous.member:
            return previous
        label = self._find_field_name(get_field_name(cursor), previous.offset)
        delimiters = (*self._texts.get("delimiter"), *_DEFAULT_DELIMITERS) if label >= 0 else ()
        matches = (text for text in delimiters if self._index.get_slice(label, label + len(text)) == text)
        start = next((label + len(delimiter) for delimiter in matches), -1)
        return LookupPosition(previous.offset, cursor.container[1:], start)

    def propose_value_starts(self, position: LookupPosition) -> Iterator[Candidate]:
        """Yield candidates for the first word of a value."""
        index, texts, name = self._index, self._texts, get_field_name(self._output.cursor)
        if position.label >= 0:
            yield index.get_word(position.label), [("anchor",), ("label",), ("label", name)]
        known_values = (value for value in texts.get(("value", name)) if index.find_end(value, at_word_start=True) >= 0)
        for value in islice(known_values, 2):
            yield value, [("anchor",), ("known",), ("known", name)]
        for word in islice(texts.get(("after", name)), 4):
            if (start := index.find_end(word, at_word_start=True)) >= 0:
                yield index.get_word(start), [("after",), ("after", name, word)]
        for delimiter in _SEPARATORS if position.offset else ():
            if index.get_slice(position.offset, position.offset + len(delimiter)) == delimiter:
                yield index.get_word(position.offset + len(delimiter)), [("next", delimiter), ("next", name)]
                break
        if not position.offset:
            yield index.get_word(0), [("first", name)]
        recent = self._get_recent_strings()
        for rank, value in enumerate(dict.fromkeys(recent)):
            yield _get_next_word(value, 0), [("again", rank, recent.count(value)), ("again", name, rank)]

    def propose_continuations(
        self, position: LookupPosition, start: int
    ) -> tuple[LookupPosition, list[Candidate], tuple[Feature, Feature]]:
        """Match the longest suffix of the value that begins at `start`, and propose the text after the match.

        Return the new position, the candidates, and coarse and fine match features that predict the value's end.
        """
        output = self._output
        starts = [max(start, len(output.text) - _MAX_MATCH_BYTES), *(end for end in output.ends[-5:-1] if end > start)]
        suffixes = [bytes(output.text[begin:]) for begin in starts]
        candidates, repeats = self._propose_from_output(suffixes, start)
        offset = position.label + len(suffixes[0]) if position.label >= 0 and starts[0] == start else position.offset
        for rank, suffix in enumerate(suffixes):
            suffix = suffix.replace(b'\\"', b'"').replace(b"\\n", b" ").replace(b"\n", b" ")
            if (
                suffix.strip()
                and (end := self._index.find_end(suffix, offset, at_word_start=starts[rank] == start)) >= 0
            ):
                break
        else:
            return position, candidates, ((repeats,), ())
        name, is_full_match = get_field_name(output.cursor), rank == 0
        word, classes = self._index.get_word(end), self._index.get_character_classes(end)
        is_labelled = is_full_match and end == offset
        features: list[Feature] = [
            ("copy",),
            ("copy", is_full_match or len(suffixes) - rank + 1, min(len(suffix).bit_length(), 5), is_labelled),
            ("copy", is_full_match, classes),
            ("copy", name, is_full_match),
            ("copy", name, word.lower()),
        ]
        if not self._index.get_slice(end - len(suffix), end).endswith(suffix[-6:]):  # the model is changing the case
            word = word.title() if word[:1] == b" " and not suffix.islower() else word.lower()
        candidates.append((word.replace(b'"', b'\\"') if output.is_json else word, features))
        position = position._replace(offset=end) if is_full_match or len(suffix) > 4 else position
        return position, candidates, ((repeats, is_full_match, is_labelled, classes), (is_full_match, word.lower()))

    def record_output(self) -> None:
        """Record where the values of the finished output occur in the input."""
        index, texts, text, offset, state = self._index, self._texts, self._output.text, 0, State.BEFORE_VALUE
        for cursor in islice(iter_cursors(text), 2000):
            ended = cursor.state is State.AFTER_VALUE and state in (State.IN_STRING, State.IN_SCALAR)
            value, state = bytes(text[cursor.start : cursor.offset]).strip(b'"')[:_MAX_MATCH_BYTES], cursor.state
            if ended and value and (end := index.find_end(value, offset + len(value), at_word_start=True)) >= 0:
                start, name, offset = end - len(value), get_field_name(cursor), end
                texts.record_item(("value", name), value)
                texts.record_item(("after", name), index.get_previous_word(start))
                label = self._find_field_name(name, start - _MAX_DELIMITER_BYTES - len(name))
                if 0 <= label <= start <= label + _MAX_DELIMITER_BYTES:
                    texts.record_item("delimiter", index.get_slice(label, start))

    def _propose_from_output(self, suffixes: list[bytes], start: int) -> tuple[list[Candidate], bool]:
        """Return candidates from earlier matches of `suffixes` in the output, and whether a full value repeats."""
        text = self._output.text
        if self._output.is_json and len(text) - start < _MAX_MATCH_BYTES:
            suffixes = [bytes(text[start - 1 :]), *suffixes[1:]]  # with its opening quote
        for rank, suffix in enumerate(suffixes):
            if (found := text.rfind(suffix, 0, len(text) - 1)) >= 0:
                word = _get_next_word(text, found + len(suffix))
                feature = ("repeat", rank == 0 or len(suffixes) - rank + 1, min(len(suffix).bit_length(), 5))
                if self._output.is_json and word.startswith(b'"'):
                    return [], rank == 0
                return [(word, [("repeat",), feature])], False
        return [], False

    def _get_recent_strings(self) -> list[bytes]:
        """Return the prefixes of the last three string values, most recent first."""
        output, starts = self._output, dict[int, None]()
        for cursor in reversed(output.cursors[-48:]):
            if cursor.state is State.IN_STRING and cursor.start != output.cursor.start:
                starts[cursor.start + 1] = None
        return [bytes(output.text[start : start + 16]).partition(b'"')[0] for start in islice(starts, 3)]

    def _find_field_name(self, name: str, offset: int) -> int:
        """Return the end offset of the field `name` in the input, or -1."""
        label = name.encode()
        found = self._index.find_end(label, offset + len(label), at_word_start=True) if label else -1
        return found if found >= 0 or b"_" not in label else self._find_field_name(name.replace("_", " "), offset)


def _get_next_word(text: bytes | bytearray, offset: int) -> bytes:
    """Return the word or punctuation run at `offset`, with its leading space."""
    found = _WORD.match(text, offset)
    return bytes(found.group()) if found else b""


class _InputTextIndex:
    """Offsets refer to the text with each whitespace run collapsed to one byte. Searches are case-insensitive."""

    def __init__(self, text: str) -> None:
        self._lines = _SPACE.sub(lambda run: b"\n" if b"\n" in run.group() else b" ", text.encode())
        self._text = self._lines.replace(b"\n", b" ")
        self._lowercase = self._text.lower()

    def find_end(self, text: bytes, start: int = 0, *, at_word_start: bool = False) -> int:
        """Return the end offset of the first `text` that ends at or after `start`, wrapping around; -1 if absent."""
        text, lowercase = text.lower(), self._lowercase
        for begin in (max(start - len(text), 0), 0):
            found = lowercase.find(text, begin)
            for _ in range(8):
                if found <= 0 or not at_word_start or not lowercase[found - 1 : found].isalnum():
                    break
                found = lowercase.find(text, found + 1)
            if found >= 0:
                return found + len(text)
        return -1

    def get_word(self, offset: int) -> bytes:
        return _get_next_word(self._text, offset)

    def get_previous_word(self, offset: int) -> bytes:
        found = _LAST_WORD.search(self._lowercase[max(offset - 24, 0) : offset])
        return found.group() if found else b""

    def get_slice(self, start: int, stop: int) -> bytes:
        return self._text[max(start, 0) : stop]

    def get_character_classes(self, offset: int) -> bytes:
        """Return the classes of the two bytes at `offset`, which predict whether a value ends there."""
        return self._lines[offset : offset + 2].translate(_CHARACTER_CLASSES)


def _classify_byte(byte: int) -> int:
    character = bytes([byte])
    classes = {b"a": character.islower(), b"A": character.isupper(), b"0": character.isdigit(), b"\x80": byte > 127}
    return next((kind[0] for kind, matches in classes.items() if matches), byte)


_CHARACTER_CLASSES = bytes(map(_classify_byte, range(256)))
