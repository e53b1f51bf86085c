"""Nullability, FIRST sets and FOLLOW sets of a context-free grammar."""

from collections import defaultdict
from collections.abc import Iterator

from grammars.rules.traversal import find_reachable_rules
from grammars.rules.tree import Alt, Expr, Repeat, Rule, Seq


class GrammarAnalysis:
    """Treats literals, character classes and lexemes as terminals."""

    def __init__(self, root: Rule) -> None:
        self.rules = find_reachable_rules(root, include_lexemes=False)
        self._nullable: set[Rule] = set()
        previous_count = -1
        while previous_count < (previous_count := len(self._nullable)):
            self._nullable.update(rule for rule in reversed(self.rules) if self.is_nullable(rule.body))

    def is_nullable(self, expr: Expr) -> bool:
        match expr:
            case Seq(items):
                return all(map(self.is_nullable, items))
            case Alt(items):
                return any(map(self.is_nullable, items))
            case Repeat(item, low, _):
                return low == 0 or self.is_nullable(item)
        return expr == "" or expr in self._nullable

    def iter_left_corners(self, expr: Expr) -> Iterator[Expr]:
        """Yield the terminals and rules that `expr` can start with, without expanding rules."""
        if isinstance(expr, Seq | Alt):
            for item in expr.items:
                yield from self.iter_left_corners(item)
                if isinstance(expr, Seq) and not self.is_nullable(item):
                    break
        elif isinstance(expr, Repeat):
            yield from self.iter_left_corners(expr.item)
        elif expr != "":
            yield expr

    def compute_first(self, expr: Expr) -> set[Expr]:
        """Return the terminals that `expr` can start with."""
        found: set[Expr] = set()
        pending = [*self.iter_left_corners(expr)]
        for part in pending:
            if part not in found:
                found.add(part)
                if isinstance(part, Rule) and not part.lexeme:
                    pending += self.iter_left_corners(part.body)
        return {part for part in found if not isinstance(part, Rule) or part.lexeme}

    def compute_follow_sets(self) -> dict[Expr, set[Expr]]:
        """Return the terminals that can immediately follow each terminal and rule."""
        follow_sets: dict[Expr, set[Expr]] = defaultdict(set)
        pending = self.rules[::-1]

        def propagate_follow(expr: Expr, following: set[Expr]) -> None:
            if isinstance(expr, Seq):
                for item in reversed(expr.items):
                    propagate_follow(item, following)
                    following = self.compute_first(item) | (following if self.is_nullable(item) else set())
            elif isinstance(expr, Alt):
                for item in expr.items:
                    propagate_follow(item, following)
            elif isinstance(expr, Repeat):
                propagate_follow(expr.item, following if expr.high == 1 else following | self.compute_first(expr.item))
            elif not following <= follow_sets[expr]:
                follow_sets[expr] |= following
                if isinstance(expr, Rule) and not expr.lexeme and expr not in pending:
                    pending.append(expr)

        while pending:
            rule = pending.pop()
            propagate_follow(rule.body, set(follow_sets[rule]))
        return follow_sets
