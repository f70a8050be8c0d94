"""Builds nodes by input name, and runs them under the promises that hold for every call. It needs NumPy alone."""

import numpy as np

import pykvweb as kv
from tests.support import normal

INPUTS = {
    "Attention": "Q K V attn_mask past_key past_value nonpad_kv_seqlen",
    "RotaryEmbedding": "X cos_cache sin_cache position_ids",
    "GroupQueryAttention": "query key value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache "
    "position_ids attention_bias head_sink k_scale v_scale q_norm_weight k_norm_weight query_seqlens",
    "PagedAttention": "query key value key_cache value_cache cumulative_sequence_length past_seqlens block_table "
    "cos_cache sin_cache slot_mapping head_sink q_norm_weight k_norm_weight k_scale v_scale attention_metadata",
}
Q_HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 32


def split(op, node):
    """One dict of inputs and attributes, as `kv.onnx.run` takes them. None leaves either out."""
    names = INPUTS[op].split()
    inputs = [node.get(name) for name in names]
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs, {name: value for name, value in node.items() if name not in names and value is not None}


async def run(gpu, op, node, outputs=1, kv_cache_bits=0):
    """Whether it returns or raises, the inputs are as they were, no result is a view of one, and no GPU bytes leak."""
    inputs, attributes = split(op, node)
    arrays = [x for x in inputs if isinstance(x, np.ndarray)]
    before = gpu.allocated_bytes, [x.tobytes() for x in arrays]
    try:
        results = await kv.onnx.run(gpu, op, inputs, attributes, outputs, kv_cache_bits)
    finally:
        assert (gpu.allocated_bytes, [x.tobytes() for x in arrays]) == before
    assert len(results) == outputs
    assert not any(np.shares_memory(result, x) for result in results for x in arrays)
    return results


def ints(*values):
    return np.array(values, np.int32)


def junk(*shape):
    """NaNs that all differ in their bits, signalling ones among them."""
    return (0x7F800001 + np.arange(np.prod(shape), dtype=np.uint32)).view(np.float32).reshape(shape)


def same_bits(got, expected):
    return (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def rotary(dims=HEAD_SIZE, interleaved=0, positions=64):
    """The tables of `reference.rope`."""
    angles = np.arange(positions)[:, None] * 10000.0 ** (-np.arange(0, dims, 2) / dims)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    return {"do_rotary": 1, "rotary_interleaved": interleaved, "cos_cache": cos, "sin_cache": sin}


def norm_weights(head_size=HEAD_SIZE):
    return {"q_norm_weight": 1 + normal(8, head_size) / 4, "k_norm_weight": 1 + normal(9, head_size) / 4}


def rms_norm(x, weight, epsilon):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * weight


def packed(node):
    query = np.concatenate([node["query"], node["key"], node["value"]], axis=-1)
    return node | {"query": query, "key": None, "value": None}


def as_type(node, dtype):
    return {name: x.astype(dtype) if getattr(x, "dtype", None) == np.float32 else x for name, x in node.items()}


def group_query(tokens, ends, slots=None, total=None, head_size=HEAD_SIZE, seed=0, **more):
    """A step of `tokens` after which the rows have these lengths, with a past of `slots`, if any."""
    batch = len(ends)
    node = {
        "num_heads": Q_HEADS,
        "kv_num_heads": KV_HEADS,
        "query": normal(seed, batch, tokens, Q_HEADS * head_size),
        "key": normal(seed + 1, batch, tokens, KV_HEADS * head_size),
        "value": normal(seed + 2, batch, tokens, KV_HEADS * head_size),
        "seqlens_k": ints(*ends) - 1,
        "total_sequence_length": np.array(total or max(ends), np.int32),
    }
    if slots is not None:
        node["past_key"], node["past_value"] = normal(seed + 3, 2, batch, KV_HEADS, slots, head_size)
    return node | more


def paged(counts, past, block_size=4, pages=6, **more):
    """Shuffled blocks, with junk in every slot that holds no token and -1 for every page that is not needed."""
    batch, tokens = len(counts), sum(counts)
    table = np.random.default_rng(0).permutation(batch * pages).astype(np.int32).reshape(batch, pages)
    pools = junk(2, batch * pages, block_size, KV_HEADS, HEAD_SIZE)
    for row, (count, length) in enumerate(zip(counts, past, strict=True)):
        page, offset = np.divmod(np.arange(length), block_size)
        pools[:, table[row, page], offset] = normal(10 + row, 2, length, KV_HEADS, HEAD_SIZE)
        table[row, -(-(length + count) // block_size) :] = -1
    return {
        "num_heads": Q_HEADS,
        "kv_num_heads": KV_HEADS,
        "query": normal(0, tokens, Q_HEADS * HEAD_SIZE),
        "key": normal(1, tokens, KV_HEADS * HEAD_SIZE),
        "value": normal(2, tokens, KV_HEADS * HEAD_SIZE),
        "key_cache": pools[0],
        "value_cache": pools[1],
        "cumulative_sequence_length": ints(0, *np.cumsum(counts)),
        "past_seqlens": ints(*past),
        "block_table": table,
    } | more
