"""After prefix reuse or rollback, each architecture's logits match those from an empty KV cache."""

import asyncio
from contextlib import aclosing, closing
from dataclasses import replace

import numpy as np
import pytest

from serving.backends.llamacpp import LlamaCppBackend, load_model
from serving.config.llamacpp import LlamaCppConfig
from serving.engine.cache import PrefixCache
from serving.engine.kernels.isa import get_supported_isas
from serving.engine.llama import open_model
from serving.engine.model import CacheFull, SequenceInput
from serving.models import get_cache_directory
from serving.types.generation import BackendRequest, Message
from tests.engine.families import tiny
from tests.engine.families.replay import compute_max_logit_error, record_logits
from tests.engine.scripted import COSTS
from tests.outcome import collect_events


@pytest.fixture(scope="module", params=tiny.ARCHITECTURES)
def path(request, tmp_path_factory):
    return tiny.write_gguf(tmp_path_factory.mktemp("tiny") / "model.gguf", request.param, tiny.create_byte_vocabulary())


def open_tiny_model(path, kernels, reserve=None):
    cache = get_cache_directory() if kernels else None
    model = open_model(path, context=512, slot_count=8, max_num_seqs=4, threads=1, reserve=reserve, kernels=cache)
    assert (model.kernels is not None) == (kernels and bool(get_supported_isas()))
    return closing(model)


def compute_logits(model, cache, slot, tokens):
    """Extend `slot` to `tokens` as the engine does, and return the last row of logits."""
    while (start := len(slot.tokens)) < len(tokens):
        chunk = tokens[start : min([start + 64, *slot.checkpoint_positions])]
        segment = SequenceInput(slot.seq_id, start, chunk, [len(chunk) - 1])
        try:
            logits = model.forward([segment])[0].copy()
        except CacheFull:
            assert cache.evict_slot()
            continue
        cache.append_segment(segment)
    return logits


@pytest.mark.parametrize("kernels", [True, False], ids=["custom kernels", "llama.cpp kernels"])
def test_prefix_reuse_and_rollback_match_uncached_logits(path, kernels):
    random = np.random.default_rng(1)

    def generate_tokens(length):
        return random.integers(4, 260, length).tolist()

    with open_tiny_model(path, kernels, reserve=256) as model, open_tiny_model(path, kernels) as reference:
        cache, reference_cache, reused_token_count = PrefixCache(model), PrefixCache(reference), 0

        def assert_logits_match(slot, tokens):
            reference_slot = reference_cache.acquire_slot(tokens, "")
            expected = compute_logits(reference, reference_cache, reference_slot, tokens)
            reference_cache.truncate_slot(reference_slot, 0)
            reference_cache.release_slot(reference_slot)
            assert np.abs(compute_logits(model, cache, slot, tokens) - expected).max() < tiny.TOLERANCE

        instructions = [generate_tokens(70), generate_tokens(70)]
        for turn in range(12):
            prompt = instructions[turn % 2] + generate_tokens(60)
            slot = cache.acquire_slot(prompt, "")
            reused_token_count += len(slot.tokens)
            assert_logits_match(slot, prompt[: len(slot.tokens) + 2])
            assert_logits_match(slot, prompt + generate_tokens(30))
            compute_logits(model, cache, slot, slot.tokens + generate_tokens(30))
            cache.truncate_slot(slot, len(prompt) + 2)  # beyond the sliding window
            assert len(slot.tokens) >= len(prompt) - 16
            assert_logits_match(slot, slot.tokens + generate_tokens(2))
            cache.release_slot(slot)
    assert reused_token_count >= 8 * 70


@pytest.mark.anyio
async def test_concurrent_requests_in_small_kv_cache_match_uncached_logits(path):
    config = LlamaCppConfig(context=768, reserve=256, slots=4, threads=1, drafts=False)
    loaded = load_model(str(path), config)
    rows, supports_rollback = record_logits(loaded.model), loaded.model.supports_rollback
    loaded = replace(loaded, costs=COSTS if supports_rollback else None)
    backend = LlamaCppBackend("tiny", "", config, lambda *_: loaded)

    async def send_request(number):
        messages = Message("system", f"Task{number % 2}." * 12), Message("user", f"{number}," * (10 + number * 7 % 30))
        return (await collect_events(backend.generate(BackendRequest(messages, max_tokens=150)))).finish_event.usage

    async with aclosing(backend):
        usages = await asyncio.gather(*map(send_request, range(12)))
    assert sum(usage.cached_tokens > 64 for usage in usages) >= 4
    assert any(usage.drafted_tokens for usage in usages) == supports_rollback
    assert compute_max_logit_error(rows, str(path), config) < tiny.TOLERANCE
