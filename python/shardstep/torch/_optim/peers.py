"""DDP's ranks, which must skip and clip alike, or their replicas drift apart."""

import weakref
from operator import attrgetter
from typing import Any

import torch
from torch.distributed.algorithms.join import Join

from ... import _core
from ..._core import BadValueError
from .._communicator import group_under, is_distributed, resolve
from .._compat import ddp_averages_all, ddp_parameters, ddp_progress, is_joining, join_of
from .._surroundings import instances_of
from .memory import is_capturing

_requires_grad = attrgetter("requires_grad")


class Peers:
    def __init__(
        self, ddp: "weakref.ref[Any]", device: torch.device, earlier: set[tuple[int, ...]]
    ) -> None:
        """`earlier` has the progress of the wrappers that had run before the optimizer was made."""
        self.ddp, self._device, self._earlier = ddp, device, earlier
        self._comm = resolve(ddp().process_group, device, native=False)  # type: ignore[union-attr]
        self._join_token: object = None
        self._joins: list[weakref.ref[Join]] = []
        self._trainable: list[bool] = []

    def is_stale(self) -> bool:
        """Whether the wrapper is gone, or a parameter has thawed that it does not know of."""
        if (ddp := self.ddp()) is None:
            return True
        trainable = list(map(_requires_grad, ddp_parameters(ddp)))
        if trainable != self._trainable and not ddp_averages_all(ddp):
            return True
        self._trainable = trainable
        return False

    def check(self, call: str) -> None:
        """Refuse gradients that DDP has not averaged, and never will."""
        if (ddp := self._connected()) is None:
            return
        if call == "accumulate" and not ddp.require_forward_param_sync:
            raise BadValueError(
                "accumulate: DDP's last forward pass was under no_sync or no_grad, so the ranks' "
                "gradients would never be averaged; synchronise every micro-batch"
            )
        if self.is_stale():
            raise BadValueError(
                f"{call}: a parameter has thawed since DistributedDataParallel was made, which "
                "does not average its gradient; wrap the model anew, or in place of freezing give "
                "it lr=0 for a while. If you average it yourself, give comm=False"
            )

    def for_step(self, skip: object) -> _core.Communicator | None:
        """Return the ranks that take this step together, or None if this rank takes it alone."""
        ddp = self._connected()
        # Inside `no_sync`, each rank steps with gradients of its own on purpose.
        if ddp is None or not ddp.require_backward_grad_sync:
            return None
        if self._is_joining(ddp):
            where, disputable = "inside Join", skip is not False
        elif is_capturing(self._device):
            where, disputable = "in a CUDA graph", not isinstance(skip, bool)
        else:
            return self._comm._core
        if disputable:
            raise BadValueError(
                f"step: {where}, DDP's ranks cannot agree on skip, and their replicas would drift "
                "apart; leave it out, or give comm=False if all ranks are sure to give the same"
            )
        return None

    def _connected(self) -> Any:
        """Return the wrapper, unless it or its other ranks are gone, or the program is past it."""
        ddp = self.ddp() if is_distributed() and group_under(self._comm) else None
        if ddp is not None and self._earlier:
            if ddp_progress(ddp) in self._earlier:
                return None
            self._earlier = set()
        return ddp

    def _is_joining(self, ddp: object) -> bool:
        """A `Join` marks its DDP for good, so only its own life tells when it is over."""
        if (token := join_of(ddp)) is not self._join_token:
            self._join_token = token
            self._joins = [weakref.ref(it) for it in instances_of(Join) if is_joining(it, ddp)]
        return any(held() is not None for held in self._joins)
