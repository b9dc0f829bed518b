"""What saving and loading need of an optimizer. Each kind of optimizer has a subclass."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .. import _core
from .._communicator import Communicator
from .._errors import quoted
from .._guarded import Guarded
from .._rules import Rules
from .._types import StreamLike, TensorLike
from .rank_group import RankGroup
from .record import Interval, LiveParam, Record
from .slots import SLOTS, Slot, SlotTable
from .snapshot import Parts


class OptimizerView(ABC):
    comm_given = True  # Whether the user chose the ranks, and not a mesh.
    device = "cpu"  # Of the trained weights.

    def __init__(
        self, call: str, owner: Guarded, comm: Communicator | None, stream: StreamLike
    ) -> None:
        self.ranks, self.core = RankGroup(call, comm), owner._handle()
        self.call, self.owner, self.stream = call, owner, stream
        self._rewritten: dict[int, TensorLike] = {}

    @abstractmethod
    def groups(self) -> Rules:
        """Return those that have a rule, with their options."""

    @abstractmethod
    def rules(self, saved: Sequence[Mapping[str, Any]]) -> "list[_core._Rule]":
        """Return the core's rules as they would be with these options for each of `groups`."""

    @abstractmethod
    def has_changed(self) -> bool:
        """Whether `refresh` has work on this rank that the others must take part in."""

    @abstractmethod
    def refresh(self, saved: Sequence[Record], expected: bool) -> None:
        """Catch up with the user's changes. With `expected`, some rank `has_changed`."""

    @abstractmethod
    def params(self, saved: Sequence[Record] = ()) -> list[LiveParam]:
        """Return each parameter once, and then the model's buffers, ready to take the `saved`."""

    @abstractmethod
    def read_state(self, live: LiveParam) -> None:
        """Give it the state and the interval that it has now."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> TensorLike:
        """Return a new tensor of the kind that the caller uses."""

    @abstractmethod
    def adopt(self, saved: Sequence[Mapping[str, Any]]) -> None:
        """Show the options that the core has taken, and what `make_room` has made."""

    def make_room(  # noqa: B027
        self, live: LiveParam, slots: Mapping[str, Slot], interval: Interval | None
    ) -> None:
        """Prepare new state for a parameter that is not trained, if this optimizer can keep any."""

    def prepare(self, table: SlotTable) -> None:  # noqa: B027
        """Give the trained parameters these slots, if the core is not the one to allocate them."""

    def undo_refresh(self) -> None:  # noqa: B027
        """Take back what a user could see of `refresh`, after a load has failed."""

    def cure(self, saved: Mapping[str, tuple[Any, Mapping[str, Any]]]) -> str:
        """Say how to give each name its saved algorithm, which comes with its options."""
        return ""

    def place_in_job(self) -> tuple[int, int] | None:
        """Return this process's rank and the job's size, if the job has more ranks than these."""
        return None

    def left_out(self) -> list[str] | None:
        """Return the names of the model's tensors that `params` lacks, if the model is known."""
        return None

    def attachments(self) -> dict[str, Any]:
        """Return by name what the run needs besides `params`, as values like those of `extra`."""
        return {}

    def attachers(self, parts: Parts) -> dict[str, Callable[[Any], object]]:
        """Return by name what takes a saved attachment back."""
        return {}

    def refresh_together(self, saved: Sequence[Record]) -> None:
        """Bring the core up to date, before it is saved or takes these. Collective."""
        with self.ranks.together():
            changed = self.ranks.size > 1 and self.has_changed()
        changed = any(self.ranks.gather(changed))
        with self.ranks.together(self.undo_refresh):
            self.refresh(saved, changed)

    def elements(self, name: str, tensor: TensorLike) -> _core.Tensor:
        """Return the tensor once the work on it has run, for a copy to or from a file."""
        return _core.settled(
            self.call, quoted(name)[1:-1], tensor, self.call == "load", self.stream
        )

    def arrays(self, live: LiveParam, keys: Iterable[str]) -> dict[str, _core.Tensor]:
        """Return that much of its state, as a file stores it."""
        found = {}
        for key in keys:
            slot, tensor = SLOTS[key], self.elements(live.name, live.state[key])
            tensor = _core.as_codes(tensor) if slot.is_paired else tensor
            # A frozen parameter's state may have been cast, which takes away a master's bits.
            if slot.can_be(tensor.dtype, live.weight.dtype):
                found[key] = tensor
            elif not slot.completes:
                found[key] = tensor.to(dtype=slot.dtype)
        return found

    def kept_in_place(self, own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return `saved`, having copied its tensors into those of `own`, which a graph may hold."""
        result = dict(saved)
        for key, value in saved.items():
            if hasattr(value, "__dlpack__") and hasattr(own.get(key), "__dlpack__"):
                with contextlib.suppress(_core.BadValueError, _core.BadTypeError):
                    target, source = _core.from_dlpack(own[key]), _core.from_dlpack(value)
                    # Groups may share a tensor now that did not when they were saved.
                    first = self._rewritten.setdefault(id(own[key]), value)
                    if first is value and target.dtype == source.dtype:
                        target.copy_from(source)
                        result[key] = own[key]
        return result
