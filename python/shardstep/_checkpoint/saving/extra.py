"""The values of a save: `extra` and its `PerRank`s, options, attachments and state for lines.

Each is written by the first rank that has it.
"""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ... import _core, _warnings
from ..._errors import CheckpointError
from ..._per_rank import PerRank
from ..._state.record import Record
from ..._state.view import OptimizerView
from ..format import dtypes
from ..format.manifest import MOST_BYTES
from ..format.values import DEEPEST, PER_RANK, Encoder, replacing, with_tensors
from .shares import checksums

Sections = dict[str, dict[str, Any]]  # Encoded values, by a field of the manifest and a key.

_SEARCHED = dict, list, tuple, PerRank


class SavedValues:
    def __init__(self, view: OptimizerView, extra: object) -> None:
        self._view, self._extra, self._encoder = view, extra, Encoder()
        self._own: Sections = defaultdict(dict)
        marked = list(_marked(extra, "extra", ()))
        for place, depth, each in marked:
            self._own[PER_RANK][place] = self._encoder.encode(
                each.value, f"{place}.value", depth + 1
            )
        self._encoder.per_rank = {id(each): place for place, _, each in reversed(marked)}
        if view.ranks.rank == 0:
            self.add("extra", "", extra, "extra")

    def add(self, section: str, key: str, value: object, where: str) -> None:
        self._own[section][key] = self._encoder.encode(value, where)

    def comparable(self, value: object, where: str) -> Any:
        """Return it encoded, with a checksum for each tensor. Raise if it cannot be saved."""
        trial = Encoder()
        trial.per_rank = self._encoder.per_rank

        def checksum(at: int) -> str:
            return checksums([(self._elements(*trial.tensors[at]), None)])[0]

        return with_tensors(trial.encode(value, where), checksum)

    def add_of_stage(self, stage: str, attachments: Mapping[str, Any]) -> None:
        """Collective. Add each stage's `extra` and each attachment, on the first rank with it."""
        ranks, digest = self._view.ranks, None
        stages, names = zip(*ranks.gather([stage, list(attachments)]), strict=True)
        leads = len(set(stages)) > 1 and stages.index(stage) == ranks.rank
        with ranks.together():
            for name in attachments.keys() - set().union(*names[: ranks.rank]):
                try:
                    self.comparable(attachments[name], name)
                except _core.Error as error:
                    _warnings.warn(f"{error}. The checkpoint lacks it")
                else:
                    self.add("attached", name, attachments[name], name)
            if leads and (self._extra is not None or ranks.rank == 0):
                text = json.dumps(self.comparable(self._extra, "extra"))
                digest = hashlib.sha256(text.encode()).hexdigest()
        digests = ranks.gather(digest)
        if leads and len(set(digests) - {None}) > 1:
            self.add(
                "stages", stage, None if digest in (None, digests[0]) else self._extra, "extra"
            )

    def joined(self) -> tuple[Sections, list[Record], dict[int, _core.Tensor]]:
        """Collective. Return all ranks' values and tensors, and by position this rank's tensors."""
        ranks = self._view.ranks
        with ranks.together():
            _check_length(self._own)
            tensors = [self._elements(*each) for each in self._encoder.tensors]
            homes = [
                "numpy" if isinstance(given, np.ndarray) else each.device.partition(":")[0]
                for (_, given), each in zip(self._encoder.tensors, tensors, strict=True)
            ]
        own = [(each.shape, each.dtype, home) for each, home in zip(tensors, homes, strict=True)]
        told, described = zip(*ranks.gather([self._own, own]), strict=True)
        bases = list(itertools.accumulate(map(len, described), initial=0))
        records = [
            Record(str(at), tuple(shape), {"tensor": dtype}, home=home)
            for at, (shape, dtype, home) in enumerate(itertools.chain(*described))
        ]
        with ranks.together():
            sections = _merged([_moved(*each) for each in zip(told, bases, strict=False)])
            _check_length(sections)
        return sections, records, dict(enumerate(tensors, bases[ranks.rank]))

    def _elements(self, where: str, value: Any) -> _core.Tensor:
        if isinstance(value, np.ndarray):
            value = np.require(value, requirements=["C", "A", "W"])
        elements = self._view.elements(where, value)
        if not dtypes.is_named(elements.dtype):
            raise _core.BadTypeError(
                f"save: {where} has dtype {elements.dtype}; view it as integers"
            )
        return elements


def _moved(sections: Sections, base: int) -> Sections:
    """Return a rank's values, once its tensors come after `base` others."""
    return {
        name: {key: with_tensors(value, base.__add__) for key, value in section.items()}
        if base
        else section
        for name, section in sections.items()
    }


def _merged(told: list[Sections]) -> Sections:
    marked = [each.get(PER_RANK, {}) for each in told]
    for rank, own in enumerate(marked):
        for place in sorted(own.keys() ^ marked[0].keys()):
            has, lacks = (rank, 0) if place in own else (0, rank)
            raise CheckpointError(
                f"{place} is a PerRank on rank {has} but not on rank {lacks}, "
                "expected one in the same place on every rank"
            )
    merged: Sections = defaultdict(dict)
    for name, section in (item for each in told for item in each.items() if item[0] != PER_RANK):
        for key, value in section.items():
            merged[name][key] = replacing(value, PER_RANK, lambda at: [own[at] for own in marked])
    return merged


def _check_length(sections: Sections) -> None:
    if len(json.dumps(sections, separators=(",", ":"))) > MOST_BYTES // 2:
        raise _core.BadValueError(
            f"save: extra and the options take more than {MOST_BYTES >> 21} MiB as JSON; "
            "keep large values in tensors"
        )


def _marked(value: Any, place: str, around: tuple[int, ...]) -> Iterator[tuple[str, int, PerRank]]:
    """Of most ranks the rest of `extra` is not saved, and so may be anything."""
    if type(value) is PerRank:
        yield place, len(around), value
    elif isinstance(value, dict | list | tuple) and id(value) not in around:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items if len(around) <= DEEPEST else ():
            if isinstance(item, _SEARCHED):
                yield from _marked(item, f"{place}[{key!r}]", (*around, id(value)))
