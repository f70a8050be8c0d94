"""Collects a model's dispatches into one recipe. Activations are named f32 buffers, [batch, tokens, width]."""

import math
from collections.abc import Hashable, Mapping

from pykvweb.caps import Caps
from pykvweb.errors import ModelError, PlanError
from pykvweb.formats.base import PIECE
from pykvweb.llm.weights import Matrix
from pykvweb.planner import Plan
from pykvweb.recipe import Dispatch, Recipe, ceil_div, dispatch, reads, writes

HISTORY = 64  # sampled tokens that the GPU keeps for each row, between readbacks
UNROLL = 4  # pieces of each weight row that a lane has in flight


class Builder:
    def __init__(self, matrices: Mapping[str, Matrix], caps: Caps, batch: int, tokens: int, single: bool) -> None:
        """`single` picks the kernels for one token a row. It is not inferred, so that no length compiles its own."""
        self.matrices = matrices
        self.caps = caps
        self.batch = batch
        self.tokens = tokens
        self.single = single
        self._buffers: dict[str, int] = {}
        self._dispatches: list[Dispatch] = []
        self._breaks: list[int] = []

    def recipe(self) -> Recipe:
        return Recipe(self._buffers, tuple(self._dispatches), tuple(self._breaks))

    def new_submit(self) -> None:
        self._breaks.append(len(self._dispatches))

    def _own(self, name: str, nbytes: int) -> None:
        if nbytes > self.caps.block_bytes:
            raise PlanError(
                f"{name} needs {nbytes} bytes, and a binding holds {self.caps.block_bytes}; lower the batch"
            )
        self._buffers[name] = max(self._buffers.get(name, 0), nbytes)

    def _activation(self, name: str, width: int) -> None:
        self._own(name, 4 * self.batch * self.tokens * width)

    def embed(self, weight: str, out: str) -> None:
        """Look up the tokens in the buffer `ids`."""
        matrix = self.matrices[weight]
        pieces = matrix.columns // PIECE
        self._activation("ids", 1)
        self._activation(out, matrix.columns)
        for block in matrix.blocks:
            uses = {
                "rows": reads("rows", "Row"),
                "ids": reads("ids", "u32"),
                "weights": reads(block.buffer, _piece_type(matrix)),
                "out": writes(out, "mat2x4f"),
            }
            params = {"tokens": self.tokens, "first_row": block.first_row, "block_rows": block.rows}
            grid = (ceil_div(pieces, 64), self.tokens, self.batch)
            self._dispatches.append(dispatch("model/embed.wgsl", grid, uses, params, dtype=matrix.dtype, pieces=pieces))

    def linear(
        self,
        x: str,
        weight: str,
        out: str,
        *,
        norm: tuple[str, float] | None = None,
        up: str | None = None,
        add: bool = False,
        x_tokens: int | None = None,
    ) -> None:
        """out = x W^T, or out += with `add`. `norm` is RMS norm's weight and epsilon; `up` makes it SiLU(xW) * xU."""
        matrix = self.matrices[weight]
        if up and self.matrices[up].dtype != matrix.dtype:
            raise ModelError(f"{weight} and {up} have different types; save the model in one type")
        template, rows, tokens, constants = self._linear_kernel(matrix.columns // PIECE)
        constants |= {"dtype": matrix.dtype, "norm": bool(norm), "gated": bool(up), "add": add}
        self._activation(out, matrix.rows)
        for index, block in enumerate(matrix.blocks):
            uses = {
                "rows": reads("rows", "Row"),
                "x": reads(x, "mat2x4f"),
                "weights": reads(block.buffer, _piece_type(matrix)),
                "out": writes(out),
            }
            if up:
                uses["up_weights"] = reads(self.matrices[up].blocks[index].buffer, _piece_type(matrix))
            if norm:
                uses["norm_weights"] = reads(norm[0], "mat2x4f")
            params = {
                "x_tokens": x_tokens or self.tokens,
                "out_tokens": self.tokens,
                "out_width": matrix.rows,
                "first_row": block.first_row,
                "block_rows": block.rows,
                "eps": norm[1] if norm else 0.0,
            }
            grid = (ceil_div(block.rows, rows // 2 if up else rows), ceil_div(self.tokens, tokens), self.batch)
            self._dispatches.append(dispatch(template, grid, uses, params, **constants))

    def _linear_kernel(self, pieces: int) -> tuple[str, int, int, dict[str, Hashable]]:
        """The template, the weight rows and the tokens of one workgroup, and its constants."""
        caps = self.caps
        if not (self.single or caps.software):
            return "model/matmul.wgsl", 128, 64, {"pieces": pieces}
        # On a CPU a barrier costs more than all the arithmetic, so each thread takes whole rows.
        lanes, tokens = (1, 1 if self.single else 8) if caps.software else (32, 1)
        unroll = 1 if caps.software or pieces % lanes else math.gcd(pieces // lanes, UNROLL)
        constants: dict[str, Hashable] = {"pieces": pieces, "lanes": lanes, "tokens": tokens, "unroll": unroll}
        constants |= {"subgroups": caps.subgroups and lanes > 1, "subgroup_min": caps.subgroup_min}
        return "model/linear.wgsl", 4 * 128 // lanes, tokens, constants

    def attention(self, plan: Plan, cache_prefix: str) -> None:
        """From the buffer `qkv` to the buffer `out`. All layers share one workspace."""
        recipe = plan.recipe(cache_prefix)
        for name, nbytes in recipe.buffers.items():
            self._own(name, nbytes)
        self._dispatches += recipe.dispatches

    def sample(self, logits: str, vocab: int) -> None:
        """Put each row's next token in `ids` and `history`, and move `rows` on by one."""
        self._own("sampling", 16)
        self._own("history", 4 * self.batch * HISTORY)
        uses = {
            "logits": reads(logits, "u32"),
            "sampling": reads("sampling", "Sampling"),
            "rows": writes("rows", "Row"),
            "ids": writes("ids", "u32"),
            "history": writes("history", "u32"),
        }
        self._dispatches.append(
            dispatch("model/sample.wgsl", (self.batch, 1, 1), uses, {"vocab": vocab}, history=HISTORY)
        )


def _piece_type(matrix: Matrix) -> str:
    return "mat2x4f" if matrix.dtype == "F32" else "vec4u"
