"""Runs evaluation cases on one model with each decoding method."""

import time
from collections import Counter
from collections.abc import AsyncGenerator, Hashable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from grammars import Violation, lossless_json
from serving.config import Settings
from serving.decoding.values.trees import get_comparison_key
from serving.errors import InvalidRequest, OutputLimit, ServingError, ValidationFailed, ValueConflict
from serving.files.cases import Case
from serving.offline.batch.retry import OutageRetrier
from serving.offline.evaluation.methods import Method, RelaxedRouter
from serving.offline.evaluation.report import Trial
from serving.pipeline.contracts.schema_cache import compile_eagerly
from serving.pipeline.jobs.job import Job
from serving.pipeline.jobs.replies import build_reply
from serving.pipeline.ordering import map_ordered
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.prompts.tasks import extract_input_text
from serving.pipeline.request import RequestContext, RequestRecord, Result
from serving.types.error_codes import get_status_and_code
from serving.types.question import Question

_OMISSION_KEYWORDS = ("required", "dependentRequired", "minProperties", "minItems")


class Evaluation:
    def __init__(
        self, pipeline: Pipeline, job: Job | None, settings: Settings, cases: Sequence[Case], name: str | None
    ) -> None:
        """`job` applies to cases without their own schema. Schemas are compiled here, before the model loads."""
        self._pipeline, self._router = pipeline, pipeline.router
        self._cases = [(case, _resolve_job(case, job, pipeline, settings)) for case in cases]
        self._model = pipeline.config.resolve_model_name((job.settings if job else settings).model)
        self.name = name or self._model  # as given on the command line, since two paths may share a basename

    def find_invalid_labels(self) -> Iterator[str]:
        """Yield a message per label that violates its schema ("5" for a number), which would count as a model error."""
        for case, job in self._cases:
            try:
                if case.is_labelled:
                    job.contract.validate(lossless_json.dumps(case.expected))
            except Violation as violation:
                # Labels may omit fields.
                if problems := [problem for problem in violation.problems if problem.keyword not in _OMISSION_KEYWORDS]:
                    yield f"the label of case {case.id} does not match its schema: {problems[0]}"

    def find_leaked_cases(self) -> list[Case]:
        """Return the cases whose input is also a few-shot example of their task."""
        tasks = {job.task.name: job.task for _, job in self._cases if job.task}
        example_keys = {name: {get_input_key(example) for example in task.examples} for name, task in tasks.items()}
        return [case for case, job in self._cases if job.task and get_input_key(case) in example_keys[job.task.name]]

    async def load_model(self) -> None:
        """Load the model, so that load time is excluded from the first case's latency."""
        await self._router.start([self._model])

    async def aclose(self) -> None:
        await self._pipeline.aclose()

    def __len__(self) -> int:
        return len(self._cases)

    async def run_trials(self, method: Method, max_concurrency: int) -> AsyncGenerator[Trial, None]:
        retries, seconds = Counter[str](), dict[str, float]()  # by request ID, since each chunk has a record

        def count_retries(record: RequestRecord) -> None:
            retries[record.request.caller.request_id] += max(len(record.attempts) - 1, 0)

        async def run_timed(entry: tuple[Case, Job]) -> Result:
            case, job = entry
            started = time.perf_counter()
            try:
                return await job.run(case.input_or_messages)
            finally:
                seconds[job.caller.request_id] = time.perf_counter() - started

        retrier = OutageRetrier(run_timed)

        async def run_trial(entry: tuple[Case, Job]) -> Trial:
            case, job = entry[0], _configure_job(method, entry[1])
            try:
                await job.build_request(case.input_or_messages)
            except InvalidRequest as error:
                raise InvalidRequest(f"case {case.id}: {error}") from error
            outcome, id = await retrier.run_with_retries((case, job)), job.caller.request_id
            trial = Trial(case, None, None, retries.pop(id, 0), seconds.pop(id), job.contract.schema)
            return _record_outcome(outcome, trial)

        self._pipeline.router = RelaxedRouter(self._router, method)
        self._pipeline.recorders.append(count_retries)
        try:
            async with aclosing(map_ordered(run_trial, self._cases, max_concurrency)) as trials:
                async for _, trial in trials:
                    yield trial
        finally:
            self._pipeline.router = self._router
            self._pipeline.recorders.remove(count_retries)


def get_input_key(question: Question) -> Hashable:
    """Return a key that is equal for inputs with the same normalized text."""
    return get_comparison_key(extract_input_text(question.input_or_messages))


def _configure_job(method: Method, job: Job) -> Job:
    """Configure `job` for `method`. A separate tenant keeps methods from sharing prefix caches and draft state."""
    job = replace(job, caller=RequestContext(tenant=method.name))
    if method.repairs_output:
        return job
    task = job.task and replace(job.task, config=job.task.config.model_copy(update={"fallback": None}))
    return replace(job, settings=Settings(retries=0).with_defaults(job.settings), task=task)


def _resolve_job(case: Case, job: Job | None, pipeline: Pipeline, settings: Settings) -> Job:
    if case.schema_ is None or (job and case.schema_ == job.contract.schema):
        if job is None:
            raise InvalidRequest(f"case {case.id} has no `schema` field: pass --schema or --task")
        return job
    return Job(pipeline, compile_eagerly(case.schema_, f"case {case.id}"), job.settings if job else settings)


def _record_outcome(outcome: Result | ServingError, trial: Trial) -> Trial:
    if isinstance(outcome, Result):
        reply = build_reply(outcome, "")
        return replace(trial, value=reply.data, confidence=reply.confidence, lossy=bool(reply.losses))
    text = outcome.text if isinstance(outcome, OutputLimit | ValidationFailed | ValueConflict) else None
    return replace(trial, value=text, error=f"{get_status_and_code(outcome)[1]}: {outcome}")
