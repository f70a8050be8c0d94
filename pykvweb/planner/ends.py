"""Exact ends: beside its codes, a q4 or q3 cache keeps its first and last tokens in floats, and its calibration.

All of it lies in one buffer, in the formats' own basis: calibrated, then rotated. wgsl/ends.wgsl is the twin.
"""

from dataclasses import dataclass

from pykvweb.formats import F16, F32, Format

FIRST = 4  # tokens that are exact for every query
LAST = 16  # and those just before it, itself included. They take slots after the first ones, by position modulo LAST.
SLOTS = FIRST + LAST


@dataclass(frozen=True)
class Ends:
    """For each kv head, f32 [mean, scale] of K and then of V. Then for each row, kv head and slot, K and V."""

    k: Format
    v: Format

    first = FIRST
    last = LAST

    @classmethod
    def beside(cls, k_format: Format, v_format: Format) -> "Ends | None":
        """If one side needs them, the other has them too: a key and its value are attended to together."""
        if not (k_format.guarded or v_format.guarded):
            return None
        return cls(*((F32 if format.bits == 32 else F16)(format.padded) for format in (k_format, v_format)))

    @property
    def token_values(self) -> int:
        return self.k.padded + self.v.padded

    @property
    def token_bytes(self) -> int:
        return self.k.code_bytes + self.v.code_bytes

    def calibration_bytes(self, kv_heads: int) -> int:
        return 8 * kv_heads * self.token_values

    def nbytes(self, batch: int, kv_heads: int) -> int:
        return self.calibration_bytes(kv_heads) + batch * kv_heads * SLOTS * self.token_bytes
