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
    `normuon_axis="longer"` an index of the longer side. With `O` the orthogonalised matrix:

        v = normuon_beta * v + (1 - normuon_beta) * mean(O**2)    for each line
        P = O / (sqrt(v) + 1e-10)
        O = P * norm(O) / norm(P)

    `v` is the state `neuron_variance`. It starts afresh if an option changes its shape. Every rank
    keeps all of it, which on shards takes one more small all-reduce.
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

    A GPU multiplies in float16 with float32 sums, and the CPU in float32. The relative Frobenius
    error is at most the larger of 0.005 (0.03 below 64 rows or columns) and that of torch's
    bfloat16 iteration. Long schedules can miss that on a matrix of exactly low rank, such as a
    constant one. With the default coefficients, no singular value exceeds 1.25.

    `ns_steps` is at most 99. Coefficients are refused if float16 could not hold the result: if they
    take a singular value above 8, or multiply one by over 64 or so in a step. "polar_express" has
    five steps, and a safety factor of 1.05.
    """
    options = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "eps": eps}
    return _core.orthogonalize(x, options, stream)
