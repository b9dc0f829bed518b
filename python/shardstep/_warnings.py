"""Raises the warnings of steps that did not wait."""

import sys
import warnings
import weakref
from types import FrameType

from . import _core

_NOT_THE_USERS = "shardstep", "torch", "weakref"


def warn(message: str) -> None:
    """Raise a RuntimeWarning at the user's own line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def fail_at_exit(message: str) -> None:
    """Tell of a failure that can no longer be raised, and end the process with status 1."""
    _core.fail_at_exit()
    print(f"shardstep: {message}", file=sys.stderr, flush=True)


def deliver_warnings(core: _core.Optimizer) -> None:
    for message in core.take_warnings():
        warn(message)


def warn_at_end(owner: object, core: _core.Optimizer, comm: object) -> None:
    """See that a skip in the last few steps is still told when `owner` goes, and keep `comm`."""
    weakref.finalize(owner, _drain, core, comm)


def _drain(core: _core.Optimizer, _comm: object) -> None:
    # Python sets `last_value` when the program ends on an exception.
    known = _core.has_raised_communication_error() or hasattr(sys, "last_value")
    try:
        core.skipped_steps()
        deliver_warnings(core)
    except _core.CommunicationError as error:
        if not known:
            fail_at_exit(f"the last steps failed, and the weights are undefined: {error}")
    except _core.Error:
        pass
