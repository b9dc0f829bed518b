"""Element types, by the core's names."""

import re
from collections.abc import Mapping

# Each with its bytes, and its name in safetensors.
_KNOWN = {
    "bool": (1, "BOOL"),
    "uint8": (1, "U8"),
    "int8": (1, "I8"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "uint16": (2, "U16"),
    "int16": (2, "I16"),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "uint32": (4, "U32"),
    "int32": (4, "I32"),
    "float32": (4, "F32"),
    "uint64": (8, "U64"),
    "int64": (8, "I64"),
    "float64": (8, "F64"),
    "complex64": (8, "C64"),
    "complex128": (16, None),
}
_NUMBERED = re.compile(r"dlpack\(code=[0-9]{1,3}, bits=([0-9]{1,3}), lanes=([0-9]{1,3})\)")

FLOATS = "float32", "bfloat16", "float16"  # A weight converts between these.
WIDEST = 16


def is_named(dtype: str) -> bool:
    return dtype in _KNOWN


def width(dtype: str) -> int:
    """Return the bytes of an element, or 0 for a type that a checkpoint cannot hold."""
    if dtype in _KNOWN:
        return _KNOWN[dtype][0]
    found = _NUMBERED.fullmatch(dtype)
    bits = int(found[1]) * int(found[2]) if found else 0
    return bits // 8 if bits in (8, 16, 32, 64, 128) else 0


def total_width(arrays: Mapping[str, str]) -> int:
    """Return the bytes that one element takes in all of a record's arrays."""
    return sum(map(width, arrays.values()))


def stored_as(dtype: str, shape: tuple[int, ...]) -> tuple[str, list[int]]:
    """Return the dtype and shape in safetensors, where a type that it lacks becomes bytes."""
    name = _KNOWN.get(dtype, (0, None))[1]
    return (name, list(shape)) if name else ("U8", [*shape, width(dtype)])
