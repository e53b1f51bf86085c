"""Backend-independent stop string handling. Stop strings truncate free text, never a structured value."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import accumulate

from serving.types.generation import Delta, FinishEvent


class StopStringMatcher:
    """Passes text up to the first stop string, and buffers text that ends with a prefix of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched_stop: str | None = None
        self._stops = stops
        self._prefixes = tuple({stop[:length] for stop in stops for length in range(1, len(stop))})
        self._buffered = Delta()

    def filter_delta(self, delta: Delta, *, is_last: bool = False) -> Delta:
        """Return the part of the text that can be sent. Reasoning is never buffered."""
        if not self._stops:
            return delta
        released = Delta(self._buffered.text + delta.text, tokens=self._buffered.tokens + delta.tokens)
        self._buffered = Delta()
        if self.matched_stop:
            released = Delta()
        elif matches := [(offset, stop) for stop in self._stops if (offset := released.text.find(stop)) >= 0]:
            length, self.matched_stop = min(matches)
            released = _truncate_delta(released, length)
        elif not is_last and released.text.endswith(self._prefixes):
            released, self._buffered = Delta(), released
        return replace(delta, text=released.text, tokens=released.tokens)


async def apply_stop_strings(
    events: AsyncGenerator[Delta | FinishEvent, None], stops: Sequence[str]
) -> AsyncGenerator[Delta | FinishEvent, None]:
    """Stop generation at any of `stops`. The matched string is retained, so that the consumer can identify it."""
    matcher = StopStringMatcher(stops)
    async with aclosing(events):
        async for event in events:
            yield event
            if isinstance(event, Delta):
                matcher.filter_delta(event)
                if matcher.matched_stop:
                    yield FinishEvent("stop", event.usage, event.backend)
                    return


def _truncate_delta(delta: Delta, length: int) -> Delta:
    text = delta.text[:length]
    size, starts = len(text.encode()), accumulate((len(token.piece) for token in delta.tokens), initial=0)
    kept = tuple(token for token, start in zip(delta.tokens, starts, strict=False) if start < size)
    return replace(delta, text=text, tokens=kept)
