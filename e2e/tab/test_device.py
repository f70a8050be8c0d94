"""What only the browser's device does."""

import js
import pytest
from pyodide.code import run_js

import pykvweb as kv
from tests.support import ramp


async def test_an_adopted_device_outlives_close():
    raw = await (await js.navigator.gpu.requestAdapter()).requestDevice()
    for _ in range(2):
        device = await kv.open_device(adopt=raw)
        assert not device.caps.subgroups
        assert (await kv.attention(*ramp(3, 1), device=device) == 3).all()
        device.close()
    with pytest.raises(kv.InputError, match="GPUDevice"):
        await kv.open_device(adopt=js.navigator)


async def test_with_no_adapter_it_says_what_to_do():
    run_js("navigator.gpu.requestAdapter = async () => null")
    try:
        with pytest.raises(kv.NoAdapterError, match="chrome://gpu"):
            await kv.open_device()
    finally:
        run_js("delete navigator.gpu.requestAdapter")


async def test_out_of_memory_is_raised_at_the_next_await():
    device = await kv.open_device()
    # No real allocation fails alike on every machine, so the browser's report is staged.
    run_js("""(device) => {
      const pop = device.popErrorScope.bind(device);
      let scopes = 0;
      device.popErrorScope = () => pop().then((error) => (++scopes === 2 ? new GPUOutOfMemoryError("full") : error));
    }""")(device.raw)
    cache = kv.KVCache(device, 1, 8, 4)
    with pytest.raises(kv.OutOfMemoryError, match="full"):
        await cache.append(*ramp(0, 1)[1:])
    assert cache.lengths == [0]
    device.close()
