"""End-to-end tests of accuracy against an F32 model, and of batch invariance."""

import ctypes
from contextlib import closing

import llama_cpp
import numpy as np
import pytest

from serving.engine.kernels import Kernels
from serving.engine.kernels.isa import get_supported_isas
from serving.engine.llama import LlamaModel
from serving.engine.model import SequenceInput
from serving.models import get_cache_directory

pytestmark = pytest.mark.skipif(not get_supported_isas(), reason="requires Linux on x86-64 with AVX2")

PREFIX = b"The harbour ferry leaves the north pier at nine and reaches the island before noon. On stormy days it"
SUFFIXES = [
    b" stays in port, and the fishermen mend their nets in the long shed by the customs house until the wind drops.",
    b' is listed as {"status": "cancelled", "refund": true, "next": "2031-04-02T09:00", "seats": [12, 14, 15]} online.',
    b" rolls so much that even the captain, who has sailed for forty years, keeps a hand on the rail and says nothing.",
]


def requantize_model(source, target, file_type):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.allow_requantize = getattr(llama_cpp, f"LLAMA_FTYPE_{file_type}"), True
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)) == 0
    return target


@pytest.fixture(scope="module", params=["Q4_0", "Q4_K_M"])
def path(request, gguf, tmp_path_factory):
    """The two models cover five formats, since only some of the row lengths are compatible with K-quants."""
    path = requantize_model(gguf, tmp_path_factory.mktemp("model") / "model.gguf", f"MOSTLY_{request.param}")
    yield path
    path.unlink()


def open_model(path, *, use_kernels=True, isa=None, threads=2, reserve=None):
    kernels = Kernels(path, get_cache_directory(), threads=threads, cells=1024, isa=isa) if use_kernels else None
    return closing(LlamaModel(path, context=1024, slot_count=8, threads=threads, reserve=reserve, kernels=kernels))


def encode_prompts(model):
    prefix = list(model.vocabulary.encode(PREFIX))
    return len(prefix), [prefix + list(model.vocabulary.encode(suffix)) for suffix in SUFFIXES]


def make_input(seq_id, start, tokens):
    return SequenceInput(seq_id, start, tokens, list(range(len(tokens))))


def compute_unbatched_logits(model):
    """Return the logits of each suffix, from one forward pass with an empty KV cache."""
    (prefix_length, prompts), rows = encode_prompts(model), []
    for tokens in prompts:
        rows.append(model.forward([make_input(0, 0, tokens)])[prefix_length:].copy())
        model.truncate_sequence(0, 0)
    return np.concatenate(rows)


def compute_batched_logits(model, seed):
    """Return the same logits from sequences that share a prefix, roll back rejected drafts and reuse freed cells."""
    (prefix_length, prompts), rng = encode_prompts(model), np.random.default_rng(seed)
    for start in range(0, 105, 35):
        model.forward([SequenceInput(seq_id, start, list(range(500, 535)), []) for seq_id in (5, 6)])
    model.forward([SequenceInput(0, 0, prompts[0][:prefix_length], [])])
    for seq_id in (1, 2):
        model.copy_prefix(0, seq_id, prefix_length)
    rows, lengths = [[] for _ in prompts], [prefix_length for _ in prompts]
    while seq_ids := [seq_id for seq_id, tokens in enumerate(prompts) if lengths[seq_id] < len(tokens)]:
        equal_lengths = rng.random() < 0.5  # llama.cpp builds a cell list for each equal-length input
        order = rng.permutation(seq_ids).tolist()
        accepted = {seq_id: prompts[seq_id][lengths[seq_id] :][: rng.integers(1, 7)] for seq_id in order}
        inputs = [
            make_input(seq_id, lengths[seq_id], tokens + [77] * (7 - len(tokens) if equal_lengths else seq_id))
            for seq_id, tokens in accepted.items()
        ]
        logits, row = model.forward(inputs), 0
        for item in inputs:
            accepted_count = len(accepted[item.seq_id])
            rows[item.seq_id].append(logits[row : row + accepted_count].copy())
            lengths[item.seq_id], row = lengths[item.seq_id] + accepted_count, row + len(item.tokens)
            model.truncate_sequence(item.seq_id, lengths[item.seq_id])
        if sum(lengths) > 3 * prefix_length + 30:
            model.truncate_sequence(5, 0)
    for seq_id in range(model.slot_count):
        model.truncate_sequence(seq_id, 0)
    return np.concatenate([chunk for chunks in rows for chunk in chunks])


def compute_kl_divergence(reference, logits):
    p, q = (np.exp(x - x.max(axis=1, keepdims=True), dtype=float) for x in (reference, logits))
    p, q = (x / x.sum(axis=1, keepdims=True) for x in (p, q))
    return (p * np.log(p / q)).sum(axis=1).mean()


@pytest.mark.slow
def test_kl_divergence_from_f32_is_comparable_to_llama_cpp(path):
    unquantized = requantize_model(path, path.with_name("f32.gguf"), "ALL_F32")
    with open_model(unquantized, use_kernels=False) as model:
        reference = compute_unbatched_logits(model)
    unquantized.unlink()
    with open_model(path, use_kernels=False) as baseline, open_model(path) as custom:
        # When both quantize activations in groups of 32, noise determines which is more accurate over 80 tokens.
        custom_kl = compute_kl_divergence(reference, compute_batched_logits(custom, 1))
        baseline_kl = compute_kl_divergence(reference, compute_batched_logits(baseline, 1))
        assert custom_kl < 1.25 * baseline_kl < 0.05


@pytest.mark.slow
def test_logits_are_bitwise_batch_invariant(path):
    with open_model(path, threads=1) as model:
        expected = compute_unbatched_logits(model)
    with open_model(path, reserve=256) as model:  # the KV cache is resized during the run, which moves its cells
        for seed in (2, 3):
            assert np.array_equal(compute_batched_logits(model, seed), expected)


@pytest.mark.slow
def test_logits_are_bitwise_equal_across_instruction_sets(gguf):
    results = []
    for isa in get_supported_isas():
        with open_model(gguf, isa=isa) as model:
            results.append(compute_unbatched_logits(model))
    assert all(np.array_equal(result, results[0]) for result in results)
