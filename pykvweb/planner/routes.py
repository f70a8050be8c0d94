"""The ordered table of attention kernels. Each route picks its tile from the device's limits, or says why not."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pykvweb.caps import Caps
from pykvweb.planner.spec import CacheSpec, Operation
from pykvweb.recipe import ceil_div, next_power_of_two

THREADS = 128  # in every attention kernel: the largest subgroup, so all subgroups are full
FUSED_HEAD_DIM = 512  # past this, a row's accumulators outgrow the registers
DECODE_PAIRS = 16  # up to this many (token, head) pairs, reading the keys for each token beats a mostly empty tile
_TABLE_BYTES = 160  # two tables of levels and a counter, beside a kernel's scratch


@dataclass(frozen=True)
class DecodeTile:
    lanes: int  # threads that share a row
    pieces: int  # of a row, for each lane
    heads: int  # query heads in each thread
    team: int  # threads on one key
    threads: int = THREADS

    @property
    def scratch(self) -> int:
        """In vec4f."""
        return max(self.heads, 2 * self.pieces) * (self.threads + 1)

    @property
    def keys(self) -> int:
        """In one step."""
        return 4 * self.threads // self.team


@dataclass(frozen=True)
class PrefillTile:
    bands: int  # of 32 (token, head) pairs
    keys: int
    slab: int  # pieces of Q and K in workgroup memory at once

    @property
    def rows(self) -> int:
        return 32 * self.bands

    @property
    def padding(self) -> int:
        return max(4 // self.slab, 1)

    @property
    def scratch(self) -> int:
        """In vec4f: the larger of the two products' slabs."""
        scores = 2 * self.slab * (self.rows + self.keys + 2 * self.padding)
        return max(scores, 16 * (self.rows // 4 + 2) + 16 * 32)


Tile = DecodeTile | PrefillTile


@dataclass(frozen=True)
class Route:
    name: str
    tile: Tile | None  # None on the unfused route
    subgroups: bool
    pairs: int  # (token, head) pairs in one workgroup
    min_split_keys: int  # fewer are not worth a workgroup
    workgroups: int  # keys are split until there are about this many, which fills a large GPU

    @property
    def workgroup_bytes(self) -> int:
        return _TABLE_BYTES + (16 * self.tile.scratch if self.tile else 0)


def _decode(name: str, subgroups: bool, spec: CacheSpec, group: int, q_len: int, caps: Caps) -> Route | str:
    if q_len > 1 and q_len * group > DECODE_PAIRS:
        return f"{q_len} queries in {group} heads fill a prefill tile better"
    row_pieces = max(spec.k_format.pieces, spec.v_format.pieces)
    # Two pieces a lane halve the exchanges between lanes, but f32 loads would then spill from the registers.
    wide_loads = max(spec.k_format.bits, spec.v_format.bits) > 16
    pieces = 1 if row_pieces < 8 or (wide_loads and row_pieces <= 32) else 2
    lanes = next_power_of_two(ceil_div(row_pieces, pieces))
    head_sets = next_power_of_two(ceil_div(group, 4))
    tile = DecodeTile(lanes, pieces, ceil_div(group, head_sets), lanes * head_sets)
    if tile.team > tile.threads:
        return f"{group} query heads of this size need {tile.team} threads for a key, and a workgroup has {THREADS}"
    return Route(name, tile, subgroups, group, max(tile.keys, 64), 256)


def _prefill(name: str, subgroups: bool, spec: CacheSpec, group: int, q_len: int, caps: Caps) -> Route | str:
    # A thread's scores and outputs share its registers: wide values leave room for fewer of each.
    narrow = spec.v_head_dim <= 128
    tile = PrefillTile(bands=2 if narrow else 1, keys=128 if narrow and not caps.software else 64, slab=2)
    return Route(name, tile, subgroups, tile.rows, 128, 256)


_FUSED: tuple[tuple[str, bool, Callable[[str, bool, CacheSpec, int, int, Caps], Route | str]], ...] = (
    ("decode-subgroup", True, _decode),
    ("decode-baseline", False, _decode),
    ("prefill-subgroup", True, _prefill),
    ("prefill-baseline", False, _prefill),
)
_UNFUSED = Route("unfused", None, False, 1, 256, 1024)


def choose_route(spec: CacheSpec, operation: Operation, q_len: int, caps: Caps) -> tuple[Route, dict[str, str]]:
    """The first route that accepts, and the reason that each one before it refused."""
    refusals = {}
    for name, subgroups, propose in _FUSED:
        route: Route | str
        if operation.scores:
            route = "it never holds the score matrix, which was asked for"
        elif max(spec.head_dim, spec.v_head_dim) > FUSED_HEAD_DIM:
            route = f"it takes head sizes up to {FUSED_HEAD_DIM}"
        elif subgroups and not caps.subgroups:
            route = "the device has no subgroups"
        else:
            route = propose(name, subgroups, spec, spec.group(operation.q_heads), q_len, caps)
        if isinstance(route, str):
            refusals[name] = route
        elif route.workgroup_bytes > caps.workgroup_bytes:
            refusals[name] = f"it needs {route.workgroup_bytes} bytes of workgroup memory, of {caps.workgroup_bytes}"
        else:
            # A CPU pays nearly as much for a workgroup with no keys as for a full one.
            return (replace(route, min_split_keys=2048) if caps.software else route), refusals
    return _UNFUSED, refusals
