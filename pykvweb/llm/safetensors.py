"""The header of a safetensors file, checked before any of it is trusted."""

import math
from dataclasses import dataclass

from pykvweb.errors import ModelError
from pykvweb.host import Stream
from pykvweb.llm.config import parse_object

MAX_HEADER_BYTES = 16 << 20
ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


async def read_header(stream: Stream) -> list[Tensor]:
    """The tensors in the order of their bytes, which follow at once with no gaps."""
    size = int.from_bytes(stream.to_bytes(await stream.exactly(8)), "little")
    if size > MAX_HEADER_BYTES:
        raise ModelError(
            f"{stream.name} is not a safetensors file: its header would be {size} bytes, past the limit of "
            f"{MAX_HEADER_BYTES >> 20} MiB (a Git LFS pointer or an error page looks like this)"
        )
    header = parse_object(f"the header of {stream.name}", stream.to_bytes(await stream.exactly(size)))
    header.pop("__metadata__", None)
    placed = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
                len(shape) <= 8
                and all(isinstance(n, int) and n >= 0 for n in shape)
                and end >= start
                and (dtype not in ITEM_BYTES or end - start == math.prod(shape) * ITEM_BYTES[dtype])
            ):
                placed.append((start, end, Tensor(name, dtype, tuple(shape), end - start)))
            case _:
                raise ModelError(f"{stream.name} is broken: the type, shape and offsets of {name!r} do not agree")
    placed.sort(key=lambda item: item[:2])
    expected = 0
    for start, end, tensor in placed:
        if start != expected:
            raise ModelError(f"{stream.name} is broken: {tensor.name!r} starts at byte {start}, not {expected}")
        expected = end
    return [tensor for _, _, tensor in placed]
