"""The guarded Muon for torch, with AdamW for the groups that ask for it."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, TypeVar

import torch
from torch.optim.optimizer import ParamsT

from .._adamw import AdamW as AdamWRule
from .._muon import DEFAULT_COEFFICIENTS
from .._muon import Muon as MuonRule
from .._rules import FORMAT_OPTIONS, RULES, options_among
from .._types import (
    AdjustLr,
    Coefficients,
    LossScale,
    MasterBits,
    Matrices,
    Moments,
    NeuronAxis,
    NonFinite,
    Offload,
)
from ._communicator import Comm
from ._optim.optimizer import GuardedOptimizer
from ._routing.groups import groups_for

Self = TypeVar("Self", bound="Muon")


class Muon(GuardedOptimizer):
    """`torch.optim.Muon` that also unscales, checks and clips the gradients.

    A group with `"algorithm": "adamw"` is stepped by AdamW under the same guard. It takes Muon's
    `moments` and `master_bits`, and otherwise AdamW's defaults. `for_model` makes such groups.
    `shardstep.Muon` describes the further options, and `AdamW` the rare cases.
    """

    _algorithms = ("muon", *(name for name in RULES if name != "muon"))

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = DEFAULT_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: AdjustLr = None,
        *,
        transposed: bool = False,
        matrices: Matrices = None,
        split: Sequence[int] | None = None,
        moments: Moments = "float32",
        master_bits: MasterBits = 32,
        cautious_decay: bool = False,
        normuon_beta: float | None = None,
        normuon_axis: NeuronAxis = "outputs",
        max_grad_norm: float | None = None,
        nonfinite: NonFinite = "skip",
        loss_scale: LossScale = 1.0,
        spike_sigmas: float | None = None,
        track_norms: bool = False,
        offload: Offload = None,
        zero: bool = False,
        comm: "Comm | Literal[False]" = None,
    ) -> None:
        defaults = {"algorithm": "muon", **options_among(locals(), "muon")}
        guard = max_grad_norm, nonfinite, loss_scale, spike_sigmas, track_norms
        super().__init__(params, defaults, guard, offload, zero, comm)

    @classmethod
    def for_model(
        cls: type[Self],
        model: torch.nn.Module,
        lr: float | torch.Tensor = 1e-3,
        *,
        adamw: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        routing: Literal["careful", "basic"] = "careful",
        decayed: Iterable[torch.Tensor] | None = None,
        **options: Any,
    ) -> Self:
        """Give hidden matrices to Muon, and embeddings, heads, input layers and vectors to AdamW.

        `lr` and `options` are the constructor's. `adamw` holds AdamW's options; vectors get no
        decay. Where it is silent, `lr` and `weight_decay` are Muon's under "match_rms_adamw", and
        otherwise the smaller of Muon's and AdamW's default. `moments` and `master_bits` go to every
        group, and Muon's take "bfloat16" for "packed".

        `overrides` maps shell-style name patterns to options for the parameters that match,
        "algorithm" among them. Print the result to see the routing. `routing="basic"` is for runs
        that were stored with it. With `decayed`, those parameters get decay, and no others.

        The model is not run. A head is what `get_output_embeddings()` returns, a linear layer tied
        to an embedding, the last layer of a module named like `lm_head` or `classifier`, or any
        layer after the last block. Failing those it is the last linear layer, unless that is in a
        block. An input layer is a patch embedding, or a convolution that comes first or has at most
        four input channels. AdamW also gets position tables, bare parameters outside the blocks,
        and weights of three axes that are neither convolutions nor experts. A fused QKV is not
        split if its rows are interleaved by head, as in GPT-NeoX and Bloom. "basic" splits nothing,
        transposes no experts, and gives AdamW only embeddings, tables, vectors and the output head.
        """
        shared = {key: options[key] for key in FORMAT_OPTIONS if key in options}
        if shared.get("moments") == "packed":
            options["moments"] = "bfloat16"
        given = {"lr": lr, "weight_decay": options.get("weight_decay", MuonRule().weight_decay)}
        same_scale = options.get("adjust_lr_fn") == "match_rms_adamw"
        for key, value in given.items():
            default = getattr(AdamWRule(), key)
            comparable = isinstance(value, Real) or (torch.is_tensor(value) and value.numel() == 1)
            shared[key] = value if same_scale or (comparable and value <= default) else default
        return cls._for_model(
            model,
            lambda: groups_for(
                model, {**shared, **(adamw or {})}, overrides or {}, routing, decayed
            ),
            lr,
            options,
        )
