"""Detection of values that may be computed from the input's literals, which exempts them from correction."""

import re
from datetime import date, timedelta
from decimal import Decimal
from itertools import accumulate

from serving.decoding.grounding.index import InputIndex

_MAX_TERM_DAYS = 366
_MAX_EXPONENT = 30


def is_item_count(count: int, index: InputIndex, label_words: frozenset[str]) -> bool:
    """Return whether `count` consecutive amounts sum to an input number, or a labelled line has `count` items."""
    amounts = [number for number in index.numbers.values() if abs(number.adjusted()) < _MAX_EXPONENT]
    subtotals, totals = list(accumulate(amounts, initial=Decimal(0))), set(amounts)
    if count > 1 and any(stop - start in totals for start, stop in zip(subtotals, subtotals[count:], strict=False)):
        return True
    lists = (re.search(rf"(?i)\b{re.escape(word)}s?: ?([^\d\n]+)(?:\n|\Z)", index.text) for word in label_words)
    return any(len(re.split(",? and |[,，、;]", items[1])) == count for items in lists if items)


def is_derivable(value: Decimal | date, index: InputIndex) -> bool:
    if isinstance(value, date):
        terms = {number * days for number in index.numbers.values() for days in (1, 7) if 0 < number <= _MAX_TERM_DAYS}
        return any(value.toordinal() > term and value - timedelta(int(term)) in index.full_dates for term in terms)
    numbers = [
        number.copy_abs()
        for number in (*index.numbers.values(), *index.spelled_numbers)
        if abs(number.adjusted()) < _MAX_EXPONENT
    ]
    value = value.copy_abs()
    operands = set(numbers) - {0, 1}
    if abs(value.adjusted()) >= _MAX_EXPONENT:
        return False
    for operand in operands:  # a sum, a difference, a product, a quotient or a percentage of two literals
        others = value - operand, value + operand, value / operand, value * operand, 100 * value / operand
        if operand != value and not operands.isdisjoint(others):
            return True
    subtotals = set(accumulate(numbers, initial=Decimal(0)))  # of any run of consecutive literals
    return value not in operands and any(subtotal + value in subtotals for subtotal in subtotals)
