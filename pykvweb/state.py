"""What a cache holds: its buffers, its lengths, and which tokens lie where."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykvweb.checks import Floats
from pykvweb.closing import Closing
from pykvweb.device import Device
from pykvweb.errors import CacheFullError, InputError
from pykvweb.layouts import MAX_TOKENS, Indices
from pykvweb.planner import CacheSpec
from pykvweb.planner.ends import FIRST, LAST
from pykvweb.store import Store


def row_table(kv_start: Any, kv_new: Any, kv_len: Any, q_start: Any, q_new: Any, exact: Any) -> NDArray[np.int32]:
    """The array of struct Row in row.wgsl."""
    return np.stack(np.broadcast_arrays(kv_start, kv_new, kv_len, q_start, q_new, exact), axis=-1).astype(np.int32)


class CacheState(Closing):
    def __init__(self, device: Device, spec: CacheSpec) -> None:
        self.device = device
        self.spec = spec
        self.store = Store(device, spec)
        self.slots = spec.layout.new_slots(spec.batch, spec.capacity)
        self.lengths = [0] * spec.batch
        self.exact_starts = [0] * spec.batch  # with exact ends: each row's last slots hold its tokens from here on
        self.key_size = 0.0  # no value of any key that was appended is larger
        self.lock = asyncio.Lock()
        self.closed = False

    def require_open(self) -> None:
        if self.closed:
            raise InputError("this cache is closed; make a new one")

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self.lock:
            self.require_open()
            yield

    def close(self) -> None:
        self.closed = True
        self.store.close()

    def held(self, row: int) -> Indices:
        """The positions of the tokens that a row still holds."""
        length = self.lengths[row]
        oldest = max(length - (self.spec.layout.reach or MAX_TOKENS), self.slots.oldest[row])
        return np.arange(oldest, length, dtype=np.int64)

    def held_slots(self) -> list[Indices]:
        return [self.slots.locate(row, self.held(row)) for row in range(self.spec.batch)]

    async def read(self, side: str, row: int, kv_head: int) -> Floats:
        """One head's held tokens, as a read-only query sees them."""
        positions = self.held(row)
        exact = np.flatnonzero((positions < FIRST) | (positions >= self.exact_starts[row]))
        places = {int(i): int(at if (at := positions[i]) < FIRST else FIRST + at % LAST) for i in exact}
        return await self.store.read_values(side, row, kv_head, self.slots.locate(row, positions), places)

    def grown(self, counts: list[int]) -> list[int]:
        """The lengths after appending these counts, if they fit."""
        for row, (length, count) in enumerate(zip(self.lengths, counts, strict=True)):
            if length + count > self.spec.capacity:
                raise CacheFullError(
                    f"the cache is full: row {row} holds {length} tokens, and {count} more would pass its capacity of "
                    f"{self.spec.capacity}; truncate it, or make a cache with a larger capacity"
                )
        return [length + count for length, count in zip(self.lengths, counts, strict=True)]

    def reserve(self, lengths: list[int]) -> None:
        """Give every position below these lengths a slot. What they will overwrite counts as gone from now on."""
        self.slots.fit(lengths)
        self.exact_starts = [max(start, n - LAST) for start, n in zip(self.exact_starts, lengths, strict=True)]
        table = self.slots.table()
        if table is not None:
            self.store.write("pages", table)

    def settle(self, lengths: list[int]) -> None:
        """Take these lengths, and let go of what lies past them."""
        self.slots.fit(lengths)
        self.exact_starts = [min(start, n) for start, n in zip(self.exact_starts, lengths, strict=True)]
        self.lengths = lengths
