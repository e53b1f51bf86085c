"""Collects an attempt's deltas, and withholds from a streaming client those that validation may change."""

from dataclasses import replace
from functools import cached_property

from serving.decoding.grounding.checker import GroundingChecker
from serving.decoding.grounding.index import InputIndex
from serving.pipeline.request import Request
from serving.pipeline.tool_calls import ToolCallValidator
from serving.types.generation import Delta, FinishEvent


class OutputStream:
    def __init__(
        self, request: Request, index: InputIndex, tool_validator: ToolCallValidator, *, is_last: bool
    ) -> None:
        """Initialize the stream for one attempt. `is_last` is true if no retry can follow."""
        self._request, self._index, self._tool_validator, self._is_last = request, index, tool_validator, is_last
        self.deltas: list[Delta] = []
        self.finish_event: FinishEvent
        self._streamed_text, self._sent_byte_count = bytearray(), 0
        self._sent_delta_count = 0
        self._is_streaming = None if request.stream else False  # None before the first non-whitespace character

    @cached_property
    def output(self) -> Delta:
        """The raw text and tokens. Read it only after the finish event."""
        return _merge_deltas(self.deltas)

    @property
    def sent(self) -> Delta:
        return _merge_deltas(self.deltas[: self._sent_delta_count])

    @property
    def has_streamed(self) -> bool:
        return self._sent_delta_count > 0

    def add_event(self, event: Delta | FinishEvent) -> Delta | None:
        """Record `event`, and return the delta that may now be sent to the client, if any."""
        if isinstance(event, FinishEvent):
            self.finish_event = event
            return None
        self.deltas.append(event)
        if self._is_streaming is None and event.text.strip():
            self._is_streaming = self._can_stream(event.text.lstrip()[0])
        if self._request.stream:
            self._streamed_text += event.text.encode()
        if self._is_streaming and (released := self._release_deltas()):
            return replace(_merge_deltas(released), reasoning=event.reasoning)
        return Delta(reasoning=event.reasoning) if event.reasoning and self._request.stream else None

    def _release_deltas(self) -> list[Delta]:
        """Return the unsent deltas that precede any value which grounding may correct."""
        text, first = self._streamed_text, self._sent_delta_count
        limit = self._tool_validator.limit_stream_length(text)
        if self._request.is_json:
            try:
                limit = min(limit, self._stream_checker.get_stable_length(text))
            except ValueError:  # a backend with no grammar wrote something other than JSON
                limit = 0
        while self._sent_delta_count < len(self.deltas):
            if (length := self._sent_byte_count + len(self.deltas[self._sent_delta_count].text.encode())) > limit:
                break
            self._sent_delta_count, self._sent_byte_count = self._sent_delta_count + 1, length
        return self.deltas[first : self._sent_delta_count]

    @cached_property
    def _stream_checker(self) -> GroundingChecker:
        return create_checker(self._request, self._index)

    def _can_stream(self, first: str) -> bool:
        """Return False if the output, whose first character is `first`, is likely to be repaired or retried."""
        request = self._request
        if request.is_json and first not in '{["':
            return False
        return request.revisable or self._is_last or request.contract is None or not request.contract.deferred


def create_checker(request: Request, index: InputIndex) -> GroundingChecker:
    assert request.contract
    force, is_tool_call = request.settings.on_conflict == "force", request.tool_mode is not None
    return GroundingChecker(request.contract, index, force=force, is_tool_call=is_tool_call)


def _merge_deltas(deltas: list[Delta]) -> Delta:
    text = "".join([delta.text for delta in deltas])
    return Delta(text, tokens=tuple([token for delta in deltas for token in delta.tokens]))
