"""The attention kernel, compared with a NumPy reference."""

import ctypes

import numpy as np
import pytest


class AttentionCase:
    """Each stream has a list of cell indices (-1 if unused), and each token attends to a random range of it."""

    def __init__(self, rng, *, k_dim=64, v_dim=64, heads=2, gqa_ratio=3, tokens=5, streams=1, n_kv=256):
        self.queries = rng.normal(size=(streams, tokens, heads * gqa_ratio, k_dim)).astype(np.float32)
        self.keys = (2 * rng.normal(size=(n_kv + 9, heads, k_dim))).astype(np.float16)
        self.values = rng.standard_t(3, (n_kv + 9, heads, v_dim)).astype(np.float16)
        self.cells = np.array([rng.permutation(n_kv + 9)[:n_kv] for _ in range(streams)], np.int32)
        self.cells[:, 1:][rng.random((streams, n_kv - 1)) < 0.02] = -1
        bounds = np.sort(rng.integers(0, n_kv + 1, (2, streams, tokens, 1)), axis=0)
        self.visible = (bounds[0] <= np.arange(n_kv)) & (np.arange(n_kv) < bounds[1])
        self.visible[..., 0] = True
        self.scale = k_dim**-0.5

    def build_node(self, graph, *, use_indices=True, max_bias=0.0, softcap=0.0):
        arrays = [array.swapaxes(-2, -3) for array in (self.queries, self.keys, self.values)]
        mask = np.where(self.visible, 0, -np.inf).astype(np.float16)[:, None]
        arrays += [mask, self.cells] if use_indices else [mask]
        name = "flash_attn_ext_rows" if use_indices else "flash_attn_ext"
        return graph.call_op(name, *map(graph.make_tensor, arrays), self.scale, max_bias, softcap)

    def compute_expected_output(self):
        gqa_ratio = self.queries.shape[2] // self.keys.shape[1]
        keys, values = (array[self.cells].astype(float).repeat(gqa_ratio, axis=2) for array in (self.keys, self.values))
        scores = self.queries.transpose(0, 2, 1, 3) @ keys.transpose(0, 2, 3, 1) * self.scale
        scores = np.where((self.visible & (self.cells >= 0)[:, None])[:, None], scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return (weights / weights.sum(axis=-1, keepdims=True) @ values.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)

    def assert_output(self, graph, threads=2, **options):
        result = graph.compute(self.build_node(graph, **options), threads=threads)
        assert graph.intercepted_count == 1
        assert np.abs(result - self.compute_expected_output()).max() <= 2e-5 * float(np.abs(self.values).max())
        return result


@pytest.mark.parametrize(("k_dim", "v_dim"), [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)])
def test_attention_matches_reference_for_random_shapes(graph, k_dim, v_dim, rng):
    for tokens in (1, 2, 7, 33, 70):
        heads, gqa_ratio, streams, n_kv, threads = map(int, rng.integers(1, [6, 8, 4, 20, 3]))
        shape = {"heads": heads, "gqa_ratio": gqa_ratio, "tokens": tokens, "streams": streams, "n_kv": 16 * n_kv}
        AttentionCase(rng, k_dim=k_dim, v_dim=v_dim, **shape).assert_output(graph, threads)


@pytest.mark.parametrize(("heads", "gqa_ratio", "threads"), [(32, 1, 1), (32, 1, 16), (1, 96, 3), (5, 3, 7)])
def test_heads_are_partitioned_across_any_thread_count(graph, heads, gqa_ratio, threads, rng):
    for tokens in (1, 3):
        AttentionCase(rng, heads=heads, gqa_ratio=gqa_ratio, tokens=tokens).assert_output(graph, threads)


def test_max_cell_count_fits_scratch_buffer(graph, rng):
    case = AttentionCase(rng, k_dim=256, v_dim=256, heads=1, tokens=32, n_kv=2048)
    case.visible[:] = True
    case.assert_output(graph)


def test_cache_is_read_sequentially_without_cell_indices(graph, rng):
    case = AttentionCase(rng)
    case.keys, case.values, case.cells = case.keys[:256], case.values[:256], np.arange(256)[None]
    case.assert_output(graph, use_indices=False)


@pytest.mark.parametrize(("values", "scale"), [(0.0, 1.0), (1e-5, 0.1), (60000.0, 0.0), (-60000.0, 0.0), (3.0, 50.0)])
def test_attention_matches_reference_for_extreme_values_and_scores(graph, values, scale, rng):
    case = AttentionCase(rng)
    case.values[:], case.scale = values, scale
    case.assert_output(graph)


def test_output_is_bitwise_invariant_to_batch_and_cell_order(graph, rng):
    case = AttentionCase(rng, tokens=40, n_kv=1024)
    case.values = np.round(case.values * 4) / 4  # short mantissas make rounding ties likely
    for case.scale in (0.125, 0.0):
        expected, queries, visible = case.assert_output(graph), case.queries, case.visible
        for tokens in slice(0, 40), slice(3, 4), slice(20, 27):
            order = rng.permutation(1024)
            case.cells, visible = case.cells[:, order].copy(), visible[..., order].copy()
            case.queries, case.visible = queries[:, tokens], visible[:, tokens]
            assert np.array_equal(case.assert_output(graph, threads=1), expected[:, tokens])
        case.queries, case.visible = queries, visible


@pytest.mark.parametrize(
    "variant", ["alibi", "softcap", "sinks", "f32_cache", "large_head", "long_kv", "computed_mask"]
)
def test_unsupported_attention_node_falls_back_to_ggml(graph, variant, rng):
    case = AttentionCase(rng, k_dim=512 if variant == "large_head" else 64, n_kv=4096 if variant == "long_kv" else 64)
    if variant == "f32_cache":
        case.values = case.values.astype(np.float32)
    node = case.build_node(graph, max_bias=8.0 * (variant == "alibi"), softcap=1e4 * (variant == "softcap"))
    if variant == "sinks":
        node.src[4] = ctypes.addressof(graph.make_tensor(np.full(6, -50, np.float32)))
    if variant == "computed_mask":
        type(node).from_address(node.src[3]).flags = 0
    assert graph.compute(node) == pytest.approx(case.compute_expected_output(), abs=0.1)
    assert graph.intercepted_count == 0
