"""Traversal and rewriting of the rule tree."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from grammars.rules.tree import NOTHING, Alt, Assertion, Expr, Native, Repeat, Rule, Seq, alt, repeat, seq


def iter_descendants(expr: Expr) -> Iterator[Expr]:
    """Yield `expr` and its operands recursively. A rule is a reference, so it has no operands."""
    pending = [expr]
    while pending:
        yield (expr := pending.pop())
        if isinstance(expr, Seq | Alt | Native):
            pending += expr.items
        elif isinstance(expr, Repeat | Assertion):
            pending.append(expr.item)


def map_children(expr: Expr, transform: Callable[[Expr], Expr]) -> Expr:
    match expr:
        case Seq(items):
            return seq(*map(transform, items))
        case Alt(items):
            return alt(*map(transform, items))
        case Repeat(item, low, high):
            return repeat(transform(item), low, high)
    return expr


def find_reachable_rules(expr: Expr, *, include_lexemes: bool = True) -> list[Rule]:
    """Return the rules reachable from `expr`, in breadth-first order."""
    found: dict[Rule, None] = {}
    bodies = [expr]
    for body in bodies:
        for part in iter_descendants(body):
            if isinstance(part, Rule) and part not in found and (include_lexemes or not part.lexeme):
                found[part] = None
                bodies.append(part.body)
    return list(found)


def compute_depth(root: Expr) -> int:
    """Return the maximum nesting of rules and groups, for a loader that resolves each rule at its first use."""
    max_depth, visited = 0, set()
    pending = [(root, 0)]
    while pending:
        expr, level = pending.pop()
        if type(expr) is Rule:
            if not expr.lexeme and expr not in visited:
                visited.add(expr)
                pending.append((expr.body, level + 1))
                max_depth = max(max_depth, level + 1)
        elif type(expr) is Repeat:
            pending.append((expr.item, level + 1))
        elif type(expr) is Seq or type(expr) is Alt:
            pending += [(item, level + (type(item) is Alt)) for item in reversed(expr.items)]
    return max_depth


def prune_rules(rules: Iterable[Rule]) -> set[Rule]:
    """Remove references to unproductive `rules`, which derive no finite string, and return those rules."""
    unproductive = dict.fromkeys(rules)

    def is_productive(expr: Expr) -> bool:
        if type(expr) is Seq:
            return all(map(is_productive, expr.items))
        if type(expr) is Alt:
            return any(map(is_productive, expr.items))
        if type(expr) is Repeat:
            return expr.low == 0 or is_productive(expr.item)
        return type(expr) is not Rule or expr not in unproductive

    def drop_unproductive(expr: Expr) -> Expr:
        return NOTHING if type(expr) is Rule and expr in unproductive else map_children(expr, drop_unproductive)

    all_rules, previous_count = list(unproductive), -1
    while len(unproductive) != previous_count:
        previous_count = len(unproductive)
        for rule in reversed(list(unproductive)):  # rules mostly reference later ones
            if is_productive(rule.body):
                del unproductive[rule]
    if unproductive:
        for rule in all_rules:
            rule.body = drop_unproductive(rule.body)
    return set(unproductive)


# The expressions that remain to be matched, as a linked list that ends in None.
Stack: TypeAlias = "tuple[Expr, Stack] | None"


def expand_stack(expr: Expr, rest: Stack, push: Callable[[Expr, Stack], Stack] = lambda *pair: pair) -> list[Stack]:
    """Expand the compound `expr` by one step on top of `rest`, and return each resulting stack."""
    match expr:
        case Seq(items):
            for item in reversed(items):
                rest = push(item, rest)
            return [rest]
        case Alt(items):
            return [push(item, rest) for item in items]
        case Repeat(item, low, high):
            remaining = rest if high == 1 else push(Repeat(item, max(low - 1, 0), high and high - 1), rest)
            return [push(item, remaining)] if low else [push(item, remaining), rest]
        case Rule():
            return [push(expr.body, rest)]
    return [rest]
