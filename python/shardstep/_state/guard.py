"""The guard's options and counters: as a manifest has them, and after a load of some parts."""

from typing import Any, NamedTuple

from .._checkpoint.format.manifest import Manifest
from .._core import BadValueError
from .._guarded import is_dynamic
from .parts import Parts
from .view import OptimizerView

_DEFAULTS = {"max_grad_norm": None, "nonfinite": "skip", "spike_sigmas": None}


class Resumed(NamedTuple):
    """The guard after a load."""

    options: dict[str, Any]
    progress: Any
    window_factor: float  # Takes the saved sums to the loss scale that the run now has.


def guard_of(target: OptimizerView) -> dict[str, Any]:
    limit, (scale, good_steps) = target.owner.max_grad_norm, target.owner._scaler()
    guard: dict[str, Any] = {
        "max_grad_norm": None if limit is None else float(limit),
        "nonfinite": target.owner.nonfinite or "skip",
        "loss_scale": float(scale),
        **({} if good_steps is None else {"good_steps": good_steps}),
    }
    if (sigmas := target.owner.spike_sigmas) is not None:
        guard |= {"spike_sigmas": float(sigmas), "recent_norms": target.core.recent_norms()}
    return guard


def resumed(target: OptimizerView, manifest: Manifest, parts: Parts, pending: list[str]) -> Resumed:
    """No load overrides a setting that the program gave, and its loop must match its loss scale."""
    saved, window = manifest.guard, manifest.window if parts.state else None
    options, scale = target.owner._guard(), target.core.dynamic_scale()
    for key, default in _DEFAULTS.items() if parts.options else ():
        if options[key] == default:
            options[key] = saved.get(key, default)
    dynamic = is_dynamic(options["loss_scale"])
    if dynamic and parts.state and "good_steps" in saved:
        scale = saved["loss_scale"], saved["good_steps"]
    if not parts.state and target.core.window_open():
        raise BadValueError("a window is open here, and the options cannot change until its step")
    norms = saved.get("recent_norms", []) if parts.state else target.core.recent_norms()
    skips = manifest.skips if parts.state else target.core.progress()[0]
    counts = window and (-1 if window.count is None else window.count, window.micro_batches)
    factor = float(scale[0] if dynamic else options["loss_scale"]) / saved["loss_scale"]
    return Resumed(options, (skips, counts, pending if parts.state else [], scale, norms), factor)
