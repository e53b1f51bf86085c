"""Proposes one request's draft tokens. Heuristics add candidates, and `DraftStatistics` scores their features."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray

from grammars.errors import JsonPath
from serving.decoding.buffer import OutputBuffer, get_line_break
from serving.decoding.spec_decode.prompt_lookup import LookupPosition, PromptLookup, get_field_name
from serving.decoding.spec_decode.statistics import CandidateFeatures, DraftStatistics, Feature
from serving.decoding.values.scanner import State

_IN_VALUE = (State.IN_STRING, State.IN_SCALAR)
_MAX_DRAFT_TOKENS = 48
_MIN_FREE_TOKEN_PROBABILITY = 0.05  # below this, proposing costs more than it saves, even if the batch has capacity
_MAX_ENUM_MEMBERS = 32  # larger enums are not searched

EnumLookup = Callable[[JsonPath], list[str]]  # returns the schema's enum strings at a path


@dataclass(slots=True)
class DraftPosition:
    """An output position whose token is sampled, not forced."""

    lookup_position: LookupPosition
    field_key: Hashable = None  # the field and the prefix of its value
    contexts: list[Hashable] = field(default_factory=list)  # frequency table keys for the sampled token
    closing_contexts: list[Hashable] = field(default_factory=list)  # extra keys, if it starts with a closing byte
    closing_bytes: bytes = b""
    candidates: CandidateFeatures = field(default_factory=lambda: defaultdict(list))
    probabilities: dict[int, float] = field(default_factory=dict)
    draft_token: int | None = None
    probability: float = 0.0

    def filter_candidates(self, predicate: Callable[[int], bool]) -> None:
        self.candidates = {token: features for token, features in self.candidates.items() if predicate(token)}


@dataclass(slots=True)
class DraftSpan:
    """One draft token and the forced tokens that follow it."""

    tokens: list[int]
    probability: float  # that this span and all earlier spans are accepted
    hint: int | None


class DraftProposer:
    def __init__(
        self, statistics: DraftStatistics, output: OutputBuffer, lookup_text: str, schema: object, get_enum: EnumLookup
    ) -> None:
        """`lookup_text` is the source text for prompt lookup."""
        self._get_enum_members = get_enum
        self._statistics = statistics
        self._output = output
        self._lookup = PromptLookup(lookup_text, output, statistics.texts)
        self._lookup_position = LookupPosition()
        self._lookahead_tokens: dict[Hashable, int] = {}
        self._next_keys: dict[str | int | None, list[bytes]] = defaultdict(list)
        key_lists = list(_iter_property_names(schema))
        self._schema_hash = hash(tuple(key_lists))
        for keys in key_lists:
            for previous, key in pairwise([None, *keys]):
                self._next_keys[previous].append(json.dumps(key, ensure_ascii=False).encode())

    def propose(
        self, hint: int | None, token_budget: int, force: Callable[[], int | None], should_stop: Callable[[], bool]
    ) -> tuple[list[DraftSpan], list[DraftPosition]]:
        """Propose up to `token_budget` tokens, while their joint acceptance probability exceeds the threshold.

        The tokens are appended to the output, and the caller must roll them back. After each draft token,
        `force` appends the forced tokens and returns the next hint, and `should_stop` returns whether to end
        the draft without that span. There is one position before each span and one after the last.
        """
        output, statistics, length = self._output, self._statistics, len(self._output.tokens)
        max_length = length + min(_MAX_DRAFT_TOKENS, token_budget)
        spans: list[DraftSpan] = []
        positions: list[DraftPosition] = []
        probability, position = 1.0, None
        while True:
            positions.append(position := self.predict_token(hint, position))
            start, probability = len(output.tokens), probability * position.probability
            is_free = start - length < statistics.free_tokens
            threshold = min(statistics.min_probability, _MIN_FREE_TOKEN_PROBABILITY if is_free else 1.0)
            if position.draft_token is None or probability < threshold:
                break
            output.append_tokens([position.draft_token])
            hint = force()
            if len(output.tokens) > max_length or should_stop():
                break
            spans.append(DraftSpan(output.tokens[start:], probability, hint))
        return spans, positions

    def predict_token(self, hint: int | None, previous: DraftPosition | None) -> DraftPosition:
        """Predict the next token. `previous` is the preceding position in the same draft."""
        output, vocabulary = self._output, self._output.vocabulary
        lookup_position = previous.lookup_position if previous else self._lookup_position
        position = DraftPosition(self._lookup.update_position(lookup_position))
        self._add_ngram_candidates(position)
        if hint is not None:
            position.candidates[hint] += [("hint",), ("hint", hint)]
        state = output.cursor.state
        if not output.is_json:
            self._add_continuation_candidates(position, 0)
        elif state is State.IN_KEY:
            self._add_key_candidate(position)
        elif state is State.BEFORE_VALUE or (state is State.IN_STRING and output.cursor.start + 1 == len(output.text)):
            self._add_value_start_candidates(position)
        elif state in _IN_VALUE:
            self._add_continuation_candidates(position, output.cursor.start + (state is State.IN_STRING))
        if state is State.IN_STRING:
            self._add_enum_candidates(position)
        position.filter_candidates(output.allows_token)
        position.probabilities = self._statistics.score_candidates(position.candidates)
        token = max(position.probabilities, key=position.probabilities.__getitem__, default=None)
        if token is not None and token not in vocabulary.special_tokens:
            position.draft_token, position.probability = token, position.probabilities[token]
        return position

    def record_token(self, position: DraftPosition, token: int) -> None:
        self._lookup_position = position.lookup_position
        self._statistics.update_weights(position.candidates, position.probabilities, token)
        closes = self._output.vocabulary.pieces[token][:1] in position.closing_bytes
        for context in position.contexts + position.closing_contexts if closes else position.contexts:
            self._statistics.tokens.record_item(context, token)

    def record_lookahead(self, positions: list[DraftPosition], logits: NDArray[np.float32]) -> None:
        """Store the argmax of `logits` at `positions` after a rejected token, which later fields rarely depend on."""
        for position, row in zip(positions, logits, strict=False):
            self._lookahead_tokens[position.field_key] = int(row.argmax())

    def record_output(self) -> None:
        if self._output.is_json:
            self._lookup.record_output()

    def _add_ngram_candidates(self, position: DraftPosition) -> None:
        """Add the tokens that followed the same n-gram or field prefix, in this output or earlier ones."""
        output = self._output
        suffix, cursor = tuple(output.tokens[-5:]), output.cursor
        contexts: list[tuple[str, Hashable]] = [("one", suffix[-1:]), ("two", suffix[-2:]), ("five", suffix)]
        position.field_key = suffix[-2:]
        if output.is_json:
            in_value = cursor.state in _IN_VALUE
            prefix = bytes(output.text[max(cursor.start, len(output.text) - 24) :] if in_value else output.text[-2:])
            member = cursor.container and cursor.container.member
            position.field_key = (get_field_name(cursor), member, cursor.state, prefix)
            contexts.append(("field", (self._schema_hash, position.field_key)))
            if not in_value:
                contexts.append(("syntax", (cursor.state, prefix, len(cursor.path), isinstance(member, int))))
        for context in contexts:
            position.contexts.append(context)
            kind, counts = context[0], self._statistics.tokens.get(context)
            total = sum(counts.values())
            for token, count in islice(counts.items(), 2):
                position.candidates[token] += [(kind,), (kind, min(total.bit_length(), 5), 8 * count // total)]
        if (lookahead := self._lookahead_tokens.get(position.field_key)) is not None:
            position.candidates[lookahead] += [("lookahead",), ("lookahead", cursor.state)]

    def _add_key_candidate(self, position: DraftPosition) -> None:
        """Add the next property name in schema order."""
        output, container = self._output, self._output.cursor.container
        prefix = bytes(output.text[output.cursor.start :])
        for key in self._next_keys.get(container.member if container else None, ())[:16]:
            if key.startswith(prefix) and output.allows_text(key[len(prefix) :]):
                is_in_input = self._lookup.has_text(key[1:-1])
                self._add_candidate(position, key[len(prefix) :] + b":", [("key",), ("key", is_in_input)])
                return

    def _add_enum_candidates(self, position: DraftPosition) -> None:
        """Add the suffixes of matching enum members, which the relaxed grammar does not force."""
        output = self._output
        prefix = bytes(output.text[output.cursor.start + 1 :])
        if not 0 < len(members := self._get_enum_members(output.cursor.path)) <= _MAX_ENUM_MEMBERS:
            return
        matching = [member for member in map(str.encode, members) if member.startswith(prefix)]
        if not matching:  # the guard will edit this value, which discards any draft after it
            position.filter_candidates(lambda token: b'"' not in output.vocabulary.pieces[token])
        for member in matching:
            features: list[Feature] = [("member",)] if len(matching) == 1 else []
            if mentioned := self._lookup.has_text(member):
                features.append(("mentioned",))
            if features:
                features.append(("member", mentioned, member == prefix))
                self._add_candidate(position, member[len(prefix) :] or b'",', features)

    def _add_value_start_candidates(self, position: DraftPosition) -> None:
        output = self._output
        space = b" " if output.text.endswith((b":", b",")) else b""
        for text, features in self._lookup.propose_value_starts(position.lookup_position):
            if output.cursor.state is State.IN_STRING:
                self._add_candidate(position, text, features)
            elif not text[:1].isupper() and output.allows_text(space + text):
                self._add_candidate(position, space + text, features)
            else:
                self._add_candidate(position, space + b'"', [("quote", *feature) for feature in features])

    def _add_continuation_candidates(self, position: DraftPosition, start: int) -> None:
        position.lookup_position, words, match = self._lookup.propose_continuations(position.lookup_position, start)
        for text, features in words:
            self._add_candidate(position, text, features)
        if self._output.cursor.container is not None:
            self._add_closing_candidate(position, match)

    def _add_closing_candidate(self, position: DraftPosition, match: tuple[Feature, Feature]) -> None:
        """Add the most frequent value-terminating token for this context as a candidate."""
        output, cursor, container = self._output, self._output.cursor, self._output.cursor.container
        assert container is not None
        name = get_field_name(cursor)
        style = ("closing", cursor.state, bool(get_line_break(output.text, container)))
        position.closing_contexts = [(*style, name, container.member), (*style, container.is_array)]
        position.closing_bytes, default = (b'"', b'",') if cursor.state is State.IN_STRING else (b",]} \n", b",")
        known = (token for context in position.closing_contexts for token in self._statistics.tokens.get(context))
        token = next(filter(output.allows_token, known), output.vocabulary.encode_cached(default)[0])
        coarse, fine = match
        position.candidates[token] += [
            ("close", cursor.state, coarse),
            ("close", name, coarse),
            ("close", name, fine),
            ("close after", output.tokens[-1]),
            ("close at", name, min(len(output.text) - cursor.start, 40)),
        ]

    def _add_candidate(self, position: DraftPosition, text: bytes, features: list[Feature]) -> None:
        if tokens := self._output.vocabulary.encode_cached(text):
            position.candidates[tokens[0]] += features


def _iter_property_names(schema: object) -> Iterator[tuple[str, ...]]:
    if isinstance(schema, dict):
        if isinstance(properties := schema.get("properties"), dict):
            yield tuple(properties)
        schema = [part for keyword, part in schema.items() if keyword != "enum"]
    if isinstance(schema, list):
        for part in schema:
            yield from _iter_property_names(part)
