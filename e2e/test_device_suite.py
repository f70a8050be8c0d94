"""The device tests again, inside Pyodide."""

import pytest

from e2e.harness import pytest_in_chrome, sample

GROUPS = {
    "numbers": [
        "tests/cases/test_numbers.py",
        "tests/formats",
        "tests/test_device.py",
        "tests/test_cache.py",
        "tests/test_fork.py",
    ],
    "masks": ["tests/cases/test_masks.py", "tests/test_properties.py", "tests/test_snapshot.py"],
    "shapes": ["tests/cases/test_shapes.py", "tests/test_ends.py"],
}


@pytest.mark.parametrize("group", GROUPS)
async def test_in_chrome(pytestconfig, group):
    passed = await pytest_in_chrome(*GROUPS[group], *sample(pytestconfig))
    for path in GROUPS[group]:
        assert any(test.startswith(path) for test in passed)
