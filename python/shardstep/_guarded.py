"""The guard's options and counters, as both optimizers show them."""

from typing import Any

from . import _aftercare, _core
from ._types import NonFinite
from ._window import Window


class Guarded:
    """A subclass stores the three options, and says where its core is."""

    __slots__ = ()

    max_grad_norm: float | None
    nonfinite: NonFinite
    _loss_scale: float

    @property
    def loss_scale(self) -> float:
        """What gradients are divided by. It cannot change while a window is open."""
        return self._loss_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        if self._handle().window_open() and value != self._loss_scale:
            raise _core.BadValueError(
                f"loss_scale is fixed at {self._loss_scale} while a window is open"
            )
        self._loss_scale = value  # type: ignore[misc]  # The slot is the subclass's.

    @property
    def window(self) -> Window | None:
        """The open accumulation window, if any. Waits for the last `accumulate`."""
        found = self._handle().window()
        return None if found is None else Window(*found)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped, for any reason. Waits for the last one."""
        return _aftercare.skip_counts(self._handle())[0]

    def _handle(self) -> _core.Optimizer:
        raise NotImplementedError

    def _take_guard(self, guard: dict[str, Any]) -> None:
        for key, value in guard.items():
            setattr(self, "_loss_scale" if key == "loss_scale" else key, value)

    def _guard(self) -> dict[str, Any]:
        return {
            "max_grad_norm": self.max_grad_norm,
            "nonfinite": self.nonfinite,
            "loss_scale": self.loss_scale,
        }
