"""Collect a backend's events for assertions."""

from dataclasses import dataclass

from serving.types.generation import Delta, FinishEvent


@dataclass
class GenerationOutput:
    deltas: list[Delta]
    finish_event: FinishEvent

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas)

    @property
    def reasoning(self):
        return "".join(delta.reasoning for delta in self.deltas)

    @property
    def tokens(self):
        return [token for delta in self.deltas for token in delta.tokens]

    @property
    def interventions(self):
        return [(item.kind, item.pointer) for delta in self.deltas for item in delta.interventions]


async def collect_events(events):
    *deltas, finish_event = [event async for event in events]
    assert isinstance(finish_event, FinishEvent)
    assert all(isinstance(delta, Delta) for delta in deltas)
    return GenerationOutput(deltas, finish_event)
