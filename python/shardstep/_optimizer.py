"""The optimizer for any tensors that speak DLPack."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn

from . import _core, _keepalive, _warnings
from ._arguments import flag, named, offload_number
from ._checkpointed import Checkpointed
from ._communicator import Communicator, core_of, refusing
from ._group import Group, rules_of
from ._guarded import flag_of
from ._shard import Shard, part_of
from ._types import LossScale, NonFinite, StreamLike, TensorLike
from ._window import count_of


def _spec_of(name: str, weight: TensorLike | Shard) -> "_core._Parameter":
    if isinstance(weight, Shard):
        return name, weight.local, {}, part_of("Optimizer", weight), None, False
    return name, weight, {}, None, None, False


def _checked(groups: Iterable[Group]) -> tuple[Group, ...]:
    problem = "Optimizer: expected a list of one or more Group objects"
    listed = tuple(groups) if isinstance(groups, Iterable) else (groups,)
    if not listed:
        raise _core.BadValueError(problem)
    if not isinstance(groups, Iterable) or not all(isinstance(each, Group) for each in listed):
        raise _core.BadTypeError(problem)
    return listed


class Optimizer(Checkpointed):
    """Unscales, checks, clips and applies gradients to every group in one call.

    The weights are updated where they lie, and kept alive. `max_grad_norm`, `nonfinite`,
    `loss_scale`, `spike_sigmas` and the groups' rules may be changed between steps. So may
    `track_norms`, which adds the norms of updates and weights to reports, unless there is a `comm`.

    With `comm`, the constructor and `step` are collective and one decision covers all ranks. With
    `zero=True` too, each rank gives whole weights and its own gradients, and keeps a part of the
    state.

    `offload="state"` keeps the state in pinned host memory, and changes no bit of any result.

    A tensor that is listed twice is stepped once, under its first name. Parameters may not partly
    overlap, or hold another's gradient, and their storage may not move. Frozen ones may have any
    dtype. Shards need a `comm`, and do not combine with `zero=True`.

    Every step checks the options: they are finite in float32 and not negative, and betas and
    momentum are below 1. A step waits for the GPU if an option is a tensor there, if a structural
    option has changed, and under `nonfinite="error"`.
    """

    __slots__ = (
        "__weakref__",
        "_comm",
        "_core",
        "_groups",
        "_lock",
        "_loss_scale",
        "_scale_seen",
        "max_grad_norm",
        "nonfinite",
        "spike_sigmas",
        "track_norms",
    )

    def __init__(
        self,
        groups: Iterable[Group],
        max_grad_norm: float | None = None,
        nonfinite: NonFinite = "skip",
        loss_scale: LossScale = 1.0,
        comm: Communicator | None = None,
        zero: bool = False,
        *,
        spike_sigmas: float | None = None,
        track_norms: bool = False,
        offload: Literal["state"] | None = None,
        stream: StreamLike = None,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        self.spike_sigmas = spike_sigmas
        self.track_norms = track_norms
        self.nonfinite = nonfinite
        self._loss_scale = loss_scale
        self._comm = comm
        self._lock = threading.RLock()
        others = None if comm is None else core_of("Optimizer", comm)
        zero = flag("Optimizer: zero", zero)
        with refusing(comm):
            layout = others, zero, "cpu", offload_number(offload, "state")
            self._groups = _checked(groups)
            params = [[_spec_of(*item) for item in each.params.items()] for each in self._groups]
            specs = list(zip(rules_of("Optimizer", self._groups), params, strict=True))
        self._core = _core.Optimizer(specs, self._guard(), layout, None, stream)
        _warnings.warn_at_end(self, self._core, comm)

    @property
    def groups(self) -> tuple[Group, ...]:
        """The groups, as given."""
        return self._groups

    def step(
        self,
        grads: Mapping[str, TensorLike | None] | None = None,
        skip: bool | TensorLike = False,
        *,
        stream: StreamLike = None,
    ) -> _core.Report:
        """Queue one step with these gradients, which are only read, and return its report.

        With a window open it takes no gradients, and applies the window's mean.
        A weight without a gradient is left alone. `skip=True` counts the step and changes nothing.
        So does a true scalar of dtype bool on the weights' device, for which nothing waits.
        """
        gradients = named("step: the gradients", {} if grads is None else grads)
        with self._lock:
            with _core.HeldInterrupt():
                self._core.step(self._call("step", stream), gradients, flag_of(skip))
                _keepalive.keep(self._core.take_in_use(), gradients, skip)
            report = self._core.report()
            _warnings.deliver_warnings(self._core)
        assert report is not None
        return report

    def accumulate(
        self,
        grads: Mapping[str, TensorLike | None],
        count: int | TensorLike = 1,
        *,
        stream: StreamLike = None,
    ) -> None:
        """Add the gradients of a loss that was summed over `count` tokens to the window.

        Under ZeRO this is collective, and `count` is this rank's own.
        """
        gradients = named("accumulate: the gradients", grads)
        with self._lock, _core.HeldInterrupt():
            self._core.accumulate(self._call("accumulate", stream), gradients, count_of(count))
            _keepalive.keep(self._core.take_in_use(), gradients, count)

    def state(self, name: str) -> dict[str, _core.Tensor]:
        """Return live views of a weight's state, under torch's keys. A frozen weight has none.

        They are flat under `zero=True` and for a `Shard`, and cover only this rank's elements.
        Under `offload` they are CPU tensors, and exporting one waits for the last step.
        """
        with self._lock:
            return self._core.state(name)

    def _view(self, call: str, stream: StreamLike) -> Any:
        from ._core_view import CoreView

        return CoreView(call, self, self._groups, self._comm, stream)

    def _call(self, name: str, stream: StreamLike) -> "_core._Call":
        return name, rules_of(name, self._groups), self._guard(), None, stream

    def __reduce__(self) -> NoReturn:
        raise _core.BadTypeError("an Optimizer cannot be pickled or deep-copied; use save and load")

    def _handle(self) -> _core.Optimizer:
        return self._core
