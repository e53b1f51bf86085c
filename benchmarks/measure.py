"""Send a workload to OpenAI-compatible chat servers, and score the responses."""

import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import httpx2

from benchmarks.workloads import Case, Workload, score_output

_TIMEOUT_SECONDS = 600
_ROUND_CASES_PER_CLIENT = 8


@dataclass(frozen=True)
class Sample:
    id: str | int
    seconds: float
    text: str | None = None
    error: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    valid: bool = False
    accuracy: float | None = None


@dataclass(frozen=True)
class Measurement:
    start: float
    seconds: float
    valid_per_second: float
    tokens_per_second: float
    valid_share: float
    accuracy: float | None
    replies: list[Sample]


_Round = tuple[float, float, list[Sample]]  # start time, duration in seconds, samples


def measure_workload(
    urls: Mapping[str, str], model: str, workload: Workload, *, clients: int = 1, plain: bool = False
) -> dict[str, Measurement]:
    """Run `workload` on each server in `urls` in rotating order, so that drift in host speed affects all equally.

    A round is one case if `clients` is 1, and otherwise eight cases per client. Scoring is not timed.
    """
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=clients)
    round_size = 1 if clients == 1 else _ROUND_CASES_PER_CLIENT * clients
    rounds: dict[str, list[_Round]] = {name: [] for name in urls}
    with (
        httpx2.Client(timeout=_TIMEOUT_SECONDS, limits=limits, trust_env=False) as client,
        ThreadPoolExecutor(clients) as pool,
    ):
        senders = deque((name, partial(_send_case, client, url, model, plain)) for name, url in urls.items())
        for _, send in senders:
            send(workload.warm_up)
        for offset in range(0, len(workload.cases), round_size):
            for name, send in senders:
                start = time.perf_counter()
                replies = list(pool.map(send, workload.cases[offset : offset + round_size]))
                rounds[name].append((start, time.perf_counter() - start, replies))
            senders.rotate()
    return {name: _aggregate_rounds(workload, server_rounds, plain) for name, server_rounds in rounds.items()}


def _aggregate_rounds(workload: Workload, rounds: list[_Round], plain: bool) -> Measurement:
    start, seconds = rounds[0][0], sum(duration for _, duration, _ in rounds)
    replies = [sample for _, _, samples in rounds for sample in samples]
    replies = [_score_sample(case, sample, plain) for case, sample in zip(workload.cases, replies, strict=True)]
    valid_count = sum(sample.valid for sample in replies)
    accuracies = [sample.accuracy for sample in replies if sample.accuracy is not None]
    return Measurement(
        start=start,
        seconds=seconds,
        valid_per_second=valid_count / seconds,
        tokens_per_second=sum(sample.completion_tokens for sample in replies) / seconds,
        valid_share=valid_count / len(replies),
        accuracy=fmean(accuracies) if accuracies else None,
        replies=replies,
    )


def _send_case(client: httpx2.Client, url: str, model: str, plain: bool, case: Case) -> Sample:
    start = time.perf_counter()
    try:
        response = client.post(f"{url}/v1/chat/completions", json=case.build_request(model, plain=plain))
    except httpx2.TransportError as error:
        return Sample(case.id, time.perf_counter() - start, error=repr(error))
    seconds = time.perf_counter() - start
    if not response.is_success:
        return Sample(case.id, seconds, error=f"{response.status_code} {response.text}")
    body = response.json()
    choice, usage = body["choices"][0], body["usage"]
    return Sample(
        case.id,
        seconds,
        text=choice["message"].get("content"),
        finish_reason=choice["finish_reason"],
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
    )


def _score_sample(case: Case, sample: Sample, plain: bool) -> Sample:
    if plain:
        return replace(sample, valid=sample.text is not None)  # without a schema, any output is valid
    score = score_output(case, sample.text)
    return replace(sample, valid=score.valid, accuracy=score.accuracy)
