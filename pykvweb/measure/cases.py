"""One benchmark case: its data, the float64 answer, and our own kernels' time on it."""

import statistics
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from pykvweb import reference
from pykvweb.cache import KVCache
from pykvweb.calls import row_table
from pykvweb.checks import Floats
from pykvweb.errors import DeviceError
from pykvweb.measure.bandwidth import Streamer, copy
from pykvweb.planner import Operation, Plan
from pykvweb.planner.storage import sides
from pykvweb.program import Program
from pykvweb.recipe import ceil_div
from pykvweb.store import Store

ROTATION = 8  # decode takes this many caches in turn, so that it reads memory and not the GPU's own cache
TOLERANCE = 3e-3


def random_tokens(seed: int, tokens: int, heads: int, head_dim: int) -> Floats:
    """[1, tokens, heads, head_dim] with unit variance. f16 holds them exactly, so the peer gets the same."""
    steps = np.random.default_rng(seed).integers(-887, 888, (1, tokens, heads, head_dim), np.int16)
    return np.asarray(steps * np.float32(1 / 512))


@dataclass(frozen=True)
class Case:
    """The last q.shape[1] tokens of k and v are appended in the timed run; the rest are there already."""

    q: Floats
    k: Floats
    v: Floats
    repeats: int
    streamer: Streamer
    window: int | None = None

    @property
    def past(self) -> int:
        return int(self.k.shape[1] - self.q.shape[1])

    @property
    def caches(self) -> int:
        return ROTATION if self.past else 1


class Oracle:
    """The reference on a sample, as all of it would take minutes in a tab: two kv heads, and up to 16 queries."""

    def __init__(self, case: Case, kv_heads: list[int], keys: Floats, values: Floats) -> None:
        tokens, q_heads = case.q.shape[1:3]
        group = q_heads // case.k.shape[2]
        self._tokens = np.unique(np.linspace(0, tokens - 1, 16).astype(int))
        self._heads = [head * group + i for head in kv_heads for i in range(group)]
        positions = case.past + self._tokens
        self._expected, _ = reference.attention(
            self._sample(case.q), keys, values, positions=positions, window=case.window
        )

    @classmethod
    async def over(cls, case: Case, cache: KVCache) -> "Oracle":
        """From a cache that holds all of the case's tokens."""
        heads, slots = sorted({0, cache.spec.kv_heads - 1}), cache.state.held_slots()[0]
        held = []
        for side, format in sides(cache.spec):
            rows = [format.decode(*await cache.state.store.read_rows(side, head, slots)) for head in heads]
            held.append(np.stack(rows, axis=1)[None])
        return cls(case, heads, *held)

    def _sample(self, array: Floats) -> Floats:
        return array[:, self._tokens][:, :, self._heads]

    def error(self, out: Floats) -> float:
        return reference.relative_error(self._sample(out), self._expected)


@dataclass(frozen=True)
class Timing:
    microseconds: float
    error: float
    route: str


async def time_ours(case: Case, cache: KVCache, oracle: Oracle) -> Timing:
    """Time the very dispatches that `kv.attention` runs: append, attend and merge. `cache` holds every token."""
    device, spec = cache.device, cache.spec
    q_len, q_heads = case.q.shape[1:3]
    operation = Operation(q_heads, scale=spec.head_dim**-0.5, window=case.window)
    plan = Plan(spec, operation, q_len, case.k.shape[1], device.caps)
    new = np.concatenate([x[0, -q_len:].reshape(q_len, -1) for x in (case.q, case.k, case.v)], axis=1)
    with ExitStack() as stack:
        stores = [cache.state.store] + [stack.enter_context(Store(device, spec)) for _ in range(case.caches - 1)]
        recordings, error = [], 0.0
        for store in stores:
            outs = []
            for name, buffer in store.named.items() if store is not stores[0] else ():
                await copy(device, stores[0].named[name], buffer)
            for start in range(0, q_len, plan.chunk):
                program = stack.enter_context(await Program.build(device, plan.recipe(), store.named))
                count, at = min(plan.chunk, q_len - start), case.past + start
                program.write("qkv", new[start : start + count])
                program.write("rows", row_table(at, count, at + count, at, count))
                program.run()
                outs.append(await program.read("out", (1, count, q_heads, spec.v_head_dim)))
                recordings += program.recordings
            found = oracle.error(np.concatenate(outs, axis=1))
            if not found < TOLERANCE:
                raise DeviceError(f"{plan.route} is wrong on {device.adapter}: relative error {found:.2g}; not timed")
            error = max(error, found)
        rounds = ceil_div(case.repeats, case.caches) + 1  # the first is not counted
        await case.streamer.warm_up()
        times = np.reshape(await device.time(recordings * rounds), (rounds * case.caches, -1)).sum(axis=1)
    return Timing(float(statistics.median(times[case.caches :])), error, plan.route)
