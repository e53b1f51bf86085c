"""Tool call validation. Clients execute calls without review, so a lossy argument fails the attempt."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from grammars.errors import format_pointer
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.numbers import parse_number
from serving.decoding.values.trees import iter_leaves
from serving.pipeline.request import Request
from serving.types.generation import Intervention

_ADVICE = 'use a value that the conversation gives (on_conflict "force" returns such a call, marked)'


class ToolCallValidator:
    """Validates tool calls, tracking lossy arguments across attempts so that a retry cannot mask one."""

    def __init__(self, request: Request) -> None:
        self._mode = None if request.settings.on_conflict == "force" else request.tool_mode
        self._lost_arguments: list[tuple[str, str]] = []  # the function, and the pointer of an input value within it
        self._has_failed = False

    def limit_stream_length(self, partial_reply: bytearray) -> int:
        """Return the maximum byte length to stream: a client may execute a call once its arguments are complete."""
        if self._mode == "arguments":
            return len(partial_reply.rstrip()) - 1
        return 0 if self._mode == "calls" and not re.match(rb'\s*\{\s*"answer"', partial_reply) else len(partial_reply)

    def find_problems(
        self, data: Any, interventions: Sequence[Intervention], clamped_pointers: Sequence[str], index: InputIndex
    ) -> tuple[str, ...]:
        calls, problems = list(self._iter_calls(data)), []
        for intervention in interventions if calls else ():
            pointer, is_ungrounded = intervention.pointer, intervention.kind == "ungrounded"
            if intervention.lossy or (is_ungrounded and (self._has_failed or pointer in clamped_pointers)):
                problems.append(f"tool call argument {intervention}: {_ADVICE}")
                original = intervention.wanted or ""
                if intervention.kind != "shortened" and any(
                    map(index.contains_value, (original, *parse_number(original)))
                ):
                    self._lost_arguments += [
                        (name, pointer.removeprefix(prefix)) for name, prefix, _ in calls if pointer.startswith(prefix)
                    ]
        for name, prefix, arguments in () if problems else calls:
            values = {format_pointer(path): value for path, value in iter_leaves(arguments)}
            problems += [
                f"tool call argument {prefix}{pointer} replaces or omits a value that the schema forbids: {_ADVICE}"
                for function, pointer in dict.fromkeys(self._lost_arguments)
                if function == name and not index.contains_value(values.get(pointer))
            ]
        self._has_failed |= bool(problems)
        return tuple(problems)

    def _iter_calls(self, data: Any) -> Iterator[tuple[str, str, Any]]:
        """Yield each call's function, the pointer of its arguments, and the arguments."""
        if self._mode == "arguments":
            yield "", "", data
        elif self._mode == "calls":
            for position, call in enumerate(data.get("calls", ())):
                yield call["name"], f"/calls/{position}/arguments", call["arguments"]
