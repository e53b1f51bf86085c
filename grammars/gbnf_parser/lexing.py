"""Splitting of a grammar into lexemes that are safe for a greedy lexer.

llguidance's lexer takes the longest match and never backtracks. Long lexemes are faster, so each non-recursive
subexpression starts as one lexeme, and is split until it cannot match beyond the end of another.
"""

from itertools import product

from grammars.cache import cache_per_owner
from grammars.gbnf_parser.analysis import GrammarAnalysis
from grammars.lexemes.automata import Automaton, compile_expression, partition_alphabet
from grammars.rules.chars import Chars
from grammars.rules.traversal import iter_descendants, map_children
from grammars.rules.tree import NEVER, Expr, Repeat, Rule, alt, lexeme, optional, seq


def split_into_lexemes(root: Rule) -> Expr:
    splitter = _LexemeSplitter(root)
    if splitter.is_regular(root):
        return splitter.merge_lexemes(root)
    while overmatching := _find_overmatching_tokens(start := splitter.build_grammar()):
        splitter.split_tokens(overmatching)
    for rule in GrammarAnalysis(start).rules:
        if not any(isinstance(part, Rule) and not part.lexeme for part in iter_descendants(rule.body)):
            rule.lark, rule.body = rule.body, alt(rule.body, NEVER)
    return start


class _LexemeSplitter:
    def __init__(self, root: Rule) -> None:
        self._root = root
        self._analysis = GrammarAnalysis(root)
        self._regular: set[Rule] = set()
        previous_count = -1
        while previous_count < (previous_count := len(self._regular)):
            self._regular.update(rule for rule in reversed(self._analysis.rules) if self.is_regular(rule.body))
        self._lexemes = {rule: Rule(rule.name, lexeme=True) for rule in self._regular}
        for rule, copy in self._lexemes.items():
            copy.body = self.merge_lexemes(rule.body)
        self._tokens: dict[Expr, Expr] = {}
        self._split: set[Expr] = set()

    def is_regular(self, expr: Expr) -> bool:
        return all(part in self._regular for part in iter_descendants(expr) if isinstance(part, Rule))

    def merge_lexemes(self, expr: Expr) -> Expr:
        return self._lexemes[expr] if isinstance(expr, Rule) else map_children(expr, self.merge_lexemes)

    def split_tokens(self, tokens: set[Expr]) -> None:
        self._split.update(expr for expr, token in self._tokens.items() if token in tokens)

    def build_grammar(self) -> Rule:
        copies = {rule: Rule(rule.name) for rule in self._analysis.rules}

        def split_expr(expr: Expr, name: str) -> Expr:
            if expr not in self._split and self.is_regular(expr):
                if not self._analysis.is_nullable(expr):
                    return self._tokens.setdefault(expr, lexeme(name, self.merge_lexemes(expr)))
                if isinstance(expr, Repeat) and expr.high != 1 and not self._analysis.is_nullable(expr.item):
                    nonempty = Repeat(expr.item, 1, expr.high)
                    if nonempty not in self._split:
                        return optional(split_expr(nonempty, name))
            if isinstance(expr, Rule):
                return copies[expr]
            return seq(*expr) if isinstance(expr, str) else map_children(expr, lambda part: split_expr(part, name))

        for rule, copy in copies.items():
            copy.body = split_expr(rule.body, rule.name)
        return copies[self._root]


def _find_overmatching_tokens(root: Rule) -> set[Expr]:
    """Return the tokens that could consume the character that follows another token expected at the same position."""
    analysis = GrammarAnalysis(root)
    follow_sets = analysis.compute_follow_sets()
    tokens = {token for token in follow_sets if not isinstance(token, Rule) or token.lexeme}
    automata = {token: automaton for token in tokens if (automaton := compile_expression(token)) is not None}
    if too_large := tokens - automata.keys():
        return too_large
    overmatching = set()
    pending = list(product(analysis.compute_first(root), repeat=2))
    seen = set(pending)
    for ended, other in pending:
        overlap, extensions = _compare_tokens(automata[ended], automata[other])
        if extensions and any(extensions & _compute_first_chars(automata[token]) for token in follow_sets[ended]):
            overmatching.add(other)
        if overlap:
            unvisited = set(product(follow_sets[ended], follow_sets[other])) - seen
            seen |= unvisited
            pending += unvisited
    return overmatching


@cache_per_owner
def _compare_tokens(ended: Automaton, other: Automaton) -> tuple[bool, Chars]:
    """Return whether the tokens match a common string, and the characters by which `other` extends `ended`."""
    if not _compute_first_chars(ended) & _compute_first_chars(other):
        return False, Chars(())
    alphabet = partition_alphabet([*ended.alphabet, *other.alphabet])
    symbols = [(chars, ended.get_symbol(chars.first), other.get_symbol(chars.first)) for chars in alphabet]
    ended_live, other_live = ended.find_live_states(), other.find_live_states()
    pending, seen = [(0, 0)], {(0, 0)}
    extensions: set[tuple[int, int]] = set()
    for state, other_state in pending:
        for chars, symbol, other_symbol in symbols:
            pair = ended.rows[state][symbol], other.rows[other_state][other_symbol]
            if ended.accepting[state] and pair[1] in other_live:
                extensions.update(chars.ranges)
            if pair[0] in ended_live and pair[1] in other_live and pair not in seen:
                seen.add(pair)
                pending.append(pair)
    overlap = any(ended.accepting[state] and other.accepting[other_state] for state, other_state in seen)
    return overlap, Chars.from_ranges(extensions)


@cache_per_owner
def _compute_first_chars(token: Automaton) -> Chars:
    live = token.find_live_states()
    firsts = (chars for chars, target in zip(token.alphabet, token.rows[0], strict=True) if target in live)
    return Chars.from_ranges(span for chars in firsts for span in chars.ranges)
