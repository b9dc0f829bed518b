"""Types of arguments."""

import os
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias


class TensorLike(Protocol):
    """Anything that speaks DLPack."""

    @property
    def __dlpack__(self) -> Any: ...


class HasStream(Protocol):
    """A torch or CuPy stream, or any other with the CUDA stream protocol."""

    @property
    def __cuda_stream__(self) -> Any: ...


StreamLike: TypeAlias = int | HasStream | None
NonFinite: TypeAlias = Literal["skip", "error"]
LossScale: TypeAlias = float | Literal["dynamic"]
Coefficients: TypeAlias = Sequence[float] | Sequence[Sequence[float]] | Literal["polar_express"]
AdjustLr: TypeAlias = Literal["original", "match_rms_adamw", "spectral_unclamped"] | None
Matrices: TypeAlias = Literal["flatten", "batch"] | None
NeuronAxis: TypeAlias = Literal["outputs", "longer"]
Moments: TypeAlias = Literal["float32", "bfloat16", "packed"]
MasterBits: TypeAlias = Literal[32, 24, 16]
Offload: TypeAlias = Literal["state", "all"] | None
PathLike: TypeAlias = str | os.PathLike[str]
