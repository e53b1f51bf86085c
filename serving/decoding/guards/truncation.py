"""Truncation of output that has reached its token limit to valid JSON.

Decoding first runs to the limit, so output that fits is never changed. The output is then rolled back to the last
offset that leaves enough tokens for the rest, the open value is closed, and decoding resumes. This repeats at
increasing offsets. A placeholder is written only where the model's own value does not fit.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from grammars import Contract, Violation
from serving.decoding.guards.edits import PartialOutput
from serving.decoding.guards.lexing import PrefixMatcher, iter_character_ends
from serving.decoding.values.scanner import Cursor, State, advance_cursor, iter_cursors
from serving.types.generation import BackendRequest

_TOKENS_PER_VALUE = 12  # reserved for the model to generate each remaining value
_MAX_BORROWED_TOKENS = 4  # from the reserve, to complete a value that is nearly finished
_MAX_ROUNDS = 32
_MAX_WORD_BYTES = 24
_TOKEN = re.compile(rb'[A-Za-z][a-z]{0,6}|[":,{}\[\]]{1,2}| {1,8}|.', re.DOTALL)  # overestimates by about 10%
_SINGLE_TOKEN_BYTES = b"0123456789" + bytes(range(0x80, 0x100))  # bytes that may take a token each in any vocabulary


class JsonTruncator:
    def __init__(
        self, output: PartialOutput, contract: Contract, matcher: PrefixMatcher, request: BackendRequest
    ) -> None:
        self.committed_length = len(request.prefix.encode())  # a valid suffix fits after this prefix
        self._text, self._count_tokens, self._matcher = output.text, output.count_tokens, matcher
        self._complete = lru_cache(1)(contract.completer())
        self._max_tokens = request.max_tokens or math.inf
        self._token_budget = math.inf  # known once reached, since the context length may set it
        self._next_check_tokens = -1 if request.max_tokens else math.inf
        self._streamed_length = 0
        self._round_count = 0
        self._tokens_per_byte = 0.0  # excluding `_SINGLE_TOKEN_BYTES`

    @property
    def is_budget_exhausted(self) -> bool:
        return self._count_tokens(len(self._text)) >= self._token_budget

    def advance_committed_length(self) -> None:
        """Commit all text if a valid suffix fits the token budget. The check interval decreases with the budget."""
        token_count = self._count_tokens(len(self._text))
        if not self._round_count and token_count > self._next_check_tokens:
            self._update_tokens_per_byte()
            cursor = advance_cursor(Cursor(), self._get_valid_prefix())
            spare_tokens = self._max_tokens - self._estimate_tokens(cursor, _TOKENS_PER_VALUE) - _TOKENS_PER_VALUE
            self._next_check_tokens = token_count + spare_tokens // 4 if spare_tokens >= 0 else -1
        if not self._round_count and token_count <= self._next_check_tokens:
            self.committed_length = len(self._text)

    def plan_truncation(self, streamed_length: int) -> tuple[int, bytes, list[str]] | None:
        """Return `(keep_bytes, suffix, truncated_pointers)`, or None if no valid JSON value fits in `max_tokens`."""
        self._streamed_length = streamed_length
        self._update_tokens_per_byte()
        min_length = max(streamed_length, self.committed_length if self._round_count else 0)
        min_cursor = advance_cursor(Cursor(), self._text[:min_length])
        if not self._round_count:
            self._token_budget = min(self._token_budget, self._count_tokens(len(self._text)))
        min_tokens = self._estimate_tokens(min_cursor, 0)
        # The suffix is not decoded and uses no context, so only `max_tokens` can exclude it.
        if min_tokens == math.inf or (min_tokens > self._max_tokens and not self._round_count):
            return None
        self._round_count += 1
        available = int(max(self._token_budget - min_tokens, 0)) // max(self._count_remaining_values(min_cursor), 1)
        cursor = self._find_truncation_point(min_cursor, min(_TOKENS_PER_VALUE, available))
        length, suffix, pointers = self._build_suffix(cursor, close_all=self._round_count >= _MAX_ROUNDS)
        self.committed_length = length + len(suffix)
        return length, suffix, pointers

    def _get_valid_prefix(self) -> bytearray:
        return self._text[: self._matcher.get_accepted_length(self._text)]

    def _update_tokens_per_byte(self) -> None:
        text = self._text
        if not self._round_count and (byte_count := len(text.translate(None, _SINGLE_TOKEN_BYTES))):
            token_count = self._count_tokens(len(text)) - self._count_tokens(0) - (len(text) - byte_count)
            self._tokens_per_byte = token_count / byte_count

    def _estimate_tokens(self, cursor: Cursor, tokens_per_value: int) -> float:
        """Estimate the token count of a complete output that keeps the text up to `cursor`."""
        if (completion := self._find_completion(cursor)) is None:
            return math.inf
        cost = max(len(_TOKEN.findall(completion)), math.ceil(min(self._tokens_per_byte, 1) * len(completion)))
        reserve = tokens_per_value * self._count_remaining_values(cursor)
        return self._count_tokens(self._get_keep_length(cursor)) + cost + reserve

    def _get_keep_length(self, cursor: Cursor) -> int:
        return max(cursor.offset, self._streamed_length)  # half an escape may have been streamed

    def _find_completion(self, cursor: Cursor) -> bytes | None:
        """Return a shortest suffix that completes the output at `cursor`, or None if there is none."""
        try:
            return self._complete(self._text[: self._get_keep_length(cursor)].decode(errors="ignore")).encode()
        except Violation:
            return None

    def _count_remaining_values(self, cursor: Cursor) -> int:
        text = self._text[: self._get_keep_length(cursor)] + (self._find_completion(cursor) or b"") + b" "
        steps = pairwise([cursor, *iter_cursors(text, cursor)])
        return sum(_is_leaf_end(before, after) and after.start >= cursor.offset for before, after in steps)

    def _find_truncation_point(self, min_cursor: Cursor, tokens_per_value: int) -> Cursor:
        text, budget, count_tokens = self._get_valid_prefix(), self._token_budget, self._count_tokens
        cursors = [min_cursor, *_iter_truncation_points(text, min_cursor)]
        index = bisect_left(cursors, True, 1, key=lambda end: self._estimate_tokens(end, tokens_per_value) > budget)
        cursor = cursors[index - 1]
        value_end = next((later for later in cursors[index:] if later.state is State.AFTER_VALUE), None)
        is_near = value_end and count_tokens(value_end.offset) - count_tokens(cursor.offset) <= _MAX_BORROWED_TOKENS
        if value_end and is_near and self._estimate_tokens(value_end, 0) <= budget:
            return value_end
        if cursor.state is State.IN_STRING:
            search_start = max(cursor.offset - _MAX_WORD_BYTES, cursor.start + 2, min_cursor.offset)
            space = text.rfind(b" ", search_start, cursor.offset + 1)
            word = cursor._replace(offset=len(text[: max(space, 0)].rstrip(b" ,;:")))
            if word.offset > max(min_cursor.offset, cursor.start + 1) and self._estimate_tokens(word, 0) <= budget:
                return word
        return cursor

    def _build_suffix(self, cursor: Cursor, *, close_all: bool) -> tuple[int, bytes, list[str]]:
        """Return the shortest completion at `cursor`, up to the next key or value unless `close_all` is set."""
        length, completion = self._get_keep_length(cursor), self._find_completion(cursor)
        assert completion is not None
        text, dropped = self._text[:length] + completion, self._text[length:].lstrip()
        pointers, end = [], len(text)
        for before, after in pairwise([cursor, *iter_cursors(text + b" ", cursor)]):
            if self._is_truncating_step(text, before, after):
                pointers.append(after.pointer)
            elif after.state is State.BEFORE_COLON and not _is_either_prefix(dropped, text[length : after.offset]):
                pointers.append(after.pointer.rpartition("/")[0])  # an optional property was dropped
            is_before_member = after.state in (State.BEFORE_KEY, State.BEFORE_VALUE)
            if is_before_member and not close_all and not text.startswith((b"]", b"}"), after.offset):
                end = after.offset
                break
        return length, bytes(text[length:end]), pointers

    def _is_truncating_step(self, text: bytearray, before: Cursor, after: Cursor) -> bool:
        """Return whether the step from `before` to `after` ends a leaf, or a container that accepts more members."""
        if after.state is not State.AFTER_VALUE or (before.state is after.state and before.start == after.start):
            return False
        return _is_leaf_end(before, after) or self._matcher.accepts_prefix(text[: after.offset - 1].rstrip() + b",")


def _is_leaf_end(before: Cursor, after: Cursor) -> bool:
    """Return whether the scanner step ends a leaf. An empty array or object counts as a leaf."""
    return after.state is State.AFTER_VALUE and before.state is not State.AFTER_VALUE


def _is_either_prefix(first: bytearray, second: bytearray) -> bool:
    return first.startswith(second) or second.startswith(first)


def _iter_truncation_points(text: bytearray, min_cursor: Cursor) -> Iterator[Cursor]:
    """Yield a cursor after each value and string character, but not inside a number, whose value would change."""
    for before, after in pairwise([min_cursor, *iter_cursors(text, min_cursor)]):
        if before.state is State.IN_STRING:
            stop = after.offset - (after.state is State.AFTER_VALUE)
            yield from (before._replace(offset=end) for end in iter_character_ends(text, before.offset, stop))
        if after.state is State.AFTER_VALUE and not text[after.offset - 1 : after.offset].isspace():
            yield after
