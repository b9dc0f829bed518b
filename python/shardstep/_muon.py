"""The Muon rule, and its iteration alone."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from . import _core
from ._rules import Rule
from ._types import (
    AdjustLr,
    Coefficients,
    MasterBits,
    Matrices,
    Moments,
    NeuronAxis,
    StreamLike,
    TensorLike,
)

DEFAULT_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


@dataclass(slots=True)
class Muon(Rule):
    """`torch.optim.Muon`'s formulas and options, which may be changed between steps.

    `ns_coefficients` is one triple, a triple for each step, or "polar_express". `transposed` says
    that weights are stored as (inputs, outputs). `matrices` reads a weight of more than two axes
    as its first axis against the rest ("flatten") or as a stack ("batch"). `split` cuts the output
    axis into blocks, each a matrix of its own.

    `cautious_decay`, `moments` and `master_bits` are as `AdamW`'s, but the momentum cannot be
    "packed".

    `normuon_beta` turns on NorMuon: each line of the update is divided by the root of a running
    mean of its squares, and the update keeps its norm. A line is an output neuron, or under
    `normuon_axis="longer"` an index of the longer side.
    """

    _algorithm = "muon"

    lr: float = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: Coefficients = DEFAULT_COEFFICIENTS
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: AdjustLr = None
    _: KW_ONLY
    transposed: bool = False
    matrices: Matrices = None
    split: Sequence[int] | None = None
    moments: Moments = "float32"
    master_bits: MasterBits = 32
    cautious_decay: bool = False
    normuon_beta: float | None = None
    normuon_axis: NeuronAxis = "outputs"


def orthogonalize(
    x: TensorLike,
    ns_coefficients: Coefficients = DEFAULT_COEFFICIENTS,
    ns_steps: int = 5,
    eps: float = 1e-7,
    *,
    stream: StreamLike = None,
) -> _core.Tensor:
    """Run Muon's iteration on each matrix in the last two axes of `x`, and wait for it.

    The result is a new tensor with the shape, dtype and device of `x`.
    """
    options = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "eps": eps}
    return _core.orthogonalize(x, options, stream)
