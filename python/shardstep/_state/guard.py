"""The guard's options and counters: as they are saved, and as a load leaves them."""

from typing import Any, NamedTuple

import msgspec

from .. import _core, _warnings
from .._guarded import Guarded, Progress, is_dynamic
from .._types import NonFinite
from .record import Count

_NO_PROGRESS = Progress(*_core.NO_PROGRESS)


class OpenWindow(msgspec.Struct):
    count: Count | None  # None once a count from the device has been negative.
    micro_batches: Count
    loss_scale: float


class SavedGuard(msgspec.Struct, forbid_unknown_fields=True):
    max_grad_norm: float | None = None
    nonfinite: NonFinite = "skip"
    spike_sigmas: float | None = None
    loss_scale: float = 1.0
    good_steps: Count | None = None  # Only of a dynamic scale.
    recent_norms: list[float] | None = None  # Only under `spike_sigmas`.
    skipped_steps: Count = 0
    bad_steps_in_a_row: Count = 0
    window: OpenWindow | None = None

    def check(self) -> None:
        """Refuse values that no run can have reached."""
        if self.good_steps is not None and self.good_steps >= 2**31:
            raise _core.BadValueError(f"good_steps is {self.good_steps}, which is too many")
        _core.check_progress(msgspec.structs.asdict(self), self.progress([]))

    def progress(self, pending: list[str]) -> Progress:
        window, steps = self.window, self.good_steps
        return Progress(
            (self.skipped_steps, self.bad_steps_in_a_row),
            (-1 if window.count is None else window.count, window.micro_batches)
            if window
            else None,
            pending,
            _NO_PROGRESS.scale if steps is None else (self.loss_scale, steps),
            self.recent_norms or [],
        )


class Resumed(NamedTuple):
    options: dict[str, Any]
    progress: Progress
    window_factor: float  # Takes the saved sums to the loss scale that the run now has.


def guard_of(owner: Guarded) -> tuple[SavedGuard, list[str]]:
    """Wait for the last step. Return the guard, and the names with a gradient in its window."""
    now, dynamic = Progress(*owner._handle().progress()), is_dynamic(owner._loss_scale)
    _warnings.deliver_warnings(owner._handle())
    limit, sigmas = (
        it if it is None else float(it) for it in (owner.max_grad_norm, owner.spike_sigmas)
    )
    scale, window = now.scale[0] if dynamic else float(owner._loss_scale), now.window
    return SavedGuard(
        limit,
        owner.nonfinite or "skip",
        sigmas,
        scale,
        now.scale[1] if dynamic else None,
        None if sigmas is None else now.recent_norms,
        *now.skips,
        window and OpenWindow(window[0] if window[0] >= 0 else None, window[1], scale),
    ), now.pending


def resumed(
    owner: Guarded, saved: SavedGuard, with_options: bool, pending: list[str] | None
) -> Resumed:
    """No load overrides a setting that the program gave, and its loop must match its loss scale.

    `pending` is None if the counters and the window are to stay as they are.
    """
    options, now, defaults = owner._guard(), owner._counters(), SavedGuard()
    for key in ("max_grad_norm", "nonfinite", "spike_sigmas") if with_options else ():
        if options[key] == getattr(defaults, key):
            options[key] = getattr(saved, key)
    if pending is None and owner._handle().window_open():
        raise _core.BadValueError(
            "a window is open here, and the options cannot change until its step"
        )
    progress = now if pending is None else saved.progress(pending)
    dynamic = is_dynamic(options["loss_scale"])
    if not dynamic or saved.good_steps is None:
        progress = progress._replace(scale=now.scale)
    scale = progress.scale[0] if dynamic else float(options["loss_scale"])
    return Resumed(options, progress, scale / saved.loss_scale)
