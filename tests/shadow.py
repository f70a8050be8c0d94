"""A cache beside a float64 account of it. Every call on the one is checked against the other."""

import numpy as np

import pykvweb as kv
from pykvweb import reference
from tests.support import assert_close, soil


def _rms_norm(x, weight, eps):
    x = x.astype(np.float64)
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + eps) * weight


class Shadow:
    """Starts with junk in every slot, and shuffled pages."""

    def __init__(self, gpu, kv_heads, head_dim, capacity, batch=1, v_head_dim=None, format="q8", layout=None):
        self.cache = kv.KVCache(gpu, kv_heads, head_dim, capacity, batch, v_head_dim, format, layout)
        soil(self.cache)
        self.reach = layout.window if isinstance(layout, kv.Ring) else None
        self.rows = [[np.zeros((0, kv_heads, d)) for d in (head_dim, v_head_dim or head_dim)] for _ in range(batch)]
        # A ring forgets, so a plain cache of the same format shows what each token was rounded to.
        self._plain = kv.KVCache(gpu, kv_heads, head_dim, capacity, batch, v_head_dim, format)

    def truncate(self, lengths):
        self.cache.truncate(lengths)
        self._plain.truncate(lengths)
        self.rows = [[x[:n] for x in row] for row, n in zip(self.rows, lengths, strict=True)]

    async def attend(self, q, k=None, v=None, *, q_lens=None, rope=None, qk_norm=None, positions=None, **options):
        counts = q_lens or [q.shape[1]] * len(q)
        out, lse = await kv.attention(
            q, k, v, cache=self.cache, q_lens=q_lens, rope=rope, qk_norm=qk_norm, positions=positions,
            return_lse=True, **options
        )  # fmt: skip

        def prepared(x, row, start, weight):
            x = x[row, : counts[row]]
            if qk_norm:
                x = _rms_norm(x, getattr(qk_norm, weight), qk_norm.eps)
            at = np.arange(start, start + len(x)) if positions is None else positions[row, : len(x)]
            return reference.rope(x, at, rope.theta, rope.interleaved, rope.dims) if rope else x

        if k is not None:
            await kv.attention(
                q, k, v, cache=self._plain, q_lens=q_lens, rope=rope, qk_norm=qk_norm, positions=positions
            ) if qk_norm else await self._plain.append(k, v, rope, q_lens, positions=positions)
            for row, (keys, values) in enumerate(self.rows):
                new = prepared(k, row, len(keys), "k_weight"), v[row, : counts[row]]
                self.rows[row] = [np.concatenate(pair) for pair in zip((keys, values), new, strict=True)]
        assert self.cache.lengths == [len(keys) for keys, _ in self.rows]

        stored = await self._plain.read()
        options.setdefault("window", self.reach)
        bias = options.pop("bias", None)
        for row, (count, length) in enumerate(zip(counts, self.cache.lengths, strict=True)):
            assert not out[row, count:].any()
            if not count:
                continue
            if bias is not None:
                whole = np.broadcast_to(bias, (len(q), q.shape[2], q.shape[1], max(self.cache.lengths)))
                options["bias"] = whole[row, :, :count, :length]
            queries = prepared(q, row, length - count, "q_weight")[None]
            expected, expected_lse = reference.attention(queries, *(x[row, None, :length] for x in stored), **options)
            assert_close(out[row, :count], expected[0], 2e-5)
            np.testing.assert_allclose(lse[row, :count], expected_lse[0], rtol=2e-5, atol=2e-5)
        return out

    async def check_contents(self, losses):
        """`read` gives the tokens that were appended, less what K's and V's formats may lose."""
        for side, (held, loss) in enumerate(zip(await self.cache.read(), losses, strict=True)):
            expected = np.zeros(held.shape)
            for row, pair in enumerate(self.rows):
                tokens = pair[side][-(self.reach or len(pair[side])) :]
                expected[row, : len(tokens)] = tokens
            assert_close(held, expected, loss)
