"""The device's read bandwidth, which is the floor under decode, and buffer copies by the same kernel."""

import statistics

import numpy as np

from pykvweb.device import Buffer, Device
from pykvweb.errors import DeviceError
from pykvweb.program import Buffers, Program
from pykvweb.recipe import Dispatch, Recipe, dispatch, reads, writes

_THREADS = 1024 * 256


def _stream(source: str, target: str, nbytes: int, copy: bool) -> Dispatch:
    uses = {"input": reads(source, "vec4u"), "out": writes(target, "vec4u")}
    return dispatch("stream.wgsl", (_THREADS // 256, 1, 1), uses, {"count": nbytes // 16}, copy=copy)


async def copy(device: Device, source: Buffer, target: Buffer) -> None:
    recipe = Recipe({}, (_stream("source", "target", source.nbytes, copy=True),))
    with await Program.build(device, recipe, {"source": source, "target": target}) as program:
        program.run()


async def read_bandwidth(device: Device) -> float:
    """Bytes a second, over random data several times larger than any GPU's cache."""
    block = np.random.default_rng(0).integers(0, 2**32, 4 * _THREADS, np.uint32)
    blocks = 4 if device.caps.software else min(device.caps.block_bytes, 1 << 30) // block.nbytes
    nbytes = blocks * block.nbytes
    recipe = Recipe({"sums": block.nbytes}, (_stream("data", "sums", nbytes, copy=False),))
    with Buffers(device, {"data": nbytes}) as data, await Program.build(device, recipe, data.named) as program:
        for i in range(blocks):
            device.write(data.named["data"], block, i * block.nbytes)
        microseconds = statistics.median((await device.time(program.recordings * 12))[2:])
        if not np.array_equal(await program.read("sums", block.shape, np.uint32), block * np.uint32(blocks)):
            raise DeviceError("the bandwidth kernel summed its buffer wrongly, so its time means nothing")
    return nbytes / microseconds * 1e6
