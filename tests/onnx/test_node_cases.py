"""onnx's node cases, on the GPU kernels."""

from collections import Counter

import numpy as np
import pytest

import pykvweb as kv
from tests.onnx import node_cases
from tests.support import IN_BROWSER

CASES = node_cases.load()

# onnx's reference rounds each step to the model's type, and the kernels round once: two units in the last place.
ROUNDING = {"float32": 0, "float16": 2**-9, "bfloat16": 2**-6}


def test_no_case_is_left_out():
    bf16_left_out = 5 * IN_BROWSER
    assert Counter(case.op for case in CASES) == {"Attention": 93 - bf16_left_out, "RotaryEmbedding": 8}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
async def test_node_case(gpu, case):
    results = await kv.onnx.run(gpu, case.op, case.inputs, case.attributes, len(case.outputs))
    for got, expected in zip(results, case.outputs, strict=True):
        if expected is not None:
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            rtol = max(case.rtol, ROUNDING[got.dtype.name])
            atol = max(case.atol, 1e-6) if got.dtype == np.float32 else case.atol
            np.testing.assert_allclose(got.astype(np.float32), expected.astype(np.float32), rtol, atol, equal_nan=False)
