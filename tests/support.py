"""What many tests share. It needs NumPy alone, so that it also loads in Pyodide."""

import asyncio
import sys

import numpy as np
import pytest

from pykvweb.reference import relative_error

IN_BROWSER = sys.platform == "emscripten"

if IN_BROWSER:
    from pyodide.ffi import run_sync as wait
else:
    wait = asyncio.new_event_loop().run_until_complete


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(got, expected, tolerance=1e-5):
    """By relative L2 error. The kernels compute in f32, so the default is far inside the documented accuracy."""
    error = relative_error(got, expected)
    assert error < tolerance, f"relative error {error:.3g}, limit {tolerance:g}"


def in_chrome(*values):
    """A parameter set that is in the representative set for Chrome."""
    return pytest.param(*values, marks=pytest.mark.chrome)
