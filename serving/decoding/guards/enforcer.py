"""Enforces the strict grammar, value by value, on output that is decoded under the relaxed grammar."""

import json
import math
import re
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice
from typing import Literal

import grammars
from grammars import Contract, lossless_json
from grammars.schema.subschemas import get_subschemas
from serving.decoding.grounding.index import InputIndex
from serving.decoding.guards import lexing, repetition, resolution
from serving.decoding.guards.edits import Edit, PartialOutput
from serving.decoding.values.scanner import Cursor, State, advance_cursor, iter_cursors, iter_leaves
from serving.types.generation import BackendRequest, Conflict, Intervention, LosslessKind, LossyKind

FinishReason = Literal["stop", "length"]
_InterventionKind = LosslessKind | LossyKind

_MAX_LOOKAHEAD_BYTES = 48  # of a rejected value, read before it is resolved unless it is copied from the input
_TRUNCATION_WINDOW_CHARS = 200  # before `maxLength`, in which prose may be truncated
_MIN_CONTINUATION_PROBABILITY = 0.05  # a less probable token after a quote was forced by the grammar
_MAX_FORCED_EXTRA_DIGITS = 12  # of a forced number, beyond the length of the original value
_SCALAR = re.compile(r"null|[-\d][-+.\deE]*")


class _NeedMoreInput(Exception):
    """Raised to suspend the scan until more output bytes are available."""


def _get_min_truncated_length(max_length: int) -> int:
    return max_length - min(max_length // 2, _TRUNCATION_WINDOW_CHARS)


class SchemaEnforcer:
    def __init__(self, request: BackendRequest, contract: Contract, output: PartialOutput) -> None:
        self.grammar = self._relaxed_grammar = contract.relaxed_grammar  # the grammar to decode under
        self.finish_reason: FinishReason | None = None  # set once decoding must stop
        self.conflict: Conflict | None = None
        self.is_desynchronized = False  # the backend violated its grammar, so only validation can check the output
        self.get_constraints = cache(contract.get_constraints)
        self._request, self._contract, self._output, self._text = request, contract, output, output.text
        self._strict_matcher = lexing.PrefixMatcher(contract)
        self._accepts_prefix = self._strict_matcher.accepts_prefix
        self.index = InputIndex(request.input_text, request.locale, request.context)
        self._cursor = Cursor()  # the end of the checked text
        self._escape_end = 0  # the end of the checked backslashes
        self._committed_length = len(request.prefix.encode())  # no later edit changes this prefix
        self._pending: resolution.Resolution | None = None  # for the value being regenerated
        self._interventions: list[tuple[int, Intervention]] = []  # with the start offsets of their values

    def _find_edit(self, stopped: bool) -> Edit | None:
        """Scan the new bytes and return the first required edit, or None. `stopped` is true if generation has ended."""
        with suppress(_NeedMoreInput):
            return None if self.is_desynchronized else self._scan_text(stopped)
        return None

    def _record_truncation(self, length: int, suffix: bytes, pointers: list[str]) -> None:
        """Advance the scan past `suffix`, which will replace the output from byte offset `length`."""
        self._interventions = [entry for entry in self._interventions if entry[0] < length]
        self._interventions += [(0, Intervention("shortened", pointer)) for pointer in pointers]
        cursor = advance_cursor(Cursor(), self._text[:length] + suffix + b" ")
        self._cursor = cursor._replace(offset=length + len(suffix))
        self._pending, self._committed_length = None, min(self._committed_length, length)

    def _has_excess_digits(self) -> bool:
        """Return whether the current value is a number whose digit count far exceeds that of any input number."""
        if not repetition.has_excess_digits(self._text, self.index):
            return False
        leaf = advance_cursor(self._cursor, self._text)
        return leaf.state is State.IN_SCALAR or re.match(rb'"-?[\d.,]+\Z', self._text[leaf.start :]) is not None

    def _scan_text(self, stopped: bool) -> Edit | None:
        text, valid_end = self._text, self._strict_matcher.get_accepted_length(self._text)
        readable = text[: valid_end + 1]
        while cursor := next(iter_cursors(readable, self._cursor), None):
            in_leaf = cursor.state in (State.IN_STRING, State.IN_SCALAR)
            if in_leaf and self._cursor.state is State.BEFORE_VALUE and text[cursor.start] not in b"tfn":
                check_leaf = self._check_string if cursor.state is State.IN_STRING else self._check_number
                if edit := check_leaf(cursor, valid_end, stopped):
                    return edit
            elif cursor.state is State.IN_KEY and (edit := self._check_key(cursor, valid_end)):
                return edit
            elif cursor.offset > valid_end:
                break
            elif not text[cursor.offset - 1 : cursor.offset].isspace():
                self._advance_cursor(cursor)
                self._pending = None
                # The strict grammar was needed for a key or punctuation, and must not constrain the next value.
                if self.grammar is self._contract and cursor.state is State.BEFORE_VALUE:
                    return Edit(cursor.offset, b"", self._relaxed_grammar)
            else:
                break
        if text[valid_end:].strip():
            return self._fix_punctuation(valid_end)
        if self._cursor.container is None and self._cursor.state is State.AFTER_VALUE:
            self.finish_reason = "stop"
        return None

    def _fix_punctuation(self, valid_end: int) -> Edit:
        """Handle a key, an item or a closing bracket at `valid_end` that the schema rejects."""
        self._verify_backend_output(valid_end + 1)
        prefix, container, byte = self._text[:valid_end].rstrip(), self._cursor.container, self._text[valid_end]
        trailing_comma = byte == ord("}") and self._cursor.state is State.BEFORE_KEY and prefix.endswith(b",")
        if self._cursor.state is State.AFTER_VALUE or trailing_comma:
            prefix = prefix[:-1] if trailing_comma else prefix
            candidates = (b"" if container is None else b",", b"]", b"}")
            delimiters = [delimiter for delimiter in candidates if self._accepts_prefix(prefix + delimiter)]
            if container and len(delimiters) == 1:
                parent = self._cursor.parent_cursor
                if byte == ord(",") and (container.is_array or self.get_constraints(parent.path).has_max_properties):
                    self._add_intervention(parent, "shortened")
                elif byte == ord("]") and self._has_grounded_value(prefix[self._cursor.start :]):
                    self._add_intervention(parent, "overridden")  # `minItems` forces items that the input lacks
            if len(delimiters) == 1 or (trailing_comma and b"}" in delimiters):
                self._cursor = self._cursor._replace(offset=len(prefix), state=State.AFTER_VALUE)
                return Edit(len(prefix), delimiters[-1], self._relaxed_grammar)
        elif byte == ord("]") and prefix.endswith(b"["):
            self._add_intervention(self._cursor.parent_cursor, "overridden")  # likewise, for an empty array
        return Edit(valid_end, b"", self._contract)

    def _has_grounded_value(self, item: bytearray) -> bool:
        values = (lossless_json.loads(bytes(item[leaf.start : leaf.stop])) for leaf in iter_leaves(item))
        return any(map(self.index.contains_value, values))

    def _check_key(self, leaf: Cursor, valid_end: int) -> Edit | None:
        """Resolve a key that violates `propertyNames`, using the resolution logic for rejected values."""
        text, end = self._text, next(iter_cursors(self._text, leaf), leaf)
        if (constraints := self.get_constraints((*leaf.parent_cursor.path, None))).allows_any_string:
            return None
        if end.state is State.IN_KEY and end.offset - leaf.start < resolution.MAX_VALUE_BYTES:
            raise _NeedMoreInput
        if valid_end >= end.offset:
            return None
        self._verify_backend_output(end.offset)
        original, prefix = self._decode_string(leaf, end.offset - 1), text[: leaf.start]
        decision = resolution.resolve_rejected_value(
            original, True, constraints, self.index, lambda key: self._accepts_prefix(prefix + key.encode()), 0
        )
        if decision.action == "respelt":
            self._add_intervention(leaf.parent_cursor, "respelt", original)
            return Edit(leaf.start, decision.candidates[0].encode(), self._relaxed_grammar)
        is_choice = decision.candidates or (decision.rejected.keyword == "enum" and not original.isupper())
        if decision.rejected.is_copied and not (is_choice or self._request.on_conflict == "force"):
            self.conflict, self.finish_reason = Conflict(leaf.parent_cursor.pointer, "propertyNames", original), "stop"
            raise _NeedMoreInput
        if decision.rejected.is_copied:
            self._add_intervention(leaf.parent_cursor, "overridden", original)
        return Edit(leaf.offset, b"", self._contract)

    def _check_string(self, leaf: Cursor, valid_end: int, stopped: bool) -> Edit | None:
        end = next(iter_cursors(self._text, leaf), leaf)
        is_complete, stop = end.state is State.AFTER_VALUE, end.offset
        if self._pending:
            return self._check_regenerated_value(leaf, stop if is_complete else None)
        if edit := self._normalize_backslashes(leaf, stop, valid_end, is_complete):
            return edit
        if is_complete and (edit := self._escape_inner_quote(leaf, stop, stopped) or self._drop_duplicates(leaf, stop)):
            return edit
        if is_complete and valid_end >= stop and not self._violates_deferred_keyword(leaf, stop):
            self._advance_cursor(end)
            return None
        return self._check_rejected_string(leaf, stop, valid_end, is_complete)

    def _check_rejected_string(self, leaf: Cursor, stop: int, valid_end: int, is_complete: bool) -> Edit | None:
        """Resolve the rejected string at `leaf` once it is complete, or once its prefix determines the resolution."""
        self._commit_string_prefix(leaf, stop - is_complete)
        constraints = self.get_constraints(leaf.path)
        if is_complete or (valid_end < stop and (constraints.is_free_text or stop - leaf.start > _MAX_LOOKAHEAD_BYTES)):
            value = self._decode_string(leaf, stop - is_complete)
            # The last character may be incomplete.
            is_decidable = not constraints.is_free_text or len(value) > (constraints.max_length or 0)
            if is_complete or (is_decidable and not self.index.contains_substring(value)):
                return self._resolve_value(leaf, stop, valid_end, value, is_complete)
        raise _NeedMoreInput

    def _normalize_backslashes(self, leaf: Cursor, stop: int, valid_end: int, is_complete: bool) -> Edit | None:
        """Normalize backslashes in a complete string only: editing a prefix would disrupt copying from the input."""
        text = self._text
        start = text.find(b"\\", max(self._escape_end, leaf.offset), stop)
        if start < 0 or self.get_constraints(leaf.path).verbatim:
            return None
        limit = stop if is_complete else stop - lexing.ESCAPE_LOOKAHEAD_BYTES
        input_text = self.index.raw_text.encode()
        escaped, self._escape_end, end = lexing.normalize_backslashes(bytes(text), start, stop, limit, input_text)
        if escaped is not None and (is_complete or end < stop):
            self._add_intervention(leaf, "respelt")
            logprob, delimiter_end = self._output.get_logprob(start, end), self._find_delimiter_end(end)
            self._escape_end, edit_stop = start + len(escaped), delimiter_end if end == stop else None
            return Edit(start, escaped + text[end:delimiter_end], self.grammar, edit_stop, logprob)
        if self._escape_end < stop:
            return self._check_rejected_string(leaf, self._escape_end, valid_end, is_complete=False)
        return None

    def _escape_inner_quote(self, leaf: Cursor, stop: int, stopped: bool) -> Edit | None:
        """Escape the quote before offset `stop` if it is followed by text instead of JSON punctuation."""
        text, in_array = self._text, leaf.container and leaf.container.is_array
        is_inch = text[stop - 2 : stop - 1].isdigit() and f"{text[stop - 2 : stop].decode()}, " in self.index.raw_text
        in_quotation = not in_array and (is_inch or text.count(b'\\"', leaf.start, stop - 1) % 2 == 1)
        if not stopped and text[stop : stop + 3] in (b"", b" ", b", "[:in_quotation], b", " * in_quotation):
            self._commit_string_prefix(leaf, stop - 1)
            raise _NeedMoreInput
        continuation = lexing.find_continuation(text, stop, in_quotation=in_quotation)
        if not continuation or self._output.get_logprob(stop, stop + 1) < math.log(_MIN_CONTINUATION_PROBABILITY):
            return None
        constraints, prefix = self.get_constraints(leaf.path), text[: stop - 1]
        # After an object's last value the grammar forbids another key, so a continuation alone is no evidence.
        if continuation.startswith(b",") and leaf.container and not self._accepts_prefix(prefix + b'",'):
            context = self._decode_string(leaf, stop - 1)[-12:] + continuation[:6].decode(errors="ignore")
            if not self.index.contains_substring(context):
                return None
        is_restricted = constraints.verbatim or constraints.enum_strings
        if is_restricted and not self._accepts_prefix(prefix + b'\\"' + continuation):
            return None
        self._verify_backend_output(stop + 1)
        self._add_intervention(leaf, "quote_escaped")
        self._escape_end = stop + 1
        return Edit(stop - 1, b'\\"' + continuation, self.grammar)

    def _drop_duplicates(self, leaf: Cursor, stop: int) -> Edit | None:
        """Remove duplicate items after their run ends. Removing them earlier would make the model regenerate them."""
        text = self._text
        if not (self._is_in_unique_array(leaf) and (run := repetition.find_duplicate_run(text, leaf, stop))):
            return None
        if run.terminator is None:
            raise _NeedMoreInput
        parent, end = leaf.parent_cursor, run.end.offset
        if run.terminator == "item":
            self._add_intervention(parent, "deduplicated")
            logprob = self._output.get_logprob(run.end.start, end)
            return Edit(leaf.start, bytes(text[run.end.start : end]), self.grammar, end, logprob)
        if not self._accepts_prefix(text[: run.start] + b"]"):
            return None  # too few items would remain; the strict grammar or a retry handles that
        self._add_intervention(parent, "shortened" if run.terminator == "loop" else "deduplicated")
        self._cursor = parent._replace(offset=run.start + 1)
        return Edit(run.start, b"]", self._relaxed_grammar)

    def _is_in_unique_array(self, cursor: Cursor) -> bool:
        in_array = bool(cursor.container and cursor.container.is_array)
        return in_array and self.get_constraints(cursor.path[:-1]).unique_items

    def _check_number(self, leaf: Cursor, valid_end: int, stopped: bool) -> Edit | None:
        text, pending = self._text, self._pending
        stop = lexing.find_number_end(text, leaf, self.index, stopped=stopped)
        if stop is None and pending and len(text) - leaf.start > len(pending.rejected.text) + _MAX_FORCED_EXTRA_DIGITS:
            # If the original value is 0 and the minimum is higher, the model would append zeros indefinitely.
            shortest = _SCALAR.match(self._contract.completion(text[: leaf.start].decode()))
            if shortest:
                return self._replace_value(leaf, len(text), shortest[0], "overridden", pending.rejected.text)
        if stop is None and len(text) - valid_end < _MAX_LOOKAHEAD_BYTES:
            raise _NeedMoreInput
        is_complete, stop, end = stop is not None, stop or len(text), advance_cursor(leaf, text[:stop])
        if self._pending:
            return self._check_regenerated_value(leaf, stop)
        is_json = end.state is leaf.state and end.start == leaf.start
        if is_json and is_complete and (edit := self._drop_duplicates(leaf, stop)):
            return edit
        is_accepted = is_json and (valid_end > stop or self._strict_matcher.accepts_complete_value(text[:stop]))
        if is_accepted and not self._violates_deferred_keyword(leaf, stop):
            self._advance_cursor(leaf._replace(offset=stop, state=State.AFTER_VALUE))
            return None
        original = text[leaf.start : stop].decode(errors="replace")
        return self._resolve_value(leaf, stop, valid_end, original, is_complete)

    def _resolve_value(self, leaf: Cursor, stop: int, valid_end: int, original: str, is_complete: bool) -> Edit | None:
        """Return the `Edit` that resolves a generated value which violates the schema."""
        self._verify_backend_output(stop)
        text, constraints, is_string = self._text, self.get_constraints(leaf.path), leaf.state is State.IN_STRING
        probability = -math.expm1(self._output.get_logprob(leaf.start + is_string, valid_end + 1))
        schemas = get_subschemas(self._contract.schema, leaf.path)
        descriptions = [str(schema.get("description", "")) for schema in schemas]

        def is_accepted(candidate: str) -> bool:
            return is_complete and self._can_replace_value(leaf, candidate)

        decision = resolution.resolve_rejected_value(
            original, is_string, constraints, self.index, is_accepted, probability, descriptions
        )
        if decision.action == "respelt" or decision.action == "overridden":
            return self._replace_value(leaf, stop, decision.candidates[0], decision.action, original)
        if decision.action == "shortened" and (max_length := constraints.max_length):
            kept_chars = lexing.find_truncation_length(original, _get_min_truncated_length(max_length), max_length)
            length = next(islice(lexing.iter_character_ends(text, leaf.offset, stop), kept_chars - 1, None), stop)
            if self._accepts_prefix(text[:length] + b'"'):
                self._add_intervention(leaf, "shortened")
                self._cursor = leaf._replace(offset=length + 1, state=State.AFTER_VALUE)
                return Edit(length, b'"', self.grammar)
        if decision.action == "conflict" and (edit := self._handle_conflict(leaf, stop, decision.rejected)):
            return edit
        self._pending = decision
        start = leaf.offset if is_string and valid_end > leaf.start else len(text[: leaf.start].rstrip(b" "))
        options = [text[: leaf.start].decode() + replacement for replacement in decision.candidates]
        return Edit(max(start, self._committed_length), b"", grammars.choice(options) if options else self._contract)

    def _check_regenerated_value(self, leaf: Cursor, stop: int | None) -> Edit | None:
        """Classify the regenerated value at `leaf`. `stop` is its end offset, or None while it is incomplete."""
        assert self._pending
        rejected, text = self._pending.rejected, self._text
        if stop is None:
            has_diverged = len(text) - leaf.start > 4 * len(rejected.text) + 2 * _MAX_LOOKAHEAD_BYTES
            if rejected.is_copied and has_diverged and (edit := self._handle_conflict(leaf, len(text), rejected)):
                return edit
            raise _NeedMoreInput
        self._verify_backend_output(stop, self._strict_matcher)
        quote_length = leaf.state is State.IN_STRING
        logprob = self._output.get_logprob(leaf.start + quote_length, stop - quote_length)
        forced = text[leaf.start : stop].decode()
        kind = "respelt" if self._pending.candidates else resolution.classify_forced_value(rejected, forced, logprob)
        if kind == "conflict" and (edit := self._handle_conflict(leaf, stop, rejected)):
            return edit
        if kind:
            self._add_intervention(leaf, "overridden" if kind == "conflict" else kind, rejected.text)
        self._pending = None
        self._advance_cursor(leaf._replace(offset=stop, state=State.AFTER_VALUE))
        return Edit(self._find_delimiter_end(stop), b"", self._relaxed_grammar)

    def _handle_conflict(self, leaf: Cursor, stop: int, rejected: resolution.RejectedValue) -> Edit | None:
        """Replace a rejected input value with null, or end with a conflict. Return None if `on_conflict` is `force`."""
        if self._can_replace_value(leaf, "null"):
            return self._replace_value(leaf, stop, "null", "nulled", rejected.text)
        if self._request.on_conflict == "force":
            return None
        self.conflict, self.finish_reason = Conflict(leaf.pointer, rejected.keyword or "type", rejected.text), "stop"
        raise _NeedMoreInput

    def _replace_value(self, leaf: Cursor, stop: int, replacement: str, kind: _InterventionKind, original: str) -> Edit:
        text, delimiter_end, encoded = self._text, self._find_delimiter_end(stop), replacement.encode()
        if replacement == "null" and not self._accepts_prefix(text[: leaf.start] + encoded + text[stop:delimiter_end]):
            delimiter_end = stop  # the relaxed grammar accepts stray punctuation only after a string or number
        self._add_intervention(leaf, kind, original)
        edit_stop = delimiter_end if delimiter_end > stop and self.grammar is self._relaxed_grammar else None
        self._cursor = leaf._replace(offset=leaf.start + len(encoded), state=State.AFTER_VALUE)
        self._pending, self._escape_end = None, 0
        logprob = self._output.get_logprob(leaf.start, stop)
        return Edit(leaf.start, encoded + text[stop:delimiter_end], self._relaxed_grammar, edit_stop, logprob)

    def _advance_cursor(self, cursor: Cursor) -> None:
        self._cursor, self._escape_end = cursor, 0
        before_unique_item = cursor.state is State.BEFORE_VALUE and self._is_in_unique_array(cursor)
        # A trailing comma may still be dropped.
        if self._request.stream and cursor.state is not State.BEFORE_KEY and not before_unique_item:
            self._committed_length = max(self._committed_length, cursor.offset)

    def _commit_string_prefix(self, leaf: Cursor, offset: int) -> None:
        """Commit the string up to `offset`, excluding bytes that may be replaced or truncated by `maxLength`."""
        if not self._request.stream or offset <= leaf.offset:
            return
        if not (constraints := self.get_constraints(leaf.path)).is_free_text or self._is_in_unique_array(leaf):
            return
        if not constraints.allows_any_string:
            value = self._decode_string(leaf, offset)
            if len(value) <= constraints.min_length or self.index.contains_substring(value):
                return
        if max_length := constraints.max_length:
            offset = min(offset, leaf.offset + _get_min_truncated_length(max_length))
        valid_end = self._strict_matcher.get_accepted_length(self._text)
        self._committed_length = max(self._committed_length, min(offset, valid_end))

    def _decode_string(self, leaf: Cursor, stop: int) -> str:
        return str(json.loads(f'"{self._text[leaf.offset : stop].decode(errors="ignore")}"', strict=False))

    def _find_delimiter_end(self, stop: int) -> int:
        """Return the end offset of any delimiter after `stop`. Retaining it prevents extension of the value."""
        rest = self._text[stop : stop + 2 * _MAX_LOOKAHEAD_BYTES]
        return stop + len(rest) - len(rest.lstrip()) + 1 if rest.lstrip().startswith((b",", b"}", b"]")) else stop

    def _can_replace_value(self, leaf: Cursor, replacement: str) -> bool:
        text = self._text[: leaf.start] + replacement.encode()
        return self._committed_length <= leaf.start and self._strict_matcher.accepts_complete_value(text)

    def _violates_deferred_keyword(self, leaf: Cursor, stop: int) -> bool:
        if not self._contract.deferred or stop - leaf.start > resolution.MAX_VALUE_BYTES:
            return False
        return self.get_constraints(leaf.path).rejects_value(lossless_json.loads(bytes(self._text[leaf.start : stop])))

    def _add_intervention(self, leaf: Cursor, kind: _InterventionKind, original: str | None = None) -> None:
        self._interventions.append((leaf.start, Intervention(kind, leaf.pointer, original)))

    def _verify_backend_output(self, length: int, matcher: lexing.PrefixMatcher | None = None) -> None:
        if not (matcher or self._relaxed_matcher).accepts_prefix(self._text[:length]):
            self.is_desynchronized = True
            raise _NeedMoreInput

    @cached_property
    def _relaxed_matcher(self) -> lexing.PrefixMatcher:
        return lexing.PrefixMatcher(self._relaxed_grammar)
