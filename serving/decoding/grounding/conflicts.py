"""Finds input values that a valid reply may have altered to satisfy its schema.

Given a constraint, a model may generate 11 for 11.5, or L for XXL. Given a validation error, it may change
a copied value, such as a total that differs from the sum of its items.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from difflib import get_close_matches
from itertools import islice
from typing import Any
from unicodedata import normalize

from grammars import Contract, lossless_json
from grammars.errors import JsonPath, format_pointer
from grammars.schema.value_constraints import ValueConstraints
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.normalization import iter_string_rewrites
from serving.decoding.grounding.numbers import get_digit_key, parse_number
from serving.decoding.grounding.text import differ_in_script, normalize_alphanumeric
from serving.decoding.values.trees import is_number, iter_leaves
from serving.types.generation import Conflict

_MAX_CHECKED_LEAVES = 200


def find_possible_conflicts(
    contract: Contract, value: Any, index: InputIndex, overridden_texts: Mapping[str, str | None]
) -> list[Conflict]:
    """Return the input values that resemble a leaf of `value` but violate `contract`. Regeneration confirms them."""
    conflicts = []
    scalars = ((path, leaf) for path, leaf in iter_leaves(value) if isinstance(leaf, str) or is_number(leaf))
    for path, leaf in islice(scalars, _MAX_CHECKED_LEAVES):
        allowance, pointer = contract.get_constraints(path), format_pointer(path)
        if isinstance(leaf, str):
            words = filter(
                allowance.rejects_value, _find_similar_words(leaf, allowance, index, overridden_texts.get(pointer))
            )
            conflicts += [Conflict(pointer, allowance.find_violated_keyword(word) or "", word) for word in words]
            continue
        for text, number in _find_similar_numbers(Decimal(repr(leaf)), allowance, index):
            conflicts.append(
                Conflict(pointer, allowance.find_violated_keyword(lossless_json.parse_float(str(number))) or "", text)
            )
    return conflicts


def is_conflict_confirmed(conflict: Conflict, regenerated_text: str) -> bool:
    is_same_number = not set(parse_number(regenerated_text)).isdisjoint(parse_number(conflict.text))
    return is_same_number or normalize_alphanumeric(regenerated_text).startswith(normalize_alphanumeric(conflict.text))


def find_changed_values(rejected_texts: Iterable[str], value: Any, index: InputIndex) -> list[tuple[str, str, bool]]:
    """Return `(pointer, old_text, is_null)` for each input value in `rejected_texts` that `value` changed."""
    changes: dict[str, tuple[str, str, bool]] = {}
    for text in rejected_texts:
        try:
            previous = lossless_json.loads(text)
        except (ValueError, RecursionError):
            continue
        for path, old, new in _iter_differences(previous, value, ()):
            if index.contains_value(old) and not _is_value_preserved(old, new, index):
                changes.setdefault(pointer := format_pointer(path), (pointer, str(old), new is None))
    return list(changes.values())


def _find_similar_words(
    value: str, allowance: ValueConstraints, index: InputIndex, overridden_text: str | None
) -> list[str]:
    if allowance.is_free_text:  # the copy may be truncated at a word boundary, or start inside a word
        if not (value and allowance.max_length):
            return []
        longer = re.search(rf"{re.escape(value)} ?[^\s,;。，]*\w", index.raw_text)
        return [longer[0]] if longer else [word for word in index.words if value in word != value]
    if " " in value or (allowance.enum_strings and not value.isupper()):  # labels are generated, not copied
        return []
    words = index.words
    if value in words or overridden_text in words:
        is_replaced = overridden_text and value not in words and not differ_in_script(value, overridden_text)
        return [str(overridden_text)] if is_replaced else []
    if any(index.contains_value(number) for number in parse_number(value)) and "." in value:
        return []  # an amount in another spelling
    unaccented = {normalize("NFKD", word).encode("ascii", "ignore").decode() or word: word for word in words}
    return [unaccented[word] for word in get_close_matches(value, unaccented, 3, 0.5)]


def _find_similar_numbers(value: Decimal, allowance: ValueConstraints, index: InputIndex) -> list[tuple[str, Decimal]]:
    if allowance.allows_any_number or value in index.numbers.values():
        return []
    digits = get_digit_key(f"{value:e}") or "0"
    return [
        (text, number)
        for text, number in index.numbers.items()
        if allowance.rejects_value(lossless_json.parse_float(str(number)))
        and (
            abs(value - number) < 1
            or digits in re.sub(r"\D", "", text)
            or value == _clamp_to_constraints(number, allowance)
        )
    ]


def _clamp_to_constraints(number: Decimal, allowance: ValueConstraints) -> Decimal | None:
    return next(
        (
            near
            for near in allowance.find_nearest_numbers(number)
            if not allowance.rejects_value(lossless_json.parse_float(str(near)))
        ),
        None,
    )


def _iter_differences(old: Any, new: Any, path: JsonPath) -> Iterator[tuple[JsonPath, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in (key for key in old if key in new):
            yield from _iter_differences(old[key], new[key], (*path, key))
    elif isinstance(old, list) and isinstance(new, list):
        for position, (old_item, new_item) in enumerate(zip(old, new, strict=False)):
            if old_item not in new or len(old) == len(new):  # otherwise only its index changed
                yield from _iter_differences(old_item, new_item, (*path, position))
    elif old != new and not isinstance(new, dict | list | bool):
        yield path, old, new


def _is_value_preserved(old: Any, new: Any, index: InputIndex) -> bool:
    """Return whether `new` is equivalent to `old`, or is a different value that `index` contains."""
    if isinstance(old, str):
        if any(lossless_json.dumps(new) in rewrites for rewrites in iter_string_rewrites(old, "format", (), index)):
            return True
        old_key, new_key = normalize_alphanumeric(old), normalize_alphanumeric(str(new))
        if isinstance(new, str) and new_key != old_key and new_key in old_key:
            return False  # it was truncated
    elif is_number(new) and new == -old:
        return new in index.numbers.values()
    return index.contains_value(new)
