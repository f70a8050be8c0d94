"""The bytes of an ONNX model with one GroupQueryAttention node. Pyodide has no onnx package to write it."""

_FLOAT, _INT32, _FLOAT16 = 1, 6, 10


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """A protobuf message from (field number, value) pairs."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += _varint(number << 3 | 2) + _varint(len(data)) + data
    return encoded


def _value_info(name: str, element: int, rank: int) -> bytes:
    shape = _message(*((1, _message((2, f"{name}_{axis}"))) for axis in range(rank)))
    return _message((1, name), (2, _message((1, _message((1, element), (2, shape))))))


def attention_model(q_heads: int, kv_heads: int, half: bool, window: int | None) -> bytes:
    real = _FLOAT16 if half else _FLOAT
    inputs = dict.fromkeys(("query", "key", "value"), (real, 3)) | dict.fromkeys(("past_key", "past_value"), (real, 4))
    inputs |= {"seqlens_k": (_INT32, 1), "total_sequence_length": (_INT32, 0)}
    outputs = {"output": (real, 3), "present_key": (real, 4), "present_value": (real, 4)}
    counts = {"num_heads": q_heads, "kv_num_heads": kv_heads} | ({"local_window_size": window} if window else {})
    node = _message(
        *((1, name) for name in inputs),
        *((2, name) for name in outputs),
        (4, "GroupQueryAttention"),
        *((5, _message((1, name), (3, count), (20, 2))) for name, count in counts.items()),
        (7, "com.microsoft"),
    )
    graph = _message(
        (1, node),
        (2, "attention"),
        *((11, _value_info(name, *kind)) for name, kind in inputs.items()),
        *((12, _value_info(name, *kind)) for name, kind in outputs.items()),
    )
    return _message((1, 10), (7, graph), (8, _message((1, ""), (2, 21))), (8, _message((1, "com.microsoft"), (2, 1))))
