"""Checks each number and date of a valid reply against the input, and records corrections, marks and spans."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import date, time
from decimal import Decimal
from typing import Any, Literal

from grammars import Contract, lossless_json
from serving.decoding.grounding.arithmetic import is_derivable
from serving.decoding.grounding.exemptions import Exemptions
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.leaves import Leaf, LeafParser
from serving.decoding.grounding.locator import LeafLocator
from serving.decoding.grounding.numbers import format_number
from serving.decoding.grounding.readings import Match, Support
from serving.decoding.grounding.text import Span
from serving.decoding.values.scanner import Cursor, State, Utf8, iter_cursors
from serving.types.generation import Conflict, Intervention

_DAY_BOUNDARIES = (time(0), time(23, 59), time(23, 59, 59))
_DATE_PREFIX = re.compile(rb'"(?:\d{0,4}|\d{4}-[-+\d:.TZ ]{0,30})')
_LEAF_STATES = (State.IN_STRING, State.IN_SCALAR)


@dataclass(slots=True)
class GroundingResult:
    edits: list[tuple[int, int, bytes]] = field(default_factory=list)  # a range of the reply's bytes, and its new text
    interventions: list[Intervention] = field(default_factory=list)
    spans: dict[str, Span] = field(default_factory=dict)
    conflict: Conflict | None = None  # the schema rejects a literal's correct reading
    missing_pointers: list[str] = field(default_factory=list)  # `x-verbatim` values absent from the input
    clamped_pointers: list[str] = field(default_factory=list)  # ungrounded amounts that equal their `maximum`

    def apply_edits(self, text: str) -> str:
        reply, parts, offset = text.encode(), [], 0
        for start, stop, replacement in self.edits:
            parts += [reply[offset:start], replacement]
            offset = stop
        return b"".join([*parts, reply[offset:]]).decode()


class GroundingChecker:
    """Checks one reply. With `force`, a correct reading that the schema rejects is marked instead of a conflict.

    With `is_tool_call`, signs are not corrected, since function arguments are usually unsigned, and
    `Exemptions.is_answer` does not apply.
    """

    def __init__(
        self, contract: Contract, index: InputIndex, *, force: bool = False, is_tool_call: bool = False
    ) -> None:
        self._contract, self._index, self._force, self._is_tool_call = contract, index, force, is_tool_call
        self._parser, self._locator = LeafParser(contract, index), LeafLocator(index)
        self._cursor, self._stable_length, self._is_holding = Cursor(), 0, False
        self._result = GroundingResult()
        self._exemptions: Exemptions

    def get_stable_length(self, partial_reply: Utf8) -> int:
        """Return the byte length of the prefix of `partial_reply` that `check_reply` will not edit."""
        for cursor in () if self._is_holding else iter_cursors(partial_reply, self._cursor):
            ends_leaf = cursor.state is State.AFTER_VALUE and self._cursor.state in _LEAF_STATES
            if ends_leaf and (leaf := self._parser.parse_leaf(cursor, partial_reply)) and self._may_edit_leaf(leaf):
                self._is_holding = True
                break
            self._cursor = cursor
            self._stable_length = cursor.start if self._may_be_in_literal(cursor, partial_reply) else cursor.offset
        return self._stable_length

    def check_reply(self, text: str, data: Any) -> GroundingResult:
        """Check each leaf of the schema-valid JSON `text`. `data` is its parsed value."""
        leaves = list(self._iter_leaves(text))
        self._exemptions = Exemptions(data, len(leaves), self._index, self._locator)
        matches = [self._locate_leaf(leaf) for leaf in leaves]
        certain_spans = {match.span for match in matches if match and match.support is Support.CERTAIN}
        for leaf, match in zip(leaves, matches, strict=True):
            if leaf.value is None and leaf.time_of_day is None:
                self._check_code(leaf)
            elif replacement := self._check_leaf(leaf, match, certain_spans):
                self._result.edits.append((leaf.start, leaf.stop, replacement.encode()))
        return self._result

    def _iter_leaves(self, text: str) -> Iterator[Leaf]:
        reply, state = text.encode() + b" ", State.BEFORE_VALUE  # the space ends a bare number
        for cursor in iter_cursors(reply) if re.search(r"\d", text) else ():
            ends_leaf = cursor.state is State.AFTER_VALUE and state in _LEAF_STATES
            if ends_leaf and (leaf := self._parser.parse_leaf(cursor, reply)):
                yield leaf
            state = cursor.state

    def _may_be_in_literal(self, cursor: Cursor, reply: Utf8) -> bool:
        if cursor.state is not State.IN_STRING:
            return cursor.state is State.IN_SCALAR
        is_date = _DATE_PREFIX.fullmatch(reply, cursor.start, cursor.offset) is not None
        return is_date or self._parser.get_field_spec(cursor.path).string_format not in ("", "code")

    def _may_edit_leaf(self, leaf: Leaf) -> bool:
        """Return whether `leaf` may be edited. Later leaves can only downgrade a correction to a mark."""
        matches = self._locator.find_matches(leaf)
        support = min((match.support for match in matches if not match.is_fragment), default=None)
        return leaf.needs_rewrite or (leaf.field.is_verbatim if support is None else support >= Support.WRONG)

    def _locate_leaf(self, leaf: Leaf) -> Match | None:
        siblings = self._exemptions.get_siblings(leaf)
        if isinstance(leaf.value, Decimal):
            leaf.field = leaf.field.with_siblings(siblings)
            if self._is_tool_call and not leaf.field.number_format.sign:
                leaf.field = replace(leaf.field, number_format=replace(leaf.field.number_format, sign="directed"))
        strings = [value for value in siblings.values() if isinstance(value, str) and not value[:1].isdigit()]
        return self._locator.locate_leaf(leaf, strings)

    def _check_leaf(self, leaf: Leaf, match: Match | None, certain_spans: set[Span]) -> str | None:
        """Record the span and interventions of `leaf`. Return its replacement JSON, if any."""
        if match and match.is_fragment and self._locator.fragment_counts[match.span] > 1:
            match = match._replace(support=Support.CERTAIN)  # the reply has another fragment too, so they are cells
        elif (match is None or match.support) and (span := self._locator.find_component(leaf)):
            match = Match(span, Support.CERTAIN)
        elif match and self._locator.is_in_other_row(leaf, match):
            match = None
        if match is None or match.support:
            if self._exemptions.is_generated(leaf):
                return self._rewrite_decimal(leaf)
            if match and match.support is Support.AMBIGUOUS:
                self._add_mark(leaf, "ambiguous", match.alternatives)
            elif match and match.span not in certain_spans and self._is_misreading(leaf, match):
                return self._correct_leaf(leaf, match)
            else:
                return self._mark_ungrounded(leaf, resembles_literal=match is not None)
        self._accept_match(leaf, match)
        return self._rewrite_decimal(leaf)

    def _check_code(self, leaf: Leaf) -> None:
        """Mark `leaf` if its digits are not in the input, but a valid input word has the same prefix."""
        prefix = re.split(r"\d", leaf.text)[0]
        if prefix and not self._index.contains_digits_of(leaf.text) and not self._exemptions.is_generated(leaf):
            constraints = self._contract.get_constraints(leaf.path)
            if any(word.startswith(prefix) and not constraints.rejects_value(word) for word in self._index.words):
                self._add_mark(leaf, "ungrounded")

    def _is_misreading(self, leaf: Leaf, match: Match) -> bool:
        """Return whether `leaf` is a misreading of `match`, and not a counted or computed value."""
        value, field = leaf.value, leaf.field
        assert value is not None
        if match.support is Support.OVERPRECISE:
            return field.is_nullable and not field.allows_imprecise_date and not is_derivable(value, self._index)
        if isinstance(value, Decimal) and isinstance(reading := match.alternatives[0], Decimal):
            if field.number_format.is_integer and match.is_money and (abs(value) < 10 or value == reading * 100):
                return False  # a quantity beside a price, or an amount in cents
            if reading == -value:  # a balance of 500 may also be computed as 1,000 plus a payment of -500
                return self._locator.is_at_field(leaf, match) or not self._index.contains_value(2 * value)
            if "." in leaf.text and leaf.text.lstrip("-") in self._index.text[slice(*match.span)]:
                return True  # `leaf.text` is a substring of the literal
        return not (self._exemptions.is_structural(leaf) or is_derivable(value, self._index))

    def _correct_leaf(self, leaf: Leaf, match: Match) -> str | None:
        if match.support is Support.OVERPRECISE:
            return self._replace_with_null(leaf, leaf.text)
        reading, constraints = match.alternatives[0], self._contract.get_constraints(leaf.path)
        if replacement := leaf.serialize_value(reading, constraints):
            self._result.interventions.append(Intervention("respelt", leaf.pointer, leaf.text))
            self._accept_match(leaf, match)
            if len(match.alternatives) > 1:
                self._add_mark(leaf, "ambiguous", match.alternatives[1:])
            return replacement
        literal = self._index.raw_text[slice(*match.span)]
        if leaf.field.is_nullable:
            return self._replace_with_null(leaf, literal)
        if self._force:
            self._result.interventions.append(Intervention("overridden", leaf.pointer, literal))
        elif not self._result.conflict:
            is_number = isinstance(reading, Decimal) and (leaf.field.is_decimal or not leaf.is_string)
            keyword = constraints.find_violated_keyword(
                lossless_json.parse_float(str(reading)) if is_number else str(reading)
            )
            self._result.conflict = Conflict(leaf.pointer, keyword or "type", literal)
        return None

    def _mark_ungrounded(self, leaf: Leaf, *, resembles_literal: bool) -> str | None:
        if leaf.field.is_verbatim:
            if leaf.field.is_nullable:
                return self._replace_with_null(leaf, leaf.text)
            self._result.missing_pointers.append(leaf.pointer)
            return None
        is_answer = not self._is_tool_call and self._exemptions.is_answer(leaf, resembles_literal=resembles_literal)
        if not (is_answer or self._exemptions.is_structural(leaf)):
            self._add_mark(leaf, "ungrounded")
            if leaf.field.maximum is not None and not leaf.field.number_format.is_integer:
                self._result.clamped_pointers += [leaf.pointer] * (leaf.value == Decimal(str(leaf.field.maximum)))
        return self._rewrite_decimal(leaf)

    def _accept_match(self, leaf: Leaf, match: Match) -> None:
        """Record the span of `match`, unless it is in the context, and check the time part of a date-time `leaf`."""
        if match.span[1] <= len(self._index.input_text):
            self._result.spans[leaf.pointer] = match.span
        if leaf.time_of_day not in (None, *_DAY_BOUNDARIES) and leaf.time_of_day not in self._index.times:
            self._add_mark(leaf, "ungrounded")

    def _rewrite_decimal(self, leaf: Leaf) -> str | None:
        if leaf.value is None or not leaf.needs_rewrite:
            return None
        replacement = leaf.serialize_value(leaf.value, self._contract.get_constraints(leaf.path))
        if replacement and leaf.is_unparseable:
            self._result.interventions.append(Intervention("respelt", leaf.pointer, leaf.text))
        return replacement

    def _replace_with_null(self, leaf: Leaf, original_text: str) -> str:
        self._result.interventions.append(Intervention("nulled", leaf.pointer, original_text))
        return "null"

    def _add_mark(
        self, leaf: Leaf, kind: Literal["ambiguous", "ungrounded"], alternatives: tuple[Decimal | date, ...] = ()
    ) -> None:
        texts = tuple(format_number(each) if isinstance(each, Decimal) else each.isoformat() for each in alternatives)
        self._result.interventions.append(Intervention(kind, leaf.pointer, None, texts))
