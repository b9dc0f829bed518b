"""The guarded Muon for torch, with AdamW for the groups that ask for it."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch.optim.optimizer import ParamsT

from .._muon import DEFAULT_COEFFICIENTS
from .._rules import FORMAT_OPTIONS, LATER_OPTIONS, RULES, options_among
from .._types import (
    AdjustLr,
    Coefficients,
    LossScale,
    MasterBits,
    Matrices,
    Moments,
    NeuronAxis,
    NonFinite,
)
from ._communicator import Comm
from ._names import names_of
from ._optim.fsdp import fsdp1_shard, refuse_fsdp1
from ._optim.model import KnownModel
from ._optim.optimizer import GuardedOptimizer
from ._optim.ranks import failing_together
from ._optim.routing import groups_for

Self = TypeVar("Self", bound="Muon")


class Muon(GuardedOptimizer):
    """`torch.optim.Muon` that also unscales, checks and clips the gradients.

    A group with `"algorithm": "adamw"` is stepped by AdamW, with AdamW's defaults and under the
    same guard. `for_model` makes such groups. `shardstep.Muon` describes the further options.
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
        zero: bool = False,
        comm: Comm = None,
    ) -> None:
        defaults = {"algorithm": "muon", **options_among(locals(), "muon")}
        guard = max_grad_norm, nonfinite, loss_scale, spike_sigmas, track_norms
        super().__init__(params, defaults, guard, zero, comm)

    @classmethod
    def for_model(
        cls: type[Self],
        model: torch.nn.Module,
        lr: float | torch.Tensor = 1e-3,
        *,
        adamw: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        routing: Literal["basic", "careful"] = "basic",
        **options: Any,
    ) -> Self:
        """Give hidden matrices to Muon, and embeddings, the output head and vectors to AdamW.

        `lr` and `options` are the constructor's. `adamw` holds AdamW's options; vectors get no
        decay. `overrides` maps shell-style name patterns to options for the parameters that match,
        "algorithm" among them. Print the result to see the routing.

        `routing="careful"` also gives AdamW every head, input and depthwise convolutions and bare
        tables, splits fused QKV, and finds experts that are stored transposed.

        `moments` and `master_bits` go to every group. Muon's take "bfloat16" for "packed".
        """
        shared = {key: options[key] for key in FORMAT_OPTIONS if key in options}
        if shared.get("moments") == "packed":
            options["moments"] = "bfloat16"
        params = dict(model.named_parameters()) if isinstance(model, torch.nn.Module) else {}
        with failing_together(params.values(), options.get("zero", False), options.get("comm")):
            refuse_fsdp1(fsdp1_shard(params), "Muon")
            groups = groups_for(model, {**shared, **(adamw or {})}, overrides or {}, routing)
        made = cls(groups, lr, **options)
        made._model = KnownModel(model)
        return made

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}(max_grad_norm={self.max_grad_norm})"]
        for index, names in enumerate(names_of(self.param_groups)):
            group = self.param_groups[index]
            layout = filter(group.get, ("transposed", "matrices", "split"))
            keys = ["lr", "weight_decay", *layout, *filter(group.__contains__, LATER_OPTIONS)]
            shown = ", ".join(f"{key}={group[key]!r}" for key in keys)
            elements = sum(param.numel() for param in group["params"])
            lines.append(
                f"  group {index}: {group.get('algorithm', 'muon')}({shown}), {elements:,} elements"
            )
            listing = ", ".join(name if name.isprintable() else repr(name) for name in names)
            wrapped = textwrap.wrap(listing, 96, break_long_words=False, break_on_hyphens=False)
            lines += ["    " + line for line in wrapped]
        return "\n".join(lines)
