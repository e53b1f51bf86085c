"""Runs a request's attempts, and records the outcome."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from serving.config import Config
from serving.decoding.grounding.lexicon import load_lexicon
from serving.errors import Cancelled, ServingError
from serving.observability.journal import Journal
from serving.pipeline import journaling, null_detection
from serving.pipeline.attempt import PendingAttempt
from serving.pipeline.contracts.schema_cache import SchemaCache
from serving.pipeline.prompts.tasks import TaskRegistry
from serving.pipeline.request import Event, Recorder, Request, RequestRecord, Result, Retry
from serving.pipeline.results import build_result
from serving.pipeline.retries import AttemptFailure, retry_until_valid
from serving.pipeline.stops import apply_stop_strings
from serving.pipeline.tool_calls import ToolCallValidator
from serving.router import Router
from serving.types.generation import BackendRequest, Delta, FinishEvent, Intervention, Message, SamplingParams

logger = logging.getLogger(__name__)

_RETRY_TEMPERATURES = 0.7, 1.2  # after one repetition loop, and after several
_RETRY_MIN_P = 0.1  # keeps high-probability tokens, such as copied digits, deterministic


class Pipeline:
    def __init__(self, config: Config, router: Router | None = None, contracts: SchemaCache | None = None) -> None:
        """The default `contracts` cache compiles schemas without a sandbox. A server passes a sandboxed cache."""
        self.config = config
        self.tasks = TaskRegistry(config)
        self.contracts = contracts or SchemaCache(config.limits.schema_bytes)
        self.router = router or Router.from_config(config)
        self.recorders: list[Recorder] = []
        self.journal: Journal | None = None
        if config.journal:
            self.journal = Journal(config.journal.resolve_path(config.directory), config.journal.max_bytes)
            self.recorders.append(partial(journaling.write_record, self.journal, self.tasks))

    async def start(self, model: str | None = None) -> None:
        """Load `model`, or the default model. Other models load on first use."""
        name = self.config.resolve_model_name(model)
        await asyncio.gather(self.router.start([name]), asyncio.to_thread(load_lexicon))

    async def aclose(self) -> None:
        try:
            await self.router.aclose()
        finally:
            self.contracts.close()
            if self.journal:
                self.journal.close()  # not on a thread: none can start once the interpreter is exiting

    async def run(self, request: Request) -> Result:
        async for event in self.stream(request):
            last = event
        assert isinstance(last, Result)
        return last

    async def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        """Yield deltas if `request.stream` is set, and then the result. Closing the generator cancels the request."""
        record, start_time = RequestRecord(request, model=""), time.perf_counter()
        try:
            async with aclosing(self._run_attempts(request, record)) as events:
                async for event in events:
                    if isinstance(event, Result):
                        record.result = event
                    elif record.first_output_seconds is None:
                        record.first_output_seconds = time.perf_counter() - start_time
                    yield event
        except Exception as error:
            record.error = error if isinstance(error, ServingError) else ServingError("internal error")
            raise
        finally:
            if record.result is None and record.error is None:
                record.error = Cancelled("the client disconnected")
            record.seconds = time.perf_counter() - start_time
            self._notify_recorders(record)

    async def _run_attempts(self, request: Request, record: RequestRecord) -> AsyncGenerator[Event, None]:
        models = [self.config.resolve_model_name(request.settings.model)] * (1 + request.settings.retries)
        if request.fallback:
            models.append(request.fallback)
        subject = "" if request.is_chunk else null_detection.get_subject(request.contract)
        if subject and request.input_text.strip():
            record.model, tenant, text = models[0], request.caller.tenant, null_detection.get_classifier_input(request)
            classifier = null_detection.RELEVANCE_CLASSIFIER
            decision = await classifier.classify_text(self.router, record.model, tenant, subject, text)
            record.usage = decision.finish_event.usage
            if not decision.is_positive:
                pending = null_detection.build_null_attempt(record, decision)
                if delta := pending.get_unstreamed_delta():
                    yield delta
                yield build_result(pending, record)
                return
        if request.contract and request.contract.verbatim:
            request = replace(request, contract=await self.contracts.bind_input(request.contract, request.input_text))
        run_attempt = partial(self._run_attempt, request, record, models, ToolCallValidator(request))
        async with aclosing(retry_until_valid(run_attempt, len(models))) as events:
            async for event in events:
                yield event

    async def _run_attempt(
        self,
        request: Request,
        record: RequestRecord,
        models: Sequence[str],
        tool_validator: ToolCallValidator,
        attempt_index: int,
        failures: Sequence[AttemptFailure],
    ) -> AsyncGenerator[Event | AttemptFailure, None]:
        # A repetition loop is not fed back, since the model would continue it.
        failed_attempts = [failure.attempt for failure in failures if not failure.is_repetition_loop]
        # A retry extends the last prompt, which is still cached. The fallback gets only the latest failure.
        feedback = failed_attempts if attempt_index <= request.settings.retries else failed_attempts[-1:]
        messages = replace(request.prompt, rejected=(*request.prompt.rejected, *feedback)).render_messages()
        is_last = attempt_index == len(models) - 1
        pending = PendingAttempt(request, tool_validator, is_last=is_last)
        record.model, previous_usage = models[attempt_index], record.usage
        loop_count = len(failures) - len(failed_attempts)
        async with aclosing(self._generate_events(record.model, request, messages, loop_count)) as events:
            async for event in events:
                record.usage = previous_usage + event.usage
                if delta := pending.stream.add_event(event):
                    yield delta
        rejected = [attempt.text for attempt in (*request.prompt.rejected, *failed_attempts)]
        attempt = pending.validate_output(record.model, rejected)
        if not attempt.problems and (candidates := pending.find_possible_conflicts()):
            interventions = await self._regenerate_without_constraints(request, record)
            attempt = replace(attempt, problems=pending.resolve_conflicts(candidates, interventions))
        if not attempt.problems:
            attempt = replace(attempt, problems=pending.check_tool_calls())
        record.attempts.append(attempt)
        if not attempt.problems:
            if delta := pending.get_unstreamed_delta():
                yield delta
            yield build_result(pending, record)
            return
        is_final = pending.is_final or (pending.stream.has_streamed and not request.revisable)
        if pending.stream.has_streamed and not (is_final or is_last):
            yield Retry(attempt.problems)
        yield AttemptFailure(attempt, pending.get_error(), is_final, pending.is_repetition_loop)

    async def _regenerate_without_constraints(self, request: Request, record: RequestRecord) -> list[Intervention]:
        """Generate with no value constraints in the prompt, and return the guard's interventions."""
        settings = request.settings.model_copy(update={"on_conflict": "force"})
        assert request.contract
        messages = request.prompt.render_without_constraints(request.contract)
        request = replace(request, settings=settings, stream=False)
        previous_usage, interventions = record.usage, list[Intervention]()
        async with aclosing(self._generate_events(record.model, request, messages, 0)) as events:
            async for event in events:
                record.usage = previous_usage + event.usage
                interventions += event.interventions if isinstance(event, Delta) else ()
        return interventions

    def _generate_events(
        self, model: str, request: Request, messages: tuple[Message, ...], loop_count: int
    ) -> AsyncGenerator[Delta | FinishEvent, None]:
        settings = request.settings
        backend_request = BackendRequest(
            messages=messages,
            contract=request.contract,
            sampling=_get_retry_sampling(settings.sampling, loop_count),
            max_tokens=settings.max_tokens,
            on_limit=settings.on_limit,
            on_conflict=settings.on_conflict,
            input_text=request.input_text,
            context=request.prompt.context,
            locale=settings.locale,
            logprobs=0 if request.logprobs is None and settings.needs_confidence else request.logprobs,
            reasoning_tokens=settings.reasoning_tokens,
            stream=request.stream or bool(request.stop),  # stop strings are matched incrementally
            tenant=request.caller.tenant,
        )
        events = self.router.generate(model, backend_request)
        return apply_stop_strings(events, request.stop) if request.stop else events

    def _notify_recorders(self, record: RequestRecord) -> None:
        for recorder in self.recorders:
            try:
                recorder(record)
            except Exception:  # a recorder's failure, such as a full disk, must not fail the request
                logger.exception("a recorder failed on request %s", record.request.caller.request_id)


def _get_retry_sampling(sampling: SamplingParams, loop_count: int) -> SamplingParams:
    """Return `sampling` adjusted for a retry after repetition loops. Penalties would suppress valid repetition too."""
    if not loop_count:
        return sampling
    seed, temperature = (sampling.seed or 0) + loop_count, _RETRY_TEMPERATURES[loop_count > 1]
    if sampling.temperature < temperature:
        return replace(sampling, seed=seed, temperature=temperature, min_p=_RETRY_MIN_P)
    return sampling if sampling.seed is None else replace(sampling, seed=seed)
