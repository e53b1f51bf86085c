"""Resolution of generated strings and numbers that violate the schema."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

from grammars import lossless_json
from grammars.schema.value_constraints import ValueConstraints
from serving.decoding.grounding import normalization
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.numbers import parse_number
from serving.decoding.grounding.text import differ_in_script, split_words

MAX_VALUE_BYTES = 4000  # Python does not parse a longer integer
_CONFLICT_THRESHOLD = 0.02  # a copied value is a conflict if its replacement is less probable than this
_OVERRIDE_THRESHOLD = 0.1  # and is reported as overridden below this
_GLOSS = re.compile(r"""["']?(\w+)["']?(?: (?:for|means|if) | ?[=:] ?| \(|表示)(.+)""")
_SENTENCES = re.compile(r"(?:[^\s\d]+ ){7}\D*[.!?]|\D{20,}[。！？]")  # prose without digits, even if copied


@dataclass(frozen=True, slots=True)
class RejectedValue:
    """A value generated under the relaxed grammar that violates the schema."""

    text: str
    keyword: str | None  # the violated keyword; None if only its position is invalid, as for a duplicate item
    is_copied: bool
    alternative_probability: float  # of generating any other value


class Resolution(NamedTuple):
    """The action for a rejected value. `force` regenerates it under the strict grammar, limited to any `candidates`."""

    action: Literal["respelt", "overridden", "force", "shortened", "conflict"]
    rejected: RejectedValue
    candidates: tuple[str, ...] = ()


def resolve_rejected_value(
    text: str,
    is_string: bool,
    constraints: ValueConstraints,
    index: InputIndex,
    is_accepted: Callable[[str], bool],
    alternative_probability: float,
    descriptions: Sequence[str] = (),
) -> Resolution:
    """Return a `Resolution`. `is_accepted` tests JSON against the grammar here; `descriptions` are the field's."""

    def is_allowed(candidate: str) -> bool:
        return is_accepted(candidate) and not constraints.rejects_value(lossless_json.loads(candidate))

    candidate_groups: Iterator[list[str]]
    keyword: str | None
    value = None
    if not is_string and len(text) <= MAX_VALUE_BYTES // 2:
        value = next(iter(parse_number(text, index.get_conventions())), None)
    if is_string:
        keyword = constraints.find_violated_keyword(text)
        candidate_groups = normalization.iter_string_rewrites(text, keyword, constraints.enum_strings, index)
        is_text = constraints.is_free_text or keyword == "enum"
        is_copied = index.contains_value(text) if is_text else index.contains_digits_of(text)
        if keyword in ("enum", "pattern") and not constraints.verbatim:
            candidate_groups = chain(candidate_groups, [_find_defined_labels(text, descriptions, is_allowed)])
        is_copied = is_copied and not (keyword == "maxLength" and _SENTENCES.fullmatch(text))
    elif value is None:
        keyword, candidate_groups = "type", iter([[json.dumps(text, ensure_ascii=False)]])
        is_copied = index.contains_digits_of(text)
    else:
        keyword = constraints.find_violated_keyword(lossless_json.parse_float(str(value)))
        candidate_groups = ([candidate] for candidate in normalization.list_number_spellings(value))
        is_copied = index.contains_value(value)
    rejected = RejectedValue(text, keyword, is_copied and keyword is not None, alternative_probability)
    for group in candidate_groups:
        if valid_candidates := tuple(filter(is_allowed, group)):
            return Resolution("respelt" if len(valid_candidates) == 1 else "force", rejected, valid_candidates)
    if value is not None and keyword and not is_copied:  # forced digit by digit, 10 out of 5 would become 1
        nearest = chain(*map(normalization.list_number_spellings, constraints.find_nearest_numbers(value)))
        if candidate := next(filter(is_allowed, nearest), None):
            return Resolution("overridden", rejected, (candidate,))
    if rejected.is_copied and keyword not in ("enum", "pattern", "format"):  # these may accept another format
        return Resolution("conflict", rejected)
    return Resolution("shortened" if keyword == "maxLength" and constraints.is_free_text else "force", rejected)


def _find_defined_labels(text: str, descriptions: Sequence[str], is_allowed: Callable[[str], bool]) -> list[str]:
    """Return the JSON label that a description defines as `text`: 低 for `low`, given "高 for high, 低 for low"."""
    description, words = ",".join(descriptions), split_words(text)
    if not words or not set(words) <= set(split_words(description)) or any(map(str.isdecimal, text)):
        return []
    glosses = filter(None, (_GLOSS.fullmatch(clause.strip()) for clause in re.split(r"[,;，；、\n]", description)))
    labels = [json.dumps(gloss[1], ensure_ascii=False) for gloss in glosses if split_words(gloss[2])[:1] == words[:1]]
    return labels if len(labels) == 1 and is_allowed(labels[0]) else []


def classify_forced_value(
    rejected: RejectedValue, forced: str, logprob: float
) -> Literal["respelt", "overridden", "conflict"] | None:
    """Classify the replacement of `rejected` by the JSON text `forced`. Return None if it needs no intervention."""
    value, original, keyword = json.loads(forced), rejected.text, rejected.keyword
    if isinstance(value, str) and normalization.is_lossless_rewrite(original, value):
        return "respelt"
    if isinstance(value, str) and normalization.is_close_variant(original, value):
        return "overridden"
    probability = min(rejected.alternative_probability, math.exp(logprob))  # an upper bound for the forced value
    has_digits = keyword != "enum" and all(any(map(str.isdecimal, text)) for text in (original, forced))
    may_be_label = rejected.is_copied and not has_digits and keyword in ("enum", "pattern")
    if may_be_label and differ_in_script(original, str(value)):
        return "overridden" if probability < _OVERRIDE_THRESHOLD else None  # a label in the input's language
    if not rejected.is_copied:
        is_fabricated = keyword == "format" or (keyword != "minLength" and original.lower() in normalization.NULL_WORDS)
        return "overridden" if keyword and (has_digits or is_fabricated or not isinstance(value, str)) else None
    # A pattern may be a list of labels. One that accepted the start of the copy has truncated or padded it.
    has_same_initial = keyword != "enum" and str(value)[:1].casefold() == original[:1].casefold()
    if probability < _CONFLICT_THRESHOLD or has_digits or has_same_initial or keyword == "format":
        return "conflict"
    is_overridden = probability < _OVERRIDE_THRESHOLD or original.isupper() or not isinstance(value, str)
    return "overridden" if is_overridden else None
