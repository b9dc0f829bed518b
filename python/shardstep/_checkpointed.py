"""`save` and `load`, for both optimizers. Their imports come late, as they bring in NumPy."""

from typing import Any

from . import _core
from ._guarded import Guarded
from ._types import PathLike, StreamLike


class Checkpointed(Guarded):
    __slots__ = ()

    def save(self, path: PathLike, extra: object = None, *, stream: StreamLike = None) -> None:
        """Write the weights, state, options, any open window and rank 0's `extra` to a directory.

        Collective: under torch and without `comm`, over the whole job. Whatever happens, the
        directory holds the old checkpoint or the new one.
        """
        from ._checkpoint.save import save

        with self._lock, _core.HeldInterrupt():
            save(self._target("save", stream), path, extra)

    def load(self, path: PathLike, *, stream: StreamLike = None) -> Any:
        """Go on from a checkpoint of any world size, placement and device, and return its `extra`.

        Collective, as `save` is. One that is damaged or does not fit raises, and changes nothing.
        """
        from ._checkpoint.load import load

        with self._lock, _core.HeldInterrupt():
            return load(self._target("load", stream), path)

    def _target(self, call: str, stream: StreamLike) -> Any:
        raise NotImplementedError
