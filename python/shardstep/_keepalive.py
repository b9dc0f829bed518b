"""Keeps alive the tensors that queued work still reads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from . import _core

# Its thread starts on first use.
_keeper = ThreadPoolExecutor(1, "shardstep")


def keep(in_use: "_core._InUse", *objects: object) -> None:
    """Keep `objects` alive until the work that reads them has run, without waiting for it."""
    if in_use is None:
        return
    try:
        _keeper.submit(_wait, in_use[0], (in_use, objects))
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        in_use[0]()


def _wait(until: Callable[[], None], _kept: object) -> None:
    until()
