"""onnx's own Attention and RotaryEmbedding node cases: from the installed package, or packed where it is missing.

`python -m tests.onnx.node_cases` writes the packed file beside conftest.py, for a machine without this onnx.
"""

import io
import json
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np

PACKED = Path(__file__).parents[2] / "onnx_node_cases.npz"


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    attributes: dict
    rtol: float
    atol: float
    inputs: list  # None where absent
    outputs: list

    @property
    def bf16(self):
        return self.inputs[0].dtype.name == "bfloat16"


def _installed():
    from onnx.backend.test.case import node
    from onnx.helper import get_attribute_value

    # Importing a module records its cases. collect_testcases would build those of every operator.
    for module in ("attention", "rotaryembedding"):
        import_module(f"{node.__name__}.{module}")
    for case in node._NodeTestCases:
        if "_expanded" not in case.name:
            (only,), (data,) = case.model.graph.node, case.data_sets
            attributes = {attribute.name: get_attribute_value(attribute) for attribute in only.attribute}
            arrays = [
                [next(given) if name else None for name in names]
                for names, given in zip((only.input, only.output), map(iter, data), strict=True)
            ]
            yield Case(case.name.removeprefix("test_"), only.op_type, attributes, case.rtol, case.atol, *arrays)


def pack(cases):
    arrays = {}

    def kept(x):
        arrays[key := str(len(arrays))] = x.view(np.uint16) if x.dtype.name == "bfloat16" else x
        return key

    index = [
        vars(case) | {side: [x if x is None else kept(x) for x in vars(case)[side]] for side in ("inputs", "outputs")}
        for case in cases
    ]
    file = io.BytesIO()
    np.savez(file, index=json.dumps(index), **arrays)
    return file.getvalue()


def _unpacked():
    with np.load(PACKED) as file:

        def array(key):
            x = file[key]
            return x.view(import_module("ml_dtypes").bfloat16) if x.dtype == np.uint16 else x

        for case in json.loads(file["index"].item()):
            yield Case(**case | {side: [key and array(key) for key in case[side]] for side in ("inputs", "outputs")})


@cache
def load():
    return list(_unpacked() if PACKED.exists() else _installed())


if __name__ == "__main__":
    PACKED.write_bytes(pack(_installed()))
