"""GroupQueryAttention beside ONNX Runtime's CPU provider."""

import ml_dtypes
import numpy as np
import pytest

from tests.onnx import nodes, peer
from tests.onnx.nodes import HEAD_SIZE, Q_HEADS, group_query, ints, rotary
from tests.support import assert_close, normal

OP = "GroupQueryAttention"
SINKS = normal(5, Q_HEADS)


def read_only(node):
    return node | {"key": node["key"][:, :0], "value": node["value"][:, :0]}


def sliding(tokens, ends, slots, **more):
    return group_query(tokens, ends, slots, local_window_size=4, sliding_window_cache=1, **more)


def masking(bias):
    bias[..., 1::3] = -np.inf
    return bias


CASES = {
    "prompt": group_query(9, [9, 9]),
    "long prompt": group_query(150, [150]),
    "prompt into a static cache": group_query(9, [9], 16),
    "prompt into an empty growing cache": group_query(9, [9], 0),
    "ragged prompt": group_query(9, [3, 9, 5], 12, **rotary()),
    "static decode": group_query(1, [7, 12, 1], 16),
    "growing decode": group_query(1, [7, 12, 1], 11),
    "total above every length": group_query(1, [7, 3], 16, total=14),
    "static chunk": group_query(5, [12], 16),
    "growing chunk": group_query(5, [12], 7),
    "packed": nodes.packed(group_query(5, [12], 16)),
    "packed with rotary": nodes.packed(group_query(1, [7, 12], 16, **rotary())),
    "read only": read_only(group_query(3, [12], 12, **rotary())),
    "read only, static and ragged": read_only(group_query(1, [7, 12], 16, **rotary())),
    "read only prompt": read_only(group_query(9, [9, 4], 9, **rotary())),
    "read only with position_ids": read_only(group_query(2, [12], 12, position_ids=np.array([[40, 2]]), **rotary())),
    "interleaved rotary": group_query(5, [12], 16, **rotary(interleaved=1)),
    "partial rotary": group_query(5, [12], 16, **rotary(16)),
    "position_ids": group_query(3, [12], 16, position_ids=np.array([[40, 2, 17]]), **rotary()),
    "position_ids in a batch": group_query(1, [7, 12], 16, position_ids=np.array([[40], [2]]), **rotary()),
    "position_ids on a prompt": group_query(3, [3, 3], position_ids=np.array([[40, 2, 17], [5, 6, 7]]), **rotary()),
    "scale": group_query(5, [12], 16, scale=0.7),
    "scale of 0 is the default": group_query(5, [12], 16, scale=0.0),
    "softcap": group_query(5, [12], 16, softcap=0.8),
    "window": group_query(9, [9, 9], local_window_size=3),
    "window of one": group_query(1, [7, 12], 16, local_window_size=1),
    "bias": group_query(1, [7, 12], 16, attention_bias=normal(6, 2, Q_HEADS, 1, 12)),
    "bias that broadcasts and masks": group_query(9, [9, 4], attention_bias=masking(normal(6, 1, 1, 9, 9))),
    "bias past every length": group_query(1, [7, 3], 16, total=14, attention_bias=normal(6, 1, Q_HEADS, 1, 14)),
    "head_sink": group_query(5, [12], 16, head_sink=SINKS),
    "smooth_softmax": group_query(5, [12], 16, smooth_softmax=1),
    "not causal": group_query(9, [9, 4], causal=0),
    "not causal after a past": group_query(5, [12], 16, causal=0),
    "query_seqlens": group_query(5, [7, 11, 3], 16, total=16, query_seqlens=ints(5, 0, 2), **rotary()),
    "query_seqlens, growing": group_query(5, [9, 3], 4, total=9, query_seqlens=ints(5, 2)),
    "query_seqlens with position_ids": group_query(
        3, [3, 2], 8, query_seqlens=ints(3, 2), position_ids=np.array([[40, 2, 17], [5, 9, 0]]), **rotary()
    ),
    "sliding cache, not yet full": sliding(1, [3, 6], 6),
    "sliding cache, evicting": sliding(1, [7, 8, 9, 10, 31], 6, **rotary()),
    "sliding cache of the window's size": sliding(1, [5, 20], 4),
    "sliding cache, a step longer than it": sliding(9, [22], 6, attention_bias=normal(6, 1, 1, 9, 22)),
    "sliding cache with query_seqlens": sliding(
        5, [22, 9, 4], 6, query_seqlens=ints(5, 0, 3), attention_bias=normal(6, 1, Q_HEADS, 5, 22)
    ),
    "sliding cache, a prompt": sliding(9, [9], 6, position_ids=np.arange(40, 13, -3)[None], **rotary()),
    "scores": group_query(5, [12], 16, qk_output=1, softcap=2.0, attention_bias=masking(normal(6, 1, 1, 5, 12))),
    "scores in a window": group_query(9, [9, 4], qk_output=1, local_window_size=3),
    "scores, not causal": group_query(9, [9, 4], qk_output=1, causal=0),
    "probabilities": group_query(1, [7, 3], 16, total=14, qk_output=2, head_sink=SINKS),
    "defaults spelled out": group_query(
        1, [7], 16, k_quant_type=b"NONE", v_quant_type="NONE", smooth_softmax=-1, local_window_size=-1, softcap=0.0
    ),
    "everything": nodes.packed(
        group_query(5, [7, 11, 3], 16, query_seqlens=ints(5, 4, 2), head_sink=SINKS, **rotary(16, 1))
        | {"softcap": 3.0, "scale": 0.3, "local_window_size": 4, "attention_bias": normal(6, 3, 1, 5, 11)}
    ),
}


def resident(node, end):
    """How many rows of the present the schema specifies."""
    if not node.get("sliding_window_cache"):
        return end
    slots = node["past_key"].shape[2]
    while end > slots:
        end -= slots - node["local_window_size"] + 1
    return end


async def compare(gpu, node, tolerance):
    outputs = 4 if "qk_output" in node else 3
    got = await nodes.run(gpu, OP, node, outputs)
    expected = peer.on_cpu(*nodes.split(OP, node), outputs)
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in expected]
    ends = node["seqlens_k"] + 1
    counts = node.get("query_seqlens", np.minimum(ends, node["query"].shape[1]))
    for row, (count, end) in enumerate(zip(counts, ends, strict=True)):
        assert_close(got[0][row, :count], expected[0][row, :count], tolerance)
        assert not got[0][row, count:].any()
        for side in (1, 2):
            assert_close(*(x[side][row, :, : resident(node, end)] for x in (got, expected)), tolerance)
        if outputs == 4:
            np.testing.assert_allclose(got[3][row, :, :count], expected[3][row, :, :count], tolerance, tolerance)


@pytest.mark.parametrize("name", CASES)
async def test_agrees_with_the_cpu_provider(tuned, name):
    await compare(tuned, CASES[name], 1e-5)


@pytest.mark.parametrize("name", ["static decode", "everything", "probabilities"])
async def test_agrees_on_default_limits(baseline, name):
    await compare(baseline, CASES[name], 1e-5)


@pytest.mark.parametrize("name", ["ragged prompt", "everything", "probabilities"])
async def test_float16_agrees_with_the_cpu_provider(tuned, name):
    await compare(tuned, nodes.as_type(CASES[name], np.float16), 2**-9)


async def test_bfloat16_is_float32_rounded(tuned):
    node = nodes.as_type(group_query(5, [12], 7, **rotary()), ml_dtypes.bfloat16)
    widened = {name: x.astype(np.float32) if np.ndim(x) > 1 else x for name, x in node.items()}
    for got, expected in zip(await nodes.run(tuned, OP, node, 3), peer.on_cpu(*nodes.split(OP, widened)), strict=True):
        assert got.dtype == ml_dtypes.bfloat16
        assert_close(got, expected, 2**-8)


@pytest.mark.parametrize(
    ("attributes", "epsilons"),
    [
        ({}, (1e-6, 1e-6)),
        ({"qk_norm_epsilon": 0.5}, (0.5, 0.5)),
        ({"q_norm_epsilon": 2.0, "k_norm_epsilon": 0.3}, (2, 0.3)),
    ],
)
async def test_qk_norm_comes_before_rotary(tuned, attributes, epsilons):
    """The CPU provider has no QK-norm, so it is given heads that are normed already."""
    node, weights = group_query(5, [12], 7, **rotary()), nodes.norm_weights()
    normed = dict(node)
    for name, weight, epsilon in zip(("query", "key"), weights.values(), epsilons, strict=True):
        heads = nodes.rms_norm(node[name].reshape(-1, HEAD_SIZE), weight, epsilon)
        normed[name] = heads.reshape(node[name].shape).astype(np.float32)
    got = await nodes.run(tuned, OP, node | weights | attributes, 3)
    for ours, theirs in zip(got, peer.on_cpu(*nodes.split(OP, normed)), strict=True):
        assert_close(ours, theirs)


async def test_junk_in_unused_places_is_kept_and_never_read(gpu):
    past, counts = [2, 11, 1], [5, 0, 2]
    positions = np.arange(15).reshape(3, 5)
    clean = group_query(5, [7, 11, 3], 16, query_seqlens=ints(*counts), position_ids=positions, **rotary())
    expected = peer.on_cpu(*nodes.split(OP, clean))
    dirty = {name: np.copy(x) if np.ndim(x) else x for name, x in clean.items()}
    for row, (length, count) in enumerate(zip(past, counts, strict=True)):
        dirty["position_ids"][row, count:] = -7
        for unused in (
            *(dirty[name][row, :, length:] for name in ("past_key", "past_value")),
            *(dirty[name][row, count:] for name in ("query", "key", "value")),
        ):
            unused[:] = nodes.junk(*unused.shape)
    output, *present = await nodes.run(gpu, OP, dirty, 3)
    for row, (length, count) in enumerate(zip(past, counts, strict=True)):
        assert_close(output[row, :count], expected[0][row, :count])
        assert not output[row, count:].any()
        untouched = np.r_[:length, length + count : 16]
        for got, name in zip(present, ("past_key", "past_value"), strict=True):
            assert nodes.same_bits(got[row][:, untouched], dirty[name][row][:, untouched])


async def test_a_sliding_cache_decodes_like_a_full_one(tuned):
    whole = group_query(20, [20], local_window_size=4, **rotary())
    expected = peer.on_cpu(*nodes.split(OP, whole))[0]
    past = nodes.junk(2, 1, nodes.KV_HEADS, 6, HEAD_SIZE)
    for start, end in [(0, 3), (3, 4), (4, 13), (13, 14), (14, 15), (15, 20)]:
        step = sliding(end - start, [end], None, past_key=past[0], past_value=past[1], **rotary())
        step |= {name: whole[name][:, start:end] for name in ("query", "key", "value")}
        output, *past = await nodes.run(tuned, OP, step, 3)
        assert_close(output, expected[:, start:end])
