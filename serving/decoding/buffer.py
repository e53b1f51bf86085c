"""The output of a request during decoding: its tokens, text, grammar matcher state and forced JSON whitespace."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from serving.decoding.values.scanner import Container, Cursor, State, Utf8, advance_cursor
from serving.decoding.vocabulary import Vocabulary
from serving.errors import UnsupportedSchema

_MAX_HEALING_TOKENS = 2  # trailing forced tokens that a longer token may replace (token healing)
_MAX_HEALING_CANDIDATES = 96  # above this many longer tokens, assume that the grammar allows one
_LINE_BREAK = re.compile(rb"\n[ \t]*")
_VALUE_STARTS = [bytes([start]) for start in b'"{[-0123456789tfn']
_LITERALS = (b"null", b"true", b"false")


class OutputBuffer:
    """An output token buffer with rollback for speculative decoding. Without `matcher`, it is unconstrained."""

    def __init__(self, vocabulary: Vocabulary, matcher: LLMatcher | None = None, *, is_json: bool = False) -> None:
        self.vocabulary = vocabulary
        self.matcher = matcher
        self.is_json = is_json
        self.tokens: list[int] = []
        self.text = bytearray()
        self.ends = [0]  # byte length of `text`, indexed by token count
        self.cursors = [Cursor()]  # JSON scanner state, indexed by token count

    @property
    def cursor(self) -> Cursor:
        return self.cursors[-1]

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows no further token."""
        if self.matcher is None or not self.matcher.is_stopped():
            return False
        self._raise_matcher_error()  # a matcher in the error state is also stopped
        return True

    def allows_token(self, token: int) -> bool:
        return self.matcher is None or self.matcher.validate_tokens([token]) == 1

    def allows_text(self, text: bytes) -> bool:
        tokens = list(self.vocabulary.encode_cached(text))
        return bool(tokens) and (self.matcher is None or self.matcher.validate_tokens(tokens) == len(tokens))

    def can_replace_last_token(self, text: bytes) -> bool:
        last = self.tokens[-1]
        self.rollback_to(len(self.tokens) - 1)
        allowed = self.allows_text(text)
        self.append_tokens([last])
        return allowed

    def compute_token_mask(self) -> NDArray[np.bool_] | None:
        """Return the mask of allowed tokens, or None if there is no matcher."""
        if self.matcher is None:
            return None
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._raise_matcher_error()
        return np.unpackbits(bits, count=len(self.vocabulary), bitorder="little").view(np.bool_)

    def append_tokens(self, tokens: Iterable[int]) -> None:
        tokens = list(tokens)
        if self.matcher is not None and tokens:
            self.matcher.consume_tokens(tokens)
            self._raise_matcher_error()
        for token in tokens:
            self.text += self.vocabulary.pieces[token]
            self.ends.append(len(self.text))
            self.cursors.append(advance_cursor(self.cursor, self.text) if self.is_json else self.cursor)
        self.tokens += tokens

    def rollback_to(self, length: int) -> None:
        if length < len(self.tokens):
            if self.matcher is not None:
                self.matcher.rollback(len(self.tokens) - length)
            del self.tokens[length:], self.text[self.ends[length] :]
            del self.ends[length + 1 :], self.cursors[length + 1 :]

    def try_rewrite(self, length: int, text: bytes) -> bool:
        """Replace the tokens from index `length` with `text` if the grammar allows it, and return whether it does."""
        removed_tokens = self.tokens[length:]
        self.rollback_to(length)
        allowed = not text or self.allows_text(text)
        self.append_tokens(self.vocabulary.encode(text) if allowed else removed_tokens)
        return allowed

    def replace_suffix(self, length: int, text: bytes, matcher: LLMatcher | None) -> int:
        """Replace the bytes from offset `length` with `text`, and switch to `matcher` if it is given.

        Return the number of unchanged tokens.
        """
        kept_count = bisect_right(self.ends, length) - 1
        text = bytes(self.text[self.ends[kept_count] : length]) + text
        self.rollback_to(kept_count)
        if matcher is not None:
            self.matcher = matcher
            matcher.consume_tokens(self.tokens)
        if text and not (tokens := self.vocabulary.encode(text)):
            raise UnsupportedSchema(f"The model's vocabulary cannot encode the edit's `text`: {text[:20]!r}")
        self.append_tokens(tokens if text else ())
        return kept_count

    def append_forced_tokens(self, token_budget: int) -> int | None:
        """Append the tokens that the grammar and whitespace rules force, stopping once they exceed `token_budget`.

        Trailing tokens are omitted if a longer token could span the end of the forced text, since the model may never
        have seen that tokenization. Return the first omitted token, as a draft hint.
        """
        if self.matcher is None or self.is_complete:
            return None
        length, start = len(self.tokens), len(self.text)
        while not self.is_complete and (forced_text := self.matcher.compute_ff_bytes() or self._get_whitespace()):
            if not (forced_tokens := self.vocabulary.encode_cached(forced_text)):
                raise UnsupportedSchema(f"The model's vocabulary cannot encode the forced text: {forced_text[:20]!r}")
            self.append_tokens(forced_tokens)
            if len(self.tokens) - length > token_budget:
                break
        if len(self.tokens) == length:
            return None
        tokens = self.vocabulary.encode_cached(bytes(self.text[start:]))
        kept_count = len(tokens) if self.is_complete else self._count_stable_tokens(tokens)
        if tuple(self.tokens[length:]) != tokens:
            self.rollback_to(length)
            self.append_tokens(tokens[:kept_count])
        self.rollback_to(length + kept_count)
        return tokens[kept_count] if kept_count < len(tokens) else None

    def _get_whitespace(self) -> bytes:
        forced_text = _get_forced_whitespace(self.text, self.cursor, self.allows_text) if self.is_json else b""
        return forced_text if forced_text and self.allows_text(forced_text) else b""

    def _count_stable_tokens(self, tokens: tuple[int, ...]) -> int:
        """Count the leading `tokens` that no longer token can replace. The matcher must have consumed `tokens`."""
        vocabulary = self.vocabulary
        for kept_count in range(max(len(tokens) - _MAX_HEALING_TOKENS, 0), len(tokens)):
            suffix = vocabulary.decode(tokens[kept_count:])
            extensions = vocabulary.find_extensions(suffix, _MAX_HEALING_CANDIDATES + 1)
            continuations = (piece[len(suffix) :] for piece in extensions)
            if len(extensions) > _MAX_HEALING_CANDIDATES or any(map(self.allows_text, continuations)):
                return kept_count
        return len(tokens)

    def _raise_matcher_error(self) -> None:
        if self.matcher is not None and self.matcher.is_error():
            reason = self.matcher.get_error().partition("\n")[0]  # the other lines quote the output
            raise UnsupportedSchema(f"The grammar matcher failed: {reason}")


def _get_forced_whitespace(text: Utf8, cursor: Cursor, allows_text: Callable[[bytes], bool]) -> bytes:
    """Return the whitespace forced after `text`, with the closing bracket if nothing else is allowed.

    A grammar makes whitespace optional, and each unforced token costs a forward pass, so the root object is forced onto
    one line. Its spaces are kept: omitting them saves a sixth of the tokens but lowers accuracy. The model chooses the
    indentation at the start of each array and nested object, and the rest of that container is forced to match. If that
    newline is masked, a small model emits stray characters in the first value.
    """
    container = cursor.container
    if container is None:
        return b""
    if cursor.state is State.BEFORE_VALUE or cursor.state is State.BEFORE_KEY:
        if text.endswith(b":"):
            return b" "
        if text == b"{" and not allows_text(b"}"):
            return b'"'
        if not text.endswith(b",") or text[-2:-1].isdigit():  # the model may be writing 12,480
            return b""
        if not (whitespace := get_line_break(text, container)):
            return b" "
        # The grammar allows deeper indentation, so it cannot force the byte that follows.
        starts = list(islice((whitespace + start for start in _VALUE_STARTS if allows_text(whitespace + start)), 2))
        return starts[0] if len(starts) == 1 else whitespace
    ended = cursor.state is State.AFTER_VALUE or (cursor.state is State.IN_SCALAR and text.endswith(_LITERALS))
    if not ended or allows_text(b",") or allows_text(b"a"):  # the relaxed grammar lets a value continue after a space
        return b""
    whitespace = b""
    if get_line_break(text, container):
        whitespace = (container.parent and get_line_break(text, container.parent)) or b"\n"
    trailing = text[len(text.rstrip()) :]  # the model may have generated part of the whitespace
    bracket = b"]" if container.is_array else b"}"
    return (whitespace[len(trailing) :] if whitespace.startswith(trailing) else b"") + bracket


def get_line_break(text: Utf8, container: Container) -> bytes:
    """Return the newline and indentation after the opening bracket of `container`, or b"" if there is none."""
    match = _LINE_BREAK.match(text, container.start + 1)
    return bytes(match.group()) if match else b""
