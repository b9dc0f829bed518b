"""All that knows how earlier releases stored their state.

A checkpoint of an earlier version lacks keys of the manifest, whose defaults say the same. A state
dict is still written in the oldest format that can hold it, because torch.distributed.checkpoint
refuses a stored run that lacks one key of the dict that it loads into.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from .._core import BadValueError
from .._rules import FORMAT_OPTIONS
from .guard import SavedGuard

# The options that format 1 of a state dict lacks, with their defaults.
LATER_OPTIONS: dict[str, Any] = FORMAT_OPTIONS | {
    "cautious_decay": False,
    "normuon_beta": None,
    "normuon_axis": "outputs",
}
# In each group of a state dict in format 2: the values of those options, defaults included.
STORED = "shardstep_stored"


def lists_frozen(checkpoint_version: int) -> bool:
    """Before version 3, `for_model` left frozen parameters out."""
    return checkpoint_version >= 3


def drop_defaults(group: dict[str, Any]) -> None:
    for key, default in LATER_OPTIONS.items():
        if key in group and type(group[key]) is type(default) and group[key] == default:
            del group[key]


def mark_format(groups: Sequence[dict[str, Any]], with_norms: bool) -> int:
    """Say in a state dict's groups how its state is stored, and return the dict's format."""
    stored = [
        tuple(
            default if group.get(key) is None else group[key]
            for key, default in LATER_OPTIONS.items()
        )
        for group in groups
    ]
    if not with_norms and all(each == tuple(LATER_OPTIONS.values()) for each in stored):
        return 1
    for group, each in zip(groups, stored, strict=True):
        group[STORED] = each
    return 2


def stated_format(group: Mapping[str, Any], version: int | None) -> Mapping[str, Any] | None:
    """Return the options under which a dict's group kept its state, or None if they were lost.

    torch's own dicts state none.
    """
    if version != 2 or STORED not in group:
        return {None: {}, 1: FORMAT_OPTIONS}.get(version)
    stored = dict(zip(LATER_OPTIONS, group[STORED], strict=False))
    # torch.distributed.checkpoint loads only the keys that a group has, or others on one rank.
    for key in stored.keys() - group.keys() - FORMAT_OPTIONS.keys():
        if stored[key] != LATER_OPTIONS[key]:
            raise BadValueError(
                f"a group was saved with {key}={stored[key]!r}, which torch.distributed.checkpoint "
                "loads only into a group that has the option; give it to the constructor"
            )
    return {key: stored[key] for key in FORMAT_OPTIONS}


def to_pickle(guard: SavedGuard) -> dict[str, Any]:
    return {
        "skip_counts": (guard.skipped_steps, guard.bad_steps_in_a_row),
        "scaler": (guard.loss_scale, guard.good_steps),
        "recent_norms": guard.recent_norms or [],
    }


def from_pickle(state: Mapping[str, Any]) -> tuple[dict[str, Any], SavedGuard]:
    """Return a pickled optimizer's attributes, and its guard's counters."""
    # Earlier releases lack these.
    attributes = {"spike_sigmas": None, "track_norms": False, "offload": None, **state}
    scale, good_steps = attributes.pop("scaler")
    guard = SavedGuard(good_steps=good_steps, recent_norms=attributes.pop("recent_norms", None))
    guard.loss_scale = guard.loss_scale if good_steps is None else scale
    guard.skipped_steps, guard.bad_steps_in_a_row = attributes.pop("skip_counts")
    return attributes, guard
