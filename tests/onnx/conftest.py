from tests.onnx.node_cases import PACKED
from tests.support import IN_BROWSER

# Pyodide has neither onnx nor ONNX Runtime. e2e/test_onnx.py hands it the node cases.
collect_ignore = ["test_group_query.py", "test_records.py"] if IN_BROWSER else []
if IN_BROWSER and not PACKED.exists():
    collect_ignore.append("test_node_cases.py")
