"""Lexing of output under the relaxed grammar, truncation boundaries in strings, and byte-level prefix matching."""

import re
from collections.abc import Iterator

from grammars import Contract
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.numbers import parse_number
from serving.decoding.values.scanner import Cursor, Utf8

_SPACED = re.compile(rb"[^\s,\]}]*+(?: \d[^\s,\]}]*+)*+(?: [A-Za-z]++)?")
_GROUPED = re.compile(rb"[^\s,\]}]*+(?:,\d[^\s,\]}]*+)*+")
ESCAPE_LOOKAHEAD_BYTES = 12  # needed after a backslash to classify it
_BACKSLASHES = re.compile(rb"(\\+)(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)?")
_ESCAPE = re.compile(rb'["/bfnrt]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}')
_LEFT_CONTEXT = re.compile(rb'[^\s"\\]{0,3}\Z')
_RIGHT_CONTEXT = re.compile(rb"[\w\x80-\xff]{0,3}")
_CHARACTER = re.compile(rb"\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....|\\[^u]|[^\\][\x80-\xbf]*+")
_CONTINUATION = re.compile(rb'(?<=[^"]")"|(?= ?[^\s,:\]}`"])[^"\\\n]*[^"\\\s]')
_QUOTATION_CONTINUATION = re.compile(rb'(?=[\]:]|, ?[^\s"}])[^"\\\n]*[^"\\\s]')
_BOUNDARY_PATTERNS = re.compile(r"[.!?](?= )|[。！？]"), re.compile(r"[^\s,;:，、；](?=[\s,;:，、；])|[\u3040-\u9fff]")


def find_number_end(text: Utf8, leaf: Cursor, index: InputIndex, *, stopped: bool) -> int | None:
    """Return the end offset of the number at `leaf`, or None if more text is needed.

    A comma may be a thousands separator, as in `12,480`, or an array separator.
    """
    end, grouped_end = (match.end() for pattern in (_SPACED, _GROUPED) if (match := pattern.match(text, leaf.start)))
    if not stopped and text[max(end, grouped_end) :][:2] in (b"", b",", b" "):
        return None
    if grouped_end <= end:
        return end
    grouped, number = (text[leaf.start : stop].decode(errors="replace") for stop in (grouped_end, end))
    if leaf.container and leaf.container.is_array:
        # Parse as JSON, unless the input has this exact number with a grouping that is unlikely in a list.
        has_spaced_items = text.startswith(b", ", grouped_end) or text.endswith(b", ", 0, leaf.start)
        is_item_start = (len(number) < 3 or has_spaced_items) and not text.endswith(b",", 0, leaf.start)
        is_not_list = ",0" in re.sub(r",0(?!\d)", "", grouped) and parse_number(grouped)  # leading zeros
        return grouped_end if is_not_list or (is_item_start and index.contains_grouped_numeral(grouped)) else end
    # If the model attempted another key, the grammar may have allowed only digits after the comma.
    values = parse_number(grouped)
    contains = index.contains_value
    is_intended = values and (any(map(contains, values)) or not any(map(contains, parse_number(number))))
    return grouped_end if is_intended or grouped in index.text else end


def find_continuation(text: Utf8, stop: int, *, in_quotation: bool) -> bytes:
    """Return the text after the quote that ends at `stop`, if it continues the string and is not valid JSON."""
    match = _CONTINUATION.match(text, stop) or (in_quotation and _QUOTATION_CONTINUATION.match(text, stop))
    return bytes(match[0]) if match else b""


def normalize_backslashes(
    text: bytes, start: int, stop: int, decidable_end: int, input_text: bytes
) -> tuple[bytes | None, int, int]:
    """Return `(replacement, unchanged_end, end)` for `text[start:stop]`. `replacement` is None if nothing changes.

    Backslashes after `decidable_end` need more lookahead. `end` is `stop`, unless an apparently escaped quote closes
    the string.
    """
    parts, offset, unchanged_end = [], start, stop
    for run in _BACKSLASHES.finditer(text, start, stop):
        if run.end(1) > decidable_end or _escape_backslashes(text, run, input_text) != run[1]:
            unchanged_end = min(unchanged_end, run.start())
            if run.end(1) > decidable_end and not text.startswith((b'"}', b'",', b'"]'), run.end(1)):
                break
            parts += [text[offset : run.start()], replacement := _escape_backslashes(text, run, input_text)]
            offset = run.end(1)
            if text.startswith(b'"', offset) and len(replacement) % 2 < len(run[1]) % 2:
                stop = offset + 1
                break
    normalized = b"".join([*parts, text[offset:stop]])
    return None if normalized == text[start:stop] else normalized, unchanged_end, stop


def _escape_backslashes(text: bytes, run: re.Match[bytes], input_text: bytes) -> bytes:
    """Return `run` as JSON, escaping backslashes that start no valid escape sequence or are copied from the input."""
    slashes, stop = bytes(run[1]), run.end(1)
    if run.end() > stop and len(slashes) % 2:
        return slashes
    before, after = _LEFT_CONTEXT.search(text, max(run.start() - 3, 0), run.start()), _RIGHT_CONTEXT.match(text, stop)
    assert before and after  # both match the empty string

    def search_input(count: int) -> re.Match[bytes] | None:
        parts = map(re.escape, (before[0], slashes[:count], after[0]))
        return re.search(rb"%b(?<!\\)%b(?!\\)%b" % tuple(parts), input_text)

    input_match = search_input(len(slashes))
    if len(slashes) % 2 and not _ESCAPE.match(text, stop):
        return slashes * 2 if input_match else slashes[1:] if text[stop] == ord("'") else slashes + b"\\"
    is_escaped = len(slashes) > 1 and search_input(len(slashes) // 2)
    if not input_match or is_escaped or len(before[0] + after[0]) < 3:
        return slashes
    line = input_text[input_text.rfind(b"\n", 0, input_match.start()) + 1 : input_match.end()]
    if re.search(rb'(?:\b[A-Za-z]:\\(?!\\)|(?<![^\s"])\\\\\w+\\(?!\\))[^"]*\Z|\b[A-Za-z]:\\\w*\Z', line):  # a path
        return slashes * 2 if not text.startswith(b'"', stop) or text[stop + 1 : stop + 2] in b",}]" else slashes
    # Inside a quoted literal, the input's backslashes are escapes too.
    in_code = (text[stop] in b"nrt" or len(slashes) % 2 == 0) and re.search(rb"(?<!\w)'[^']*\Z", line)
    is_quoted = in_code or len(re.findall(rb'(?<!\\)"', line)) % 2
    return slashes if is_quoted or text[stop] in b'"u/' else slashes * 2


def iter_character_ends(text: Utf8, start: int, stop: int) -> Iterator[int]:
    """Yield the end offset of each character from `start`. An escape or a surrogate pair is one character."""
    while match := _CHARACTER.match(text, start, stop):
        yield (start := match.end())


def find_truncation_length(value: str, min_length: int, max_length: int) -> int:
    """Return the last sentence end from `min_length` to `max_length`, else the last word end, else `max_length`."""
    for pattern in _BOUNDARY_PATTERNS:
        ends = (match.end() for match in pattern.finditer(value, min_length, max_length + 1))
        if length := max((end for end in ends if end <= max_length), default=0):
            return length
    return max_length


class PrefixMatcher:
    """An incremental grammar matcher that reuses its state for the prefix shared with the previous query."""

    def __init__(self, contract: Contract) -> None:
        self._matcher = contract.byte_matcher()
        self._consumed = b""

    def get_accepted_length(self, text: Utf8) -> int:
        """Return the length of the longest prefix of `text` that the grammar accepts."""
        common_length, step = min(len(text), len(self._consumed)), 1
        while not self._consumed.startswith(text[:common_length]):
            common_length, step = max(common_length - step, 0), step * 2
        if common_length < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - common_length)
        self._consumed = bytes(text[: common_length + self._matcher.try_consume_tokens(list(text[common_length:]))])
        return len(self._consumed)

    def accepts_prefix(self, text: Utf8) -> bool:
        return self.get_accepted_length(text) == len(text)

    def accepts_complete_value(self, text: Utf8) -> bool:
        """Return whether `text` is a valid prefix whose last value is complete."""
        if not self.accepts_prefix(text):
            return False
        return self._matcher.is_accepting() or any(self._matcher.validate_tokens([byte]) for byte in b",}]")
