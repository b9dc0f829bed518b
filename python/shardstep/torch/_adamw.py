"""The guarded AdamW for torch."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch.optim.optimizer import ParamsT

from .._rules import options_among
from .._types import LossScale, MasterBits, Moments, NonFinite, Offload
from ._communicator import Comm
from ._optim.optimizer import GuardedOptimizer
from ._routing.groups import groups_for

Self = TypeVar("Self", bound="AdamW")


class AdamW(GuardedOptimizer):
    """`torch.optim.AdamW` that also unscales, checks and clips the gradients.

    A step with a NaN or infinity is skipped, or raises under `nonfinite="error"`. 16-bit weights
    are updated as float32 masters. `foreach`, `capturable` and `fused` change nothing.

    `moments="bfloat16"` or `"packed"` stores the moments in 4 or 2 bytes an element, and
    `master_bits=24` or `16` keeps a bfloat16 weight with one more byte or none.

    `offload="state"` keeps the state in host memory, and `"all"` the gradients too. The results
    have the same bits.

    `zero=True` takes the place of DDP, and shards the state over `comm`: a communicator or a
    process group, by default the whole job. Under DDP and FSDP2 the ranks skip together, with no
    argument. With `comm=False` this rank decides alone, even under DDP.

    Rare cases, which hold for `Muon` too:

    - A parameter that is listed twice stays in its first group. Parameters or state that overlap in
      memory are refused. Lazy parameters join once they have a shape.
    - A plain tensor is stepped whenever it has a `.grad`. On several ranks, a group of plain
      tensors counts as frozen until one has a gradient: in the first step on any rank, or later on
      all ranks.
    - Other libraries' names for our options, such as `use_muon`, are refused in a group. Any other
      key is yours. Options are kept as plain lists and numbers.
    - Groups share a default `lr` that is a tensor. If a scheduler exists by the first step, each
      group gets its own copy, so that no rate is cut twice.
    - A step waits for the device after a parameter, its dtype or its state tensor was replaced.
    - The first step searches the heap for the model and its wrappers, which takes some tens of
      milliseconds. Each `add_param_group` costs about as much as a constructor.
    - On a mesh, if a gradient's placements change, every rank must have it in that step. Of
      replicas' gradient norms the largest counts, and a difference of over 1% warns.
    - Under "all", gradients below 64 KiB stay on the GPU, and one that you keep past `zero_grad`
      takes further host memory. A forked process cannot read offloaded state. On a mesh, a state
      dict that is loaded before the first step is held twice while it moves to pinned memory.
    """

    _algorithms = ("adamw",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        moments: Moments = "float32",
        master_bits: MasterBits = 32,
        cautious_decay: bool = False,
        max_grad_norm: float | None = None,
        nonfinite: NonFinite = "skip",
        loss_scale: LossScale = 1.0,
        spike_sigmas: float | None = None,
        track_norms: bool = False,
        offload: Offload = None,
        zero: bool = False,
        comm: "Comm | Literal[False]" = None,
    ) -> None:
        defaults = options_among(locals(), "adamw")
        guard = max_grad_norm, nonfinite, loss_scale, spike_sigmas, track_norms
        super().__init__(params, defaults, guard, offload, zero, comm)

    @classmethod
    def for_model(
        cls: type[Self],
        model: torch.nn.Module,
        lr: float | torch.Tensor = 1e-3,
        *,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        decayed: Iterable[torch.Tensor] | None = None,
        **options: Any,
    ) -> Self:
        """Train all of a model, with no decay for vectors, biases and norms.

        `lr` and `options` are the constructor's. `overrides` maps shell-style name patterns to
        options for the parameters that match. Frozen parameters are saved, and train once thawed.
        With `decayed`, those parameters get decay, and no others.
        Quantised weights and a PEFT model's base weights are left out: `add_param_group` adds one.
        """
        return cls._for_model(
            model, lambda: groups_for(model, None, overrides or {}, "basic", decayed), lr, options
        )
