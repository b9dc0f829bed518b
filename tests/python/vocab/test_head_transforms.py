"""The head under torch's modes and transforms, and with tensors that have no plain memory."""

import contextlib

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from heads import ours, problem

REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "none"])


@REDUCTIONS
def test_a_collectives_pending_result_is_taken_as_the_input_or_as_a_gradient(reduction):
    tensors, target = problem((9,), 1024, 32)
    loss = ours(tensors, target, reduction=reduction)
    incoming = torch.rand_like(loss)
    expected = torch.autograd.grad(loss, tensors[1], incoming, retain_graph=True)
    found = torch.autograd.grad(loss, tensors[1], AsyncCollectiveTensor(incoming))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    pending = AsyncCollectiveTensor(tensors[0].detach())
    assert torch.equal(ours([pending, *tensors[1:]], target, reduction=reduction), loss)


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_mode_may_cover_one_pass_of_a_checkpointed_call(watched):
    tensors, target = problem((9,), 1024, 32)
    modes = {watched: FlopCounterMode(display=False)}
    with modes.get("forward", contextlib.nullcontext()):
        loss = checkpoint(ours, tensors, target, use_reentrant=False)
    with modes.get("backward", contextlib.nullcontext()):
        found = torch.autograd.grad(loss, tensors)
    expected = torch.autograd.grad(ours(tensors, target), tensors)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@REDUCTIONS
def test_incoming_gradients_may_be_batched_or_zeros_without_memory(reduction):
    tensors, target = problem((9,), 1024, 32)
    loss = ours(tensors, target, reduction=reduction)
    incoming = torch.rand(3, *loss.shape)
    batched = torch.autograd.grad(loss, tensors, incoming, retain_graph=True, is_grads_batched=True)
    expected = torch.autograd.grad(loss, tensors, incoming[2], retain_graph=True)
    torch.testing.assert_close([each[2] for each in batched], list(expected), rtol=0, atol=0)
    assert not any(each.any() for each in torch.autograd.grad(loss.sgn().sum(), tensors))


def test_vmap_gives_every_tensor_its_gradient():
    (hidden, *rest), target = problem((3, 9), 1024, 32)
    losses = torch.vmap(lambda each, labels: ours([each, *rest], labels))(hidden, target)
    found = torch.autograd.grad(losses.mean(), [hidden, *rest])
    expected = torch.autograd.grad(ours([hidden, *rest], target), [hidden, *rest])
    torch.testing.assert_close(found, expected)


@REDUCTIONS
@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_without_values_give_the_shapes(reduction, mode):
    with mode():
        tensors, target = problem((9,), 1024, 32)
        found = torch.autograd.grad(ours(tensors, target, reduction=reduction).sum(), tensors)
    assert [each.shape for each in found] == [each.shape for each in tensors]
