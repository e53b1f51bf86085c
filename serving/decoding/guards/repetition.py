"""Detection of repeated output: duplicate items in a `uniqueItems` array, and repetition loops.

Duplicates are dropped, since rejecting one would make the model fabricate another item. A loop is never truncated to
a value, since real data repeats too.
"""

import re
from typing import Literal, NamedTuple

from serving.decoding.grounding.index import InputIndex
from serving.decoding.values.scanner import Cursor, State, Utf8, iter_cursors

MAX_REPETITION_BYTES = 16_384
_MIN_REPETITIONS = 3
_MAX_EXTRA_DIGITS = 256  # beyond the longest run of digits in the input
_MIN_LOOP_ITEMS = 4  # consecutive duplicates that are always tolerated before a run counts as a loop


class DuplicateRun(NamedTuple):
    """Consecutive items that already occur in a `uniqueItems` array."""

    start: int  # the end offset of the preceding item
    terminator: Literal["item", "bracket", "loop"] | None  # None until the run has ended
    end: Cursor  # just after the terminator


def find_duplicate_run(text: Utf8, leaf: Cursor, stop: int) -> DuplicateRun | None:
    """Return the run that starts with the array item from `leaf` to `stop`, or None if it is not a duplicate."""
    assert leaf.container
    cursor = Cursor(array_start := leaf.container.start)
    if text.find(text[leaf.start : stop], array_start, leaf.start) < 0:
        return None
    seen, start, duplicate_count = set[bytes](), 0, 0
    for cursor in iter_cursors(text, Cursor(array_start)):
        if cursor.container is None:
            return DuplicateRun(start, "bracket", cursor)
        item = bytes(text[cursor.start : cursor.offset])
        if cursor.container.parent or cursor.state is not State.AFTER_VALUE or item[-1:].isspace():
            continue
        if cursor.offset < stop:
            start = cursor.offset
            seen.add(item)
        elif not text[array_start : cursor.start].rstrip().endswith(b","):
            return None  # the apparent duplicate is the prefix of a string with an unescaped quote
        elif item not in seen:
            return DuplicateRun(start, "item", cursor) if duplicate_count else None
        elif (duplicate_count := duplicate_count + 1) > max(len(seen), _MIN_LOOP_ITEMS):
            return DuplicateRun(start, "loop", cursor)
    return DuplicateRun(start, None, cursor)


def _find_repeated_unit(text: Utf8, length: int) -> bytes:
    """Return the byte sequence that the last `length` bytes of `text` repeat, or `b""` if they are not periodic."""
    tail = bytes(text[-length:])
    period = tail.find(tail[: length - length // _MIN_REPETITIONS], 1) if len(tail) == length else -1
    return tail[:period] if period > 0 and tail.startswith(tail[period:]) else b""


def exceeds_repetition_limit(text: Utf8, input_text: str) -> bool:
    """Return whether the output exceeds the repetition limit, which scales with the size of `input_text`."""
    return bool(_find_repeated_unit(text, max(MAX_REPETITION_BYTES, 8 * len(input_text))))


def has_excess_digits(text: Utf8, index: InputIndex) -> bool:
    """Return whether `text` ends in a digit run whose length far exceeds that of any digit run in the input."""
    if len(text) <= _MAX_EXTRA_DIGITS or not text[-_MAX_EXTRA_DIGITS:].isdigit():
        return False
    return text[-_MAX_EXTRA_DIGITS - index.max_digit_run :].isdigit()


def is_repetition_loop(text: str, index: InputIndex) -> bool:
    """Return whether the truncated output `text` ends in a repetition that the input does not have."""
    output, input_text = text.encode(), index.raw_text
    if has_excess_digits(output, index):
        return True
    window_bytes = min(len(output) // 2, MAX_REPETITION_BYTES)
    unit = _find_repeated_unit(output, window_bytes) or _find_repeated_unit(output, len(output) // 4)
    words = re.findall(r"[^\W_]+", (unit * 3).decode(errors="ignore"))[1:-1]  # the first and last may be partial
    return bool(unit) and not any(len(re.findall(rf"\b{word}\b", input_text)) > 2 * _MIN_REPETITIONS for word in words)
