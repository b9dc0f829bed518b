"""The AdamW rule."""

from dataclasses import KW_ONLY, dataclass

from ._rules import Rule
from ._types import MasterBits, Moments


@dataclass(slots=True)
class AdamW(Rule):
    """`torch.optim.AdamW`'s formulas and options, which may be changed between steps.

    `foreach`, `capturable` and `fused` change nothing, and `differentiable` must stay false.

    `moments` is how the two moments are stored, and `master_bits` the precision at which a bfloat16
    weight is kept. These two cannot change. What they narrow is rounded stochastically.

    `cautious_decay` decays only the elements that the update does not move away from zero.

    With `eps=0`, an element whose second moment is zero only decays, where torch gives NaN. With
    narrow moments a GPU agrees with the CPU to rounding only. Packed moments hold `m / sqrt(v)` up
    to 13, and refuse betas for which `(1 - b1) / sqrt((1 - b2) * (1 - b1**2 / b2))` is more.
    """

    _algorithm = "adamw"

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    foreach: bool | None = None
    capturable: bool = False
    differentiable: bool = False
    fused: bool | None = None
    moments: Moments = "float32"
    master_bits: MasterBits = 32
    cautious_decay: bool = False
