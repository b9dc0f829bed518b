"""Matches a snapshot's records and groups to an optimizer's, by the parameters' names."""

import itertools
from collections import Counter
from collections.abc import Sequence, Set
from typing import Any, TypeAlias

import msgspec

from .._core import BadValueError
from .._errors import quoted, some_quoted
from .._positions import is_position
from .._rules import FORMAT_OPTIONS
from .record import LiveParam
from .snapshot import Pairs, Parts, Snapshot
from .view import OptimizerView

LeftAlone: TypeAlias = dict[str, str]  # By name, why a load does not restore it.


def paired(
    saved: Snapshot, params: Sequence[LiveParam], parts: Parts, strict: bool
) -> tuple[Pairs, LeftAlone]:
    """Return this rank's parameters with their records."""
    records, pairs, left = {record.name: record for record in saved.records}, [], LeftAlone()
    for live in params:
        record = records.get(live.name)
        if record is None and (live.buffer or (live.frozen_at_first and not saved.lists_frozen)):
            left |= {live.name: "not in the checkpoint"} if parts.weights else {}
        elif record is None and strict:
            raise BadValueError(f"it has no parameter named {quoted(live.name)}")
        elif record is None or (record.shape != live.shape and not strict):
            left[live.name] = "not in the checkpoint" if record is None else "of another shape"
        elif record.shape != live.shape:
            raise BadValueError(
                f"{quoted(live.name)} is of shape {record.shape} there, "
                f"but of shape {live.shape} here"
            )
        elif live.buffer:  # One that was given to an optimizer may have been saved with state.
            alone = {"arrays": {"weight": record.arrays["weight"]}, "tensors": {}}
            pairs.append((live, msgspec.structs.replace(record, group=None, step=None, **alone)))
        else:
            pairs.append((live, record))
    _check_order(pairs)
    return pairs, left


def _check_order(pairs: Pairs) -> None:
    """Parameters without names go by position, so their models must list them in one order."""
    own, saved = ([each[side].path for each in pairs if each[side].path] for side in (0, 1))
    shared = set(own).intersection(saved)
    for here, there in zip(*(filter(shared.__contains__, it) for it in (own, saved)), strict=True):
        if here != there:
            raise BadValueError(
                f"its parameters have no names, and it has {quoted(there)} where the optimizer has "
                f"{quoted(here)}; list them in the saved order, and from then on pass "
                "named_parameters()"
            )


def unclaimed(
    saved: Snapshot, names: Set[str], parts: Parts, strict: bool, has_model: bool
) -> LeftAlone:
    """Return the records that no rank has a parameter for. `names` has those of all ranks."""
    own = [record.name for record in saved.records if not record.buffer]
    absent = [name for name in own if name not in names]
    if absent and strict:
        raise BadValueError(f"it has a parameter {quoted(absent[0])}, and the optimizer none")
    if names and any(parts) and 0 < len(absent) == len(own):
        raise BadValueError(
            f"no name matches: it has {quoted(min(absent))}, and the optimizer {quoted(min(names))}"
        )
    unsaved = set(saved.left_out) - names if parts.weights and not strict else ()
    left = dict.fromkeys(sorted(unsaved), "in the saved model, but not given to its optimizer")
    if has_model and parts.weights:
        absent = [record.name for record in saved.records if record.name not in names]
    return left | dict.fromkeys(absent, "only in the checkpoint")


def of_one_rule(
    saved: Snapshot, view: OptimizerView, pairs: Pairs, parts: Parts
) -> tuple[Pairs, LeftAlone]:
    """Return the pairs that are listed under one rule on both sides. Only those share options."""
    alike, left, own = [], {}, view.groups()
    for live, record in pairs:
        if live.listed_in is None or record.listed_in is None:
            continue
        there, here = saved.groups[record.listed_in][0], own[live.listed_in][0]
        if there == here:
            alike.append((live, record))
        elif there and record.group is not None and parts.state:
            rules = {it.name: saved.groups[it.group] for _, it in pairs if it.group is not None}
            raise BadValueError(
                f"{quoted(live.name)} has the rule {there} there, but {here} here{view.cure(rules)}"
            )
        elif there and None not in (live.group, record.group) and parts.options:
            left[live.name] = "as to options, which are another rule's"
    return alike, left


def options_for(
    saved: Snapshot, algorithms: Sequence[str], alike: Pairs, new: Set[int | None]
) -> list[dict[str, Any]]:
    """Return for each group the options of the saved group that most of its parameters were in.

    The `new` groups hold parameters that the snapshot lacks.
    """
    sources: list[dict[str, int]] = [{} for _ in algorithms]  # By name, each one's saved group.
    for live, record in sorted(alike, key=lambda pair: pair[1].group is None):
        if live.listed_in is not None and record.listed_in is not None:
            sources[live.listed_in][live.name] = record.listed_in
    chosen = []
    for index, (algorithm, own) in enumerate(zip(algorithms, sources, strict=True)):
        _check_alike(saved, {group: name for name, group in reversed(own.items())})
        idle = [] if index in new else [saved.idle_groups.get(index)]
        ranked = [group for group, _ in Counter(own.values()).most_common()] or idle
        found = (saved.groups[at] for at in ranked if at is not None)
        options = next((options for rule, options in found if rule == algorithm), {})
        chosen.append({key: value for key, value in options.items() if key not in FORMAT_OPTIONS})
    return chosen


def _check_alike(saved: Snapshot, names: dict[int, str]) -> None:
    """`names` has one parameter for each of the saved groups that are one group here."""
    for group, other in itertools.pairwise(sorted(names)):
        one, two = saved.telling_apart(group), saved.telling_apart(other)
        for key in one | two:
            if key not in FORMAT_OPTIONS and one.get(key, ...) != two.get(key, ...):
                raise BadValueError(
                    f"{quoted(names[group])} and {quoted(names[other])} are in one group here, but "
                    f"were saved with different values of {quoted(key)}; use the groups, the "
                    "routing and the overrides that the run was saved with"
                )


def sentence_on(left: LeftAlone) -> str:
    lists = []
    for reason in sorted(set(left.values())):
        names = [name for name, own in left.items() if own == reason]
        lists.append(f"{some_quoted(names)} ({reason})")
    if any(map(is_position, left)):
        lists.append("the others have no names either, and were matched by their positions")
    return f"left alone: {'; '.join(lists)}"
