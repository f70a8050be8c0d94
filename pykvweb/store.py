"""A cache's GPU buffers, and the moving of coded rows between them and NumPy. It knows slots, not positions."""

import asyncio
from collections.abc import Iterator

import numpy as np

from pykvweb.calibration import neutral_table, split_table
from pykvweb.checks import Floats
from pykvweb.device import Buffer, Device
from pykvweb.formats.base import Bytes
from pykvweb.layouts import Indices
from pykvweb.planner import CacheSpec
from pykvweb.planner.ends import SLOTS
from pykvweb.planner.storage import cache_buffers, plan_segments, sides
from pykvweb.program import Buffers
from pykvweb.recipe import round_up


class Store(Buffers):
    def __init__(self, device: Device, spec: CacheSpec) -> None:
        self.spec = spec
        self.segments = plan_segments(spec, device.caps)
        super().__init__(device, cache_buffers(spec, self.segments))
        self.calibrate(neutral_table(spec))

    def calibrate(self, table: Floats) -> None:
        self.calibration = table
        if self.spec.ends:
            self.write("ends", table)

    async def read_values(self, side: str, row: int, kv_head: int, slots: Indices, exact: dict[int, int]) -> Floats:
        """One head's tokens as they were given, less what was lost. `exact` maps some of them to slots of the ends."""
        spec, index = self.spec, "kv".index(side)
        format = sides(spec)[index][1]
        values = format.decode(*await self.read_rows(side, kv_head, slots))
        if (ends := spec.ends) and exact:
            start = ends.calibration_bytes(spec.kv_heads) + (row * spec.kv_heads + kv_head) * SLOTS * ends.token_bytes
            tokens = (await self._read_span(self.named["ends"], start, SLOTS, ends.token_bytes))[list(exact.values())]
            part = np.split(tokens, [ends.k.nbytes], axis=1)[index]
            values[list(exact)] = format.unrotate((ends.k, ends.v)[index].decode(part))
        mean, scale = split_table(self.calibration, spec)[index]
        return np.asarray(values * scale[kv_head] + mean[kv_head])

    async def read_rows(self, side: str, kv_head: int, slots: Indices) -> tuple[Bytes, Bytes]:
        """One head's codes and scales at these slots, [slots, bytes] each."""
        format = dict(sides(self.spec))[side]
        planes = tuple(np.zeros((len(slots), width), np.uint8) for width in (format.code_bytes, format.scale_bytes))

        async def fill(plane: int, inside: Indices, buffer: Buffer, offset: int, local: Indices) -> None:
            rows = await self._read_span(buffer, offset, int(local.max()) + 1, planes[plane].shape[1])
            planes[plane][inside] = rows[local]

        await asyncio.gather(*(fill(*span) for span in self._spans(side, kv_head, slots)))
        return planes[0], planes[1]

    def write_rows(self, side: str, kv_head: int, slots: Indices, codes: Bytes, scales: Bytes) -> None:
        """The inverse of `read_rows`, for formats whose scales are whole words."""
        for plane, inside, buffer, offset, local in self._spans(side, kv_head, slots):
            rows = (codes, scales)[plane][inside]
            starts = np.flatnonzero(np.diff(local, prepend=-2) != 1)
            for start, run in zip(starts, np.split(rows, starts[1:]), strict=True):
                self.device.write(buffer, np.ascontiguousarray(run), offset + int(local[start]) * rows.shape[1])

    def _spans(self, side: str, kv_head: int, slots: Indices) -> Iterator[tuple[int, Indices, Buffer, int, Indices]]:
        """For each plane of each segment: which of the slots lie in it, and their rows from a byte offset."""
        format = dict(sides(self.spec))[side]
        for segment in self.segments:
            inside = np.flatnonzero((slots >= segment.first_slot) & (slots < segment.first_slot + segment.slots))
            if not len(inside):
                continue
            lowest = int(slots[inside].min())
            first_row = kv_head * segment.slots + lowest - segment.first_slot
            buffer = self.named[segment.name(side)]
            yield 0, inside, buffer, first_row * format.code_bytes, slots[inside] - lowest
            if format.scale_bytes:
                plane_start = self.spec.kv_heads * segment.slots * format.code_bytes
                yield 1, inside, buffer, plane_start + first_row * format.scale_bytes, slots[inside] - lowest

    async def _read_span(self, buffer: Buffer, offset: int, rows: int, width: int) -> Bytes:
        skipped = offset % 4  # a two-byte scale may start in the middle of a word
        data = await self.device.read(buffer, offset - skipped, round_up(skipped + rows * width, 4))
        return np.frombuffer(data, np.uint8, rows * width, skipped).reshape(rows, width)
