"""The 4-bit formats: a rotated row, one scale, and for each channel the index of one of 16 levels."""

from abc import abstractmethod
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykvweb.checks import Floats
from pykvweb.errors import InputError
from pykvweb.formats.base import Bytes, Format
from pykvweb.formats.rotation import Rotation


@cache
def lloyd_max(size: int, count: int) -> tuple[float, ...]:
    """The positive half of the best `count` levels for one channel of a random unit vector with `size` channels."""
    grid = np.linspace(0, min(1, 7 / size**0.5), 4001)
    middles = (grid[1:] + grid[:-1]) / 2
    density = (1 - middles**2) ** ((size - 3) / 2)
    mass, moment = (np.concatenate([[0], np.cumsum(part)]) for part in (density, density * middles))
    levels = (np.arange(count // 2) + 0.5) * 5 / count / size**0.5
    for _ in range(500):
        edges = np.concatenate([[0], (levels[1:] + levels[:-1]) / 2, grid[-1:]])
        levels = np.diff(np.interp(edges, grid, moment)) / np.diff(np.interp(edges, grid, mass))
    # Rounded, so that every platform's libm gives the same table.
    return tuple(round(float(level), 5) for level in levels)


class Codebook(Format):
    bits = 4
    piece_type = "u32"

    @property
    @abstractmethod
    def magnitudes(self) -> tuple[float, ...]:
        """The positive levels, for a row of length 1."""

    @property
    def thresholds(self) -> tuple[float, ...]:
        """The boundaries between the positive levels."""
        return tuple((low + high) / 2 for low, high in pairwise(self.magnitudes))

    @property
    def levels(self) -> list[float]:
        return [-level for level in reversed(self.magnitudes)] + list(self.magnitudes)

    @property
    def boundaries(self) -> list[float]:
        return [-edge for edge in reversed(self.thresholds)] + [0.0, *self.thresholds]

    def _unit(self, values: Floats) -> tuple[Floats, Floats]:
        """Rows of length 1 (or zeros), and the lengths."""
        norms = np.linalg.norm(values.astype(np.float64), axis=-1, keepdims=True).astype(np.float32)
        return np.divide(values, norms, out=np.zeros_like(values), where=norms > 0), norms

    def _nearest(self, units: Floats) -> Bytes:
        return np.searchsorted(np.array(self.boundaries, np.float32), units, side="left").astype(np.uint8)

    def _pack(self, indices: Bytes) -> Bytes:
        return np.ascontiguousarray(indices[..., 0::2] | indices[..., 1::2] << 4)

    def _unpack(self, codes: Bytes) -> Floats:
        byte = np.arange(256)
        pairs = np.array(self.levels, np.float32)[np.stack([byte & 15, byte >> 4], axis=-1)]
        values: Floats = pairs[codes].reshape(*codes.shape[:-1], self.padded)
        return values


class OrtQ4(Codebook):
    """ONNX Runtime's 4-bit cache: no sign flips, one table for every head size, and the row's length as scale."""

    name = "ort-q4"
    template = "formats/ort_q4.wgsl"
    scale_bytes = 4

    def __init__(self, dim: int) -> None:
        if dim < 8 or dim & (dim - 1):
            raise InputError(f"ort-q4 needs a head size that is a power of two, at least 8, not {dim}; use q4")
        super().__init__(dim)

    @property
    def rotation(self) -> Rotation:
        return Rotation(self.padded, flips=False)

    @property
    def magnitudes(self) -> tuple[float, ...]:
        return 0.0113, 0.0342, 0.0578, 0.0829, 0.1104, 0.1419, 0.1809, 0.2377

    @property
    def thresholds(self) -> tuple[float, ...]:
        return 0.0227, 0.0460, 0.0704, 0.0966, 0.1261, 0.1614, 0.2093

    def _quantize(self, values: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
        units, norms = self._unit(values)
        return self._pack(self._nearest(units)), norms

    def _dequantize(self, codes: Bytes, scales: Bytes) -> Floats:
        return self._unpack(codes) * scales.view(np.float32)


class Q4(Codebook):
    """Sign flips, a table made for the head size, the best of six steps, and a scale that keeps <row, row>.

    The scale is a bfloat16: its rounding is lost in the codes' own, and it neither overflows nor flushes to zero.
    """

    name = "q4"
    template = "formats/q4.wgsl"
    scale_bytes = 2
    gains = (0.82, 0.89, 0.96, 1.03, 1.11, 1.2)

    @property
    def rotation(self) -> Rotation:
        return Rotation(self.padded, flips=True)

    @property
    def magnitudes(self) -> tuple[float, ...]:
        return lloyd_max(self.padded, 16)

    def _quantize(self, values: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
        units, norms = self._unit(values)
        tries = np.stack([self._nearest(units * np.float32(gain)) for gain in self.gains])
        chosen = np.array(self.levels, np.float32)[tries]
        overlaps = (chosen * units).sum(axis=-1, keepdims=True)
        best = np.argmax(overlaps**2 / (chosen**2).sum(axis=-1, keepdims=True), axis=0, keepdims=True)
        overlap = np.take_along_axis(overlaps, best, axis=0)[0]
        scales = np.divide(norms, overlap, out=np.zeros_like(norms), where=overlap > 0)
        halves = ((scales.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
        return self._pack(np.take_along_axis(tries, best, axis=0)[0]), halves

    def _dequantize(self, codes: Bytes, scales: Bytes) -> Floats:
        return self._unpack(codes) * (scales.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
