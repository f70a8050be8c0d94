"""onnx's node cases in Pyodide, on Chrome's WebGPU."""

from e2e.harness import pytest_in_chrome
from tests.onnx import node_cases


async def test_node_cases_in_chrome(pytestconfig):
    """Every case on the tuned device, and with --everything, on default limits too."""
    cases = [case for case in node_cases.load() if not case.bf16]  # NumPy alone has no bfloat16
    data = {node_cases.PACKED.name: node_cases.pack(cases)}
    both = pytestconfig.getoption("everything")
    passed = await pytest_in_chrome(
        "tests/onnx/test_node_cases.py", *(() if both else ("-k", "not baseline")), data=data
    )
    assert sum("::test_node_case[" in name for name in passed) == (88 + 8) * (2 if both else 1)
