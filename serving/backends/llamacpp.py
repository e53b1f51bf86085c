"""The backend that runs the in-process CPU engine."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from serving import models
from serving.backends.protocol import Health
from serving.config.llamacpp import LlamaCppConfig
from serving.decoding.buffer import OutputBuffer
from serving.engine import costs
from serving.engine.engine import Engine
from serving.engine.model import ModelRunner
from serving.engine.reasoning_formats import is_reasoning_allowed
from serving.engine.sequence import Sequence, SequenceEvent
from serving.engine.template import ChatTemplate
from serving.engine.threads import count_usable_cores
from serving.errors import BackendUnavailable, ContextLengthExceeded, InvalidRequest, ServingError
from serving.types.generation import BackendRequest, Delta, FinishEvent

_PREPROCESS_THREAD_COUNT = 4
_PREFIX_CACHE_SLOT_COUNT = 24  # in addition to `slots`; they hold finished requests' prompts


@dataclass(frozen=True, slots=True)
class LoadedModel:
    model: ModelRunner
    template: ChatTemplate
    costs: costs.BatchCostModel | None


class _EngineState(NamedTuple):
    loaded: LoadedModel
    engine: Engine
    # Tokenization and grammar compilation can be slow, and must block neither the event loop nor the engine thread.
    executor: ThreadPoolExecutor


def load_model(source: str, config: LlamaCppConfig) -> LoadedModel:
    from serving.engine.footprint import require_model_memory
    from serving.engine.llama import open_model

    path = models.prepare_model(source, config.quantization)
    require_model_memory(path, min(config.reserve or config.context, config.context))
    cache_directory = models.get_cache_directory()
    threads = config.threads or count_usable_cores()
    model = open_model(
        path,
        context=config.context,
        slot_count=config.slots + _PREFIX_CACHE_SLOT_COUNT,
        max_num_seqs=config.slots,
        threads=threads,
        reserve=config.reserve,
        kernels=cache_directory if config.kernels else None,
        gpu=config.gpu,
    )
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(model.close)
        template = model.load_chat_template()
        cost_model = None
        if config.drafts and model.supports_rollback:
            cpu_threads = 0 if model.on_gpu else threads  # CPU threads used by a forward pass
            has_kernels = model.kernels is not None
            cache_path = costs.get_cost_model_path(path, cpu_threads, cache_directory, kernels=has_kernels)
            stepped = not (has_kernels or model.on_gpu)
            cost_model = costs.load_cost_model(model, cpu_threads, cache_path, stepped=stepped)
        on_failure.pop_all()
    return LoadedModel(model, template, cost_model)


class LlamaCppBackend:
    def __init__(
        self,
        name: str,
        source: str,
        config: LlamaCppConfig,
        load: Callable[[str, LlamaCppConfig], LoadedModel] = load_model,
    ) -> None:
        self.name = name
        self._config = config
        self._load = partial(load, source, config)
        self._state: _EngineState | None = None
        self._load_task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self._state is None or not self._state.engine.is_alive:
            await asyncio.shield(self._restart_engine())  # the load is shared, so one caller must not cancel it

    async def get_health(self) -> Health:
        if self._state is None:
            return Health(False, detail="the model is not loaded")
        engine = self._state.engine
        if not engine.is_alive:
            self._restart_engine()
            return Health(False, detail="the engine stopped and is restarting")
        return Health(True, engine.queue_depth)

    async def generate(self, request: BackendRequest) -> AsyncGenerator[Delta | FinishEvent, None]:
        await self.start()
        if self._state is None:
            raise BackendUnavailable(f"the engine of backend {self.name} has stopped")
        loaded, engine, executor = self._state
        loop, events = asyncio.get_running_loop(), asyncio.Queue[SequenceEvent]()

        def emit_event(event: SequenceEvent) -> None:
            with contextlib.suppress(RuntimeError):  # the event loop is closed, so there is no consumer
                loop.call_soon_threadsafe(events.put_nowait, event)

        engine.check_queue_capacity()  # fail before preprocessing
        sequence = await loop.run_in_executor(executor, self._build_sequence, loaded, request, emit_event)
        engine.submit_sequence(sequence)
        try:
            while not isinstance(event := await events.get(), ServingError):
                yield event
                if isinstance(event, FinishEvent):
                    return
            raise event
        finally:
            sequence.cancelled = True

    async def aclose(self) -> None:
        if self._load_task is not None:
            await asyncio.gather(self._load_task, return_exceptions=True)  # `start` has already raised any error
        self._unload_model()  # blocks for at most one forward pass; no thread can be started at interpreter exit

    def _restart_engine(self) -> "asyncio.Task[None]":
        if self._load_task is None or self._load_task.done():
            self._load_task = asyncio.create_task(asyncio.to_thread(self._reload_model))
        return self._load_task

    def _reload_model(self) -> None:
        self._unload_model()  # the KV cache is invalid after a failure
        loaded = self._load()
        engine = Engine(loaded.model, loaded.costs, max_num_seqs=self._config.slots, max_queue_size=self._config.queue)
        self._state = _EngineState(loaded, engine, ThreadPoolExecutor(_PREPROCESS_THREAD_COUNT, "prepare"))

    def _unload_model(self) -> None:
        state, self._state = self._state, None
        if state is not None:
            state.executor.shutdown()  # they use the model's tokenizer
            state.engine.close()
            state.loaded.model.close()

    def _build_sequence(
        self, loaded: LoadedModel, request: BackendRequest, emit: Callable[[SequenceEvent], None]
    ) -> Sequence:
        model, contract = loaded.model, request.contract
        # Tokenization needs 100 times the text's memory, so reject an oversized prompt by its length first.
        character_count = sum(len(message.content) for message in request.messages)
        _check_prompt_length(character_count // model.vocabulary.max_piece_bytes, model, "over ")
        _check_characters(request, model)
        prompt = loaded.template.render(request.messages, think=is_reasoning_allowed(request))
        _check_prompt_length(len(prompt.tokens), model)
        matcher = None if contract is None else contract.relaxed_grammar.matcher(model.vocabulary.tokenizer)
        output = OutputBuffer(model.vocabulary, matcher, is_json=contract is not None and contract.schema is not None)
        if request.prefix and not output.try_rewrite(0, request.prefix.encode()):
            raise InvalidRequest(f"`prefix` ({len(request.prefix.encode())} bytes) does not match the schema")
        _check_prompt_length(len(prompt.tokens) + len(output.tokens), model)
        return Sequence(request, prompt, output, context=model.context, backend=self.name, emit=emit)


def _check_prompt_length(token_count: int, model: ModelRunner, qualifier: str = "") -> None:
    if token_count >= model.context:
        raise ContextLengthExceeded(
            f"The prompt has {qualifier}{token_count} tokens including the schema, and the context length is "
            f"{model.context} including the output. Shorten the input, or increase `context` in models.yaml.",
            param="messages",
        )


def _check_characters(request: BackendRequest, model: ModelRunner) -> None:
    """Reject characters that have no token, which the tokenizer would silently drop."""
    for message in request.messages:
        if character := model.vocabulary.find_unencodable_character(message.content):
            problem = f"The input contains U+{ord(character):04X}, which is not in the model's vocabulary"
            raise InvalidRequest(f"{problem}. Remove or replace it.", param="messages")
