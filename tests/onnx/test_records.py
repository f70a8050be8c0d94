"""Quantized caches go back and forth between pykvweb and ONNX Runtime's WebGPU plugin."""

from functools import cache

import numpy as np
import pytest

import pykvweb as kv
from pykvweb import reference
from tests.onnx import nodes, peer
from tests.onnx.nodes import KV_HEADS, Q_HEADS
from tests.support import assert_close

OP = "GroupQueryAttention"
PROMPT, SLOTS = 20, 24  # the plugin's prefill is wrong from 32 queries up on a software adapter
FORMATS = {8: "q8", 4: "ort-q4"}
SHAPES = pytest.mark.parametrize(("bits", "head_size"), [(8, 96), (4, 64)])

# One code's difference in the new token's row moves an output by about this much.
ONE_CODE = 1e-3


@pytest.fixture(scope="module")
def plugin():
    with peer.webgpu() as run:
        yield lambda node, bits=0: run(*nodes.split(OP, node), bits)


@pytest.fixture(scope="module")
def their_run(plugin):
    """ONNX Runtime's outputs for the prompt, and for one more token."""

    @cache
    def run(bits, head_size):
        first = plugin(prompt(bits, head_size), bits)
        return first, plugin(step(head_size, *first[1:]), bits)

    return run


def prompt(bits, head_size):
    blank = np.zeros((1, KV_HEADS, SLOTS, 1 + head_size * bits // 32), np.float32)
    node = nodes.group_query(PROMPT, [PROMPT], head_size=head_size, past_key=blank, past_value=blank)
    node["value"][0, 3] = 0  # a zero row has a record of its own
    return node | nodes.rotary(head_size)


def step(head_size, key, value):
    node = nodes.group_query(1, [PROMPT + 1], head_size=head_size, seed=20, past_key=key, past_value=value)
    return node | nodes.rotary(head_size)


def heads(node, head_size):
    return [node[name].reshape(1, node[name].shape[1], -1, head_size) for name in ("query", "key", "value")]


def assert_same_records(got, expected, bits):
    """A GPU may round a division differently, which moves a value next to a boundary by one code."""
    assert got.shape == expected.shape
    scales = [x[..., 0].view(np.float32) for x in (got, expected)]
    np.testing.assert_allclose(*scales, rtol=1e-6)
    codes = np.stack([np.ascontiguousarray(x[..., 1:]).view(np.uint8) for x in (got, expected)]).astype(int)
    ours, theirs = np.stack([codes & 15, codes >> 4], axis=-1) if bits == 4 else codes
    assert np.abs(ours - theirs).max() <= 1
    assert (ours != theirs).mean() < 1e-3


@SHAPES
async def test_kv_cache_bits_writes_their_bytes(gpu, their_run, bits, head_size):
    expected, _ = their_run(bits, head_size)
    got = await nodes.run(gpu, OP, prompt(bits, head_size), 3, bits)
    assert_close(got[0], expected[0], ONE_CODE)
    for side in (1, 2):
        assert (got[side].dtype, got[side].shape) == (expected[side].dtype, expected[side].shape)
        assert_same_records(got[side][:, :, :PROMPT], expected[side][:, :, :PROMPT], bits)


@SHAPES
async def test_their_cache_goes_on_with_kv_cache_bits(gpu, their_run, bits, head_size):
    (_, *past), expected = their_run(bits, head_size)
    past = np.array(past)
    past[:, :, :, PROMPT:] = nodes.junk(*past[:, :, :, PROMPT:].shape)
    got = await nodes.run(gpu, OP, step(head_size, *past), 3, bits)
    assert_close(got[0], expected[0], ONE_CODE)
    untouched = np.r_[:PROMPT, PROMPT + 1 : SLOTS]
    for side in (1, 2):
        assert_same_records(got[side][:, :, : PROMPT + 1], expected[side][:, :, : PROMPT + 1], bits)
        assert nodes.same_bits(got[side][:, :, untouched], past[side - 1][:, :, untouched])


@SHAPES
@pytest.mark.parametrize("layout", [kv.Contiguous(), kv.Paged(8)], ids=["contiguous", "paged"])
async def test_their_cache_goes_on_as_a_kv_cache(tuned, their_run, bits, head_size, layout):
    (_, key, value), expected = their_run(bits, head_size)
    with await kv.KVCache.from_ort(tuned, key, value, bits, SLOTS, lens=[PROMPT], layout=layout) as cache:
        got = await kv.attention(*heads(step(head_size, key, value), head_size), cache=cache, rope=kv.Rope())
    assert_close(got.reshape(expected[0].shape), expected[0], ONE_CODE)


@SHAPES
async def test_our_cache_goes_on_there(tuned, plugin, bits, head_size):
    with kv.KVCache(tuned, KV_HEADS, head_size, SLOTS, format=FORMATS[bits]) as cache:
        await cache.append(*heads(prompt(bits, head_size), head_size)[1:], rope=kv.Rope())
        room = [(0, 0), (0, 0), (0, SLOTS - PROMPT), (0, 0)]
        node = step(head_size, *(np.pad(words, room).view(np.float32) for words in await cache.to_ort()))
        ours = await kv.attention(*heads(node, head_size), cache=cache, rope=kv.Rope())
        our_records = await cache.to_ort()
    output, *present = plugin(node, bits)
    assert_close(output, ours.reshape(output.shape), ONE_CODE)
    for got, expected in zip(our_records, present, strict=True):
        assert_same_records(got, expected[:, :, : PROMPT + 1], bits)


@pytest.mark.parametrize("bits", [8, 4])
async def test_a_float16_model_sees_the_same_records_as_twice_the_elements(tuned, bits):
    half = nodes.as_type(nodes.group_query(5, [5, 3], head_size=64), np.float16)
    full = half | {name: half[name].astype(np.float32) for name in ("query", "key", "value")}
    results = {}
    for dtype, node in ((np.float16, half), (np.float32, full)):
        _, key, value = await nodes.run(tuned, OP, node, 3, bits)
        node = node | {name: node[name][:, :1] for name in ("query", "key", "value")}
        node |= {"past_key": key, "past_value": value, "seqlens_k": nodes.ints(5, 3), "total_sequence_length": 6}
        results[dtype] = await nodes.run(tuned, OP, node, 3, bits)
    output, *present = results[np.float32]
    assert present[0].shape == (2, KV_HEADS, 6, 1 + 2 * bits)
    expected = [output.astype(np.float16), *(x.view(np.float16) for x in present)]
    assert all(map(nodes.same_bits, results[np.float16], expected))


@pytest.mark.parametrize("bits", [8, 4])
async def test_features_that_onnx_runtime_refuses_work_on_records(tuned, bits):
    """Its plugin takes no window or sinks with a quantized cache. The past comes as `to_ort` gives it."""
    node = nodes.group_query(1, [PROMPT + 1], head_size=64, local_window_size=6, softcap=2.0, smooth_softmax=1)
    with kv.KVCache(tuned, KV_HEADS, 64, SLOTS, format=FORMATS[bits]) as cache:
        await cache.append(*heads(prompt(bits, 64), 64)[1:])
        node["past_key"], node["past_value"] = await cache.to_ort()
        q, k, v = heads(node, 64)
        await cache.append(k, v)
        expected, _ = reference.attention(q, *await cache.read(), window=6, softcap=2.0, sinks=np.zeros(Q_HEADS))
    (got,) = await nodes.run(tuned, OP, node, 1, bits)
    assert_close(got.reshape(expected.shape), expected)


async def test_qk_norm_agrees_with_the_plugin(tuned, plugin):
    node = nodes.group_query(1, [12], 16, qk_norm_epsilon=0.5, **nodes.norm_weights(), **nodes.rotary())
    got, expected = await nodes.run(tuned, OP, node, 3), plugin(node)
    assert_close(got[0], expected[0])
    assert_close(got[1][:, :, :12], expected[1][:, :, :12])
