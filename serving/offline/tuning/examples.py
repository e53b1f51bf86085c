"""Few-shot example selection."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from grammars import lossless_json
from serving.decoding.values.trees import get_comparison_key, get_pointer_pattern, is_choice, iter_leaves
from serving.files.cases import Case
from serving.pipeline.prompts.tasks import extract_input_text


def count_case_bytes(case: Case) -> int:
    """Return the UTF-8 size of `case`, which approximates its token count better than its character count does."""
    return len((extract_input_text(case.input_or_messages) + lossless_json.dumps(case.expected)).encode())


def select_diverse_examples(
    pool: Sequence[Case], schema: object, max_count: int, byte_budget: int, preferred: Sequence[Case] = ()
) -> list[Case]:
    """Select up to `max_count` cases within `byte_budget`, covering each enum value and each field empty and set.

    Selection is greedy by features that are frequent in `pool` and rare in the selection, so the result for a
    smaller `max_count` is a prefix of that for a larger one. Cases in `preferred` are selected first.
    """
    features = {id(case): set(_extract_features(case, schema)) for case in (*preferred, *pool)}
    pool_counts = Counter(feature for case_features in features.values() for feature in case_features)
    selected_counts: Counter[Hashable] = Counter()
    selected: list[Case] = []

    def score_case(case: Case) -> float:
        novelty = sum(pool_counts[key] ** 0.5 / (1 + selected_counts[key]) ** 2 for key in features[id(case)])
        return float(novelty / count_case_bytes(case) ** 0.25)

    def is_eligible(case: Case) -> bool:
        return count_case_bytes(case) <= byte_budget and all(case is not other for other in selected)

    for source in (preferred, pool):
        while len(selected) < max_count and (eligible := list(filter(is_eligible, source))):
            selected.append(best := max(eligible, key=score_case))
            selected_counts.update(features[id(best)])
            byte_budget -= count_case_bytes(best)
    return selected


def _extract_features(case: Case, schema: object) -> Iterator[Hashable]:
    for path, leaf in iter_leaves(case.expected):
        is_categorical = leaf in (None, [], {}) or is_choice(schema, path)
        yield get_pointer_pattern(path), get_comparison_key(leaf) if is_categorical else "filled"
