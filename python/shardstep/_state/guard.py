"""The guard's options and counters, as they are saved and as the core tells and takes them."""

from typing import Any

import msgspec

from .. import _warnings
from .._guarded import Guarded
from .._types import NonFinite
from .record import Count


class OpenWindow(msgspec.Struct):
    count: Count | None  # None once a count from the device has been negative.
    micro_batches: Count
    loss_scale: float


class SavedGuard(msgspec.Struct, forbid_unknown_fields=True):
    """`_core.check_guard` refuses values that no run can have reached."""

    max_grad_norm: float | None = None
    nonfinite: NonFinite = "skip"
    spike_sigmas: float | None = None
    loss_scale: float = 1.0
    good_steps: Count | None = None  # Only of a dynamic scale.
    recent_norms: list[float] | None = None  # Only under `spike_sigmas`.
    skipped_steps: Count = 0
    bad_steps_in_a_row: Count = 0
    window: OpenWindow | None = None


def guard_of(owner: Guarded) -> SavedGuard:
    """Wait for the last step. Raise if a call that was cut short has left the state undefined."""
    fields = owner._handle().progress(owner._guard())
    _warnings.deliver_warnings(owner._handle())
    return msgspec.convert(fields, SavedGuard)


def options_after_load(owner: Guarded, saved: SavedGuard) -> dict[str, Any]:
    """No load overrides a setting that the program gave, and its loop must match its loss scale."""
    options, defaults = owner._guard(), SavedGuard()
    for key in "max_grad_norm", "nonfinite", "spike_sigmas":
        if options[key] == getattr(defaults, key):
            options[key] = getattr(saved, key)
    return options
