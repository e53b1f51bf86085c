"""Converts pipeline events to native replies, for HTTP and in-process callers."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, Literal

from pydantic_core import from_json

from serving.pipeline.request import Event, Result, Retry
from serving.types.generation import Delta
from serving.types.reply import Partial, Reply, TokenCounts

# Each partial value repeats the last. Waiting for the text to grow by this ratio keeps their total size linear.
_MIN_GROWTH_RATIO = 1 / 128


def build_reply(result: Result, request_id: str, format: Literal["json", "yaml", "xml"] = "json") -> Reply[Any]:
    usage, data, text = result.usage, result.data, None
    if format != "json":
        from serving.decoding.values.rendering import render_xml, render_yaml

        text = render_yaml(data) if format == "yaml" else render_xml(data)
    return Reply(
        id=request_id,
        data=data,
        model=result.model,
        backend=result.backend,
        usage=TokenCounts(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            total_tokens=usage.prompt_tokens + usage.completion_tokens,
            cached_tokens=usage.cached_tokens,
            reasoning_tokens=usage.reasoning_tokens,
        ),
        attempts=result.attempts,
        interventions=result.interventions,
        text=text,
        reasoning=result.reasoning or None,
        confidence=result.confidence,
        needs_review=result.needs_review,
        spans=result.spans,
        pages=result.pages,
        disagreements=result.disagreements,
        warnings=result.warnings or None,
    )


async def stream_partials(events: AsyncGenerator[Event, None]) -> AsyncGenerator[Partial | Event, None]:
    """Convert the deltas' text to partial values. Only deltas with reasoning are passed through."""
    text, parsed_length, latest = "", 0, None
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Retry):
                text, parsed_length, latest = "", 0, None
            if not isinstance(event, Delta) or event.reasoning:
                yield event
            if isinstance(event, Delta) and len(text := text + event.text) > parsed_length * (1 + _MIN_GROWTH_RATIO):
                parsed_length, previous = len(text), latest
                with suppress(ValueError):  # such as half an escape
                    latest = Partial(data=from_json(text, allow_partial="trailing-strings", allow_inf_nan=False))
                if latest is not None and latest != previous:
                    yield latest
