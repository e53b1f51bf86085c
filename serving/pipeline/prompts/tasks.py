"""The tasks of `models.yaml`, loaded and validated once."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from grammars import Contract, Violation, lossless_json
from serving.config import Config, Example, TaskConfig
from serving.config.schemas import load_schema
from serving.errors import ConfigError, InvalidRequest, NotFound, ServingError
from serving.pipeline.contracts.schema_cache import compile_eagerly
from serving.pipeline.prompts import prompt
from serving.types.generation import Message
from serving.types.inputs import Input, format_as_text, get_input_text

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")  # a Han or kana character is one
_MAX_TEXT_LENGTH = 4000  # characters; a prefix is representative, and this runs on the event loop


class SimilarityIndex:
    """Nearest-neighbour search over texts, by shared terms weighted by inverse document frequency."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._text_count = len(texts)
        terms = [_extract_terms(text) for text in texts]
        counts = Counter(term for each in terms for term in each)
        weights = {term: math.log(1 + len(texts) / count) ** 2 for term, count in counts.items()}
        self._postings: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for index, each in enumerate(terms):
            norm = math.sqrt(sum(weights[term] for term in each))
            for term in each:
                self._postings[term].append((index, weights[term] / norm))

    def find_nearest(self, text: str, count: int) -> list[int]:
        """Return the indices of the `count` texts most similar to `text`, in ascending similarity."""
        scores = [0.0] * self._text_count
        for term in _extract_terms(text):
            for index, weight in self._postings.get(term, ()):
                scores[index] += weight
        return sorted(range(self._text_count), key=scores.__getitem__, reverse=True)[:count][::-1]


def _extract_terms(text: str) -> list[str]:
    """Return the distinct unigrams and bigrams of `text`."""
    words = _WORD.findall(text[:_MAX_TEXT_LENGTH].casefold())
    return list(dict.fromkeys([*words, *map(" ".join, pairwise(words))]))


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Resolve `input.items` and `input.title` to the user's fields in preference to Python methods."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _format_template_value(value: Any) -> Any:
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise jinja2.UndefinedError(f"the input has no field {value.__name__!r}")
    return format_as_text(value)


_TEMPLATES = _Environment(undefined=jinja2.StrictUndefined, finalize=_format_template_value)


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    config: TaskConfig
    contract: Contract
    examples: tuple[Example, ...]
    _example_turns: tuple[tuple[Message, ...], ...]  # each example's turns
    _index: SimilarityIndex | None
    _template: jinja2.Template

    @classmethod
    def load(cls, name: str, config: TaskConfig, directory: Path) -> Self:
        key = "schema"
        try:
            schema = load_schema(config.schema_, directory) if isinstance(config.schema_, str) else config.schema_
            contract = compile_eagerly(schema, "the schema")
            key = "prompt"
            template = _compile_template(config.prompt)
            key = "examples"
            located_examples, example_turns = _load_examples(config, contract, directory), []
            for location, example in located_examples:
                key = f"examples{location}"
                example_turns.append(_render_example(example, contract, template))
        except (ServingError, Violation, jinja2.TemplateError) as error:
            raise ConfigError(f"tasks.{name}.{key}: {error}") from error
        examples = tuple(example for _, example in located_examples)
        input_texts = (extract_input_text(example.input_or_messages) for example in examples)
        index = SimilarityIndex(list(input_texts)) if config.nearest else None
        return cls(name, config, contract, examples, tuple(example_turns), index, template)

    def select_examples(self, input_text: str) -> list[Message]:
        """Return the turns of all examples, or of the `config.nearest` most similar to `input_text`."""
        indices: Sequence[int] = range(len(self._example_turns))
        if self._index and self.config.nearest:
            indices = self._index.find_nearest(input_text, self.config.nearest)
        return [turn for index in indices for turn in self._example_turns[index]]

    @property
    def instruction_text(self) -> str:
        """The system text and the template's literal text."""
        return f"{self.config.system}\n{re.sub(r'(?s){[{%].*?[}%]}', '', self.config.prompt)}".strip()

    def render_input(self, input: Input) -> Message:
        return _render_template(self._template, input)


def extract_input_text(question: Input | Sequence[Message]) -> str:
    """Return the source text from which values are extracted."""
    return get_input_text(question) if isinstance(question, str | dict) else prompt.get_user_text(question)


def _load_examples(config: TaskConfig, contract: Contract, directory: Path) -> list[tuple[str, Example]]:
    """Return `(location, example)` pairs; the location is for error messages. Unlabelled cases are skipped."""
    if not isinstance(config.examples, str):
        return [(f".{index}", example) for index, example in enumerate(config.examples)]
    from serving.files.cases import read_cases

    cases = read_cases(directory / Path(config.examples).expanduser(), contract.schema)
    return [(f", case {case.id}", case.to_example()) for case in cases if case.is_labelled]


def _render_example(example: Example, contract: Contract, template: jinja2.Template) -> tuple[Message, ...]:
    output, question = lossless_json.dumps(example.output), example.input_or_messages
    contract.validate(output)
    messages = [_render_template(template, question)] if isinstance(question, str | dict) else question
    return *(message for message in messages if message.role != "system"), Message("assistant", output)


def _compile_template(source: str) -> jinja2.Template:
    """Compile `source`. It must use `input`, or outputs would be valid but unrelated to the input."""
    if (names := meta.find_undeclared_variables(_TEMPLATES.parse(source))) != {"input"}:
        raise ConfigError(f"`prompt` must have exactly one variable, `input` or `input.field`, got {sorted(names)}")
    return _TEMPLATES.from_string(source)


def _render_template(template: jinja2.Template, input: Input) -> Message:
    try:
        return Message("user", template.render(input=input))
    except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
        raise InvalidRequest(f"`input` does not match the task's prompt template: {error}", param="input") from error


class TaskRegistry(Mapping[str, Task]):
    def __init__(self, config: Config) -> None:
        self._tasks = {name: Task.load(name, task, config.directory) for name, task in config.tasks.items()}

    def get_task(self, name: str) -> Task:
        if name not in self._tasks:
            hint = f"use one of {', '.join(self)}" if self else "models.yaml has none"
            raise NotFound(f"no task is named {name!r}: {hint}", param="task")
        return self._tasks[name]

    def __getitem__(self, name: str) -> Task:
        return self._tasks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)
