"""Tensors whose memory has gone, or that never had any."""

import pytest
import torch
from torch import nn

import shardstep as ss
import shardstep.torch as sst
from support import assert_close, plain_adamw

GONE = "has elements but no memory of its own"


def freed(start):
    flat = torch.ones(start + 8)
    view = flat[start:]
    flat.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("start", [0, 8, 1 << 20])
def test_a_view_of_a_freed_storage_is_refused(device, start):
    weight = torch.ones(8)
    for call in [
        lambda: plain_adamw({"w": freed(start)}),
        lambda: plain_adamw({"w": weight}).step({"w": freed(start)}),
        lambda: plain_adamw({"w": weight}).accumulate({"w": freed(start)}),
        lambda: ss.gradient_stats({"w": freed(start)}),
        lambda: sst.AdamW([("w", nn.Parameter(freed(start)))]),
    ]:
        with pytest.raises(ValueError, match=f'"w" {GONE}'):
            call()
    assert_close(weight, 1)


@pytest.mark.parametrize("which", ["weight", "gradient"])
def test_a_storage_that_is_freed_between_steps_is_noticed(device, which):
    param = nn.Parameter(torch.ones(16)[8:])
    param.grad = torch.ones(16)[8:]
    opt = sst.AdamW([("w", param)], lr=0.1, weight_decay=0)
    opt.step()
    tensor = param.detach() if which == "weight" else param.grad
    values = tensor.clone()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f'{which} (of )?"w" {GONE}'):
        opt.step()
    tensor.untyped_storage().resize_(64)
    tensor.copy_(values)
    opt.step()
    assert_close(param, 0.8)


@pytest.mark.parametrize("size", [0, 1 << 20])
def test_the_core_does_not_write_where_a_weight_used_to_be(device, size):
    flat, frozen = torch.ones(16), torch.ones(4)
    opt = ss.Optimizer([ss.Group({"w": flat[8:]}, ss.AdamW()), ss.Group({"frozen": frozen})])
    frozen.untyped_storage().resize_(size)
    opt.step({"w": torch.ones(8)}).skipped  # noqa: B018
    flat.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match='the storage of weight "w" has moved or been freed'):
        opt.step({"w": torch.ones(8)})


class Wrapper(torch.Tensor):
    """Holds its elements in another tensor, as torchao's float8 weights do."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Wrapper(args[0])


def test_two_wrappers_are_not_said_to_share_memory(device):
    params = [(name, nn.Parameter(Wrapper(torch.ones(4)))) for name in "ab"]
    with pytest.raises(ValueError, match=f'"a" {GONE}.*wrapper'):
        sst.AdamW(params)
