"""Keeps alive the tensors that queued work still reads."""

import contextlib
import functools
import threading
from collections.abc import Callable
from queue import SimpleQueue

from . import _core

_kept = SimpleQueue[tuple[Callable[[], None], object]]()


def keep(in_use: "_core._InUse", *objects: object) -> None:
    """Keep `objects` alive until the work that reads them has run, without waiting for it."""
    if in_use is None:
        return
    try:
        _start_keeper()
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        in_use[0]()
    else:
        _kept.put((in_use[0], (in_use, objects)))


@functools.cache
def _start_keeper() -> None:
    # Python would join any other kind before a failing rank can abort the work that it waits for.
    threading.Thread(target=_release_in_order, name="shardstep", daemon=True).start()


def _release_in_order() -> None:
    while True:
        until, objects = _kept.get()
        with contextlib.suppress(_core.Error):  # The caller's next wait tells of it.
            until()
        del until, objects
