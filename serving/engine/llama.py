"""A GGUF model that runs through llama.cpp's batch API."""

import ctypes
import logging
import re
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from serving.decoding.vocabulary import Logits, Vocabulary
from serving.engine.kernels import Kernels, UnsupportedPlatformError
from serving.engine.model import CacheFull, SequenceInput
from serving.engine.template import ChatTemplate
from serving.errors import ConfigError

logger = logging.getLogger(__name__)

_BATCH_SIZE = 256
_MAX_OUTPUTS = 128
_CELL_BLOCK = 256  # llama.cpp rounds the size of a KV cache up to a multiple of this
_LOG_ERROR = 4  # GGML_LOG_LEVEL_ERROR in ggml.h
_HTML_TAG = re.compile(rb"</?[a-z]+[1-6]?>")
_PROBE_TEXT = b"The ferry leaves the north pier at nine, and reaches the island a little before noon on most days."
_PROBE_SLOT_COUNT = 2
_PARTIAL = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # only the state that cannot be truncated
_NO_DEVICES = ctypes.c_void_p()  # an empty list of offload devices
_MAX_KL_DIVERGENCE = 1.0  # nats; llama.cpp's rounding causes up to a fifth of this, a faulty kernel far more

_errors: deque[str] = deque(maxlen=3)


def _record_error(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    """Record error messages, since llama.cpp reports the cause of a failure only in its log."""
    if level == _LOG_ERROR:
        _errors.append(text.decode(errors="replace").strip())


_log_callback = llama.llama_log_callback(_record_error)  # keep a reference: llama.cpp stores only the address
llama.llama_log_set(_log_callback, ctypes.c_void_p())
llama.llama_backend_init()


def _pop_errors() -> str:
    reason = "; ".join(_errors)
    _errors.clear()
    return reason


def _should_use_gpu(requested: bool | None) -> bool:
    available = llama.llama_supports_gpu_offload()
    if requested and not available:
        raise ConfigError(
            "`gpu` is true, but llama.cpp finds no GPU. Reinstall llama-cpp-python from source with "
            "CMAKE_ARGS=-DGGML_CUDA=on or CMAKE_ARGS=-DGGML_VULKAN=on, or remove the setting."
        )
    return available and requested is not False


def is_control_token(piece: bytes, attributes: int, template: bytes) -> bool:
    """Return whether `piece` is a control token and not text.

    Some models store their turn and reasoning tags as user-defined tokens. Gemma stores HTML tags there, which are
    text.
    """
    if attributes & llama.LLAMA_TOKEN_ATTR_USER_DEFINED and piece[:1] + piece[-1:] == b"<>":
        return not _HTML_TAG.fullmatch(piece) or piece in template
    return bool(attributes & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN))


class LlamaModel:
    def __init__(
        self,
        path: Path,
        *,
        context: int,
        slot_count: int,
        threads: int,
        max_num_seqs: int | None = None,
        reserve: int | None = None,
        kernels: Kernels | None = None,
        gpu: bool | None = None,
    ) -> None:
        """The KV cache starts at `reserve` tokens, if given, and grows to `context` on demand.

        Each slot of a recurrent model has a large state even when idle, so it gets only `max_num_seqs` slots.
        """
        self.kernels, self.on_gpu = kernels, _should_use_gpu(gpu)
        model_params, params = llama.llama_model_default_params(), llama.llama_context_default_params()
        if not self.on_gpu:
            model_params.devices = ctypes.addressof(_NO_DEVICES)
        if kernels:
            kernels.configure_params(model_params, params)
        model = llama.llama_model_load_from_file(bytes(path), model_params)
        if not model:
            raise ConfigError(f"llama.cpp cannot load {path}: {_pop_errors()}")
        self._model = model
        self._vocab = llama.llama_model_get_vocab(model)
        self.supports_rollback = not (llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))
        self.slot_count = slot_count if self.supports_rollback else max(max_num_seqs or slot_count, _PROBE_SLOT_COUNT)
        self.batch_size, self.max_outputs = _BATCH_SIZE, _MAX_OUTPUTS
        # llama.cpp overwrites a token outside its sequence's sliding window, unless another sequence references it.
        # Prefix sharing and rollback need such tokens, so each slot has a shadow sequence that references them.
        # A checkpoint includes the window, so a model that uses checkpoints needs no shadow sequences.
        self._has_shadow_sequences = self.supports_rollback and llama.llama_model_n_swa(model) > 0

        self._params = params
        params.n_seq_max = self.slot_count * (1 + self._has_shadow_sequences)
        params.kv_unified = params.swa_full = True
        params.n_batch = params.n_ubatch = _BATCH_SIZE
        params.n_outputs_max = max(_MAX_OUTPUTS, params.n_seq_max)
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.no_perf = True
        self.capacity = context + -context % _CELL_BLOCK
        with ThreadPoolExecutor(1) as executor:  # zeroing the KV cache takes as long as reading the vocabulary
            allocated = executor.submit(self._create_context, min(reserve or context, context))
            self.vocabulary = self._read_vocabulary()
        if not allocated.result():
            llama.llama_model_free(model)
            raise ConfigError(f"llama.cpp cannot allocate {context} tokens of {path}; lower `context`: {_pop_errors()}")
        self.context = min(context, llama.llama_model_n_ctx_train(model))
        self._batch = _Batch()

    def load_chat_template(self) -> ChatTemplate:
        source = llama.llama_model_chat_template(self._model, None)
        if not source:
            raise ConfigError("The GGUF file has no `tokenizer.chat_template`. Use an instruction-tuned model.")
        bos, eos = llama.llama_vocab_bos(self._vocab), llama.llama_vocab_eos(self._vocab)
        return ChatTemplate(source.decode(), self.vocabulary, bos=bos, eos=eos)

    def forward(self, segments: Sequence[SequenceInput]) -> Logits:
        outputs = self._batch.set_segments(segments)
        while (status := llama.llama_decode(self._context, self._batch.struct)) == 1:
            self._grow_cache()
        if status != 0:
            raise RuntimeError(f"llama_decode returned {status}: {_pop_errors()}")
        if self._has_shadow_sequences:
            for segment in segments:
                shadow_id = segment.seq_id + self.slot_count
                llama.llama_memory_seq_cp(self._memory, segment.seq_id, shadow_id, segment.start, -1)
        if not outputs:
            llama.llama_synchronize(self._context)
            return np.empty((0, len(self.vocabulary)), np.float32)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), (outputs, len(self.vocabulary)))

    def truncate_sequence(self, seq_id: int, length: int) -> None:
        if not all(llama.llama_memory_seq_rm(self._memory, id_, length, -1) for id_ in self._get_seq_ids(seq_id)):
            raise RuntimeError(f"llama_memory_seq_rm cannot truncate sequence {seq_id} to {length} tokens")

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        for sequence_id in self._get_seq_ids(target):
            llama.llama_memory_seq_cp(self._memory, source, sequence_id, 0, length)

    def save_state(self, seq_id: int) -> bytes:
        state = (ctypes.c_uint8 * llama.llama_state_seq_get_size_ext(self._context, seq_id, _PARTIAL))()
        size = llama.llama_state_seq_get_data_ext(self._context, state, len(state), seq_id, _PARTIAL)
        return ctypes.string_at(state, size)

    def restore_state(self, seq_id: int, state: bytes) -> bool:
        data = ctypes.cast(ctypes.c_char_p(state), ctypes.POINTER(ctypes.c_uint8))
        return bool(llama.llama_state_seq_set_data_ext(self._context, data, len(state), seq_id, _PARTIAL))

    def close(self) -> None:
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)

    def _get_seq_ids(self, seq_id: int) -> range:
        return range(seq_id, self._params.n_seq_max, self.slot_count)

    def _create_context(self, cells: int) -> bool:
        self._params.n_ctx = cells
        self._context = llama.llama_init_from_model(self._model, self._params)
        if self._context:
            self._memory = llama.llama_get_memory(self._context)
        return bool(self._context)

    def _grow_cache(self) -> None:
        """Move all sequences to a KV cache of twice the size."""
        if (cells := llama.llama_n_ctx(self._context)) >= self.capacity:
            raise CacheFull
        state = (ctypes.c_uint8 * llama.llama_state_get_size(self._context))()
        size = llama.llama_state_get_data(self._context, state, len(state))
        llama.llama_free(self._context)
        is_created = self._create_context(min(2 * cells, self.capacity))
        if not (is_created and llama.llama_state_set_data(self._context, state, size)):
            raise RuntimeError(f"llama.cpp cannot grow the KV cache beyond {cells} cells: {_pop_errors()}")

    def _read_vocabulary(self) -> Vocabulary:
        vocab, buffer = self._vocab, ctypes.create_string_buffer(4096)
        template = llama.llama_model_chat_template(self._model, None) or b""
        pieces, special_tokens, eog_tokens = [], [], []
        for token in range(llama.llama_vocab_n_tokens(vocab)):
            size = llama.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)
            pieces.append(piece := ctypes.string_at(buffer, size))
            if is_eog := llama.llama_vocab_is_eog(vocab, token):
                eog_tokens.append(token)
            if is_eog or is_control_token(piece, llama.llama_vocab_get_attr(vocab, token), template):
                special_tokens.append(token)
        bos_token = llama.llama_vocab_bos(vocab) if llama.llama_vocab_get_add_bos(vocab) else None
        return Vocabulary(pieces, self._tokenize, special_tokens, eog_tokens, bos_token)

    def _tokenize(self, text: bytes) -> list[int]:
        tokens = (llama.llama_token * (3 * len(text) + 4))()  # each invalid byte may become U+FFFD
        count = llama.llama_tokenize(self._vocab, text, len(text), tokens, len(tokens), False, True)
        return tokens[:count]


def open_model(path: Path, *, context: int, threads: int, kernels: Path | None, **options: Any) -> LlamaModel:
    """Load `path`, with the custom kernels if `kernels` is a cache directory and they run and match llama.cpp's."""
    load = partial(LlamaModel, path, context=context, threads=threads, **options)
    if kernels is None:
        return load()
    try:
        custom = Kernels(path, kernels, threads=threads, cells=context + _CELL_BLOCK)
    except (UnsupportedPlatformError, OSError, RuntimeError) as error:  # LLVM raises the last
        level = logging.INFO if isinstance(error, UnsupportedPlatformError) else logging.WARNING
        logger.log(level, "Falling back to llama.cpp's kernels: %s", error)
        return load()
    model = load(kernels=custom)
    if custom.is_validated or (divergence := _measure_kl_divergence(model, custom)) < _MAX_KL_DIVERGENCE:
        custom.mark_validated()
        return model
    logger.warning("Falling back to llama.cpp's kernels: the KL divergence is %.2f nats on %s", divergence, path)
    model.close()
    return load()


def _measure_kl_divergence(model: LlamaModel, kernels: Kernels) -> float:
    """Return the mean KL divergence of the custom kernels from llama.cpp's, over two probe sequences."""
    tokens, rows = list(model.vocabulary.encode(_PROBE_TEXT)), []
    prompts = tokens[:12], tokens[-12:]
    segments = [SequenceInput(seq_id, 0, prompt, list(range(len(prompt)))) for seq_id, prompt in enumerate(prompts)]
    for enabled in (False, True):
        kernels.set_enabled(enabled)
        logits = model.forward(segments)
        rows.append(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        for segment in segments:
            model.truncate_sequence(segment.seq_id, 0)
    reference, custom = rows
    return float((np.exp(reference) * (reference - custom)).sum(axis=1).mean())


class _Batch:
    """A `llama_batch` backed by NumPy arrays, so that a segment is written with a few slice assignments."""

    def __init__(self) -> None:
        self._tokens, self._positions, self._seq_ids = np.zeros((3, _BATCH_SIZE), np.int32)
        self._outputs = np.zeros(_BATCH_SIZE, np.int8)
        self._seq_id_counts = np.ones(_BATCH_SIZE, np.int32)
        offsets = self._seq_ids.itemsize * np.arange(_BATCH_SIZE, dtype=np.uintp)
        self._seq_id_pointers = self._seq_ids.ctypes.data + offsets
        self._range = np.arange(_BATCH_SIZE, dtype=np.int32)
        int32s = ctypes.POINTER(ctypes.c_int32)
        self.struct = llama.llama_batch(
            token=self._tokens.ctypes.data_as(int32s),
            pos=self._positions.ctypes.data_as(int32s),
            n_seq_id=self._seq_id_counts.ctypes.data_as(int32s),
            seq_id=self._seq_id_pointers.ctypes.data_as(ctypes.POINTER(int32s)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def set_segments(self, segments: Sequence[SequenceInput]) -> int:
        """Write the segments into the batch arrays, and return the number of logits outputs."""
        self._outputs[:] = start = outputs = 0
        for segment in segments:
            stop = start + len(segment.tokens)
            self._tokens[start:stop] = segment.tokens
            self._positions[start:stop] = self._range[: stop - start] + segment.start
            self._seq_ids[start:stop] = segment.seq_id
            for index in segment.outputs:
                self._outputs[start + index] = 1
            start, outputs = stop, outputs + len(segment.outputs)
        self.struct.n_tokens = start
        return outputs
