"""Matches a checkpoint's parameters and options to an optimizer's, by the parameters' names."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._core import BadValueError
from .._positions import is_position
from .._rules import FORMAT_OPTIONS, VARIANCE, lines_of
from .._types import TensorLike
from . import masters, values
from .errors import quoted, some_quoted
from .manifest import Manifest, Record
from .parts import Parts
from .target import Groups, Member

Pairs: TypeAlias = Sequence[tuple[Member, Record]]


def paired(
    manifest: Manifest, members: Sequence[Member], parts: Parts, strict: bool
) -> tuple[Pairs, dict[str, str]]:
    """Return this rank's members with their records, and the reason for each that is left alone."""
    records = {record.name: record for record in manifest.parameters}
    pairs, left = [], {}

    def role(group: int | None) -> str:
        return "frozen" if group is None else "trained"

    for member in members:
        name, record = quoted(member.name), records.get(member.name)
        if record is None and strict:
            raise BadValueError(f"it has no parameter named {name}")
        if record is None or (record.shape != member.shape and not strict):
            left[member.name] = "not in the checkpoint" if record is None else "of another shape"
            continue
        dtypes = record.arrays["weight"], member.weight.dtype
        facts = [(f"of shape {record.shape}", f"of shape {member.shape}")]
        if parts.state or (parts.weights and not masters.converts(record, member)):
            facts.append((f"of dtype {dtypes[0]}", f"of dtype {dtypes[1]}"))
        if parts.state:
            facts.append((role(record.group), role(member.group)))
        for saved, own in facts:
            if saved != own:
                raise BadValueError(f"{name} is {saved} there, but {own} here")
        pairs.append((member, record))
    return pairs, left


def unclaimed(
    manifest: Manifest, held: Sequence[list[str]], parts: Parts, strict: bool
) -> dict[str, str]:
    """As `paired`, of what no rank has a member for. `held` has every rank's names."""
    names = set[str]().union(*{id(each): each for each in held}.values())
    absent = [record.name for record in manifest.parameters if record.name not in names]
    if absent and strict:
        raise BadValueError(f"it has a parameter {quoted(absent[0])}, and the optimizer none")
    if names and any(parts) and 0 < len(absent) == len(manifest.parameters):
        raise BadValueError(
            f"no name matches: it has {quoted(min(absent))}, and the optimizer {quoted(min(names))}"
        )
    unsaved = set(manifest.left_out or ()) - names if parts.weights and not strict else ()
    left = dict.fromkeys(sorted(unsaved), "in the saved model, but not given to its optimizer")
    return left | dict.fromkeys(absent, "only in the checkpoint")


def of_one_rule(
    manifest: Manifest, own: Groups, pairs: Pairs, parts: Parts
) -> tuple[Pairs, dict[str, str]]:
    """As `paired`, of the pairs that are trained by one rule. Only those can share options."""
    alike, left = [], {}
    for member, record in pairs:
        if member.group is None or record.group is None:
            continue
        saved, rule = manifest.groups[record.group][0], own[member.group][0]
        if saved == rule:
            alike.append((member, record))
        elif parts.state:
            raise BadValueError(
                f"{quoted(member.name)} has the rule {saved} there, but {rule} here"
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
    tensors: Sequence[TensorLike],
    checksum: Callable[[int], str],
) -> Groups:
    """Return each group's saved options. One that trains nothing goes by its position."""
    sources: list[dict[int, str]] = [{} for _ in own]  # Saved groups, each with one of its names.
    for member, record in pairs:
        if member.group is not None and record.group is not None:
            sources[member.group].setdefault(record.group, quoted(member.name))
    used = {record.group for record in manifest.parameters}

    def taken(group: int) -> Any:
        pairs = manifest.groups[group][1]["dict"]
        return {"dict": [pair for pair in pairs if str(pair[0]) not in FORMAT_OPTIONS]}

    def comparable(group: int) -> dict[str, Any]:
        return {str(k): v for k, v in values.with_tensors(taken(group), checksum)["dict"]}

    groups = []
    for index, ((algorithm, _), saved) in enumerate(zip(own, sources, strict=True)):
        if (
            not saved
            and index not in used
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
