"""The one record of a parameter: in an optimizer, a state dict or a checkpoint."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

from .._core import Region
from .._shard import flat_region
from .slots import Filling

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Size: TypeAlias = Annotated[int, Meta(ge=0, lt=2**53)]
Boxes: TypeAlias = tuple[tuple[tuple[Size, ...], tuple[Size, ...]], ...]  # Offsets and sizes.
Interval: TypeAlias = tuple[int, int]


class Record(msgspec.Struct):
    """A parameter, a buffer, or a tensor in a value. docs/formats.md has each field."""

    name: str = ""
    shape: Annotated[tuple[Size, ...], Meta(max_length=64)] = ()
    arrays: dict[str, str] = {}  # The dtypes of the weight and of its state for each element.
    group: Count | None = None  # Among the groups that have a rule. None unless it is trained.
    step: Count | None = None
    tensors: dict[str, Count] = {}  # State of other shapes, as positions among the saved tensors.
    frozen_in: Count | None = None  # The group that lists a frozen parameter.
    buffer: bool = False  # Whether it is the model's, and no parameter of the optimizer's.
    keeps_dtype: bool = False  # Whether an export must leave its dtype alone.
    path: str | None = None  # The model's name for a parameter that was given none.

    # The rest says where a checkpoint has it.
    home: Literal["cpu", "cuda", "numpy"] | None = None  # Of a tensor in a value.
    tiling: Count | None = None
    boxes: Boxes | None = None  # Its tiling's, stored one after another. Else it is row-major.
    files: list[Count] = []  # The i-th has the elements from bounds[i] to bounds[i + 1].
    bounds: list[Size] = msgspec.field(default_factory=lambda: [0])

    @property
    def listed_in(self) -> int | None:
        return self.frozen_in if self.group is None else self.group

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class LiveParam(Record):
    """A record, with the tensors that this rank holds for it."""

    weight: Any = None
    shard: Region | None = None  # What `weight` begins with, unless it is whole.
    interval: Interval | None = None  # What ZeRO's state covers.
    state: dict[str, Any] = {}
    core_name: str = ""
    may_hold_nan: bool = True  # Of a buffer.
    frozen_at_first: bool = False  # Whether `for_model` listed it while it was frozen.

    @property
    def weight_region(self) -> Region:
        return self.shard or flat_region(self.shape)

    @property
    def state_region(self) -> Region:
        return self.shard or flat_region(self.shape, self.interval)

    def record(self) -> Record:
        return Record(*msgspec.structs.astuple(self)[: len(Record.__struct_fields__)])

    def filling(
        self, live: Mapping[str, Any], saved: Mapping[str, Any], region: Region, steps: int | None
    ) -> Filling:
        """`saved` covers `region`, and is for the `live` tensors."""
        own = self.weight, self.weight_region
        return Filling(self.name, live, self.state_region, saved, region, steps or 0, *own)
