"""The guard's options and counters: as a manifest has them, and after a load of some parts."""

from typing import Any

from .._core import BadValueError
from .manifest import Manifest
from .parts import Parts
from .target import CheckpointTarget


def guard_of(target: CheckpointTarget) -> dict[str, Any]:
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


def resumed(
    target: CheckpointTarget, manifest: Manifest, parts: Parts, pending: list[str]
) -> tuple[dict[str, Any], Any]:
    """Return the guard's options and its progress, for the core.

    Whether the loss scale is dynamic is an option, as is a fixed one. A dynamic one is state.
    """
    saved, window = manifest.guard, manifest.window if parts.state else None
    own = saved if parts.state and parts.options else guard_of(target)
    guard, scale = dict(saved if parts.options else own), (1.0, 0)
    value = guard["loss_scale"]
    guard.pop("recent_norms", None)
    # A run that was saved without the test does not take it away.
    guard["spike_sigmas"] = target.owner.spike_sigmas
    guard["track_norms"] = target.owner.track_norms
    if parts.options and "spike_sigmas" in saved:
        guard["spike_sigmas"] = saved["spike_sigmas"]
    norms = saved.get("recent_norms", []) if parts.state else target.core.recent_norms()
    if guard.pop("good_steps", None) is not None:
        kept = "good_steps" in own and not (parts.state and "good_steps" in saved)
        source = own if kept else saved
        value, guard["loss_scale"] = source["loss_scale"], "dynamic"
        scale = value, source["good_steps"]
    if window and value != saved["loss_scale"]:
        raise BadValueError(
            f"its window was summed at a loss scale of {saved['loss_scale']}, and here that is "
            f"{value}; load the options too"
        )
    if not parts.state and target.core.window_open():
        raise BadValueError("a window is open here, and the options cannot change until its step")
    skips = manifest.skips if parts.state else target.core.progress()[0]
    counts = window and (-1 if window.count is None else window.count, window.micro_batches)
    return guard, (skips, counts, pending if parts.state else [], scale, norms)
