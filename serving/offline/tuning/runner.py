"""Evaluates a candidate task configuration on a list of cases, with a deadline."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from statistics import fmean

from serving.config import Settings, TaskConfig
from serving.files.cases import Case
from serving.offline.evaluation.methods import METHODS
from serving.offline.evaluation.report import Trial, compute_leaf_accuracy
from serving.offline.evaluation.run import Evaluation
from serving.pipeline.jobs.job import Job
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.prompts.tasks import Task

_CONCURRENCY = 4


@dataclass(frozen=True, slots=True)
class RunResult:
    """The trials that finished before the deadline: a prefix of the requested cases."""

    trials: list[Trial]
    accuracies: list[float]  # per trial
    first_seconds: float  # latency of the first case, which populates the prefix cache with the examples
    seconds_per_case: float  # mean over the remaining cases

    @property
    def accuracy(self) -> float:
        return fmean(self.accuracies)

    @property
    def valid_rate(self) -> float:
        return fmean(not trial.error for trial in self.trials)

    def estimate_seconds(self, case_count: int) -> float:
        return self.first_seconds + self.seconds_per_case * (case_count - 1)

    def take_first(self, case_count: int) -> "RunResult":
        return replace(self, trials=self.trials[:case_count], accuracies=self.accuracies[:case_count])


class CandidateRunner:
    def __init__(self, pipeline: Pipeline, name: str, *, ordered: bool, on_progress: Callable[[str], None]) -> None:
        self._pipeline, self._name, self._on_progress = pipeline, name, on_progress
        self.ordered = ordered
        self._seen_configs: list[TaskConfig] = []

    async def evaluate_candidate(
        self, step: str, config: TaskConfig, cases: Sequence[Case], deadline: float
    ) -> RunResult | None:
        """Evaluate `config` on `cases` until `deadline` (`time.monotonic`). Return None if no case finished."""
        task = Task.load(self._name, config, self._pipeline.config.directory)
        job = Job(self._pipeline, task.contract, Settings(confidence=True).with_defaults(config), task)
        if config not in self._seen_configs:
            self._seen_configs.append(config)
        method = replace(METHODS["grammar"], name=f"version {self._seen_configs.index(config)}")  # separate cache
        trials: list[Trial] = []
        timestamps = [time.monotonic()]
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                for subset in (cases[:1], cases[1:]):  # run the first case alone to warm the prefix cache
                    evaluation = Evaluation(self._pipeline, job, job.settings, subset, None)
                    async with aclosing(evaluation.run_trials(method, _CONCURRENCY)) as results:
                        async for trial in results:
                            trials.append(trial)
                            timestamps.append(time.monotonic())
                            self._on_progress(step)
        if not trials:
            return None
        first_seconds = timestamps[1] - timestamps[0]
        seconds_per_case = (timestamps[-1] - timestamps[1]) / (len(trials) - 1) if trials[1:] else first_seconds
        accuracies = [compute_leaf_accuracy(trial.score_leaves(ordered=self.ordered)) for trial in trials]
        return RunResult(trials, accuracies, first_seconds, seconds_per_case)
