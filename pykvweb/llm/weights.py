"""Streams weights from safetensors files to the GPU. Matrices keep their file's type, so no byte is converted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pykvweb.calibration import Sample
from pykvweb.checks import Floats
from pykvweb.device import Device
from pykvweb.errors import ModelError, PlanError
from pykvweb.formats.base import PIECE
from pykvweb.host import Source, Stream
from pykvweb.program import Buffers
from pykvweb.safetensors import ITEM_BYTES, Tensor, header_size, parse_header

CHUNK_BYTES = 16 << 20
_TYPES = ("BF16", "F16", "F32")

Progress = Callable[[int, int], None]  # weights loaded so far, and in all


@dataclass(frozen=True)
class Stack:
    """Tensors that one kernel reads as one matrix: each part's name and rows. With no columns it is a vector."""

    parts: Mapping[str, int]
    columns: int | None = None

    def __post_init__(self) -> None:
        if self.columns is not None and self.columns % PIECE:
            raise ModelError(
                f"{next(iter(self.parts))} has {self.columns} columns; pykvweb needs a multiple of {PIECE}"
            )

    @property
    def rows(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Block:
    buffer: str
    first_row: int
    rows: int


@dataclass(frozen=True)
class Matrix:
    """A stack on the GPU, in as many blocks of rows as the binding limit asks for."""

    dtype: str
    rows: int
    columns: int
    blocks: tuple[Block, ...]

    @property
    def row_bytes(self) -> int:
        return self.columns * ITEM_BYTES[self.dtype]


class Weights(Buffers):
    """Models share these, and the last one to release them frees them."""

    def __init__(self, device: Device, stacks: Mapping[str, Stack]) -> None:
        super().__init__(device, {})
        self.stacks = stacks
        self.matrices: dict[str, Matrix] = {}
        self.samples: list[Sample] = []  # each layer's calibration, once a cache has needed it
        self.users = 0

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.close()

    async def load(self, source: Source, files: Sequence[str], progress: Progress) -> None:
        wanted = {part: name for name, stack in self.stacks.items() for part in stack.parts}
        total, done = sum(stack.rows * (stack.columns or 1) for stack in self.stacks.values()), 0
        for file in files:
            stream = await source.open(file)
            if stream is None:
                raise ModelError(f"{source.name} has no {file}; pykvweb reads weights from safetensors files")
            with stream:
                for tensor in await _read_header(stream):
                    if tensor.name in wanted:
                        await self._take(stream, tensor, wanted.pop(tensor.name))
                        done += tensor.nbytes // ITEM_BYTES[tensor.dtype]
                        progress(done, total)
                    else:
                        for start in range(0, tensor.nbytes, CHUNK_BYTES):
                            await stream.exactly(min(CHUNK_BYTES, tensor.nbytes - start))
        if wanted:
            raise ModelError(f"the weights of {source.name} lack {next(iter(wanted))}, which config.json calls for")
        await self.device.check()

    async def _take(self, stream: Stream, tensor: Tensor, name: str) -> None:
        stack = self.stacks[name]
        rows = stack.parts[tensor.name]
        shape = (rows,) if stack.columns is None else (rows, stack.columns)
        if tensor.dtype not in _TYPES:
            raise ModelError(f"{tensor.name} has type {tensor.dtype}; pykvweb reads {', '.join(_TYPES)}")
        if tensor.shape != shape:
            raise ModelError(f"{tensor.name} has shape {tensor.shape}, but config.json calls for {shape}")
        if stack.columns is None:
            self.add_vector(name, _floats(tensor.dtype, stream.to_bytes(await stream.exactly(tensor.nbytes))))
            return

        matrix = self.matrices.get(name) or self.add_matrix(name, tensor.dtype, stack.rows, stack.columns)
        if matrix.dtype != tensor.dtype:
            raise ModelError(f"{tensor.name} is {tensor.dtype} beside {matrix.dtype}; save the model in one type")
        first = sum(list(stack.parts.values())[: list(stack.parts).index(tensor.name)])
        for block in matrix.blocks:
            start = max(first - block.first_row, 0) * matrix.row_bytes
            end = min(first + rows - block.first_row, block.rows) * matrix.row_bytes
            for offset in range(start, end, CHUNK_BYTES):
                chunk = await stream.exactly(min(CHUNK_BYTES, end - offset))
                self.device.write(self.named[block.buffer], chunk, offset)
        if tensor.nbytes >= CHUNK_BYTES:
            await self.device.check()  # lets go of the uploads' staging memory, and stops early if there is no room

    def add_vector(self, name: str, values: Floats) -> None:
        self.named[name] = self.device.allocate(values.nbytes, name)
        self.write(name, values)

    def add_matrix(self, name: str, dtype: str, rows: int, columns: int) -> Matrix:
        caps, row_bytes = self.device.caps, columns * ITEM_BYTES[dtype]
        # A workgroup makes at least 8 rows, so the second bound keeps a block's grid within an axis.
        most = min(caps.block_bytes // row_bytes, 8 * caps.grid_axis)
        if not most:
            raise PlanError(f"one row of {name} is {row_bytes} bytes, and a binding holds {caps.block_bytes}")
        blocks = tuple(Block(f"{name}@{first}", first, min(most, rows - first)) for first in range(0, rows, most))
        for block in blocks:
            self.named[block.buffer] = self.device.allocate(block.rows * row_bytes, block.buffer)
        self.matrices[name] = Matrix(dtype, rows, columns, blocks)
        return self.matrices[name]


async def _read_header(stream: Stream) -> list[Tensor]:
    def refuse(why: str) -> ModelError:
        return ModelError(f"{stream.name} {why}")

    size = header_size(stream.to_bytes(await stream.exactly(8)), refuse)
    return parse_header(stream.to_bytes(await stream.exactly(size)), refuse)[0]


def _floats(dtype: str, data: bytes) -> Floats:
    if dtype == "BF16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, np.float16 if dtype == "F16" else np.float32).astype(np.float32)
