"""The dispatches of one run: prepare each segment, attend to each segment, merge."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from pykvweb.layouts import MAX_TOKENS
from pykvweb.planner.routes import DecodeTile, Route
from pykvweb.planner.sizing import Sizer
from pykvweb.planner.storage import Segment
from pykvweb.recipe import Dispatch, Use, dispatch, reads, writes

Params = dict[str, int | float]


@dataclass(frozen=True)
class Run:
    """One run of up to `tokens` a row. The cache's buffers are named with `prefix`, so layers can share a workspace."""

    sizer: Sizer
    segments: tuple[Segment, ...]
    route: Route | None
    tokens: int
    splits: int
    prefix: str

    def dispatches(self) -> Iterator[Dispatch]:
        for segment in self.segments if self.sizer.operation.append else self.segments[:1]:
            yield self._prepare(segment)
        if self.route:
            for segment in self.segments:
                yield from self._attend(self.route, segment)
            yield self._merge()
            if self.sizer.operation.scores == "softmax":
                yield self._softmax()

    def _cache(self, segment: Segment) -> tuple[dict[str, Use], Params, dict[str, Hashable]]:
        """The bindings, params and constants of cache.wgsl."""
        spec = self.sizer.spec
        uses = {"rows": reads("rows", "Row")}
        if spec.layout.slots_per_page:
            uses["pages"] = reads(self.prefix + "pages", "u32")
        params: Params = {
            "tokens": self.tokens,
            "row_slots": spec.layout.row_slots(spec.capacity),
            "first_slot": segment.first_slot,
            "slots": segment.slots,
        }
        constants: dict[str, Hashable] = {
            "q_heads": self.sizer.operation.q_heads,
            "kv_heads": spec.kv_heads,
            "k_format": spec.k_format,
            "v_format": spec.v_format,
            "layout": spec.layout.template,
            "page_size": spec.layout.slots_per_page,
        }
        return uses, params, constants

    def _prepare(self, segment: Segment) -> Dispatch:
        spec, operation = self.sizer.spec, self.sizer.operation
        uses, params, constants = self._cache(segment)
        uses["qkv"] = reads("qkv")
        if operation.q_heads:
            uses["queries"] = writes("queries", "vec4f")
        if operation.append:
            uses |= {side: writes(self.prefix + segment.name(side), "atomic<u32>") for side in "kv"}
        if operation.rope:
            uses["angles"] = reads("angles", "vec2u")
        if operation.norm_eps is not None:
            uses["norm_weights"] = reads("norm_weights", "vec4f")
        first_head = operation.q_heads if segment.index else 0  # queries are prepared once
        params |= {"first_head": first_head, "scale": operation.scale, "norm_eps": operation.norm_eps or 0.0}
        heads = operation.q_heads + 2 * spec.kv_heads * operation.append - first_head
        constants |= {"append": operation.append, "rope": operation.rope, "qk_norm": operation.norm_eps is not None}
        return dispatch("prepare.wgsl", (heads, self.tokens, spec.batch), uses, params, **constants)

    def _attend(self, route: Route, segment: Segment) -> Iterator[Dispatch]:
        spec, operation = self.sizer.spec, self.sizer.operation
        uses, params, constants = self._cache(segment)
        uses["k"] = reads(self.prefix + segment.name("k"), spec.k_format.piece_type)
        uses["v"] = reads(self.prefix + segment.name("v"), spec.v_format.piece_type)
        tiles = self.sizer.tiles(route, self.tokens)
        params |= {
            "behind": (operation.window or MAX_TOKENS) - 1,
            "ahead": MAX_TOKENS if operation.ahead is None else min(operation.ahead, MAX_TOKENS),
            "softcap": operation.softcap or 0.0,
            "splits": self.splits,
            "first_split": segment.index * self.splits,
            "all_splits": len(self.segments) * self.splits,
            "tiles": tiles,
        }
        bias = {}
        if operation.bias:
            bias["bias"] = reads("bias", "u32")
            strides = self.sizer.bias_strides(self.tokens)[1:]
            params |= dict(zip(("bias_batch", "bias_head", "bias_token", "bias_key"), strides, strict=True))
        constants |= {"softcap": bool(operation.softcap), "bias": bool(operation.bias)}
        queries = {"queries": reads("queries", "mat2x4f")}
        partials = {"partials": writes("partials", "vec4f")}
        grid = (spec.kv_heads * self.splits, tiles, spec.batch)

        if route.tile:
            template = "decode.wgsl" if isinstance(route.tile, DecodeTile) else "prefill.wgsl"
            constants |= {
                "tile": route.tile,
                "subgroups": route.subgroups,
                "subgroup_min": self.sizer.caps.subgroup_min,
            }
            yield dispatch(template, grid, uses | bias | queries | partials, params, **constants)
            return
        params["keys"] = self.sizer.kv_len
        matrix = {"matrix": writes("matrix", "u32")} if operation.scores else {}
        k_uses = {name: use for name, use in uses.items() if name != "v"}
        v_uses = {name: use for name, use in uses.items() if name != "k"}
        k_uses |= bias | queries | matrix | {"scores": writes("scores")}
        yield dispatch("unfused_scores.wgsl", grid, k_uses, params, **constants, stage=operation.scores)
        constants |= {"softcap": False, "bias": False}
        yield dispatch(
            "unfused_values.wgsl", grid, v_uses | partials | {"scores": reads("scores")}, params, **constants
        )

    def _merge(self) -> Dispatch:
        spec, operation = self.sizer.spec, self.sizer.operation
        uses = {"rows": reads("rows", "Row"), "partials": reads("partials", "vec4f"), "out": writes("out")}
        if operation.sinks:
            uses["sinks"] = reads("sinks", "u32")
        if operation.lse:
            uses["lse"] = writes("lse", "u32")
        # By route and not by split count, which would compile anew as the cache grows.
        many_splits = self.route is not None and isinstance(self.route.tile, DecodeTile)
        teams = min(256 // spec.v_format.quads, 8) if many_splits and not self.sizer.caps.software else 1
        return dispatch(
            "merge.wgsl",
            (operation.q_heads, self.tokens, spec.batch),
            uses,
            {"tokens": self.tokens, "splits": len(self.segments) * self.splits},
            q_heads=operation.q_heads,
            v_format=spec.v_format,
            teams=teams,
            sinks=operation.sinks,
            lse=operation.lse,
        )

    def _softmax(self) -> Dispatch:
        operation = self.sizer.operation
        uses = {"rows": reads("rows", "Row"), "scores": reads("scores"), "matrix": writes("matrix")}
        grid = (operation.q_heads, self.tokens, self.sizer.spec.batch)
        params = {"tokens": self.tokens, "keys": self.sizer.kv_len}
        if operation.sinks:
            uses["sinks"] = reads("sinks", "u32")
        return dispatch("unfused_softmax.wgsl", grid, uses, params, q_heads=operation.q_heads, sinks=operation.sinks)
