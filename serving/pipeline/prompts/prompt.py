"""A structured prompt, whose rendering to chat messages is deferred."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from grammars import Contract
from serving.decoding.values.trees import has_nullable_field
from serving.errors import Attempt
from serving.types.generation import Message

Instructions = tuple[str | Contract, ...]  # concatenated; a contract is rendered as its outline

_SCHEMA_PREFIX = "Reply with JSON that follows this schema:\n"
_NULL_HINT = "\nWrite null for anything that the text does not say. Do not guess."
_FEEDBACK_PREFIX, _FEEDBACK_SUFFIX = "That reply is not valid:\n", "Write it again, corrected."


@dataclass(frozen=True, slots=True)
class Prompt:
    turns: tuple[Message, ...]  # the caller's, after the task's system message and examples
    instructions: Instructions = ()  # the server's; they precede the input, so that the prefix cache covers them
    rejected: tuple[Attempt, ...] = ()
    context: str = ""  # the caller's and the task's instructions, which grounding also searches for values
    merges_system: bool = True  # whether `instructions` are appended to a leading system message

    def render_messages(self) -> tuple[Message, ...]:
        return self._join_messages(
            self.turns, [part if isinstance(part, str) else part.outline for part in self.instructions]
        )

    def render_without_constraints(self, contract: Contract) -> tuple[Message, ...]:
        """Omit the value constraints from each outline, and from `contract`'s schema if the caller pasted it."""
        turns, outline = self.turns, contract.outline_without_constraints
        if outline != contract.outline:
            turns = tuple(Message(turn.role, contract.replace_pasted_schema(turn.content, outline)) for turn in turns)
        parts = [part if isinstance(part, str) else part.outline_without_constraints for part in self.instructions]
        return self._join_messages(turns, parts)

    def _join_messages(self, turns: Sequence[Message], instruction_parts: Sequence[str]) -> tuple[Message, ...]:
        if instructions := "".join(instruction_parts):
            if self.merges_system and turns and turns[0].role == "system":
                instructions, turns = f"{turns[0].content}\n\n{instructions}", turns[1:]
            turns = (Message("system", instructions), *turns)
        return (*turns, *(message for attempt in self.rejected for message in _render_feedback(attempt)))


def _render_feedback(attempt: Attempt) -> tuple[Message, Message]:
    problems = "".join(f"- {problem}\n" for problem in attempt.problems)
    return Message("assistant", attempt.text), Message("user", f"{_FEEDBACK_PREFIX}{problems}{_FEEDBACK_SUFFIX}")


def build_schema_instructions(contract: Contract | None, messages: Iterable[Message]) -> Instructions:
    """Return the schema instructions unless `messages` contain the schema. A grammar omits field descriptions."""
    if contract is None or contract.schema is None or any(contract.is_schema_in(each.content) for each in messages):
        return ()
    return _SCHEMA_PREFIX, contract, contract.get_or_compute(_get_null_hint)


def _get_null_hint(contract: Contract) -> str:
    return _NULL_HINT if has_nullable_field(contract.schema) else ""


def parse_stored_prompt(messages: Sequence[Message], contract: Contract | None) -> Prompt:
    """Return a prompt that renders as `messages`. Only for the journal, whose entries store rendered prompts."""
    turns, rejected = list(messages), list[Attempt]()
    while len(turns) > 2:
        problems = turns[-1].content.removeprefix(f"{_FEEDBACK_PREFIX}- ").removesuffix(f"\n{_FEEDBACK_SUFFIX}")
        attempt = Attempt(turns[-2].content, tuple(problems.split("\n- ")), "", "")
        if _render_feedback(attempt) != tuple(turns[-2:]):
            break
        turns, rejected = turns[:-2], [attempt, *rejected]
    system = turns[0].content if turns and turns[0].role == "system" else ""
    if contract is None or (start := system.find(_SCHEMA_PREFIX if _SCHEMA_PREFIX in system else contract.outline)) < 0:
        return Prompt(tuple(turns), (), tuple(rejected), contract.replace_pasted_schema(system, "") if contract else "")
    caller_text, separator, _ = system[:start].rpartition("\n\n")
    before, outline, after = system[len(caller_text + separator) :].partition(contract.outline)
    turns[:1] = [Message("system", caller_text)] if separator else []
    instructions = before, contract if outline else "", after
    return Prompt(tuple(turns), instructions, tuple(rejected), caller_text, merges_system=bool(separator))


def get_user_text(messages: Iterable[Message]) -> str:
    return "\n".join([message.content for message in messages if message.role == "user"])
