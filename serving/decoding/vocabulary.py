"""A model's vocabulary: conversion between token ids and bytes."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

Logits = NDArray[np.float32]

_MAX_CACHED_BYTES = 256


class Vocabulary:
    def __init__(
        self,
        pieces: Sequence[bytes],
        tokenize: Callable[[bytes], list[int]],
        special_tokens: Iterable[int],
        eog_tokens: Sequence[int],
        bos_token: int | None = None,
    ) -> None:
        """`tokenize` must parse special tokens. `eog_tokens` end generation, and `bos_token` starts every prompt."""
        self.special_tokens = {token: pieces[token] for token in special_tokens}
        self.pieces = [b"" if token in self.special_tokens else piece for token, piece in enumerate(pieces)]
        self._sorted_pieces = sorted(self.pieces)
        self.max_piece_bytes = max(map(len, pieces))
        self.eog_tokens = frozenset(eog_tokens)
        self.bos_token = bos_token
        self.tokenize = tokenize
        # SentencePiece prepends a space, so a continuation is tokenized after a dummy prefix that absorbs it.
        self._dummy_prefix = b"" if self.decode(tokenize(b"a")) == b"a" else b"\x02"
        self._dummy_prefix_length = len(tokenize(self._dummy_prefix))
        self._encode_cached = lru_cache(maxsize=8192)(self.encode)
        self.tokenizer = LLTokenizer(TokenizerWrapper(_TokenizerView(self, eog_tokens[0])), eos_token=list(eog_tokens))

    def __len__(self) -> int:
        return len(self.pieces)

    def decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def tokenize_continuation(self, text: bytes) -> list[int]:
        """Tokenize `text` as a continuation, without a leading space."""
        return self.tokenize(self._dummy_prefix + text)[self._dummy_prefix_length :]

    def encode(self, text: bytes) -> tuple[int, ...]:
        """Encode `text` without special tokens, or return () if one of its bytes has no token.

        `text` may start or end inside a UTF-8 character.
        """
        tokens = self.tokenize_continuation(text)
        if self.decode(tokens) != text:
            tokens = self._encode_greedy(text)
        return tuple(tokens)

    def encode_cached(self, text: bytes) -> tuple[int, ...]:
        return self._encode_cached(text) if len(text) <= _MAX_CACHED_BYTES else self.encode(text)

    def find_unencodable_character(self, text: str) -> str | None:
        """Return the first character of `text` that has no encoding, or None."""
        if not (unknown := self._unknown_bytes) or len(data := text.encode()) == len(data.translate(None, unknown)):
            return None
        candidates = (char for char in dict.fromkeys(text) if any(byte in unknown for byte in char.encode()))
        return next((char for char in candidates if not self.encode(char.encode())), None)

    @cached_property
    def _unknown_bytes(self) -> bytes:
        return bytes(set(range(256)) - {piece[0] for piece in self.pieces if len(piece) == 1})

    def _encode_greedy(self, text: bytes) -> list[int]:
        """Encode by longest match, for `text` that the tokenizer alters or parses as special tokens."""
        tokens = []
        while text:
            prefixes = (text[:size] for size in range(min(len(text), 32), 0, -1))
            if (piece := next((prefix for prefix in prefixes if prefix in self._token_ids), None)) is None:
                return []
            tokens.append(self._token_ids[piece])
            text = text[len(piece) :]
        return tokens

    @cached_property
    def _token_ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.pieces) if piece}

    @cached_property
    def leading_space_mask(self) -> NDArray[np.bool_]:
        return np.array([piece[:1] == b" " for piece in self.pieces])

    def find_extensions(self, text: bytes, limit: int) -> list[bytes]:
        """Return up to `limit` pieces that have `text` as a proper prefix."""
        start = bisect_right(self._sorted_pieces, text)
        return self._sorted_pieces[start : min(start + limit, bisect_left(self._sorted_pieces, text + b"\xff", start))]


class _TokenizerView:
    """Adapts a `Vocabulary` to llguidance's tokenizer interface."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, eos_token: int) -> None:
        self.eos_token_id = eos_token
        self.tokens = [vocabulary.special_tokens.get(token, piece) for token, piece in enumerate(vocabulary.pieces)]
        self.special_token_ids = list(vocabulary.special_tokens)
        self._encode = vocabulary.encode

    def __call__(self, text: bytes) -> list[int]:
        return list(self._encode(text))
