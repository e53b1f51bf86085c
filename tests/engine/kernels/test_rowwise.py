"""The row-wise and RoPE kernels, compared with NumPy references."""

import numpy as np
import pytest


def make_floats(rng, *shape):
    return rng.standard_t(3, shape).astype(np.float32)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_op_chain_with_fallback_node_matches_reference(graph, threads, rng):
    for rows in (1, 3, 200):
        width = 16 * int(rng.integers(1, 40))
        x, y, weight = make_floats(rng, rows, width), make_floats(rng, rows, width), make_floats(rng, width)
        added = graph.call_op("add", graph.make_tensor(x), graph.make_tensor(y))
        normed = graph.call_op("mul", graph.call_op("rms_norm", added, 1e-2), graph.make_tensor(weight))
        node = graph.call_op("swiglu_split", graph.call_op("scale", normed, 2.0), added)
        result = graph.compute(node, threads=threads)
        total = (x + y).astype(float)
        gate = 2 * total / np.sqrt((total**2).mean(axis=1, keepdims=True) + 1e-2) * weight
        assert np.allclose(result, gate * total * (1 + np.tanh(gate / 2)) / 2, rtol=1e-4, atol=1e-6)
        assert graph.intercepted_count == 4


def test_set_rows_scatters_to_cache_cells(graph, rng):
    cache, rows, cells = np.zeros((90, 320), np.float16), make_floats(rng, 40, 320), rng.permutation(90)[:40]
    expected = cache.copy()
    expected[cells] = rows
    graph.compute(graph.call_op("set_rows", *map(graph.make_tensor, (cache, rows, cells))))
    assert np.array_equal(cache, expected)
    assert graph.intercepted_count == 1


def test_get_rows_gathers_by_index(graph, rng):
    table, indices = make_floats(rng, 50, 96)[:, :48], rng.integers(0, 50, 120, np.int32)
    result = graph.compute(graph.call_op("get_rows", graph.make_tensor(table), graph.make_tensor(indices)))
    assert np.array_equal(result[0, 0], table[indices])
    assert graph.intercepted_count == 1


def apply_rope(heads, positions, freq_factors, mode, base):
    pair_count = heads.shape[-1] // 2
    angles = 0.5 * positions[:, None, None] * base ** (-np.arange(pair_count) / pair_count) / freq_factors
    rotations = 0.9 * np.exp(1j * angles)
    first, second = (np.s_[..., :pair_count], np.s_[..., pair_count:]) if mode else (np.s_[..., ::2], np.s_[..., 1::2])
    points, result = (heads[first] + 1j * heads[second]) * rotations, np.empty(heads.shape)
    result[first], result[second] = points.real, points.imag
    return result


@pytest.mark.parametrize("mode", [0, 2])
@pytest.mark.parametrize("head_dim", [64, 96, 256])
def test_rope_cache_is_reused_only_for_equal_parameters(graph, mode, head_dim, rng):
    heads, positions = make_floats(rng, 50, 5, head_dim)[:, :3], rng.integers(0, 300, 50, np.int32)
    freq_factors = rng.uniform(1, 8, head_dim // 2).astype(np.float32)
    *tensors, factor_tensor = map(graph.make_tensor, (heads, positions, freq_factors))
    cases, params = [(1e4, None), (1e4, None), (1e6, None), (1e6, factor_tensor)], (0.5, 0.0, 0.9, 32.0, 1.0)
    nodes = [
        graph.call_op("rope_ext", *tensors, factors, head_dim, mode, 4096, base, *params) for base, factors in cases
    ]
    for result, (base, factors) in zip(graph.compute(*nodes), cases, strict=True):
        expected = apply_rope(heads, positions, 1 if factors is None else freq_factors, mode, base)
        assert np.abs(result - expected).max() < 2e-3
    assert graph.intercepted_count == len(cases)


@pytest.mark.parametrize("variant", ["unaligned", "broadcast", "strided", "geglu", "yarn", "partial_rope"])
def test_unsupported_rowwise_node_falls_back_to_ggml(graph, variant, rng):
    def make_input(*shape):
        return graph.make_tensor(make_floats(rng, *shape))

    def make_rope_node(width, yarn):
        heads, positions = make_input(4, 2, 64), graph.make_tensor(np.arange(4, dtype=np.int32))
        return graph.call_op("rope_ext", heads, positions, None, width, 0, 4096, 1e4, 0.5, yarn, 1.0, 32.0, 1.0)

    nodes = {
        "unaligned": graph.call_op("rms_norm", make_input(4, 24), 1e-5),
        "broadcast": graph.call_op("add", make_input(4, 32), make_input(2, 32)),
        "strided": graph.call_op("mul", graph.make_tensor(make_floats(rng, 4, 64)[:, :32]), make_input(4, 32)),
        "geglu": graph.call_op("geglu_split", make_input(4, 32), make_input(4, 32)),
        "yarn": make_rope_node(64, 1.0),
        "partial_rope": make_rope_node(32, 0.0),
    }
    graph.compute(nodes[variant])
    assert graph.intercepted_count == 0
