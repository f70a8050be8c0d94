"""PagedAttention beside the float64 reference. No provider of ONNX Runtime runs it without a GPU."""

import numpy as np
import pytest

from pykvweb import reference
from tests.onnx import nodes
from tests.onnx.nodes import HEAD_SIZE, Q_HEADS, ints, paged, rotary
from tests.support import assert_close, in_chrome, normal

OP = "PagedAttention"
MIXED = [5, 1, 0, 9], [6, 12, 3, 0]  # a chunk, a decode, an idle sequence and a prompt

CASES = {
    "mixed": paged(*MIXED),
    "decode": paged([1, 1, 1], [0, 4, 23]),
    "blocks of one": paged(*MIXED, block_size=1, pages=13),
    "long": paged([70, 1], [200, 130], block_size=48),
    "rotary": paged(*MIXED, **rotary()),
    "not causal in a window": paged(*MIXED, is_causal=0, local_window_size=3),
    "hints": paged(
        *MIXED, attention_metadata=ints(9, 0, 13), kv_cache_layout=b"SEPARATE", k_cache_dtype="", v_head_size=0
    ),
    "everything": paged(*MIXED, **rotary(16, 1), **nodes.norm_weights(), qk_norm_epsilon=0.5)
    | {"scale": 0.3, "softcap": 2.0, "local_window_size": 4, "head_sink": normal(5, Q_HEADS)},
}


def expected_results(node):
    """One sequence at a time, writing a token at a time."""
    pools = node["key_cache"].copy(), node["value_cache"].copy()
    outputs, edges = [], node["cumulative_sequence_length"]
    for row, past in enumerate(node["past_seqlens"]):
        start, end = edges[row : row + 2]
        if start == end:
            continue
        q, k, v = (node[name][start:end].reshape(end - start, -1, HEAD_SIZE) for name in ("query", "key", "value"))
        positions = np.arange(past + end - start)
        if "q_norm_weight" in node:
            q = nodes.rms_norm(q, node["q_norm_weight"], node["qk_norm_epsilon"])
            k = nodes.rms_norm(k, node["k_norm_weight"], node["qk_norm_epsilon"])
        if "do_rotary" in node:
            turn = {"interleaved": node["rotary_interleaved"], "dims": 2 * node["cos_cache"].shape[1]}
            q, k = (reference.rope(x, positions[past:], **turn) for x in (q, k))
        pages, offsets = np.divmod(positions, pools[0].shape[1])
        blocks = node["block_table"][row, pages]
        for pool, new in zip(pools, (k, v), strict=True):
            pool[blocks[past:], offsets[past:]] = new
        output, _ = reference.attention(
            q[None],
            *(pool[blocks, offsets][None] for pool in pools),
            causal=node.get("is_causal", 1),
            scale=node.get("scale"),
            window=node.get("local_window_size"),
            softcap=node.get("softcap"),
            sinks=node.get("head_sink"),
        )
        outputs.append(output.reshape(end - start, -1))
    return np.concatenate(outputs), *pools


def assert_results(got, expected, tolerance=1e-5):
    assert_close(got[0], expected[0], tolerance)
    for pool, wanted in zip(got[1:], expected[1:], strict=True):
        unused = np.isnan(wanted)
        assert nodes.same_bits(pool[unused], wanted[unused])
        assert_close(pool[~unused], wanted[~unused], tolerance)


@pytest.mark.parametrize("name", [in_chrome(name) if name == "everything" else name for name in CASES])
async def test_agrees_with_the_reference(tuned, name):
    assert_results(await nodes.run(tuned, OP, CASES[name], 3), expected_results(CASES[name]))


async def test_packed_float16(baseline):
    with np.errstate(invalid="ignore"):
        node = nodes.as_type(CASES["everything"], np.float16)
    got = await nodes.run(baseline, OP, nodes.packed(node), 3)
    assert {x.dtype for x in got} == {np.dtype(np.float16)}
    assert_results(got, expected_results(node), 2**-9)


async def test_pages_that_are_not_read_may_be_unmapped(tuned):
    node = paged([2, 0], [13, 6], local_window_size=4)
    expected = expected_results(node)
    node["block_table"][0, :2] = node["block_table"][1] = -1
    assert_results(await nodes.run(tuned, OP, node, 3), expected)


async def test_slot_mapping_lets_a_sequence_read_what_another_writes(tuned):
    node = paged([4, 6], [0, 0])
    for name in ("key", "value"):
        node[name][4:8] = node[name][:4]
    table = node["block_table"]
    table[1, 0] = table[0, 0]
    expected = expected_results(node)
    node["key"][:4] = 99  # skipped, so never seen
    slots = ints(-1, -1, -1, -1, *(4 * table[1, 0] + np.arange(4)), *(4 * table[1, 1] + np.arange(2)))
    assert_results(await nodes.run(tuned, OP, node | {"slot_mapping": slots}, 3), expected)


async def test_a_step_with_no_tokens_changes_nothing(tuned):
    node = paged([0, 0], [5, 2], **rotary())
    output, key_cache, _ = await nodes.run(tuned, OP, node, 3)
    assert output.shape == (0, Q_HEADS * HEAD_SIZE)
    assert nodes.same_bits(key_cache, node["key_cache"])
