"""Logits processors that keep the grammar from forcing a spurious null or a wrong span of the input."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from typing import NamedTuple

import numpy as np

from grammars import Contract
from grammars.errors import JsonPath
from serving.decoding.buffer import OutputBuffer
from serving.decoding.guards.edits import Edit
from serving.decoding.sampler import compute_softmax, get_top_tokens
from serving.decoding.values.scanner import State
from serving.decoding.vocabulary import Logits
from serving.types.generation import BackendRequest, Intervention

_TOP_TOKEN_COUNT = 16  # the top tokens approximate the full distribution
_MIN_GROUNDED_PROBABILITY = 0.5
_MAX_BACKTRACK_TOKENS = 8  # backtracking is possible only within a span's first tokens
_SEPARATOR = re.compile(rb"[,;]|\\n?")  # what a model generates for a line break in the input
_MAX_BACKTRACKS_PER_STRING = 4
_BACKTRACK_THRESHOLD = 0.25  # backtrack if the allowed tokens have less probability mass than this
_ACCEPT_THRESHOLD = 0.5  # a token whose allowed continuations have this mass is kept, with its prefix
_MIN_DISCOUNT = 1e-9

_PrefixKey = tuple[int, ...]  # the string's start index, followed by its tokens


class LogitsProcessor(ABC):
    def __init__(self, output: OutputBuffer) -> None:
        self._output = output

    def get_stable_length(self) -> int | None:
        """Return the stable token count if the next step may edit later tokens, which suspends forced tokens."""
        return None

    @abstractmethod
    def process_logits(self, logits: Logits) -> Logits: ...

    def propose_edit(self, logits: Logits, grammar: Contract) -> Edit | None:
        """Return an edit that starts at a token boundary and continues under the current `grammar`, or None."""
        return None


def create_logits_processors(output: OutputBuffer, request: BackendRequest) -> list[LogitsProcessor]:
    contract = request.contract
    if contract is None or not output.is_json:
        return []
    if contract.verbatim:
        return [SpaceLogitsProcessor(output), SpanLogitsProcessor(output, contract, request.input_text)]
    return [SpaceLogitsProcessor(output)]


class SpaceLogitsProcessor(LogitsProcessor):
    """Forces the space after a colon, so that strings and null are both reachable.

    A model that imitates compact JSON opens a string with the token `":"`. After a forced `":`, its only likely
    continuation without a space is null.
    """

    def process_logits(self, logits: Logits) -> Logits:
        output = self._output
        if output.cursor.state is not State.BEFORE_VALUE or not output.text.endswith(b":"):
            return logits
        space_mask = output.vocabulary.leading_space_mask
        if space_mask[logits.argmax()] or not output.allows_text(b" "):
            return logits
        return np.where(space_mask, logits, np.float32(-np.inf))


class _FieldInfo(NamedTuple):
    verbatim: bool
    nullable: bool


class SpanLogitsProcessor(LogitsProcessor):
    """Handles a verbatim string whose likely tokens are masked, which would force a wrong span of the input.

    If they differ from the input only in case or punctuation, the input's form is used. If they are not in the input,
    the value becomes null, or if the field is not nullable, decoding backtracks to another span.
    """

    def __init__(self, output: OutputBuffer, contract: Contract, input_text: str) -> None:
        super().__init__(output)
        self._contract = contract
        self._input_text = " ".join(input_text.split()).encode()
        self._fields: dict[tuple[int, JsonPath], _FieldInfo] = {}  # keyed by the string's offset and path
        self._backtracker = _SpanBacktracker(output)

    def get_stable_length(self) -> int | None:
        field = self._get_field_info()
        can_backtrack = field.verbatim and len(self._output.tokens) - self._get_start_index() <= _MAX_BACKTRACK_TOKENS
        return self._get_start_index() if field.nullable or can_backtrack else None

    def process_logits(self, logits: Logits) -> Logits:
        if not self._get_field_info().verbatim:
            return logits
        if not self._output.allows_token(int(logits.argmax())):
            logits = self._redirect_masked_tokens(logits)
        return self._backtracker.apply_discounts(self._get_start_index() + 1, logits)

    def propose_edit(self, logits: Logits, grammar: Contract) -> Edit | None:
        if (length := self.get_stable_length()) is None:
            return None
        probabilities, cursor, ends = compute_softmax(logits), self._output.cursor, self._output.ends
        top_tokens = get_top_tokens(logits, _TOP_TOKEN_COUNT)
        allowed = {token: float(probabilities[token]) for token in top_tokens if self._is_grounded(token)}
        if not self._get_field_info().nullable:
            kept_count = self._backtracker.find_backtrack_length(length + 1, allowed)
            intervention = Intervention("span_restarted", cursor.pointer)
            return None if kept_count is None else Edit(ends[kept_count], b"", grammar, intervention=intervention)
        if sum(allowed.values()) >= _MIN_GROUNDED_PROBABILITY:
            return None
        original = self._output.text[cursor.start + 1 :] + self._output.vocabulary.pieces[int(logits.argmax())]
        text = original.decode(errors="ignore").partition('"')[0]  # the partial value
        intervention = Intervention("nulled", cursor.pointer, text)
        return Edit(ends[length], self._build_null(), grammar, intervention=intervention)

    def _get_field_info(self) -> _FieldInfo:
        output, cursor = self._output, self._output.cursor
        if cursor.state is not State.IN_STRING:
            return _FieldInfo(False, False)
        if (key := (cursor.start, cursor.path)) not in self._fields:
            verbatim = self._contract.get_constraints(cursor.path).verbatim
            # If null was allowed, the opening quote was sampled and is the last token.
            is_sampled = verbatim and self._get_start_index() == len(output.tokens) - 1
            self._fields[key] = _FieldInfo(verbatim, is_sampled and output.can_replace_last_token(self._build_null()))
        return self._fields[key]

    def _get_start_index(self) -> int:
        """Return the index of the token that opens the string."""
        return bisect_right(self._output.ends, self._output.cursor.start) - 1

    def _build_null(self) -> bytes:
        output = self._output
        return bytes(output.text[output.ends[self._get_start_index()] : output.cursor.start]) + b"null"

    def _is_grounded(self, token: int) -> bool:
        """Return whether `token` continues or closes the span, ignoring punctuation after the closing quote."""
        output = self._output
        closes = output.vocabulary.pieces[token].startswith(b'"') and output.cursor.offset == len(output.text)
        return output.allows_text(b'"') if closes else output.allows_token(token)

    def _redirect_masked_tokens(self, logits: Logits) -> Logits:
        """Move the probability of each masked top token to its equivalent in the input."""
        logits = logits.copy()
        for token in get_top_tokens(logits, _TOP_TOKEN_COUNT):
            if not self._output.allows_token(token) and (equivalent := self._find_equivalent_token(token)) is not None:
                logits[equivalent], logits[token] = np.logaddexp(logits[equivalent], logits[token]), -np.inf
        return logits

    def _find_equivalent_token(self, token: int) -> int | None:
        """Return the token that matches `token` in the input's case, or the next word's if `token` is a separator."""
        output, piece = self._output, self._output.vocabulary.pieces[token]
        prefix = bytes(output.text[output.cursor.start + 1 :])
        if prefix.endswith(b","):
            pattern = rb"(?=\s?(?i:%b))(\s?\S+)" % re.escape(piece.lstrip())  # the input may have no space there
        elif prefix and _SEPARATOR.fullmatch(piece):
            pattern = rb"( \S+)"
        elif piece.strip() and (prefix or len(piece) > 2):  # two letters match too many words
            pattern = rb"(?=(?i:%b))(\s?\S+)" % re.escape(piece)
        else:
            return None
        match = re.search(rb"(?<!\w)" + re.escape(prefix) + pattern, self._input_text)
        tokens = output.vocabulary.encode(match[1]) if match else ()
        return tokens[0] if tokens and output.allows_token(tokens[0]) else None


class _SpanBacktracker:
    """Backtracks out of a verbatim span whose likely continuation is not in the input.

    A model that intends `RM177.20` generates `RM1`. If the input has only `177.20` and `RM18.80`, the grammar forces
    the wrong amount. So each token's probability is discounted by the probability mass of its allowed continuations.
    In each method, `start` is the output's token count through the opening quote of the current string.
    """

    def __init__(self, output: OutputBuffer) -> None:
        self._output = output
        self._candidates: dict[_PrefixKey, dict[int, float]] = {}  # discounted probability of each allowed token
        self._discounts: dict[_PrefixKey, dict[int, float]] = {}
        self._backtrack_counts = Counter[int]()

    def apply_discounts(self, start: int, logits: Logits) -> Logits:
        """Discount `logits`. The removed mass goes to a masked token, so that other tokens' logprobs do not rise."""
        if not (discounts := self._discounts.get(self._get_prefix_key(start, len(self._output.tokens)))):
            return logits
        logits, masked_token = logits.copy(), next(iter(self._output.vocabulary.eog_tokens))
        for token, discount in discounts.items():
            logits[masked_token] = np.logaddexp(logits[masked_token], logits[token] + np.log1p(-discount))
            logits[token] += np.log(discount)
        return logits

    def find_backtrack_length(self, start: int, allowed: dict[int, float]) -> int | None:
        """Given the `allowed` next tokens' probabilities, return the token count to roll back to, or None."""
        tokens, kept_count = self._output.tokens, None
        self._candidates[self._get_prefix_key(start, len(tokens))] = allowed
        if sum(allowed.values()) >= _BACKTRACK_THRESHOLD or self._backtrack_counts[start] == _MAX_BACKTRACKS_PER_STRING:
            return None
        for length in reversed(range(start, len(tokens))):
            key, token = self._get_prefix_key(start, length), tokens[length]
            candidates, discount = self._candidates.get(key, {}), max(sum(allowed.values()), _MIN_DISCOUNT)
            if token not in candidates or discount >= _ACCEPT_THRESHOLD:
                break
            discounts = self._discounts.setdefault(key, {})
            candidates[token] *= discount / discounts.get(token, 1.0)
            discounts[token], allowed = discount, candidates
            if candidates[token] < max(candidates.values()):
                kept_count = length
        self._backtrack_counts[start] += kept_count is not None
        return kept_count

    def _get_prefix_key(self, start: int, length: int) -> _PrefixKey:
        return (start, *self._output.tokens[start:length])
