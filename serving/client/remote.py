"""The asynchronous HTTP client."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import asdict
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from pydantic import ValidationError

from grammars import SchemaError, lossless_json
from grammars.python_types import PythonType
from serving.client.session import DEFAULT_URL, Session
from serving.client.transport import Transport, encode_json
from serving.config import Settings
from serving.config.loader import format_validation_errors
from serving.errors import Attempt, BackendUnavailable, ServingError, UnsupportedSchema
from serving.pipeline.retries import AttemptFailure, retry_until_valid
from serving.types.error_codes import parse_error_body
from serving.types.inputs import Input
from serving.types.reply import Partial, Reply

_MAX_BATCH_INPUTS, _MAX_BATCH_BYTES = 256, 4 * 2**20  # per request; well within a server's default limits


class AsyncClient(Session):
    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        instances: bool = True,
    ) -> None:
        """`api_key` defaults to the first key in STRICTSERVE_API_KEY. Without `timeout`, the server's deadline applies.

        If `instances` is false, a type's validators still run on each value, but the value is returned as plain JSON.
        """
        self._instances = instances
        self._transport = Transport(url, api_key, timeout)

    async def resolve_model_name(self, model: str | None) -> str:
        """Return the server's canonical name for `model`, or its default model if `model` is None."""
        if model is None:
            return str((await self._transport.request_json("/v1/models"))["data"][0]["id"])
        return str((await self._transport.request_json(f"/v1/models/{quote(model, safe='')}"))["id"])

    async def get_task_schemas(self) -> dict[str, Any]:
        """Return the JSON Schema of each of the server's tasks, by task name."""
        return {task["id"]: task["schema"] for task in (await self._transport.request_json("/v1/tasks"))["data"]}

    def _generate_updates(
        self, schema: object, input: Input, settings: Settings, *, stream: bool, history: Sequence[AttemptFailure] = ()
    ) -> AsyncGenerator[Partial | Reply[Any], None]:
        """Generate with client-side retries, since a Python type's validators can run only in this process."""
        adapter = _SchemaAdapter(schema, self._instances)
        body = adapter.fields | settings.model_dump(exclude_unset=True) | {"input": input, "stream": stream}

        async def run_attempt(
            _: int, failures: Sequence[AttemptFailure]
        ) -> AsyncGenerator[Partial | Reply[Any] | AttemptFailure, None]:
            rejected = [asdict(failure.attempt) for failure in failures]
            async with aclosing(self._post_generate(body | {"rejected": rejected})) as updates:
                async for update in updates:
                    yield update if isinstance(update, Partial) else adapter.validate_reply(update, len(failures))

        return retry_until_valid(run_attempt, 1 + settings.retries, history)

    async def _generate_batch(
        self, schema: object, inputs: Sequence[Input], settings: Settings
    ) -> list[Reply[Any] | ServingError]:
        adapter = _SchemaAdapter(schema, self._instances)
        body = adapter.fields | settings.model_dump(exclude_unset=True)

        async def validate_or_retry(input: Input, entry: dict[str, Any]) -> Reply[Any] | ServingError:
            if "error" in entry:
                return parse_error_body(entry["error"])
            outcome = adapter.validate_reply(Reply(**entry), 0)
            if not isinstance(outcome, AttemptFailure):
                return outcome
            try:
                updates = self._generate_updates(schema, input, settings, stream=False, history=[outcome])
                [reply] = [update async for update in updates]
            except ServingError as error:
                return error
            assert isinstance(reply, Reply)
            return reply

        outcomes: list[Reply[Any] | ServingError] = []
        for batch in _split_batch(inputs):
            try:
                response = await self._transport.request_json("/v1/generate/batch", body | {"inputs": batch})
                entries = response["results"]
            except ServingError as error:
                if not outcomes:
                    raise
                outcomes += [error] * len(batch)  # keep the replies of the earlier batches
            else:
                outcomes += [await validate_or_retry(input, entry) for input, entry in zip(batch, entries, strict=True)]
        return outcomes

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _post_generate(self, body: dict[str, Any]) -> AsyncGenerator[Partial | Reply[Any], None]:
        if not body["stream"]:
            yield Reply(**await self._transport.request_json("/v1/generate", body))
            return
        async with aclosing(self._transport.stream_events("/v1/generate", body)) as events:
            async for name, data in events:
                if name == "error":
                    raise parse_error_body(data["error"])
                if name == "partial":
                    yield Partial(**data)
                if name == "result":
                    yield Reply(**data)
                    return
        raise BackendUnavailable("the server closed the stream without a `result` event")


def _split_batch(inputs: Sequence[Input]) -> Iterator[list[Input]]:
    batch: list[Input] = []
    remaining_bytes = _MAX_BATCH_BYTES
    for input in inputs:
        size = len(encode_json(input))
        if batch and (size > remaining_bytes or len(batch) == _MAX_BATCH_INPUTS):
            yield batch
            batch, remaining_bytes = [], _MAX_BATCH_BYTES
        batch.append(input)
        remaining_bytes -= size
    if batch:
        yield batch


class _SchemaAdapter:
    """Converts a call's `schema` to request fields, and validates the returned value against its Python type."""

    def __init__(self, schema: Any, instances: bool) -> None:
        self._instances = instances
        self._type: PythonType | None = None
        if isinstance(schema, str):
            self.fields: dict[str, Any] = {"task": schema}
        elif isinstance(schema, dict | bool):
            self.fields = {"schema": schema}
        else:
            self._type = _get_python_type(schema)
            self.fields = {"schema": self._type.schema}

    def validate_reply(self, reply: Reply[Any], earlier_attempts: int) -> Reply[Any] | AttemptFailure:
        if self._type is None:
            return reply
        text = lossless_json.dumps(reply.data)
        try:
            value = self._type.parse_instance(text)
        except ValidationError as error:
            message = format_validation_errors(error.errors())
            return AttemptFailure(Attempt(text, (message,), reply.model, reply.backend))
        data = value if self._instances else reply.data
        return reply.model_copy(update={"data": data, "attempts": earlier_attempts + reply.attempts})


@lru_cache(256)
def _get_python_type(cls: Any) -> PythonType:
    """Wrap `cls`, with the same schema as `grammars.compile(cls)`. The server compiles the grammar."""
    try:
        return PythonType(cls)
    except SchemaError as error:
        raise UnsupportedSchema(str(error), param="schema") from error
