"""Where a token lives: each layout maps (row, position) to a slot. A slot holds one token for every kv head.

Each has a WGSL twin in wgsl/layouts/. Layouts know nothing of formats or bytes.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from pykvweb import checks
from pykvweb.errors import CacheFullError
from pykvweb.recipe import ceil_div, round_up

MAX_TOKENS = 1 << 29  # a position plus a window stays inside an i32

Indices = NDArray[np.int64]


class Slots:
    """One cache's map from positions to slots. In this plain form each row owns a fixed run of them."""

    def __init__(self, batch: int, row_slots: int) -> None:
        self.row_slots = row_slots
        self.oldest = [0] * batch  # the first position of each row that is still intact

    def locate(self, row: int, positions: Indices) -> Indices:
        return row * self.row_slots + positions % self.row_slots

    def fit(self, lengths: list[int]) -> None:
        """Make each row ready to hold this many tokens, and let go of what lies past them."""
        self.oldest = [max(old, n - self.row_slots) if n else 0 for old, n in zip(self.oldest, lengths, strict=True)]

    def table(self) -> NDArray[np.uint32] | None:
        """What the kernels need to find a slot, if anything."""
        return None


class PagedSlots(Slots):
    """Hands out pages from a pool. It holds no tensors."""

    def __init__(self, batch: int, row_slots: int, page_size: int, pages: int) -> None:
        super().__init__(batch, row_slots)
        self.page_size = page_size
        self.free = list(range(pages - 1, -1, -1))
        self.pages: list[list[int]] = [[] for _ in range(batch)]

    def locate(self, row: int, positions: Indices) -> Indices:
        pages = np.array(self.pages[row], np.int64)
        return pages[positions // self.page_size] * self.page_size + positions % self.page_size

    def fit(self, lengths: list[int]) -> None:
        wanted = [ceil_div(length, self.page_size) for length in lengths]
        pool = len(self.free) + sum(map(len, self.pages))
        if sum(wanted) > pool:
            raise CacheFullError(
                f"the page pool is full: these rows need {sum(wanted)} pages and it has {pool}; "
                "free a row with truncate, or give kv.Paged more pages"
            )
        for pages, count in zip(self.pages, wanted, strict=True):
            self.free.extend(reversed(pages[count:]))
            del pages[count:]
        for pages, count in zip(self.pages, wanted, strict=True):
            pages.extend(self.free.pop() for _ in range(count - len(pages)))

    def table(self) -> NDArray[np.uint32]:
        table = np.zeros((len(self.pages), self.row_slots // self.page_size), np.uint32)
        for row, pages in zip(table, self.pages, strict=True):
            row[: len(pages)] = pages
        return table


@dataclass(frozen=True)
class Layout:
    template: ClassVar[str]
    in_order: ClassVar[bool] = False  # whether a row's slots rise with its positions

    def row_slots(self, capacity: int) -> int:
        """The most slots that one row can use."""
        return capacity

    def total_slots(self, batch: int, capacity: int) -> int:
        return batch * self.row_slots(capacity)

    def table_bytes(self, batch: int, capacity: int) -> int:
        return 0

    def new_slots(self, batch: int, capacity: int) -> Slots:
        return Slots(batch, self.row_slots(capacity))

    @property
    def reach(self) -> int | None:
        """The widest window that the layout can serve, or None for any."""
        return None

    @property
    def max_chunk(self) -> int:
        """The most tokens that may be written before their queries run."""
        return MAX_TOKENS

    @property
    def slots_per_page(self) -> int:
        """Compiled into the kernels; 0 where there is no page table."""
        return 0


@dataclass(frozen=True)
class Contiguous(Layout):
    """Each row owns `capacity` slots, in order."""

    template = "layouts/contiguous.wgsl"
    in_order = True


@dataclass(frozen=True)
class Paged(Layout):
    """Rows take pages from one pool as they grow. By default the pool has enough `pages` to fill every row."""

    page_size: int = 16
    pages: int | None = None
    template = "layouts/paged.wgsl"

    def __post_init__(self) -> None:
        object.__setattr__(self, "page_size", checks.integer("page_size", self.page_size, 1, MAX_TOKENS))
        if self.pages is not None:
            object.__setattr__(self, "pages", checks.integer("pages", self.pages, 1, MAX_TOKENS))

    def row_slots(self, capacity: int) -> int:
        return round_up(capacity, self.page_size)

    def total_slots(self, batch: int, capacity: int) -> int:
        return self.pages * self.page_size if self.pages else super().total_slots(batch, capacity)

    def table_bytes(self, batch: int, capacity: int) -> int:
        return round_up(4 * batch * ceil_div(capacity, self.page_size), 16)

    def new_slots(self, batch: int, capacity: int) -> Slots:
        pages = self.total_slots(batch, capacity) // self.page_size
        return PagedSlots(batch, self.row_slots(capacity), self.page_size, pages)

    @property
    def slots_per_page(self) -> int:
        return self.page_size


@dataclass(frozen=True)
class Ring(Layout):
    """Each row keeps its last `window` tokens, in memory that depends on the window alone."""

    window: int = 1024
    template = "layouts/ring.wgsl"

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", checks.integer("window", self.window, 1, MAX_TOKENS // 2))

    def row_slots(self, capacity: int) -> int:
        # The spare slots take a chunk, so that it never overwrites keys that its own first query needs.
        return self.window + self.max_chunk

    @property
    def reach(self) -> int:
        return self.window

    @property
    def max_chunk(self) -> int:
        return min(max(self.window // 4, 16), 512)
