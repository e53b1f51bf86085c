"""Measure output quality on workloads: validity, accuracy, interventions and the AUROC of confidence.

Run `python -m benchmarks.values WORKLOAD...`. Nothing is timed, so other load does not affect the results.
"""

import asyncio
import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import numpy as np
import typer

import grammars
from benchmarks.workloads import MAX_TOKENS, Case, read_workload, score_output
from grammars.errors import format_pointer
from serving.config import Config, Settings, load_config
from serving.config.llamacpp import Quantization
from serving.errors import ServingError
from serving.offline.evaluation.scoring import compare_leaves
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.prompts.prompt import Prompt, get_user_text
from serving.pipeline.request import Request
from serving.types.error_codes import get_status_and_code
from serving.types.generation import Message


@dataclass
class Outcome:
    id: str | int
    text: str | None
    valid: bool
    accuracy: float | None
    interventions: list[str] = field(default_factory=list)  # intervention kinds, or the error code
    leaves: list[tuple[float, bool]] = field(default_factory=list)  # (confidence, is_correct) per leaf


def mark_verbatim(schema: Any) -> Any:
    """Return `schema` with `x-verbatim` on every string that has no `enum`."""
    if isinstance(schema, list):
        return [mark_verbatim(child) for child in schema]
    if not isinstance(schema, dict):
        return schema
    is_free_string = schema.get("type") == "string" and "enum" not in schema
    marked = {key: mark_verbatim(child) for key, child in schema.items()}
    return marked | {"x-verbatim": True} if is_free_string else marked


def compute_auroc(leaves: list[tuple[float, bool]]) -> float | None:
    """Return the probability that a correct leaf has higher confidence than an incorrect one. Ties count as half."""
    correct, incorrect = (np.array([value for value, label in leaves if label is kind]) for kind in (True, False))
    return float((np.sign(correct[:, None] - incorrect).mean() + 1) / 2) if correct.size and incorrect.size else None


async def run_case(pipeline: Pipeline, case: Case, *, verbatim: bool) -> Outcome:
    # The prompt always shows the unmarked schema, so `verbatim` changes only the grammar.
    messages = tuple(Message(**message) for message in case.messages)
    contract = grammars.compile(mark_verbatim(case.json_schema) if verbatim else case.json_schema)
    settings = Settings(max_tokens=MAX_TOKENS, confidence=True)
    try:
        result = await pipeline.run(Request(Prompt(messages), contract, settings, get_user_text(messages)))
    except ServingError as error:
        _, code = get_status_and_code(error)
        return Outcome(case.id, getattr(error, "text", None), False, score_output(case, None).accuracy, [code])
    outcome = Outcome(case.id, result.text, **asdict(score_output(case, result.text)))
    outcome.interventions = [intervention.kind for intervention in result.interventions]
    outcome.interventions += ["retried"] * (result.attempts - 1)
    confidence = result.confidence or {}
    for leaf in compare_leaves(case.expected, result.value) if case.expected is not None else ():
        if (pointer := format_pointer(leaf.path)) in confidence:
            outcome.leaves.append((confidence[pointer], leaf.is_correct))
    return outcome


def format_summary(name: str, outcomes: list[Outcome]) -> str:
    accuracies = [outcome.accuracy for outcome in outcomes if outcome.accuracy is not None]
    auroc = compute_auroc([leaf for outcome in outcomes for leaf in outcome.leaves])
    interventions = Counter(kind for outcome in outcomes for kind in outcome.interventions)
    return (
        f"{name:<12} valid {sum(outcome.valid for outcome in outcomes)}/{len(outcomes)}"
        f"  accuracy {f'{fmean(accuracies):.3f}' if accuracies else '-'}"
        f"  AUROC {'-' if auroc is None else f'{auroc:.3f}'}  {dict(interventions)}"
    )


def main(
    files: list[Path],
    model: str = "smollm2-1.7b",
    quantization: Quantization = "q4_k_m",
    verbatim: Annotated[bool, typer.Option("--verbatim", help="Mark every free string as a span of the input")] = False,
    limit: int | None = None,
    offset: int = 0,
    threads: int | None = None,
    output: Annotated[Path, typer.Option(help="JSON Lines file for all outputs")] = Path("build/values.jsonl"),
) -> None:
    (model_config,) = load_config().with_single_model(model).models.values()
    backend = {"kind": "llamacpp", "quantization": quantization, "threads": threads}
    config = Config.model_validate({"models": {"bench": {"source": model_config.source, "backends": [backend]}}})
    workloads = [read_workload(file, offset=offset, limit=limit) for file in files]
    output.parent.mkdir(parents=True, exist_ok=True)

    async def run_workloads() -> None:
        pipeline, all_outcomes = Pipeline(config), []
        try:
            for workload in workloads:
                outcomes = []
                for case in workload.cases:
                    outcomes.append(outcome := await run_case(pipeline, case, verbatim=verbatim))
                    print(json.dumps(asdict(outcome), ensure_ascii=False), file=output_file, flush=True)
                print(format_summary(workload.name, outcomes), flush=True)
                all_outcomes += outcomes
            print(format_summary("all", all_outcomes))
        finally:
            await pipeline.aclose()

    with output.open("w", encoding="utf-8") as output_file:
        asyncio.run(run_workloads())


if __name__ == "__main__":
    typer.run(main)
