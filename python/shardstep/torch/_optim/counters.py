"""The guard's counters, which a state dict keeps among its first group's options."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import msgspec

from ... import _core, _warnings
from ..._core import BadValueError
from ..._state.guard import SavedGuard
from .._compat import flattened_state_being_loaded

FORMAT = "shardstep_format"
_KEYS = "skipped_steps", "bad_steps_in_a_row", "loss_scale", "recent_norms"
_LINK = "shardstep_counters"
_NORMS = 128

Groups = Sequence[dict[str, Any]]


def add_counters(groups: Groups, version: int, guard: SavedGuard) -> None:
    first = groups[0]
    first.update({FORMAT: version} | {key: getattr(guard, key) for key in _KEYS[:3]})
    # Under one key, as torch.distributed.checkpoint loads only the keys that its target has.
    if guard.good_steps is not None:
        first["loss_scale"] = guard.loss_scale, guard.good_steps
    # Padded to a fixed length: it makes a key of each item, and refuses missing keys.
    if (norms := guard.recent_norms) is not None:
        first["recent_norms"] = (*norms, *[0.0] * (_NORMS - len(norms)))
    # torch's `set_state_dict` drops an empty group's keys, so another group leads to them. They
    # cannot move there: its `load` refuses a key that an earlier checkpoint lacks. An empty mapping
    # adds no key, and this kind keeps an attribute when it is copied or pickled.
    if not first["params"] and (used := [group for group in groups if group["params"]]):
        link = used[0][_LINK] = OrderedDict()
        vars(link)["first"] = first


def take_counters(groups: Groups, own: Groups) -> tuple[int | None, SavedGuard]:
    """Remove the format and the counters from a dict's groups. torch's own have neither."""
    links = [getattr(group.pop(_LINK), "first", {}) for group in groups if _LINK in group]
    found = {key: first[key] for first in links for key in (FORMAT, *_KEYS) if key in first}
    for group in (group for at, group in enumerate(groups) if at == 0 or FORMAT in group):
        found |= {key: group.pop(key) for key in (FORMAT, *_KEYS) if key in group}
    if (version := found.pop(FORMAT, None)) not in (None, 1, 2):
        raise BadValueError(f"the format is {version!r}, expected 1 to 3; upgrade shardstep")
    # Names as keys show that torch has handled it. It may fill the gap with the present counters.
    names = [key for group in groups for key in group["params"] if isinstance(key, str)]
    if names and not groups[0]["params"] and not (links and found):
        _warnings.warn(
            "load_state_dict: torch.distributed.checkpoint has dropped the loss scale and "
            "the skip counts, because the first group is empty; put another group first"
        )
    found = found or _from_flattened([*names[:1], *own[0].get("param_names", ())[:1]])
    if isinstance(scale := found.get("loss_scale"), tuple | list) and len(scale) == 2:
        found["loss_scale"], found["good_steps"] = scale
    if isinstance(norms := found.get("recent_norms"), tuple | list):
        found["recent_norms"] = [each for each in norms if each != 0]
    try:
        guard = msgspec.convert(found, SavedGuard)
    except msgspec.ValidationError as error:
        raise BadValueError(f"the guard's counters are unfit: {error}") from None
    _core.check_guard(guard)
    return version, guard


def _from_flattened(names: Sequence[str]) -> dict[str, Any]:
    """A flattened dict has the counters, but unflattening keeps only the keys of live groups."""
    for flat in flattened_state_being_loaded():
        for prefix in (f"param_groups.{name}." for name in names):
            if prefix + FORMAT in flat:
                return {key: flat[prefix + key] for key in _KEYS if prefix + key in flat}
    return {}
