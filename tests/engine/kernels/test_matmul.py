"""Quantized matmul, compared with a NumPy reference that dequantizes with the `gguf` package."""

import gguf
import numpy as np
import pytest

from serving.engine.kernels.formats import FORMATS
from tests.engine.kernels.graphs import make_random_rows

parametrize_formats = pytest.mark.parametrize("fmt", FORMATS.values(), ids=lambda fmt: fmt.name)


def compute_expected_output(fmt, rows, tokens):
    """Return the float64 result for `tokens` quantized to int8 in groups of 32, and the float32 error tolerance."""
    groups = tokens.reshape(-1, 32)
    scales = np.maximum(np.abs(groups).max(axis=1, keepdims=True) * np.float32(1 / 127), np.float32(1e-30))
    quantized = (np.rint(groups * (1 / scales)) * scales.astype(float)).reshape(tokens.shape)
    weights = gguf.dequantize(rows, gguf.GGMLQuantizationType(fmt.type_id)).astype(float)
    return quantized @ weights.T, 3e-6 * np.abs(quantized) @ np.abs(weights.T)


def assert_matmul(graph, fmt, rows, tokens, threads=2):
    node = graph.call_op("mul_mat", graph.make_weights(fmt, rows, tokens.shape[-1]), graph.make_tensor(tokens))
    result, (expected, tolerance) = graph.compute(node, threads=threads), compute_expected_output(fmt, rows, tokens)
    assert graph.intercepted_count == 1
    assert (np.abs(result - expected) <= tolerance).all()
    return result[0, 0]


@parametrize_formats
def test_matmul_matches_reference_for_random_shapes(graph, fmt, rng):
    for token_count in [*range(1, 15), 37]:
        rows, columns = int(rng.integers(1, 150)), int(rng.integers(1, 7)) * 32 * fmt.group_count
        tokens = rng.standard_t(3, (token_count, columns)).astype(np.float32)
        assert_matmul(graph, fmt, make_random_rows(fmt, rows, columns, rng), tokens, threads=int(rng.integers(1, 3)))


@parametrize_formats
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_quants_do_not_overflow(graph, fmt, byte, rng):
    rows = make_random_rows(fmt, 32, 256, rng)
    for name in {"qs", "qh"} & set(fmt.gguf_dtype.names):
        rows.view(fmt.gguf_dtype)[name] = byte * 0x01010101
    assert_matmul(graph, fmt, rows, np.repeat(np.float32([[1], [-1], [0]]), 256, axis=1))


@parametrize_formats
def test_output_is_bitwise_batch_invariant(graph, fmt, rng):
    rows, tokens = make_random_rows(fmt, 70, 4096, rng), rng.normal(size=(150, 4096)).astype(np.float32)
    expected = assert_matmul(graph, fmt, rows, tokens)
    for start, stop in (0, 1), (7, 10), (139, 150):
        assert np.array_equal(assert_matmul(graph, fmt, rows, tokens[start:stop], threads=1), expected[start:stop])


def test_matmul_accepts_3d_activations(graph, rng):
    tokens = rng.normal(size=(3, 5, 64)).astype(np.float32)
    assert_matmul(graph, FORMATS[2], make_random_rows(FORMATS[2], 40, 64, rng), tokens)


@pytest.mark.parametrize("threads", [3, 7, 16])
def test_matmuls_reuse_quantized_activations_with_any_thread_count(graph, threads, rng):
    inputs = rng.normal(size=(2, 20, 512)).astype(np.float32)
    tensors = [graph.make_tensor(tokens) for tokens in inputs]
    cases = [
        (fmt, make_random_rows(fmt, int(rng.integers(1, 900)), 512, rng), index)
        for fmt in FORMATS.values()
        for index in (0, 0, 1, 0)
    ]
    nodes = [graph.call_op("mul_mat", graph.make_weights(fmt, rows, 512), tensors[index]) for fmt, rows, index in cases]
    for result, (fmt, rows, index) in zip(graph.compute(*nodes, threads=threads), cases, strict=True):
        expected, tolerance = compute_expected_output(fmt, rows, inputs[index])
        assert (np.abs(result - expected) <= tolerance).all()
    assert graph.intercepted_count == len(cases)


@pytest.mark.parametrize("variant", ["strided", "hint", "precision", "unpacked"])
def test_unsupported_matmul_node_falls_back_to_ggml(graph, variant, rng):
    fmt = FORMATS[8]
    rows, tokens = make_random_rows(fmt, 32, 64, rng), rng.normal(size=(4, 128)).astype(np.float32)[:, :64]
    weights = graph.make_weights(fmt, rows, 64)
    node = graph.call_op("mul_mat", weights, graph.make_tensor(tokens if variant == "strided" else tokens.copy()))
    node.op_params[1], node.op_params[3] = 9 * (variant == "hint"), 10 * (variant == "precision")
    if variant == "unpacked":
        weights.packed = None
    assert graph.compute(node)[0, 0] == pytest.approx(compute_expected_output(fmt, rows, tokens)[0], abs=0.1)
    assert graph.intercepted_count == 0


@parametrize_formats
def test_get_rows_dequantizes_packed_weights(graph, fmt, rng):
    rows, indices = make_random_rows(fmt, 75, 512, rng), rng.permutation(75).astype(np.int32)
    result = graph.compute(graph.call_op("get_rows", graph.make_weights(fmt, rows, 512), graph.make_tensor(indices)))
    assert np.allclose(result, gguf.dequantize(rows, gguf.GGMLQuantizationType(fmt.type_id))[indices], 1e-6, 1e-7)
    assert graph.intercepted_count == 1
