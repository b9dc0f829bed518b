"""`save` and `load`, for both optimizers. Their imports come late, as they bring in NumPy."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _core
from ._guarded import Guarded
from ._types import PathLike, StreamLike

if TYPE_CHECKING:
    from concurrent.futures import Future


class Checkpointed(Guarded):
    __slots__ = ()

    @overload
    def save(
        self,
        path: PathLike,
        extra: object = None,
        *,
        wait: Literal[True] = True,
        stream: StreamLike = None,
    ) -> None: ...
    @overload
    def save(
        self,
        path: PathLike,
        extra: object = None,
        *,
        wait: Literal[False],
        stream: StreamLike = None,
    ) -> "Future[None]": ...
    def save(
        self, path: PathLike, extra: object = None, *, wait: bool = True, stream: StreamLike = None
    ) -> "Future[None] | None":
        """Write the weights, state, options, any open window and rank 0's `extra` to a directory.

        Collective: under torch and without `comm`, over the whole job. Whatever happens, the
        directory holds the old checkpoint or the new one.

        With `wait=False` it copies all that to the host, and returns a future while threads write
        it. A failure that no rank has read from the future is raised by the next `save` or `load`.
        At exit it gives status 1. The host's copy is kept for the next save.

        A frozen weight that the optimizer was not given is saved too, if one of our optimizers has
        trained it. A run with an infinity is saved to a new directory, with a warning. New files
        get no wider a mode than those that they replace.
        """
        from ._checkpoint.saving.save import save

        with self._lock, _core.HeldInterrupt():
            return save(self._view("save", stream), path, extra, wait)

    def load(
        self,
        path: PathLike,
        *,
        parts: Iterable[str] = ("weights", "state", "options"),
        strict: bool = True,
        stream: StreamLike = None,
    ) -> Any:
        """Go on from a checkpoint of any world size, placement and device, and return its `extra`.

        Collective, as `save` is. One that is damaged or does not fit raises, and changes nothing.

        `parts` chooses among the weights with their masters; the state, with the guard's counters
        and any window; and the groups' and the guard's options. `strict=False` leaves alone, and
        warns of, parameters that either side lacks or that have another shape.

        Without "state", the rules, the groups, what is frozen and the weights' dtypes may differ.
        With "options", a group's parameters must all have been saved with the same ones. Parameters
        without names go by position, and are refused if the model now has another order. Tensors in
        `extra` come back on the optimizer's device if they were on a GPU. A pipeline stage gets the
        `extra` that it saved, or else rank 0's. A checkpoint without buffers loads, with a warning.
        """
        from ._checkpoint.load import load

        with self._lock, _core.HeldInterrupt():
            return load(self._view("load", stream), path, parts, strict)

    def _view(self, call: str, stream: StreamLike) -> Any:
        raise NotImplementedError
