"""How an operator, whose arguments are tensors and numbers, finds its handle in the core."""

import weakref

import torch

from ... import _core

# The key of a whole vocabulary's handle, which all callers share. Compiled code knows no other.
SHARED = 0

_shared: dict[tuple[torch.device, int, int, int | None], _core.VocabRows] = {}
_owned = weakref.WeakValueDictionary[int, _core.VocabRows]()


def key_of(handle: _core.VocabRows) -> int:
    """Return a key that is good while the handle lives."""
    _owned[id(handle)] = handle
    return id(handle)


def owned(key: int) -> _core.VocabRows | None:
    """Return the module's handle that has this key, for autograd to keep alive."""
    return _owned.get(key)


def shared(
    device: torch.device, size: int, width: int = 0, padding_idx: int | None = None
) -> _core.VocabRows:
    """Return a whole vocabulary's handle. Only the lookup needs its width and padding."""
    key = device, size, width, padding_idx
    if key not in _shared:
        table = (size, width), "float32", str(device), size, 0
        _shared[key] = _core.VocabRows(table, None, padding_idx, False)
    return _shared[key]


def find(key: int, device: torch.device, size: int) -> _core.VocabRows:
    """Return a loss's handle."""
    return shared(device, size) if key == SHARED else _owned[key]


def check_shared(size: int) -> None:
    """Raise if a shared handle of a vocabulary of this size has met a bad id."""
    for key, handle in list(_shared.items()):
        if key[1] == size:
            handle.check()
