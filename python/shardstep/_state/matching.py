"""Matches a checkpoint's parameters and options to an optimizer's, by the parameters' names."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, TypeAlias

from .._checkpoint import masters
from .._checkpoint.format import values
from .._checkpoint.format.manifest import Manifest, Record
from .._core import BadValueError
from .._errors import quoted, some_quoted
from .._positions import is_position
from .._rules import FORMAT_OPTIONS, VARIANCE, lines_of
from .._types import TensorLike
from .parts import Parts
from .view import Groups, LiveParam, OptimizerView

Pairs: TypeAlias = Sequence[tuple[LiveParam, Record]]


def paired(
    manifest: Manifest, members: Sequence[LiveParam], parts: Parts, strict: bool
) -> tuple[Pairs, dict[str, str]]:
    """Return this rank's members with their records, and the reason for each that is left alone."""
    records = {record.name: record for record in manifest.parameters}
    pairs, left = [], {}

    def role(group: int | None) -> str:
        return "frozen" if group is None else "trained"

    for member in members:
        name, record = quoted(member.name), records.get(member.name)
        if record is None and (member.buffer or (member.once_left_out and manifest.version < 3)):
            if parts.weights:
                left[member.name] = "not in the checkpoint"
            continue
        if record is None and strict:
            raise BadValueError(f"it has no parameter named {name}")
        if record is None or (record.shape != member.shape and not strict):
            left[member.name] = "not in the checkpoint" if record is None else "of another shape"
            continue
        dtypes = record.arrays["weight"], member.weight.dtype
        facts = [(f"of shape {record.shape}", f"of shape {member.shape}")]
        stateful = parts.state and not member.buffer
        if stateful or (parts.weights and not masters.converts(record, member)):
            facts.append((f"of dtype {dtypes[0]}", f"of dtype {dtypes[1]}"))
        for saved, own in facts:
            if saved != own:
                raise BadValueError(f"{name} is {saved} there, but {own} here")
        if stateful and role(record.group) != role(member.group):
            raise BadValueError(
                f"{name} is {role(record.group)} there, but {role(member.group)} here; freeze and "
                "thaw as the run had before you load. load(path, parts=()) returns its extra alone"
            )
        if member.buffer:  # One that was given to an optimizer may have been saved with state.
            weight = {"weight": record.arrays["weight"]}
            record = dataclasses.replace(record, arrays=weight, group=None, step=None, tensors={})
        pairs.append((member, record))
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
    manifest: Manifest, held: Sequence[list[str]], parts: Parts, strict: bool, has_model: bool
) -> dict[str, str]:
    """As `paired`, of what no rank has a member for. `held` has every rank's names."""
    names = set[str]().union(*{id(each): each for each in held}.values())
    own = [record.name for record in manifest.parameters if not record.buffer]
    absent = [name for name in own if name not in names]
    if absent and strict:
        raise BadValueError(f"it has a parameter {quoted(absent[0])}, and the optimizer none")
    if names and any(parts) and 0 < len(absent) == len(own):
        raise BadValueError(
            f"no name matches: it has {quoted(min(absent))}, and the optimizer {quoted(min(names))}"
        )
    unsaved = set(manifest.left_out or ()) - names if parts.weights and not strict else ()
    left = dict.fromkeys(sorted(unsaved), "in the saved model, but not given to its optimizer")
    if has_model and parts.weights:
        absent = [record.name for record in manifest.parameters if record.name not in names]
    return left | dict.fromkeys(absent, "only in the checkpoint")


def of_one_rule(
    manifest: Manifest, target: OptimizerView, pairs: Pairs, parts: Parts
) -> tuple[Pairs, dict[str, str]]:
    """As `paired`, of the pairs that are listed under one rule. Only those can share options."""
    alike, left, own = [], {}, target.groups()
    for member, record in pairs:
        if member.listed_in is None or record.listed_in is None:
            continue
        saved, rule = manifest.groups[record.listed_in][0], own[member.listed_in][0]
        if saved == rule:
            alike.append((member, record))
        elif member.group is None or record.group is None:
            continue
        elif parts.state:
            groups = [(it, values.decode(options, str)) for it, options in manifest.groups]
            cure = target.cure(
                {it.name: groups[it.group] for _, it in pairs if it.group is not None}
            )
            raise BadValueError(
                f"{quoted(member.name)} has the rule {saved} there, but {rule} here{cure}"
            )
        elif parts.options:
            left[member.name] = "as to options, which are another rule's"
    return alike, left


def check_lines(
    manifest: Manifest, pairs: Pairs, rules: Sequence[tuple[str | None, dict[str, Any]]]
) -> None:
    """Refuse saved variances that are of other lines than the rules will have."""
    ruled = [rule for rule in rules if rule[0]]
    for member, record in pairs:
        if member.group is None or VARIANCE not in record.tensors:
            continue
        saved = manifest.tensors[record.tensors[VARIANCE]].shape
        own = lines_of("load", member.name, member.shape, ruled[member.group])
        if own not in (None, saved):
            raise BadValueError(
                f"{VARIANCE} of {quoted(member.name)} has shape {saved} there, but {own} here; "
                "load the options too"
            )


def left_alone(left: dict[str, str]) -> str:
    """Return one sentence on all ranks' parameters that were."""
    lists = []
    for reason in sorted(set(left.values())):
        names = [name for name, own in left.items() if own == reason]
        lists.append(f"{some_quoted(names)} ({reason})")
    if any(map(is_position, left)):
        lists.append("the others have no names either, and were matched by their positions")
    return f"left alone: {'; '.join(lists)}"


def groups_for(
    manifest: Manifest,
    own: Groups,
    pairs: Pairs,
    tensors: Mapping[int, TensorLike],
    checksum: Callable[[int], str],
    new: Set[int | None],
) -> Groups:
    """Return each group's saved options. One that no parameter leads to goes by its position.

    The `new` groups hold parameters that the checkpoint lacks.
    """
    sources: list[dict[int, str]] = [{} for _ in own]  # Saved groups, each with one of its names.
    for member, record in pairs:
        if member.listed_in is not None and record.listed_in is not None:
            sources[member.listed_in].setdefault(record.listed_in, quoted(member.name))
    used = {record.listed_in for record in manifest.parameters}

    def taken(group: int) -> Any:
        pairs = manifest.groups[group][1]["dict"]
        return {"dict": [pair for pair in pairs if str(pair[0]) not in FORMAT_OPTIONS]}

    def comparable(group: int) -> dict[str, Any]:
        return {str(k): v for k, v in values.with_tensors(taken(group), checksum)["dict"]}

    groups = []
    for index, ((algorithm, _), saved) in enumerate(zip(own, sources, strict=True)):
        if (
            not saved
            and index not in used | new
            and [algorithm] == [a for a, _ in manifest.groups[index:][:1]]
        ):
            saved = {index: ""}
        first = next(iter(saved), None)
        for group, name in saved.items():
            if (
                first is not None
                and group != first
                and (key := _difference(comparable(first), comparable(group)))
            ):
                raise BadValueError(
                    f"{saved[first]} and {name} are in one group here, but were saved with "
                    f"different values of {quoted(key)}"
                )
        encoded = {"dict": []} if first is None else taken(first)
        groups.append((algorithm, values.decode(encoded, tensors.__getitem__)))
    return groups


def _difference(a: dict[str, Any], b: dict[str, Any]) -> str | None:
    return next((key for key in a | b if a.get(key, ...) != b.get(key, ...)), None)
