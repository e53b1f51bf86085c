"""Renders messages to prompt tokens with the model's chat template."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from serving.decoding.vocabulary import Vocabulary
from serving.engine.reasoning_formats import REASONING_FORMATS, ReasoningFormat, normalize_messages
from serving.errors import ConfigError, InvalidRequest
from serving.types.generation import Message


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    reasoning_format: ReasoningFormat | None = None  # set if reasoning may follow
    is_reasoning_open: bool = False  # the prompt ends inside a reasoning block


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary, *, bos: int = -1, eos: int = -1) -> None:
        extensions = ["jinja2.ext.loopcontrols"]
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals.update(
            bos_token=vocabulary.special_tokens.get(bos, b"").decode(),
            eos_token=vocabulary.special_tokens.get(eos, b"").decode(),
            raise_exception=_raise_template_error,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        try:
            # `generation` tags mark the assistant's turns for training, and print nothing.
            self._template = environment.from_string(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source))
        except TemplateError as error:
            raise ConfigError(f"The model's chat template has invalid Jinja syntax: {error}") from error
        self._vocabulary = vocabulary
        self._reasoning_format = _detect_reasoning_format(source, vocabulary)
        self._has_thinking_switch = "enable_thinking" in source
        # A separator after the first character of a special token's text makes the tokenizer treat it as plain text.
        self._separator = secrets.token_hex(16)
        texts = (piece.decode(errors="replace") for piece in vocabulary.special_tokens.values())
        patterns = (f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in texts if len(text) > 1)
        self._special_pattern = re.compile("|".join(patterns) or "(?!)")
        self._has_system_role = self._supports_system_role()

    def render(self, messages: Sequence[Message], *, think: bool) -> Prompt:
        try:
            text = self._render_text(normalize_messages(messages, has_system_role=self._has_system_role), think=think)
        except TemplateError as error:
            raise InvalidRequest(f"The model's chat template rejected `messages`: {error}", param="messages") from error
        reasoning_format = self._reasoning_format
        if reasoning_format is None or (suffix := reasoning_format.get_answer_suffix(text)) == "":
            return Prompt(self._tokenize(text))
        if think and reasoning_format.is_open(text):
            return Prompt(self._tokenize(text), reasoning_format, is_reasoning_open=True)
        if think and (self._has_thinking_switch or reasoning_format.answer_prefix):
            return Prompt(self._tokenize(text + reasoning_format.opening), reasoning_format, is_reasoning_open=True)
        if suffix or len(self._vocabulary.tokenize_continuation(reasoning_format.start.encode())) > 1:
            return Prompt(self._tokenize(text + (suffix or "")))
        return Prompt(self._tokenize(text), reasoning_format)  # reasoning and other models share such templates

    def _render_text(self, messages: Sequence[Message], *, think: bool) -> str:
        replacement = rf"\g<0>{self._separator}"
        turns = [{"role": m.role, "content": self._special_pattern.sub(replacement, m.content)} for m in messages]
        think = think and self._reasoning_format is not None  # an unknown format would leak into the answer
        return self._template.render(messages=turns, tools=None, add_generation_prompt=True, enable_thinking=think)

    def _supports_system_role(self) -> bool:
        """Return whether the template renders a system message. Gemma 2's raises, and early Phi-3's drops it."""
        try:
            messages = [Message("system", self._separator), Message("user", "Hello.")]
            return self._separator in self._render_text(messages, think=False)
        except TemplateError:
            return False

    def _tokenize(self, text: str) -> list[int]:
        vocabulary = self._vocabulary
        first, *rest = text.encode().split(self._separator.encode())
        tokens = vocabulary.tokenize(first)
        for part in rest:
            tokens += vocabulary.tokenize_continuation(part)
        if vocabulary.bos_token is not None and tokens[:1] != [vocabulary.bos_token]:
            tokens.insert(0, vocabulary.bos_token)
        return tokens


def _detect_reasoning_format(source: str, vocabulary: Vocabulary) -> ReasoningFormat | None:
    """Detect the format from the template `source`, or else from `vocabulary`, since a template may name no tags."""
    special_tokens = set(vocabulary.special_tokens.values())
    in_template = (f for f in REASONING_FORMATS if f.start in source)
    in_vocabulary = (f for f in REASONING_FORMATS if not f.answer_prefix and f.start.encode() in special_tokens)
    return next(in_template, None) or next(in_vocabulary, None)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)
