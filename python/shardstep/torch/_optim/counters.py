"""The guard's counters, which a state dict keeps among its first group's options."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._core import BadValueError
from ..._guarded import RECENT_NORMS, fits_dynamic_scale, fits_recent_norms

FORMAT = "shardstep_format"
_KEYS = FORMAT, "skipped_steps", "bad_steps_in_a_row", "loss_scale", "recent_norms"
_LINK = "shardstep_counters"


class Counters(NamedTuple):
    skips: tuple[int, int]
    loss_scale: float | None
    good_steps: int | None  # Of a dynamic scale.
    version: int | None  # Of the dict. torch's own have none.
    recent_norms: tuple[float, ...] | None  # Under `spike_sigmas`.
    lost: bool = False  # They were there, and did not arrive.


def add_counters(groups: Sequence[dict[str, Any]], counters: Counters) -> None:
    scale, good_steps = counters.loss_scale, counters.good_steps
    # Under one key, as torch.distributed.checkpoint loads only those that the target has.
    scaler = float(scale or 1) if good_steps is None else (scale, good_steps)
    # Of one length, since it also takes each item of a tuple for a key.
    norms = counters.recent_norms
    padded = None if norms is None else (*norms, *[0.0] * (RECENT_NORMS - len(norms)))
    values = counters.version, *counters.skips, scaler, padded
    groups[0].update(item for item in zip(_KEYS, values, strict=True) if item[1] is not None)
    # torch's `set_state_dict` drops an empty group's keys, so another group leads to them. They
    # cannot move there: its `load` refuses a key that an earlier checkpoint lacks. An empty mapping
    # adds no key, and this kind keeps an attribute when it is copied or pickled.
    if not groups[0]["params"] and (used := [group for group in groups if group["params"]]):
        link = used[0][_LINK] = OrderedDict()
        vars(link)["first"] = groups[0]


def take_counters(groups: Sequence[dict[str, Any]]) -> Counters:
    """Remove them from the groups, and check them."""
    links = [getattr(group.pop(_LINK), "first", {}) for group in groups if _LINK in group]
    found = {key: first[key] for first in links for key in _KEYS if key in first}
    for index, group in enumerate(groups):
        if index == 0 or _KEYS[0] in group:
            found |= {key: group.pop(key) for key in _KEYS if key in group}
    if (version := found.get(FORMAT)) not in (None, 1, 2):
        raise refusal(f"the format is {version!r}, expected 1 to 3; upgrade shardstep")
    skips = found.get("skipped_steps", 0), found.get("bad_steps_in_a_row", 0)
    if not all(isinstance(count, int) and 0 <= count < 2**63 for count in skips):
        raise refusal(f"the skip counts are {skips}, expected integers that are not negative")
    # Names as keys show that torch has handled it. It may fill the gap with the present counters.
    handled = any(isinstance(key, str) for group in groups for key in group["params"])
    lost = handled and not groups[0]["params"] and not (links and found)
    return Counters(
        skips,
        *_scaler_of(found.get("loss_scale")),
        version,
        _norms_of(found.get("recent_norms")),
        lost,
    )


def refusal(problem: str) -> BadValueError:
    return BadValueError(f"load_state_dict: {problem}")


def _norms_of(saved: Any) -> tuple[float, ...] | None:
    norms = tuple(each for each in saved if each != 0) if isinstance(saved, list | tuple) else saved
    if norms is None or fits_recent_norms(norms):
        return norms
    raise refusal(
        f"expected recent_norms to be at most {RECENT_NORMS} numbers that are not negative"
    )


def _scaler_of(saved: Any) -> tuple[float | None, int | None]:
    if isinstance(saved, tuple | list) and len(saved) == 2 and fits_dynamic_scale(*saved):
        return saved[0], saved[1]
    if saved is None or (isinstance(saved, int | float) and 0 < saved < math.inf):
        return saved, None
    raise refusal(
        f"loss_scale is {saved!r}, expected a positive number, or a dynamic scale from 1 to 2^126 "
        "with 0 to 1999 good steps"
    )
