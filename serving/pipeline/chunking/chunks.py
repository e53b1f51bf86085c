"""Splits an input into chunks. Two chunks overlap only if a list item may cross their boundary."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from serving.decoding.grounding.text import Span
from serving.pipeline.chunking.layout import Layout, SchemaHints

_OVERLAP_RATIO = 1 / 8  # of the chunk size
_MIN_OVERLAP_LENGTH = 80  # characters

_SENTENCE = r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)(?<!\b\d)(?<!\b\d\d)[.!?][\"'”’)]?(?:\r\n|\s)|[。！？]"
_LINE = r"\r\n|[\n\f]|\r(?=[^\n])"
# A clause, a word (but not a digit group), or a character outside any number or Latin word.
_MINOR_BREAKS = (r"[;,]\s|[；，、]", r"(?<!\d)\s|\s(?=\D)", r"[^0-9A-Za-z.,+-]")
# In order of preference. An initial, a title or an ordinal does not end a sentence.
_STOP_PATTERNS = [re.compile(each) for each in (r"[.!?。！？][\"'”’)]?[ \r]*\n", _SENTENCE, _LINE, *_MINOR_BREAKS)]
_START_PATTERNS = [re.compile(each) for each in (f"{_SENTENCE}|{_LINE}", *_MINOR_BREAKS)]


@dataclass(frozen=True, slots=True)
class Chunk:
    """The range `[start, stop)` of the input, preceded by the `header` of the table that it starts in."""

    start: int
    stop: int
    header: Span = (0, 0)

    @property
    def span(self) -> Span:
        return self.start, self.stop

    @property
    def header_length(self) -> int:
        return self.header[1] - self.header[0]

    def get_text(self, input_text: str) -> str:
        return (input_text[slice(*self.header)] + input_text[self.start : self.stop]).replace("\f", "\n")

    def map_span(self, span: Span) -> Span:
        """Convert a span of `get_text` to a span of the input."""
        body_shift = self.start - self.header_length
        if span[1] <= self.header_length:
            return self.header[0] + span[0], self.header[0] + span[1]
        return body_shift + max(span[0], self.header_length), body_shift + span[1]


class Chunker:
    def __init__(self, text: str, hints: SchemaHints) -> None:
        self._text, self._layout = text, Layout(text, hints)

    def split_span(self, span: Span, size: int) -> list[Chunk]:
        """Return chunks that cover `span`, each of at most `size` characters unless its header exceeds `size / 2`."""
        (start, end), chunks = span, list[Chunk]()
        while True:
            header = self._layout.get_header(start) or (0, 0)
            body_size = max(size - (header[1] - header[0]), size // 2)
            if end - start <= body_size:
                return [*chunks, Chunk(start, end, header)]
            stop, next_start = self._find_boundary(start, chunks[-1].stop if chunks else start, end, body_size)
            chunks.append(Chunk(start, stop, header))
            start = next_start

    def _find_boundary(self, start: int, previous_stop: int, end: int, size: int) -> tuple[int, int]:
        """Return the end offset (past `previous_stop`) of the chunk at `start`, and the next chunk's start offset."""
        layout, limit = self._layout, start + size
        balanced_limit = min(limit, start + (end - start) * 2 // 3)  # or the last chunk could be very short
        if balanced_limit <= previous_stop + size // 8:
            balanced_limit = limit
        minimum = max((start + balanced_limit) // 2, previous_stop + 1)
        for offsets in (layout.paragraph_breaks, layout.row_breaks):
            if breaks := _slice_offsets(offsets, minimum, balanced_limit):
                return breaks[-1], breaks[-1]
        for offsets in (layout.paragraph_breaks, layout.row_breaks):
            # A short chunk is acceptable if it keeps the next paragraph or row in one chunk.
            breaks = _slice_offsets(offsets, previous_stop + 1, limit)
            if breaks and (end - breaks[-1] <= size or _slice_offsets(offsets, limit + 1, breaks[-1] + size)):
                return breaks[-1], breaks[-1]

        record_starts, is_labelled = layout.find_record_starts(start, limit)
        stop = (
            _slice_offsets(record_starts, max(start + size // 3, previous_stop + 1), limit)
            or _slice_offsets(layout.row_starts, minimum, balanced_limit)
            or self._find_breaks(_STOP_PATTERNS, minimum, balanced_limit)
            or [balanced_limit]
        )[-1]
        earliest = start + max((stop - start) // 4, 1)
        starts = _slice_offsets(record_starts, earliest, stop - 1)
        if not starts and is_labelled and stop in record_starts:
            return stop, stop  # the chunk is one record
        preferred = stop - max(int(size * _OVERLAP_RATIO), _MIN_OVERLAP_LENGTH)
        if not starts or (starts[0] > preferred and not is_labelled):
            starts = (
                _slice_offsets(layout.row_starts, earliest, preferred)
                or self._find_breaks(_START_PATTERNS, earliest, earliest + len(self._text[earliest:stop].rstrip()) - 1)
                or [max(earliest, preferred)]
            )
        return stop, starts[max(bisect_right(starts, preferred) - 1, 0)]

    def _find_breaks(self, patterns: list[re.Pattern[str]], minimum: int, maximum: int) -> list[int]:
        """Return the match end offsets in `[minimum, maximum]` of the first pattern that matches in that range."""
        for pattern in patterns:
            matches = pattern.finditer(self._text, minimum - 1, maximum + 1)
            if offsets := [match.end() for match in matches if minimum <= match.end() <= maximum]:
                return offsets
        return []


def _slice_offsets(offsets: list[int], minimum: int, maximum: int) -> list[int]:
    return offsets[bisect_left(offsets, minimum) : bisect_right(offsets, maximum)]
