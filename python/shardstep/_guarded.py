"""The guard's options and counters, as both optimizers show them."""

import math
import threading
from typing import Any, cast

from . import _core, _warnings
from ._types import LossScale, NonFinite, TensorLike
from ._window import Window


def is_dynamic(scale: object) -> bool:
    return isinstance(scale, str) and scale == "dynamic"


def flag_of(skip: Any) -> bool | TensorLike:
    """Keep a tensor of one bool, which the device can read for itself."""
    on_device = hasattr(skip, "__dlpack__") and "bool" in str(getattr(skip, "dtype", ""))
    return skip if on_device and math.prod(skip.shape) == 1 else bool(skip)


class Guarded:
    """A subclass stores the options and a lock, and says where its core is."""

    __slots__ = ()

    max_grad_norm: float | None
    nonfinite: NonFinite
    spike_sigmas: float | None
    track_norms: bool
    _loss_scale: LossScale
    # Held through every call that reads or writes state, so that threads take turns.
    _lock: "threading.RLock"

    @property
    def loss_scale(self) -> float:
        """What gradients are divided by. It cannot change while a window is open.

        After it is set to "dynamic" it reads as the present scale, and waits for the last step.
        """
        self._scale_seen = True  # type: ignore[misc]
        with self._lock:
            return self._present_scale()

    @loss_scale.setter
    def loss_scale(self, value: LossScale) -> None:
        with self._lock:
            if self._handle().window_open() and value != self._loss_scale:
                raise _core.BadValueError(
                    f"loss_scale is fixed at {self._loss_scale!r} while a window is open"
                )
            if is_dynamic(value) and not is_dynamic(self._loss_scale):
                self._handle().restart_dynamic_scale()
            self._take_guard({"loss_scale": value})

    @property
    def window(self) -> Window | None:
        """The open accumulation window, if any. Waits for the last `accumulate`."""
        with self._lock:
            found = self._handle().window()
        return None if found is None else Window(*found)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped, for any reason. Waits for the last one."""
        with self._lock:
            count = self._handle().skipped_steps()
            _warnings.deliver_warnings(self._handle())
        return count

    def _handle(self) -> _core.Optimizer:
        raise NotImplementedError

    def _present_scale(self) -> float:
        scale = self._loss_scale
        return self._handle().dynamic_scale() if is_dynamic(scale) else cast(float, scale)

    def _take_guard(self, guard: dict[str, Any]) -> None:
        for key, value in guard.items():
            setattr(self, "_loss_scale" if key == "loss_scale" else key, value)

    def _guard(self) -> dict[str, Any]:
        return {
            "max_grad_norm": self.max_grad_norm,
            "nonfinite": self.nonfinite,
            "spike_sigmas": self.spike_sigmas,
            "track_norms": self.track_norms,
            "loss_scale": self._loss_scale,
        }
