"""The values of a save: each stage's `extra` with its `PerRank`s, and what the model attaches."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ... import _core, _warnings
from ..._errors import CheckpointError
from ..._per_rank import PerRank
from ..._state.rank_group import RankGroup
from ..format.values import DEEPEST, PER_RANK, Encoder, replacing, with_tensors

# From where a tensor was found and the tensor: a checksum, or an error if it cannot be saved.
Checksum = Callable[[str, Any], str]


class Told(NamedTuple):
    """What one rank adds to the manifest, encoded, with positions among its own tensors."""

    per_rank: dict[str, Any]  # By place.
    stages: dict[str, Any]
    attached: dict[str, Any]


class Extra:
    """`encoder` takes the tensors of rank 0's `extra`. `tensors` are those of `told`."""

    def __init__(self, given: object, rank: int, encoder: Encoder) -> None:
        self._given, self._own, self.told = given, Encoder(), Told({}, {}, {})
        for place, depth, marked in _marked(given, "extra", ()):
            self.told.per_rank[place] = self._own.encode(marked.value, f"{place}.value", depth + 1)
            encoder.per_rank.setdefault(id(marked), place)
        self._own.per_rank, self.tensors = encoder.per_rank, self._own.tensors
        self.encoded = encoder.encode(given if rank == 0 else None, "extra")

    def add(
        self, stage: str, attachments: Mapping[str, Any], ranks: RankGroup, checksum: Checksum
    ) -> None:
        """Collective. Each stage's first rank tells its `extra`, and a name's first its value."""
        stages, names = zip(*ranks.gather([stage, list(attachments)]), strict=True)
        leads = len(set(stages)) > 1 and stages.index(stage) == ranks.rank
        with ranks.together():
            for name in attachments.keys() - set().union(*names[: ranks.rank]):
                try:
                    self._digest(attachments[name], name, checksum)
                except _core.Error as error:
                    _warnings.warn(f"{error}. The checkpoint lacks it")
                else:
                    self.told.attached[name] = self._own.encode(attachments[name], name)
            gives = leads and (self._given is not None or ranks.rank == 0)
            digest = self._digest(self._given, "extra", checksum) if gives else None
        digests = ranks.gather(digest)
        if leads and len(set(digests) - {None}) > 1:
            differs = digest not in (None, digests[0])
            self.told.stages[stage] = self._own.encode(self._given if differs else None, "extra")

    def joined(self, told: Sequence[Told], bases: Sequence[int]) -> tuple[Any, Told]:
        """Return rank 0's `extra`, and what all ranks have told, whose tensors begin at `bases`."""
        for rank, each in enumerate(told):
            for place in sorted(each.per_rank.keys() ^ told[0].per_rank.keys()):
                has, lacks = (rank, 0) if place in each.per_rank else (0, rank)
                raise CheckpointError(
                    f"{place} is a PerRank on rank {has} but not on rank {lacks}, "
                    "expected one in the same place on every rank"
                )

        def of_all(place: str) -> list[Any]:
            pairs = zip(told, bases, strict=True)
            return [with_tensors(each.per_rank[place], base.__add__) for each, base in pairs]

        whole = Told({}, {}, {})
        for each, base in zip(told, bases, strict=True):
            for joined, own in (whole.stages, each.stages), (whole.attached, each.attached):
                for key, value in own.items():
                    joined[key] = replacing(with_tensors(value, base.__add__), PER_RANK, of_all)
        encoded = replacing(self.encoded, PER_RANK, of_all) if told[0].per_rank else self.encoded
        return encoded, whole

    def _digest(self, value: object, where: str, checksum: Checksum) -> str:
        trial = Encoder()
        trial.per_rank = self._own.per_rank
        encoded = with_tensors(trial.encode(value, where), lambda at: checksum(*trial.tensors[at]))
        return hashlib.sha256(json.dumps(encoded).encode()).hexdigest()


def _marked(value: Any, place: str, around: tuple[int, ...]) -> Iterator[tuple[str, int, PerRank]]:
    """Of most ranks the rest of `extra` is not saved, and so may be anything."""
    if type(value) is PerRank:
        yield place, len(around), value
    elif isinstance(value, dict | list | tuple) and id(value) not in around:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items if len(around) <= DEEPEST else ():
            if isinstance(item, dict | list | tuple | PerRank):
                yield from _marked(item, f"{place}[{key!r}]", (*around, id(value)))
