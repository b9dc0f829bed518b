"""Matches a checkpoint's parameters and options to an optimizer's, by the parameters' names."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._core import BadValueError
from .._rules import FORMAT_OPTIONS
from .._types import TensorLike
from . import values
from .errors import quoted
from .manifest import Manifest, Record
from .target import Groups, Member

Pairs: TypeAlias = Sequence[tuple[Member, Record]]


def paired(manifest: Manifest, members: Sequence[Member], held: Sequence[list[str]]) -> Pairs:
    """`held` has every rank's names."""
    records = {record.name: record for record in manifest.parameters}
    for member in members:
        if member.name not in records:
            raise BadValueError(f"it has no parameter named {quoted(member.name)}")
    names = set[str]().union(*{id(each): each for each in held}.values())
    for name in records:
        if name not in names:
            raise BadValueError(f"it has a parameter {quoted(name)}, and the optimizer none")

    def role(group: int | None) -> str:
        return "frozen" if group is None else "trained"

    for member in members:
        record = records[member.name]
        for saved, own in [
            (f"of shape {record.shape}", f"of shape {member.shape}"),
            (f"of dtype {record.arrays['weight']}", f"of dtype {member.weight.dtype}"),
            (role(record.group), role(member.group)),
        ]:
            if saved != own:
                raise BadValueError(f"{quoted(member.name)} is {saved} there, but {own} here")
    return [(member, records[member.name]) for member in members]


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
            if (rule := manifest.groups[group][0]) != algorithm:
                raise BadValueError(f"{name} has the rule {rule} there, but {algorithm} here")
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
