"""python -m benchmarks.schemas CORPUS: score or time schema compilers on a corpus.

A corpus is JSON Lines, plain or xz, with `id`, `schema`, `valid` and `invalid`. A schema passes if its grammar alone
accepts every valid instance and rejects every invalid one. Results are appended incrementally, so a run can resume.
"""

import argparse
import json
import lzma
import multiprocessing
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, Protocol

import llguidance

import grammars

Case = dict[str, Any]


@dataclass
class Result:
    engine: str
    id: str
    refused: bool = False
    valid_rejected: int = 0
    invalid_accepted: int = 0
    undeclared: int = 0  # invalid instances accepted for a keyword that is not in `deferred`
    misjudged: int = 0  # instances that `validate` misclassifies
    first_mask_s: float = 0.0  # latency from schema to first mask, with cold caches
    cached_s: float = 0.0
    masks: int = 0
    masks_s: float = 0.0


class Matcher(Protocol):
    def compute_mask(self) -> None: ...

    def consume_tokens(self, tokens: Sequence[int]) -> bool: ...

    def is_accepting(self) -> bool: ...


class LLGuidanceMatcher:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def compute_mask(self) -> None:
        self._matcher.compute_bitmask()

    def consume_tokens(self, tokens: Sequence[int]) -> bool:
        return self._matcher.try_consume_tokens(list(tokens)) == len(tokens)

    def is_accepting(self) -> bool:
        return self._matcher.is_accepting()


class XGrammarMatcher:
    def __init__(self, compiled: Any) -> None:
        import xgrammar

        self._matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=False)
        self._bitmask = xgrammar.allocate_token_bitmask(1, compiled.tokenizer_info.vocab_size)

    def compute_mask(self) -> None:
        self._matcher.fill_next_token_bitmask(self._bitmask)

    def consume_tokens(self, tokens: Sequence[int]) -> bool:
        return all(map(self._matcher.accept_token, tokens))

    def is_accepting(self) -> bool:
        return bool(self._matcher.is_completed())


@dataclass(frozen=True)
class Vocabulary:
    """A byte vocabulary for scoring, or the tokenizer in `directory` for timing."""

    directory: Path | None = None
    lazy: bool = True  # xgrammar computes each mask on first use, not at compile time

    @cache  # noqa: B019
    def get_llguidance_tokenizer(self) -> llguidance.LLTokenizer:
        if self.directory is None:
            return llguidance.LLTokenizer("byte")
        eos_token_id = json.loads((self.directory / "config.json").read_text())["eos_token_id"]
        return llguidance.LLTokenizer(str(self.directory / "tokenizer.json"), eos_token=eos_token_id)

    @cache  # noqa: B019
    def get_xgrammar_compiler(self) -> Any:
        import xgrammar
        from transformers import AutoTokenizer

        if self.directory is None:
            info = xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)] + [b"</s>"], stop_token_ids=[256])
        else:
            info = xgrammar.TokenizerInfo.from_huggingface(AutoTokenizer.from_pretrained(self.directory))
        return xgrammar.GrammarCompiler(info, max_threads=1, enable_dynamic_compilation=self.lazy)

    def encode_value(self, value: Any) -> list[int]:
        text = json.dumps(value, ensure_ascii=False)
        return self.get_llguidance_tokenizer().tokenize_str(text) if self.directory else list(text.encode())


def _load_llguidance(grammar: str, vocabulary: Vocabulary) -> Callable[[], Matcher]:
    matcher = llguidance.LLMatcher(vocabulary.get_llguidance_tokenizer(), grammar, log_level=0)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return lambda: LLGuidanceMatcher(matcher.deep_copy())


def _load_xgrammar(compiled: Any) -> Callable[[], Matcher]:
    return lambda: XGrammarMatcher(compiled)


ENGINES: dict[str, Callable[[Any, Vocabulary], Callable[[], Matcher]]] = {
    "strictserve": lambda schema, vocab: _load_llguidance(grammars.compile(schema, closed=False).lark, vocab),
    "strictserve-served": lambda schema, vocab: _load_llguidance(grammars.compile(schema).lark, vocab),
    "llguidance": lambda schema, vocab: _load_llguidance(
        llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema)), vocab
    ),
    "strictserve-in-xgrammar": lambda schema, vocab: _load_xgrammar(
        vocab.get_xgrammar_compiler().compile_grammar(grammars.compile(schema, closed=False).gbnf)
    ),
    "xgrammar": lambda schema, vocab: _load_xgrammar(
        vocab.get_xgrammar_compiler().compile_json_schema(json.dumps(schema), strict_mode=False)
    ),
}


def read_corpus(corpus: Path) -> list[Case]:
    with (lzma.open if corpus.suffix == ".xz" else open)(corpus, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def run_case(engine: str, case: Case, vocabulary: Vocabulary = Vocabulary()) -> Result:
    result = Result(engine, case["id"])
    started = time.perf_counter()
    try:
        create_matcher = ENGINES[engine](case["schema"], vocabulary)
        create_matcher().compute_mask()
    except (ValueError, RuntimeError):
        result.refused = True
        return result
    result.first_mask_s = time.perf_counter() - started
    (_time_masks if vocabulary.directory else _score_instances)(result, case, create_matcher, vocabulary)
    return result


def _score_instances(result: Result, case: Case, create_matcher: Callable[[], Matcher], vocabulary: Vocabulary) -> None:
    def accepts_value(value: Any) -> bool:
        matcher = create_matcher()
        return matcher.consume_tokens(vocabulary.encode_value(value)) and matcher.is_accepting()

    false_accepts = list(filter(accepts_value, case["invalid"]))
    result.invalid_accepted = result.undeclared = len(false_accepts)
    result.valid_rejected = sum(not accepts_value(value) for value in case["valid"])
    if result.engine.startswith("strictserve"):
        contract = grammars.compile(case["schema"], closed=result.engine == "strictserve-served")
        violations = (_find_violation(contract, value) for value in false_accepts)
        result.undeclared = sum(not violation or violation.preventable for violation in violations)
        result.misjudged = sum(_find_violation(contract, value) is None for value in case["invalid"])
        result.misjudged += sum(_find_violation(contract, value) is not None for value in case["valid"])


def _find_violation(contract: grammars.Contract, value: Any) -> grammars.Violation | None:
    try:
        contract.validate(json.dumps(value, ensure_ascii=False))
    except grammars.Violation as violation:
        return violation
    return None


def _time_masks(result: Result, case: Case, create_matcher: Callable[[], Matcher], vocabulary: Vocabulary) -> None:
    if result.engine == "strictserve":
        started = time.perf_counter()
        grammars.compile(case["schema"], closed=False).lark  # noqa: B018
        result.cached_s = time.perf_counter() - started
    for value in case["valid"]:
        matcher = create_matcher()
        for token in vocabulary.encode_value(value):
            started = time.perf_counter()
            matcher.compute_mask()
            result.masks_s += time.perf_counter() - started
            result.masks += 1
            if not matcher.consume_tokens([token]):
                result.valid_rejected += 1
                break


def _run_cases_in_subprocess(
    engine: str, cases: list[Case], vocabulary: Vocabulary, timeout_seconds: float
) -> Iterator[Result]:
    """Run each case in a worker process, so that a compiler hang or crash counts as one refusal."""
    pending = iter(cases)
    while cases:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            warm_up = {"id": "warm-up", "schema": {}, "valid": [{"a": "b"}], "invalid": []}
            pool.apply(run_case, (engine, warm_up, vocabulary))
            for case in pending:
                try:
                    yield pool.apply_async(run_case, (engine, case, vocabulary)).get(timeout_seconds)
                except multiprocessing.TimeoutError:
                    yield Result(engine, case["id"], refused=True)
                    break
            else:
                return


def classify_result(result: Result) -> str:
    if result.refused:
        return "refused"
    return "valid rejected" if result.valid_rejected else "invalid accepted" if result.invalid_accepted else "pass"


def _summarize_scores(results: list[Result]) -> dict[str, str]:
    outcomes = Counter(map(classify_result, results))
    counts = {
        "pass": outcomes["pass"],
        "accepts all valid": outcomes["pass"] + outcomes["invalid accepted"],
        "refused": outcomes["refused"],
        "valid rejected": outcomes["valid rejected"],
        "invalid accepted": sum(result.invalid_accepted > 0 for result in results),
        "of those, undeclared": sum(result.undeclared > 0 for result in results),
    }
    row = {name: f"{count} ({count / len(results):.2%})" for name, count in counts.items()}
    is_strictserve = results[0].engine.startswith("strictserve")
    return row | {"validate wrong": str(sum(result.misjudged > 0 for result in results)) if is_strictserve else ""}


def _summarize_timings(results: list[Result]) -> dict[str, str]:
    compiled = [result for result in results if not result.refused]
    latencies = sorted(result.first_mask_s for result in compiled)
    cached = median(result.cached_s for result in compiled)
    return {
        "refused": str(len(results) - len(compiled)),
        "first mask, median": f"{median(latencies) * 1e3:.1f} ms",
        "first mask, p99": f"{latencies[int(len(latencies) * 0.99)] * 1e3:.0f} ms",
        "cached, median": f"{cached * 1e6:.1f} µs" if cached else "",
        "mask, mean": f"{sum(r.masks_s for r in compiled) / sum(r.masks for r in compiled) * 1e6:.0f} µs",
    }


def _print_report(results: list[Result], ids: set[str], timed: bool) -> None:
    for index, engine in enumerate(dict.fromkeys(result.engine for result in results)):
        selected = [result for result in results if result.engine == engine and result.id in ids]
        summary = _summarize_timings(selected) if timed else _summarize_scores(selected)
        row = {"engine": engine, "schemas": str(len(selected))} | summary
        for cells in ([row.keys(), ["---"] * len(row)] if index == 0 else []) + [row.values()]:
            print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["strictserve", "llguidance"])
    parser.add_argument("--results", type=Path, help="append results to this file, and skip cases already in it")
    parser.add_argument("--time-with", type=Path, metavar="MODEL", help="time masks with this directory's tokenizer")
    parser.add_argument("--eager", action="store_true", help="precompute xgrammar's masks, as vLLM does")
    parser.add_argument("--sample", type=int, help="number of schemas to sample, with a fixed seed")
    parser.add_argument("--limit", type=float, default=20, help="seconds before a schema counts as refused")
    parser.add_argument("--stop-after", type=float, default=float("inf"), metavar="SECONDS")
    options = parser.parse_args()

    deadline = time.monotonic() + options.stop_after
    cases = read_corpus(options.corpus)
    cases = random.Random(0).sample(cases, len(cases))[: options.sample]
    saved_lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    results = [Result(**json.loads(line)) for line in saved_lines]
    vocabulary = Vocabulary(options.time_with, lazy=not options.eager)
    for engine in options.engines:
        completed_ids = {result.id for result in results if result.engine == engine}
        pending = [case for case in cases if case["id"] not in completed_ids]
        for result in _run_cases_in_subprocess(engine, pending, vocabulary, options.limit):
            results.append(result)
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps(asdict(result)), file=file)
            if time.monotonic() > deadline:
                sys.exit(f"--stop-after {options.stop_after:g} reached in {engine}. Rerun the command to resume.")
    _print_report(results, {case["id"] for case in cases}, timed=options.time_with is not None)


if __name__ == "__main__":
    main()
