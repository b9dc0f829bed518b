"""The ranks of one save, load or sending of weights, which succeed or fail together."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import _core
from .._communicator import Communicator
from .._errors import CheckpointError

_PASSED_ON = {kind.__name__: kind for kind in (_core.BadTypeError, _core.BadValueError)}


def cause_of(kind: str, text: str) -> str:
    """Return an error of that class as other ranks tell it."""
    known = kind in _PASSED_ON or kind == CheckpointError.__name__
    return text if known else f"{kind} {text}".strip()


class RankGroup:
    """Every call is collective."""

    def __init__(self, call: str, comm: Communicator | None) -> None:
        self._call, self._comm = call, comm
        self.rank, self.size = (comm.rank, comm.world_size) if comm else (0, 1)

    @property
    def timeout(self) -> float:
        """The seconds for which one rank waits for another."""
        return self._comm._timeout if self._comm else 0

    def gather(self, value: Any, wanted: bool = True) -> list[Any]:
        """Return every rank's value, by way of JSON, or nothing if they are not `wanted` here.

        Equal values are one object.
        """
        text = json.dumps(value, separators=(",", ":"))
        try:
            texts = self._comm._core.share(self._call, text) if self._comm else [text]
        except _core.CommunicationError as error:
            raise _core.CommunicationError(
                f"{self._call}: every rank must call it, under DDP too, and one has not, or is "
                f"lost: {error}"
            ) from None
        return list(map(functools.cache(json.loads), texts)) if wanted else []

    def agree(self, fields: Sequence[tuple[str, str]]) -> None:
        """Raise unless all ranks give the same labels and values."""
        try:
            if self._comm:
                self._comm._core.agree(self._call, fields)
        except _core.BadValueError as error:
            raise CheckpointError(str(error)) from None

    @contextlib.contextmanager
    def together(self, undo: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Around local work. If it fails on one rank, all call `undo`, and then all raise."""
        try:
            yield
        except _core.CommunicationError:
            raise
        except BaseException as error:
            with contextlib.suppress(_core.Error):  # This rank's own error says more.
                self._first_failure([type(error).__name__, str(error)], undo)
            if isinstance(error, CheckpointError):
                error.args = (f"{self._call}: {error}",)
            raise
        if failure := self._first_failure(None, undo):
            rank, kind, text = failure
            cause = cause_of(kind, text).removeprefix(f"{self._call}: ")
            raise _PASSED_ON.get(kind, CheckpointError)(
                f"{self._call}: rank {rank} failed: {cause}"
            )

    def _first_failure(self, own: list[str] | None, undo: Callable[[], object]) -> Any:
        for rank, failure in enumerate(self.gather(own)):
            if failure is not None:
                undo()
                # A launcher kills the others when one rank exits, perhaps in the middle of `undo`.
                self.gather(None)
                return rank, *failure
        return None
