"""Python values as JSON, with a tag on each that JSON lacks, and a position for each tensor.

So that no editor changes the text, it also has tags for floats and large integers. Those are added
and removed last and first, by `tagged` and `untagged`.
"""

import base64
import re
import reprlib
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core import BadTypeError, BadValueError
from ..._per_rank import PerRank

DEEPEST = 64
MOST_ITEMS = 1 << 22
PER_RANK = "per_rank"  # Holds the place of the list of all ranks' values, until they are known.

_LONG = 64  # A list of so many floats is stored as their bytes.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SCALARS = {
    np.dtype(name).name
    for name in ["?", "e", "f", "d", *(kind + size for kind in "iu" for size in "1248")]
}


class Encoder:
    """Encodes values, and gathers the tensors that they refer to by position."""

    def __init__(self) -> None:
        self.per_rank: dict[int, str] = {}  # By the id of each PerRank that is expected: its place.
        self.tensors: list[tuple[str, Any]] = []  # Each with where it was found.
        self._positions: dict[int, int] = {}
        self._items = 0

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        floats = type(value) is list and len(value) >= _LONG and set(map(type, value)) == {float}
        self._items += len(value) if floats else 1
        if depth > DEEPEST or self._items > MOST_ITEMS:
            raise BadValueError(
                f"save: {where[:80]} contains itself, is nested more than {DEEPEST} deep, or has "
                f"more than {MOST_ITEMS} items; keep long lists in tensors"
            )
        kind, tag = type(value), type(value).__name__
        if kind is str and _SURROGATE_PAIR.search(value):
            raise BadValueError(f"save: {where} has a pair of surrogates, which JSON would join")
        if value is None or kind in (bool, str, int, float):
            return value
        if floats:
            return {"floats": base64.b64encode(np.array(value, "<f8").tobytes()).decode()}
        if kind is PerRank:
            if id(value) not in self.per_rank:
                raise BadTypeError(
                    f"save: {where} is a PerRank, expected one only among the values of extra's "
                    "dicts, lists and tuples, and not within another"
                )
            return {PER_RANK: self.per_rank[id(value)]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is list or kind is _SEQUENCES.get(tag):
            items = [self.encode(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value)]
            if kind in (set, frozenset):
                items.sort(key=repr)  # Ranks hash strings differently.
            return items if kind is list else {tag: items}
        if kind is _MAPPINGS.get(tag):
            return {tag: [self._pair(k, v, where, depth + 1) for k, v in value.items()]}
        if isinstance(value, np.generic) and value.dtype.name in _SCALARS:
            return {"numpy": [value.dtype.name, value.item()]}
        # A subclass of ndarray, such as a masked array, is more than its elements.
        if kind is np.ndarray or (hasattr(kind, "__dlpack__") and not issubclass(kind, np.ndarray)):
            if id(value) not in self._positions:
                self._positions[id(value)] = len(self.tensors)
                self.tensors.append((where, value))
            return {"tensor": self._positions[id(value)]}
        raise BadTypeError(
            f"save: {where} is a {tag}, which would not come back as it is; expected None, a "
            "number, a string, bytes, a tensor, or a dict, list, tuple or set of those"
        )

    def _pair(self, key: Any, value: Any, where: str, depth: int) -> list[Any]:
        return [
            self.encode(key, f"a key of {where}", depth),
            self.encode(value, f"{where}[{reprlib.repr(key)}]", depth),
        ]


def with_tensors(encoded: Any, replace: Callable[[int], Any]) -> Any:
    """Return an encoded value with `replace(position)` for each tensor's position."""
    return replacing(encoded, "tensor", lambda position: {"tensor": replace(position)})


def replacing(encoded: Any, wanted: str, replace: Callable[[Any], Any]) -> Any:
    """Return an encoded value with `replace(content)` for each part that has the `wanted` tag."""
    if isinstance(encoded, list):
        return [replacing(item, wanted, replace) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, content),) = encoded.items()
    return replace(content) if tag == wanted else {tag: replacing(content, wanted, replace)}


def tagged(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: tagged(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(tagged, value))
    if isinstance(value, float):
        return {"float": repr(value)}
    return {"int": hex(value)} if isinstance(value, int) and abs(value) >= 2**53 else value


def untagged(members: dict[str, Any]) -> Any:
    """For the `object_hook` of `json.loads`."""
    match list(members.items()):
        case [("float", str(text))]:
            return float(text)
        case [("int", str(text))]:
            return int(text, 16)
    return members


def decode(data: Any, tensor: Callable[[int], Any], depth: int = 0) -> Any:
    """Return the value, with `tensor(position)` for each tensor. Raises ValueError on bad data."""
    if depth > DEEPEST:
        raise ValueError(f"a value is nested more than {DEEPEST} deep")

    def inner(item: Any) -> Any:
        return decode(item, tensor, depth + 1)

    try:
        match data if not isinstance(data, dict) or len(data) != 1 else tuple(*data.items()):
            case None | int() | float() | str():
                return data
            case list():
                return list(map(inner, data))
            case "floats", str(text):
                return np.frombuffer(base64.b64decode(text, validate=True), "<f8").tolist()
            case "bytes", str(text):
                return base64.b64decode(text, validate=True)
            case "tensor", int(position):
                return tensor(position)
            case "numpy", [str(name), number] if name in _SCALARS:
                return np.dtype(name).type(decode(number, tensor, DEEPEST))
            case tag, list(items) if tag in _SEQUENCES:
                return _SEQUENCES[tag](map(inner, items))
            case tag, list(pairs) if tag in _MAPPINGS:
                return _MAPPINGS[tag]({inner(key): inner(value) for key, value in pairs})
    except (TypeError, OverflowError, IndexError) as error:
        raise ValueError(f"a value is malformed ({error})") from None
    raise ValueError(f"{reprlib.repr(data)} is not a value")
