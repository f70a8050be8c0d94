"""onnxruntime-web on the same case, in the same tab. Pyodide only."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from pykvweb import records
from pykvweb.cache import KVCache
from pykvweb.device.browser import import_script, plain, to_python, translated
from pykvweb.errors import DeviceError
from pykvweb.measure.cases import Case, Oracle
from pykvweb.measure.graph import attention_model

TOLERANCE = 5e-2  # it computes in f16; a wrong kernel is off by far more


class Peer:
    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self.name = f"onnxruntime-web {runtime.version}"
        self.dtype = np.dtype(np.float16 if runtime.half else np.float32)

    @classmethod
    async def open(cls, url: str, device: Any) -> "Peer":
        script = await import_script(Path(__file__).with_name("peer.js"))
        with translated():
            return cls(await script.openPeer(url, device.bridge.constructor))

    def format(self, bits: int) -> str:
        """Our format with the same bytes as its cache."""
        return records.ort_format(bits) if bits else f"f{8 * self.dtype.itemsize}"

    async def time(self, case: Case, bits: int, cache: KVCache, oracle: Oracle) -> dict[str, Any]:
        """It starts from the bytes of `cache`, and must match the same oracle. What it cannot do is reported."""
        try:
            with translated():
                return await self._time(case, bits, cache, oracle)
        except DeviceError as error:
            return {"skipped": f"failed: {error}"}

    async def _time(self, case: Case, bits: int, cache: KVCache, oracle: Oracle) -> dict[str, Any]:
        tokens, q_heads, head_dim = case.q.shape[1:]
        kv_heads = case.k.shape[2]
        keys, values = await records.export(cache.state)
        keys[:, :, case.past :] = values[:, :, case.past :] = 0  # it must append these itself
        shape = {
            "bits": bits,
            "tokens": tokens,
            "past": case.past,
            "caches": case.caches,
            "qWidth": q_heads * head_dim,
            "kvWidth": kv_heads * head_dim,
            "cacheDims": keys.view(self.dtype).shape,
        }
        model = plain(attention_model(q_heads, kv_heads, self._runtime.half, case.window))
        session = await self._runtime.start(model, plain(shape))
        try:
            new = {"query": case.q, "key": case.k[:, case.past :], "value": case.v[:, case.past :]}
            arrays = {name: x.astype(self.dtype) for name, x in new.items()} | {"past_key": keys, "past_value": values}
            for name, array in arrays.items():
                session.write(name, array.view(np.uint8).data.cast("B"))
            out = np.frombuffer(to_python(await session.output()), self.dtype, case.q.size)
            error = oracle.error(out.reshape(case.q.shape))
            if not error < TOLERANCE:
                return {"skipped": f"wrong output (relative error {error:.2g})"}
            await case.streamer.warm_up()
            times = list(await session.time(case.caches + case.repeats))[case.caches :]
            return {"microseconds": statistics.median(times), "error": error}
        finally:
            await session.close()
