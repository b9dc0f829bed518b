"""The output head and its loss in one call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._arguments import integer
from ..._core import BadTypeError, BadValueError
from .._dtensor import is_dtensor
from . import handles
from .arguments import number, operands, reduction_number
from .head_operators import head

_CALL = "linear_cross_entropy"
_NARROW = torch.bfloat16, torch.float16


class LossOptions(NamedTuple):
    """As the user gave them."""

    reduction: str
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    z_loss: float
    temperature: float
    return_entropy: bool


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which `F.linear` would multiply it."""
    kind = tensor.device.type
    if (
        kind != "meta"
        and torch.is_autocast_enabled(kind)
        and tensor.dtype in (torch.float32, *_NARROW)
    ):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def head_loss(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, key: int, given: LossOptions
) -> Tensor | tuple[Tensor, Tensor]:
    """Run the operator, on the rows of the handle that has this key."""
    tensors = {"the weight": weight, "the input": input, "the target": target}
    operands(_CALL, tensors if bias is None else {**tensors, "the bias": bias})
    if weight.ndim != 2 or (key == handles.SHARED and not 0 < weight.shape[0] < 2**31):
        raise BadValueError(
            f"{_CALL}: the weight has shape {tuple(weight.shape)}, "
            "expected two axes: a vocabulary of 1 to 2^31 - 1, and the width"
        )
    options = (
        reduction_number(_CALL, given.reduction),
        integer(f"{_CALL}: ignore_index", given.ignore_index, 63),
        number(f"{_CALL}: label_smoothing", given.label_smoothing),
        None if given.softcap is None else number(f"{_CALL}: softcap", given.softcap),
        number(f"{_CALL}: z_loss", given.z_loss),
        number(f"{_CALL}: temperature", given.temperature),
    )
    # A float32 weight is rounded on its way into the products, and its gradient stays float32.
    input = input.to(autocast_dtype(input))
    weight = weight.to(autocast_dtype(weight)) if weight.dtype in _NARROW else weight
    with_entropy = bool(given.return_entropy)
    at_once = torch.is_grad_enabled() and given.reduction != "none" and not with_entropy
    prepares = [
        at_once and each is not None and each.requires_grad for each in (input, weight, bias)
    ]
    results = head(input, weight, target, bias, key, with_entropy, prepares, *options)
    return (results[0], results[1]) if with_entropy else results[0]


def _whole(role: str, tensor: Tensor) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    if not all(each.is_replicate() for each in tensor.placements):
        raise BadTypeError(
            f"{_CALL}: {role} is a DTensor placed as {tensor.placements}, expected a whole one. "
            "For a sharded vocabulary use emb.linear_cross_entropy. Under fully_shard, call this "
            "inside the forward pass of the module that was sharded, or use fuse_head"
        )
    return tensor.to_local()


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    temperature: float = 1.0,
    return_entropy: bool = False,
) -> Any:
    """Return `F.cross_entropy` of a linear head's float32 logits, without holding them all.

    The logits are `z = (input @ linear_weight.T + linear_bias) / temperature`, and with a cap,
    `softcap * tanh(z / softcap)`. A token's loss is their cross entropy plus
    `z_loss * logsumexp(z)**2`. `input` has `target`'s axes, and then the width. With
    `return_entropy`, the result is the loss and each token's entropy, which is 0 where ignored.
    """
    weight = _whole("linear_weight", linear_weight)
    bias = None if linear_bias is None else _whole("linear_bias", linear_bias)
    options = LossOptions(
        reduction, ignore_index, label_smoothing, softcap, z_loss, temperature, return_entropy
    )
    return head_loss(input, weight, target, bias, handles.SHARED, options)
