"""Batch executors: an in-process pipeline or a remote server."""

from typing import Any, Protocol

from serving.client.remote import AsyncClient
from serving.config import Settings
from serving.config.llamacpp import LlamaCppConfig
from serving.errors import NotFound
from serving.pipeline.contracts.schema_cache import compile_eagerly
from serving.pipeline.jobs.job import Job
from serving.pipeline.jobs.replies import build_reply
from serving.pipeline.prompts.tasks import Task
from serving.types.inputs import Input
from serving.types.reply import Reply

_DEFAULT_CONCURRENCY = 32  # saturates a CPU engine and leaves most of its queue to other clients
_MODEL_IDENTITY_FIELDS = {"source", "quantization", "model"}  # backend settings that affect the output, not only speed


class BatchExecutor(Protocol):
    async def describe_job(self) -> tuple[Any, dict[str, Any]]:
        """Return the JSON Schema and the other fingerprint components. Their keys are stored in the progress file."""

    async def load_model(self) -> int:
        """Load the model and return the concurrency that saturates the engine."""

    async def run_input(self, input: Input) -> Reply[Any]:
        """Run the job on `input`. The reply's `data` is a JSON value, never a class instance."""

    async def aclose(self) -> None: ...


class LocalExecutor:
    def __init__(self, job: Job) -> None:
        self._job, self._pipeline = job, job.pipeline
        self._name = job.pipeline.config.resolve_model_name(job.settings.model)
        self._model = job.pipeline.config.models[self._name]

    async def describe_job(self) -> tuple[Any, dict[str, Any]]:
        job, model = self._job, self._model
        identities = [backend.model_dump(include=_MODEL_IDENTITY_FIELDS) for backend in model.backends]
        return job.contract.schema, {
            "model": [model.source, *identities],
            "task": job.task and _describe_task(job.task),
            "choice of settings": _describe_settings(job.settings),
        }

    async def load_model(self) -> int:
        await self._pipeline.router.start([self._name])
        health = (await self._pipeline.router.get_health())[self._name]
        kinds = [replica.name.partition("-")[0] for replica in health.backends if replica.ready]
        for backend in self._model.backends:
            if backend.kind not in kinds:
                continue
            if isinstance(backend, LlamaCppConfig):  # queue one request per slot, so that no slot idles
                return backend.slots + min(backend.slots, backend.queue)
            if backend.kind == "vllm":
                return backend.slots * kinds.count("vllm")
            break
        return _DEFAULT_CONCURRENCY

    async def run_input(self, input: Input) -> Reply[Any]:
        return build_reply(await self._job.run(input), self._job.caller.request_id)

    async def aclose(self) -> None:
        await self._pipeline.aclose()


class RemoteExecutor:
    def __init__(self, url: str, schema: object, settings: Settings) -> None:
        """`schema` is a type, a JSON Schema or the name of a task on the server at `url`."""
        self._client = AsyncClient(url, instances=False)
        self._schema, self._settings = schema, settings
        self._options = settings.model_dump(exclude_unset=True)

    async def describe_job(self) -> tuple[Any, dict[str, Any]]:
        model = await self._client.resolve_model_name(self._settings.model)
        task = self._schema if isinstance(self._schema, str) else None
        job = {"model": model, "task": task, "choice of settings": _describe_settings(self._settings)}
        if task is None:
            return compile_eagerly(self._schema, "the schema").schema, job
        schemas = await self._client.get_task_schemas()
        if task not in schemas:
            raise NotFound(f"no task is named {task!r}: the server has {', '.join(schemas) or 'none'}", param="task")
        return schemas[task], job

    async def load_model(self) -> int:
        return _DEFAULT_CONCURRENCY

    async def run_input(self, input: Input) -> Reply[Any]:
        return await self._client.reply(self._schema, input, **self._options)

    async def aclose(self) -> None:
        await self._client.aclose()


def _describe_task(task: Task) -> dict[str, Any]:
    """Return the fingerprinted fields of `task`. Examples are inlined, because an examples file may change."""
    config, examples = task.config, [example.to_dict() for example in task.examples]
    description = {"system": config.system, "prompt": config.prompt, "examples": examples, "fallback": config.fallback}
    return description | ({"nearest": config.nearest} if config.nearest else {})


def _describe_settings(settings: Settings) -> dict[str, Any]:
    """Return the non-default `settings`, so that a release that adds a setting can still resume the run.

    `split` is excluded: it changes no existing result, and only affects rows that exceeded the context length.
    """
    return settings.model_dump(exclude_defaults=True, exclude={"model", "split"})
