"""What `save` and `load` need of an optimizer. The core's and the torch adapter's each have one."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .. import _core
from .._checkpoint.format.manifest import Record
from .._communicator import Communicator
from .._core import Region
from .._errors import quoted
from .._guarded import Guarded
from .._rules import MASTER_DTYPES, MOMENT_KEYS, PACKED, VARIANCE, may_keep
from .._shard import flat_region
from .._types import StreamLike, TensorLike
from .parts import Parts
from .rank_group import RankGroup

Interval: TypeAlias = tuple[int, int]
Groups: TypeAlias = Sequence[tuple[str, dict[str, Any]]]  # Algorithms and options.


@dataclass
class LiveParam:
    """A parameter, as this rank holds it."""

    name: str
    weight: _core.Tensor
    shape: tuple[int, ...]
    shard: Region | None  # What `weight` begins with, unless it was given whole.
    group: int | None = None  # Among the groups that have a rule. None if it is frozen.
    core_name: str = ""
    interval: Interval | None = None  # What ZeRO's state covers.
    state: dict[str, TensorLike] = field(default_factory=dict)
    # As in Record.
    frozen_in: int | None = None
    buffer: bool = False
    keeps_dtype: bool = False
    path: str | None = None
    may_hold_nan: bool = True  # Of a buffer.
    # Whether releases before format 3 left it out, because it was frozen under `for_model`.
    once_left_out: bool = False

    @property
    def listed_in(self) -> int | None:
        return self.frozen_in if self.group is None else self.group

    @property
    def weight_region(self) -> Region:
        return self.shard or flat_region(self.shape)

    @property
    def state_region(self) -> Region:
        return self.shard or flat_region(self.shape, self.interval)

    def read_record(self, core: _core.Optimizer, core_name: str, group: int | None) -> None:
        """Take the state that the core has for it, which a frozen one may have kept too."""
        self.group, self.core_name = group, core_name
        for key, tensor in core.state(core_name).items():
            # What is kept has not been converted. A master that torch has cast has lost its bits.
            if (key, tensor.dtype) in may_keep(self.weight.dtype):
                self.state[key] = tensor
            elif key not in MASTER_DTYPES:
                widened = key in (*MOMENT_KEYS, VARIANCE)
                self.state[key] = tensor.to(dtype="float32") if widened else tensor
        if self.shard is None and (self.state or group is not None):
            self.interval = core.state_interval(core_name)


class OptimizerView(ABC):
    comm_given = True  # Whether the user chose the ranks, and not a mesh.

    def __init__(
        self, call: str, owner: Guarded, comm: Communicator | None, stream: StreamLike
    ) -> None:
        self.ranks, self.core = RankGroup(call, comm), owner._handle()
        self.call, self.owner, self.stream = call, owner, stream
        self._rewritten: dict[int, TensorLike] = {}

    def refresh_together(self, saved: Sequence[Record]) -> None:
        """Bring the core up to date, before it is saved or takes these. Collective."""
        with self.ranks.together():
            changed = self.has_changed()
        changed = any(self.ranks.gather(changed))
        with self.ranks.together(self.undo_refresh):
            self.refresh(saved, changed and self.ranks.size > 1)

    def elements(self, name: str, tensor: TensorLike) -> _core.Tensor:
        return _core.settled(
            self.call, quoted(name)[1:-1], tensor, self.call == "load", self.stream
        )

    def arrays(self, name: str, state: Mapping[str, TensorLike]) -> dict[str, _core.Tensor]:
        return as_arrays({key: self.elements(name, tensor) for key, tensor in state.items()})

    @abstractmethod
    def groups(self) -> Groups:
        """Return those that have a rule."""

    @abstractmethod
    def has_changed(self) -> bool:
        """Whether `refresh` has work on this rank that the others must take part in."""

    @abstractmethod
    def refresh(self, saved: Sequence[Record], expected: bool) -> None:
        """With `expected`, some rank has such work."""

    @abstractmethod
    def members(self, saved: Sequence[Record] = ()) -> list[LiveParam]:
        """Return each parameter once, and then the model's buffers, ready to take the `saved`."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> TensorLike:
        """Return a new tensor of the kind that the caller uses."""

    @abstractmethod
    def rules(self, groups: Groups) -> list[tuple[str | None, dict[str, Any]]]:
        """Return the core's rules as they would be with these options."""

    @abstractmethod
    def adopt(self, groups: Groups, frozen: Sequence[LiveParam]) -> None:
        """Show the options that the core has taken, and keep the frozen parameters' new state."""

    def place_in_job(self) -> tuple[int, int] | None:
        """Return this process's rank and the job's size, if the job has more ranks than these."""
        return None

    def left_out(self) -> list[str] | None:
        """Return the names of the model's tensors that are no members, if the model is known."""
        return None

    def attachments(self) -> dict[str, Any]:
        """Return by name what the run needs besides members, as values like those of `extra`."""
        return {}

    def attachers(self, parts: Parts) -> dict[str, Callable[[Any], object]]:
        """Return by name what takes a saved attachment back."""
        return {}

    def cure(self, saved: Mapping[str, tuple[str, Mapping[str, Any]]]) -> str:
        """Say how to give each name its saved algorithm, which comes with its options."""
        return ""

    def undo_refresh(self) -> None:  # noqa: B027
        """Take back what a user could see of `refresh`, after a load has failed."""

    def kept_in_place(self, own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """Return `saved`, having copied its tensors into those of `own`, which a user may hold."""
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

    def make_room(self, member: LiveParam, record: Record, whole: Mapping[str, Record]) -> None:
        """Give a frozen member new state for these records, if this optimizer can keep any."""
        member.state = {}


def as_arrays(state: Mapping[str, _core.Tensor]) -> dict[str, _core.Tensor]:
    """Return views of the state with one value for each element, as it is stored."""
    return {key: _core.as_codes(each) if key == PACKED else each for key, each in state.items()}


def device_of(members: Sequence[LiveParam]) -> str:
    return next((each.weight.device for each in members if each.weight.device != "cpu"), "cpu")
