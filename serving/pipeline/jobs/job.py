"""A schema or a task with its settings, reusable across inputs."""

import re
from bisect import bisect_right
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Self

from grammars import Contract
from serving.config import Settings
from serving.errors import Attempt, ContextLengthExceeded, InvalidRequest, ServingError, ValidationFailed
from serving.pipeline.ordering import map_ordered
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.prompts.tasks import Task, extract_input_text
from serving.pipeline.request import Event, Request, RequestContext, Result, build_request
from serving.types.generation import Message
from serving.types.inputs import Input, format_as_text, is_blank

_BATCH_CONCURRENCY = 32  # fills an engine's slots without filling its queue
_MAX_UNSPLIT_LENGTH = 200_000  # characters; a shorter text is first tried whole
_SPLIT_HINT = "To read a text `input` in parts, set `split: true`, or pass --split."

InputOrMessages = Input | Sequence[Message]


def is_empty(input: InputOrMessages) -> bool:
    return is_blank(input if isinstance(input, str | dict) else [message.content for message in input])


@dataclass(frozen=True, slots=True)
class Job:
    pipeline: Pipeline
    contract: Contract
    settings: Settings
    task: Task | None = None
    caller: RequestContext = field(default_factory=RequestContext)

    @classmethod
    def from_task(cls, pipeline: Pipeline, name: str, settings: Settings, caller: RequestContext) -> Self:
        task = pipeline.tasks.get_task(name)
        return cls(pipeline, task.contract, settings.with_defaults(task.config), task, caller)

    async def build_request(
        self, input: InputOrMessages, *, stream: bool = False, rejected: Sequence[Attempt] = ()
    ) -> Request:
        """Apply the task's template to `input`, unless it is a list of messages."""
        if is_empty(input):  # the model would hallucinate a value
            raise InvalidRequest("the input is empty", param="input" if isinstance(input, str | dict) else "messages")
        task, input_text = self.task, extract_input_text(input)
        if isinstance(input, str | dict):
            turns = [task.render_input(input) if task else Message("user", format_as_text(input))]
        else:
            turns = list(input)
        return build_request(
            turns,
            input_text,
            self.contract,
            task,
            rejected=rejected,
            settings=self.settings,
            stream=stream,
            revisable=True,
            caller=self.caller,
            input=input if isinstance(input, str | dict) else tuple(input),
        )

    async def stream(
        self, input: InputOrMessages, *, stream: bool = False, rejected: Sequence[Attempt] = ()
    ) -> AsyncGenerator[Event, None]:
        """Like `Pipeline.stream`, but split an overlong text into chunks if chunking is enabled."""
        request = await self.build_request(input, stream=stream, rejected=rejected)
        text, settings = request.input_text, self.settings
        max_length = settings.part_size or _MAX_UNSPLIT_LENGTH
        if not (isinstance(input, str) and settings.chunking_enabled and len(text) > max_length):
            try:
                async with aclosing(self.pipeline.stream(request)) as events:
                    async for event in events:
                        yield _add_page_numbers(event, text) if isinstance(event, Result) else event
                return
            except ServingError as error:
                if not request.should_split(error):
                    if isinstance(error, ContextLengthExceeded) and not settings.chunking_enabled:
                        error.args = (f"{str(error).rstrip('.')}. {_SPLIT_HINT}",)
                    raise
        if rejected:  # retrying a chunk cannot fix a failure of the merged value
            raise ValidationFailed(f"no valid value: {'; '.join(rejected[-1].problems)}", attempts=rejected)
        from serving.pipeline.chunking.runner import run_in_chunks

        result = await run_in_chunks(
            self.pipeline,
            replace(request, stream=False),
            lambda schema, chunk: replace(self, contract=schema).build_request(chunk),
        )
        yield _add_page_numbers(result, text)

    async def run(self, input: InputOrMessages, *, rejected: Sequence[Attempt] = ()) -> Result:
        *_, result = [event async for event in self.stream(input, rejected=rejected)]
        assert isinstance(result, Result)
        return result

    async def run_or_error(self, input: Input) -> Result | ServingError:
        try:
            return await self.run(input)
        except ServingError as error:
            return error

    async def run_batch(self, inputs: Sequence[Input]) -> list[Result | ServingError]:
        """Return a result or an error for each of `inputs`, in order."""
        self.pipeline.config.resolve_model_name(self.settings.model)  # one error for the batch, not one for each input
        return [outcome async for _, outcome in map_ordered(self.run_or_error, inputs, _BATCH_CONCURRENCY)]


def _add_page_numbers(result: Result, text: str) -> Result:
    """Set `result.pages` from its spans. A form feed in `text` ends a page."""
    if not result.spans or "\f" not in text:
        return result
    ends = [match.start() for match in re.finditer("\f", text)]
    pages = {pointer: bisect_right(ends, start) + 1 for pointer, (start, _) in result.spans.items()}
    return replace(result, pages=pages)
