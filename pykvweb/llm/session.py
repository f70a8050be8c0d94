"""One set of caches for a model, and the recorded programs that fill them. It works in token ids alone."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pykvweb.checks import Floats
from pykvweb.closing import Closing
from pykvweb.device import Buffer
from pykvweb.errors import ModelError
from pykvweb.llm.builder import HISTORY, Builder
from pykvweb.llm.llama import Llama
from pykvweb.llm.weights import Weights
from pykvweb.planner import CacheSpec, Plan
from pykvweb.planner.sizing import submit_work, workspace_limit
from pykvweb.program import Program, compile_kernels
from pykvweb.recipe import Recipe
from pykvweb.rope import turn_rates
from pykvweb.state import CacheState, row_table

Rows = Sequence[Sequence[int]]

_BROKEN = 0xFFFFFFFF  # as in sample.wgsl
NOT_FINITE = "the model's logits are not finite; its weights hold NaN or infinity, or are damaged"


class Session(Closing):
    prefill: Program
    decode: Program

    def __init__(self, family: Llama, weights: Weights, specs: Sequence[CacheSpec]) -> None:
        self.family = family
        self.weights = weights
        self.device = weights.device
        self.batch = specs[0].batch
        self.capacity = specs[0].capacity
        self._owned = ExitStack()
        with self.closed_on_error():
            self.caches = [self._owned.enter_context(CacheState(self.device, spec)) for spec in specs]
            self.chunk = self._chunk()

    def close(self) -> None:
        self._owned.close()

    @property
    def lengths(self) -> list[int]:
        return self.caches[0].lengths

    @property
    def cache_bytes(self) -> int:
        return sum(cache.store.nbytes for cache in self.caches)

    def plans(self, tokens: int) -> list[Plan]:
        """Each layer's plan for runs of this many tokens."""
        specs = [cache.spec for cache in self.caches]
        plans = {
            spec: Plan(spec, self.family.operation, tokens, self.capacity, self.device.caps) for spec in set(specs)
        }
        return [plans[spec] for spec in specs]

    def _chunk(self) -> int:
        """Tokens a row in one prefill run, whose submits are a layer each."""
        caps, family = self.device.caps, self.family
        layer_weights = 4 * family.hidden_size * (family.hidden_size + family.intermediate_size)
        widest = 4 * self.batch * max(family.hidden_size, family.intermediate_size)
        most = min(submit_work(caps) // (layer_weights * self.batch), workspace_limit(caps) // widest)
        tokens = max(min(most, 64 if caps.software else 512, self.capacity), 1)
        return min(plan.chunk for plan in self.plans(tokens))

    async def build(self, decode: bool) -> None:
        """Record prefill, and if asked, a decode step. Their kernels compile side by side."""
        recipes = [self._body(self.chunk, single=False).recipe()]
        if decode:
            build = self._body(1, single=True)
            self.family.head(build, 1)
            build.sample("logits", self.family.vocab_size)
            recipes.append(build.recipe())
        await compile_kernels(self.device, *recipes)
        self.prefill = await self._record(recipes[0])
        if decode:
            self.decode = await self._record(recipes[1])

    def _body(self, tokens: int, single: bool) -> Builder:
        build = Builder(self.weights.matrices, self.device.caps, self.batch, tokens, single)
        plans = self.plans(tokens)

        def attend(layer: int) -> None:
            if not single:
                build.new_submit()
            build.attention(plans[layer], f"{layer}.cache.")

        self.family.body(build, attend)
        return build

    async def _record(self, recipe: Recipe) -> Program:
        lent = dict(self.weights.named)
        for layer, cache in enumerate(self.caches):
            lent |= {f"{layer}.cache.{name}": buffer for name, buffer in cache.store.named.items()}
        program = self._owned.enter_context(await Program.build(self.device, recipe, lent))
        program.write("tables", turn_rates(self.family.frequencies))
        return program

    def set_lengths(self, lengths: list[int]) -> None:
        for cache in self.caches:
            cache.reserve(lengths)
            cache.settle(lengths)

    def _start(self, program: Program, rows: Rows, tokens: int, steps: int = 1) -> None:
        """Write a run's tokens and counts, and make room for all of its steps."""
        past, counts = np.array(self.lengths), np.array([len(row) for row in rows])
        self.set_lengths(self.caches[0].grown((counts * steps).tolist()))
        program.write("ids", np.array([[*row, *[0] * (tokens - len(row))] for row in rows], np.uint32))
        program.write("rows", row_table(past, counts, past + counts, past, counts, 0))

    async def feed(self, rows: Rows) -> None:
        """Put tokens in the caches. No logits are made."""
        for start in range(0, max(map(len, rows)), self.chunk):
            self._start(self.prefill, [row[start : start + self.chunk] for row in rows], self.chunk)
            self.prefill.run()
            await self.device.check()

    async def trace(self, ids: Sequence[int]) -> list[Floats]:
        """Feed one row a layer at a time, and give each layer's packed q, k and v before RoPE: [tokens, values]."""
        width = self.family.operation.token_values(self.caches[0].spec)
        layers = [np.empty((len(ids), width), np.float32) for _ in self.caches]
        for start in range(0, len(ids), self.chunk):
            self._start(self.prefill, [ids[start : start + self.chunk]], self.chunk)
            # Each submit but the last ends just before a layer's attention.
            for qkv, recording in zip(layers, self.prefill.recordings, strict=False):
                self.device.submit([recording])
                part = qkv[start : start + self.chunk]
                part[:] = await self.prefill.read("qkv", part.shape)
                if not np.isfinite(part).all():
                    raise ModelError(NOT_FINITE)
        return layers

    @property
    def logit_tokens(self) -> int:
        """The most tokens a row whose logits one run can make."""
        caps = self.device.caps
        most = min(workspace_limit(caps) // 4, submit_work(caps) // self.family.hidden_size)
        return max(min(self.chunk, most // (self.batch * self.family.vocab_size)), 1)

    async def build_head(self, tokens: int, lent: Mapping[str, Buffer]) -> Program:
        """From the tokens that were just fed to their `logits`, which are its own buffer unless that is `lent`."""
        build = Builder(self.weights.matrices, self.device.caps, self.batch, tokens, single=False)
        self.family.head(build, self.chunk)
        recipe = build.recipe()
        recipe = replace(recipe, buffers={name: n for name, n in recipe.buffers.items() if name not in lent})
        return await Program.build(self.device, recipe, {**lent, **self.weights.named, **self.prefill.named})

    async def score(self, rows: Rows) -> Floats:
        """Feed rows of equal length, and give the logits after each token: [batch, tokens, vocab]."""
        vocab, count = self.family.vocab_size, len(rows[0])
        step = min(self.logit_tokens, count)
        logits = np.empty((self.batch, count, vocab), np.float32)
        with await self.build_head(step, {}) as head:
            for start in range(0, count, step):
                await self.feed([row[start : start + step] for row in rows])
                head.run()
                part = await head.read("logits", (self.batch, step, vocab))
                logits[:, start : start + step] = part[:, : count - start]
        if not np.isfinite(logits).all():
            raise ModelError(NOT_FINITE)
        return logits

    async def sample(self, last: Sequence[int], steps: int, temperature: float, seed: int) -> NDArray[np.uint32]:
        """Feed each row's last token and decode on: [batch, steps] new tokens, from one replay and one readback."""
        self.start_sampling(last, steps, temperature, seed)
        return await self.sampled(steps)

    def start_sampling(self, last: Sequence[int], steps: int, temperature: float, seed: int) -> None:
        self._start(self.decode, [[token] for token in last], 1, steps)
        self.device.write(self.decode.named["sampling"], struct.pack("<fQ", temperature, seed))
        self.decode.run(steps)

    async def sampled(self, steps: int) -> NDArray[np.uint32]:
        positions = np.array(self.lengths)[:, None] + 1 - steps + np.arange(steps)
        history = await self.decode.read("history", (self.batch, HISTORY), np.uint32)
        tokens = np.take_along_axis(history, positions % HISTORY, axis=1)
        if (tokens == _BROKEN).any():
            raise ModelError(NOT_FINITE)
        return tokens
