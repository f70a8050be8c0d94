"""What the node cases of Attention and RotaryEmbedding leave out."""

import numpy as np
import pytest

from pykvweb import reference
from tests.onnx import nodes
from tests.support import assert_close, normal

Q, K, V = normal(0, 2, 3, 4, 8), normal(1, 2, 3, 6, 8), normal(2, 2, 3, 6, 8)
PRODUCTS = Q.astype(np.float64) @ K.swapaxes(2, 3) / 8**0.5


def expected_y(**options):
    return reference.attention(*(x.swapaxes(1, 2) for x in (Q, K, V)), causal=False, **options)[0].swapaxes(1, 2)


async def attention(gpu, outputs=1, **node):
    return await nodes.run(gpu, "Attention", {"Q": Q, "K": K, "V": V} | node, outputs)


@pytest.mark.parametrize("outputs", [1, 4])
async def test_junk_past_nonpad_kv_seqlen_is_never_read(tuned, outputs):
    lengths = np.array([4, 0])
    used = (np.arange(6) < lengths[:, None])[:, None, None]
    k, v = (np.where(used.swapaxes(2, 3), x, nodes.junk(*x.shape)) for x in (K, V))
    results = await attention(tuned, outputs, K=k, V=v, nonpad_kv_seqlen=lengths)
    assert_close(results[0], expected_y(bias=np.where(used, 0, -np.inf)))
    if outputs == 4:
        assert_close(results[3], PRODUCTS * used)


@pytest.mark.parametrize("mode", [0, 1, 2, 3])
async def test_the_score_matrix_covers_the_padding(tuned, mode):
    lengths, mask = np.array([4, 5]), normal(3, 4, 6)
    capped = 2 * np.tanh(PRODUCTS / 2)
    masked = np.where((np.arange(6) < lengths[:, None])[:, None, None], capped + mask, -np.inf)
    shares = np.exp(masked) / np.exp(masked).sum(axis=-1, keepdims=True)
    node = {"attn_mask": mask, "nonpad_kv_seqlen": lengths, "softcap": 2.0, "qk_matmul_output_mode": mode}
    y, _, _, matrix = await attention(tuned, 4, **node)
    np.testing.assert_allclose(matrix, (PRODUCTS, capped, masked, shares)[mode], 1e-5, 1e-6)
    assert_close(y, shares @ V)


async def test_a_mask_of_one_column_is_padded_and_not_broadcast(tuned):
    (y,) = await attention(tuned, attn_mask=np.ones((4, 1), bool))
    assert_close(y, np.broadcast_to(V[:, :, :1], y.shape))


async def test_values_keep_a_type_of_their_own(tuned):
    half = V.astype(np.float16)
    node = {"K": K[:, :, 2:], "V": half[:, :, 2:], "past_key": K[:, :, :2], "past_value": half[:, :, :2]}
    y, keys, values = await attention(tuned, 3, **node)
    assert nodes.same_bits(keys, K)
    assert nodes.same_bits(values, half)
    assert y.dtype == np.float32
    assert_close(y, expected_y(), 2**-11)


async def test_windows_wider_than_any_cache_hide_nothing(tuned):
    (y,) = await attention(tuned, left_window_size=2**62, right_window_size=2**62)
    assert_close(y, expected_y())


async def test_no_keys_give_zeros_and_no_queries_give_nothing(tuned):
    y, _, _, matrix = await attention(tuned, 4, K=K[:, :, :0], V=V[:, :, :0], attn_mask=np.ones((4, 0), bool))
    assert nodes.same_bits(y, np.zeros_like(Q))
    assert matrix.shape == (2, 3, 4, 0)
    (y,) = await attention(tuned, Q=Q[:, :, :0])
    assert y.shape == (2, 3, 0, 8)


@pytest.mark.parametrize(("tokens", "head_size", "dims"), [(300, 7, 6), (2, 2, 2), (0, 8, 8)])
async def test_rotary_embedding_at_other_sizes(tuned, tokens, head_size, dims):
    x = normal(0, 2, tokens, 3, head_size)
    positions = np.random.default_rng(1).integers(0, 64, (2, tokens))
    tables = nodes.rotary(dims)
    node = {"X": x.reshape(2, tokens, 3 * head_size), "position_ids": positions, "rotary_embedding_dim": dims}
    node |= {"num_heads": 3, "cos_cache": tables["cos_cache"], "sin_cache": tables["sin_cache"]}
    (y,) = await nodes.run(tuned, "RotaryEmbedding", node)
    assert_close(y, reference.rope(x, positions, dims=dims).reshape(node["X"].shape))
