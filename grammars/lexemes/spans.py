"""Rules for strings that must be a span of the input text."""

import re
from collections import Counter
from itertools import accumulate

from grammars.lexemes.strings import encode_json
from grammars.rules.tree import NOTHING, Expr, Native, Rule, alt, seq

# Scripts written without spaces between words: Thai, kana, Han, and Hangul, whose particles join the word before.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
_CHUNK = re.compile(rf"\s+|\d+|[^\W\d_{_UNSPACED}]+|.")
_STRIDE = 200
_SURROGATE = re.compile("[\ud800-\udfff]")


class SpanIndex:
    """An index of the span boundaries in a text: around words, numbers and punctuation. Whitespace is collapsed."""

    def __init__(self, text: str) -> None:
        self.text = text
        pieces = _CHUNK.findall(_SURROGATE.sub("\ufffd", text))
        self._chunks: list[str] = [" " if piece.isspace() else piece for piece in pieces]
        self._normalized_text = "".join(self._chunks)
        boundaries = (accumulate(map(len, parts), initial=0) for parts in (self._chunks, pieces))
        self._offsets = dict(zip(*boundaries, strict=True))
        self.rule = self._build_rule()

    def find_span(self, value: str) -> tuple[int, int] | None:
        """Return the `(start, end)` offsets of the first span equal to `value`, or None."""
        normalized = re.sub(r"\s+", " ", value)
        start = self._normalized_text.find(normalized) if normalized and normalized == normalized.strip() else -1
        while start >= 0:
            if start in self._offsets and start + len(normalized) in self._offsets:
                return self._offsets[start], self._offsets[start + len(normalized)]
            start = self._normalized_text.find(normalized, start + 1)
        return None

    def _build_rule(self) -> Expr:
        if not self._normalized_text.strip():
            return NOTHING
        chunks = [encode_json(chunk)[1:-1] for chunk in self._chunks]
        chunks_json = encode_json({"substring_chunks": chunks}).replace("{", "{{").replace("}", "}}")
        runs = Rule("run", lexeme=True, lark=Native(f"%regex {chunks_json}"))
        lark = seq('"', Native("({} & /[^ ](.*[^ ])?/)", (runs,)), '"')
        return Rule("span", lambda: seq('"', _build_span_expression(chunks)), lexeme=True, lark=lark)


def _build_span_expression(chunks: list[str]) -> Expr:
    """Return an `Expr` for any contiguous run of `chunks` without outer spaces, followed by the closing quote."""
    edges, lengths = _build_suffix_automaton(chunks)
    incoming_chunk = {target: chunk for row in edges for chunk, target in row.items()}
    in_degrees = Counter(target for row in edges for target in row.values())
    edges[0].pop(" ", None)
    built: dict[int, Expr] = {}
    for state in sorted(range(len(edges)), key=lengths.__getitem__, reverse=True):
        may_end = incoming_chunk.get(state, " ") != " "
        body = alt('"' if may_end else NOTHING, *(seq(chunk, built[target]) for chunk, target in edges[state].items()))
        needs_rule = body is not NOTHING and (may_end or in_degrees[state] > 1)
        built[state] = Rule("span", body, lexeme=True) if needs_rule else body
    # These alternatives are redundant. They make a depth-first grammar loader resolve the rules from the end of the
    # text backwards, so that one chain through the entire text cannot overflow its stack.
    words = [state for state in built if incoming_chunk.get(state, " ") != " "]
    return alt(*(seq(incoming_chunk[state], built[state]) for state in words[_STRIDE::_STRIDE]), built[0])


def _build_suffix_automaton(chunks: list[str]) -> tuple[list[dict[str, int]], list[int]]:
    """Build the suffix automaton of `chunks`. Return its edges and the longest path length to each state."""
    edges: list[dict[str, int]] = [{}]
    lengths, links, last = [0], [-1], 0
    for chunk in chunks:
        state, last = last, len(edges)
        edges.append({})
        lengths.append(lengths[state] + 1)
        links.append(0)
        while state >= 0 and chunk not in edges[state]:
            edges[state][chunk] = last
            state = links[state]
        if state < 0:
            continue
        successor = links[last] = edges[state][chunk]
        if lengths[successor] > lengths[state] + 1:
            clone = len(edges)
            edges.append(dict(edges[successor]))
            lengths.append(lengths[state] + 1)
            links.append(links[successor])
            links[successor] = links[last] = clone
            while state >= 0 and edges[state].get(chunk) == successor:
                edges[state][chunk] = clone
                state = links[state]
    return edges, lengths
