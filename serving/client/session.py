"""The base class and options shared by the remote and in-process clients."""

import asyncio
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

from pydantic import ValidationError

from serving.config import Settings
from serving.config.loader import format_validation_errors
from serving.errors import InvalidRequest, ServingError
from serving.files.documents import Document, read_document
from serving.types.inputs import Input, to_json_value
from serving.types.reply import LossWarning, Partial, Reply

DEFAULT_URL = "http://127.0.0.1:8000"

T = TypeVar("T")
InputOrPath = Input | os.PathLike[str]  # a path is a document to read; a string is always the text itself

# Python shows a repeated warning once by default, but each of these concerns a different value. User filters win.
warnings.simplefilter("always", LossWarning, append=True)


class GenerateOptions(TypedDict, total=False):
    model: str
    max_tokens: int
    on_limit: Literal["error", "close"]
    on_conflict: Literal["error", "force"]
    locale: str
    retries: int
    reasoning_tokens: int
    confidence: bool
    min_confidence: float
    split: bool
    part_size: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    seed: int


class Session(ABC):
    """Client base class. Each call's `schema` is a Pydantic model or other type, a JSON Schema or a task name."""

    @overload
    async def generate(self, schema: type[T], input: InputOrPath, **options: Unpack[GenerateOptions]) -> T: ...
    @overload
    async def generate(self, schema: object, input: InputOrPath, **options: Unpack[GenerateOptions]) -> Any: ...
    async def generate(self, schema: object, input: InputOrPath, **options: Unpack[GenerateOptions]) -> Any:
        """Return a value that matches `schema`, or raise `ServingError`. A lossy intervention emits `LossWarning`."""
        return unwrap_reply(await self.reply(schema, input, **options))

    async def reply(self, schema: object, input: InputOrPath, **options: Unpack[GenerateOptions]) -> Reply[Any]:
        """Return the value as `data`, with its usage, interventions, confidence and spans."""
        updates = self._load_and_generate(schema, input, _parse_options(options), stream=False)
        [reply] = [update async for update in updates]
        assert isinstance(reply, Reply)
        return reply

    def stream(
        self, schema: object, input: InputOrPath, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[Partial | Reply[Any], None]:
        """Yield partial values, then the `Reply`. Closing the generator early cancels the request."""
        return self._load_and_generate(schema, input, _parse_options(options), stream=True)

    async def batch(
        self, schema: object, inputs: Sequence[InputOrPath], **options: Unpack[GenerateOptions]
    ) -> list[Reply[Any] | ServingError]:
        """Return a `Reply` or an error for each of `inputs`, in order."""
        if isinstance(inputs, str | os.PathLike):
            raise InvalidRequest(f"`inputs` must be a list, got {type(inputs).__name__}", param="inputs")
        settings = _parse_options(options)
        if any(isinstance(input, os.PathLike) for input in inputs):
            settings = settings.with_file_defaults()
        loaded: list[Input | Document | ServingError] = []
        for input in inputs:
            try:
                loaded.append(await _load_input(input))
            except InvalidRequest as error:
                loaded.append(error)
        valid_inputs = [_unwrap_document(item) for item in loaded if not isinstance(item, ServingError)]
        outcomes = iter(await self._generate_batch(_normalize_json(schema, "schema"), valid_inputs, settings))
        return [item if isinstance(item, ServingError) else _add_page_metadata(next(outcomes), item) for item in loaded]

    async def _load_and_generate(
        self, schema: object, input: InputOrPath, settings: Settings, *, stream: bool
    ) -> AsyncGenerator[Partial | Reply[Any], None]:
        loaded = await _load_input(input)
        settings = settings.with_file_defaults() if isinstance(loaded, Document) else settings
        schema = _normalize_json(schema, "schema")
        async with aclosing(self._generate_updates(schema, _unwrap_document(loaded), settings, stream=stream)) as items:
            async for update in items:
                yield _add_page_metadata(update, loaded)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @abstractmethod
    def _generate_updates(
        self, schema: object, input: Input, settings: Settings, *, stream: bool
    ) -> AsyncGenerator[Partial | Reply[Any], None]: ...

    @abstractmethod
    async def _generate_batch(
        self, schema: object, inputs: Sequence[Input], settings: Settings
    ) -> list[Reply[Any] | ServingError]: ...

    @abstractmethod
    async def aclose(self) -> None: ...


def unwrap_reply(reply: Reply[T]) -> T:
    """Return `reply.data`, and emit a warning for lossy interventions, which `generate` does not return."""
    if reply.losses:
        warnings.warn(LossWarning(reply), stacklevel=3)
    return reply.data


async def _load_input(input: InputOrPath) -> Input | Document:
    return await asyncio.to_thread(read_document, input) if isinstance(input, os.PathLike) else _normalize_json(input)


def _unwrap_document(loaded: Input | Document) -> Input:
    return loaded.text if isinstance(loaded, Document) else loaded


def _add_page_metadata(outcome: T, loaded: Input | Document) -> T | Reply[Any]:
    return loaded.annotate_reply(outcome) if isinstance(loaded, Document) and isinstance(outcome, Reply) else outcome


def _normalize_json(value: object, param: str = "input") -> Any:
    """Convert a dict `value` to the JSON that a server would receive, so in-process calls behave identically."""
    try:
        return to_json_value(value) if isinstance(value, dict) else value
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"`{param}` is not JSON-serializable: {error}", param=param) from error


def _parse_options(options: GenerateOptions) -> Settings:
    try:
        return Settings(**options)
    except ValidationError as error:
        raise InvalidRequest(format_validation_errors(error.errors())) from error
