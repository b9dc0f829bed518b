"""The optimizer for any tensors that speak DLPack."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from . import _core, _keepalive, _warnings
from ._arguments import named
from ._checkpoint.rank_group import RankGroup
from ._communicator import Communicator, core_of, refusing
from ._group import Group, rules_of
from ._guarded import Guarded
from ._shard import Shard, part_of
from ._types import LossScale, NonFinite, PathLike, StreamLike, TensorLike
from ._window import count_of


def _spec_of(name: str, weight: TensorLike | Shard) -> "_core._Parameter":
    if isinstance(weight, Shard):
        return name, weight.local, {}, part_of("Optimizer", weight), None
    return name, weight, {}, None, None


def _checked(groups: Iterable[Group]) -> tuple[Group, ...]:
    problem = "Optimizer: expected a list of one or more Group objects"
    if not isinstance(groups, Iterable):
        raise _core.BadTypeError(problem)
    listed = tuple(groups)
    if not listed:
        raise _core.BadValueError(problem)
    if not all(isinstance(group, Group) for group in listed):
        raise _core.BadTypeError(problem)
    return listed


class Optimizer(Guarded):
    """Unscales, checks, clips and applies gradients to every group in one call.

    The weights are updated where they lie, and kept alive. `max_grad_norm`, `nonfinite`,
    `loss_scale` and the groups' rules may be changed between steps.

    With `comm`, the constructor and `step` are collective and one decision covers all ranks. With
    `zero=True` too, each rank gives whole weights and its own gradients, and keeps a part of the
    state.
    """

    __slots__ = (
        "__weakref__",
        "_comm",
        "_core",
        "_groups",
        "_listed",
        "_loss_scale",
        "_places",
        "max_grad_norm",
        "nonfinite",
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
        stream: StreamLike = None,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        self.nonfinite = nonfinite
        self._loss_scale = loss_scale
        self._comm = comm
        ranks = None if comm is None else core_of("Optimizer", comm), bool(zero), None
        with refusing(comm):
            self._groups = _checked(groups)
            specs = [
                (rule, [_spec_of(*item) for item in group.params.items()])
                for rule, group in zip(self._rules("Optimizer"), self._groups, strict=True)
            ]
        self._core = _core.Optimizer(specs, self._guard(), ranks, True, stream)
        self._listed = [name for group in self._groups for name in group.params]
        self._places = {name: place for place, name in reversed(list(enumerate(self._listed)))}
        _warnings.warn_at_end(self, self._core, comm)

    @property
    def groups(self) -> tuple[Group, ...]:
        """The groups, as given."""
        return self._groups

    def step(
        self,
        grads: Mapping[str, TensorLike | None] | None = None,
        skip: bool = False,
        *,
        stream: StreamLike = None,
    ) -> _core.Report:
        """Queue one step with these gradients, which are only read, and return its report.

        With a window open it takes no gradients, and applies the window's mean.
        A weight without a gradient is left alone. `skip=True` counts the step and changes nothing.
        """
        gradients = self._in_order("step", {} if grads is None else grads)
        with _core.HeldInterrupt():
            self._core.step(self._rules("step"), self._guard(), gradients, None, bool(skip), stream)
            _keepalive.keep(self._core.take_in_use(), gradients)
        report = self._core.report()
        assert report is not None
        _warnings.deliver_warnings(self._core)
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
        gradients = self._in_order("accumulate", grads)
        with _core.HeldInterrupt():
            self._core.accumulate(
                self._rules("accumulate"), self._guard(), gradients, None, count_of(count), stream
            )
            _keepalive.keep(self._core.take_in_use(), gradients, count)

    def state(self, name: str) -> dict[str, _core.Tensor]:
        """Return live views of a weight's state, under torch's keys. A frozen weight has none."""
        return self._core.state(name)

    def save(self, path: PathLike, extra: object = None, *, stream: StreamLike = None) -> None:
        """Write the weights, state, options, any open window and rank 0's `extra` to a directory.

        Collective. Whatever happens, the directory holds the old checkpoint or the new one.
        """
        # Imported here, as they bring in NumPy and its BLAS.
        from ._checkpoint.save import save
        from ._checkpoint_target import CoreTarget

        with _core.HeldInterrupt():
            save(
                CoreTarget("save", self, self._groups, stream),
                RankGroup("save", [self._comm]),
                path,
                extra,
            )

    def load(self, path: PathLike, *, stream: StreamLike = None) -> Any:
        """Go on from a checkpoint of any world size, placement and device, and return its `extra`.

        Collective. A checkpoint that is damaged or does not fit raises, and changes nothing.
        """
        from ._checkpoint.load import load
        from ._checkpoint_target import CoreTarget

        with _core.HeldInterrupt():
            return load(
                CoreTarget("load", self, self._groups, stream),
                RankGroup("load", [self._comm]),
                path,
            )

    def _in_order(
        self, call: str, grads: Mapping[str, TensorLike | None]
    ) -> list[TensorLike | None]:
        gradients: list[TensorLike | None] = [None] * len(self._listed)
        for name, gradient in named(f"{call}: the gradients", grads).items():
            if name not in self._places:
                raise _core.BadValueError(f"{call}: no parameter is named {json.dumps(name)}")
            gradients[self._places[name]] = gradient
        return gradients

    def _rules(self, call: str) -> list[tuple[str | None, dict[str, Any]]]:
        return rules_of(call, self._groups)

    def _handle(self) -> _core.Optimizer:
        return self._core
