"""Tensors at odd addresses, where `from_pretrained` leaves those of some memory-mapped files."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import shardstep as ss
import shardstep.torch as sst
from ranks import run_on_ranks
from twins import assert_same


def mapped(tensor):
    memory = np.empty(tensor.nbytes + 1, np.uint8)
    moved = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
    assert moved.data_ptr() % 2
    return moved.copy_(tensor.detach())


def twins():
    """One model in ordinary memory, and the same as if from such a file."""
    plain = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8))
    plain[0].requires_grad_(False)
    moved = copy.deepcopy(plain)
    moved.load_state_dict({k: mapped(it) for k, it in plain.state_dict().items()}, assign=True)
    return plain, moved


def step(model, opt):
    gradients = torch.Generator().manual_seed(0)
    for param in model[1:].parameters():
        param.grad = mapped(torch.randn(param.shape, generator=gradients))
    opt.step()


@pytest.mark.parametrize("kind", [sst.AdamW, sst.Muon])
def test_such_a_model_trains_saves_and_loads_as_any_other(kind, tmp_path):
    plain, moved = twins()
    for model in plain, moved:
        step(model, opt := kind.for_model(model))
    assert_same(moved.state_dict(), plain.state_dict())
    opt.save(tmp_path)
    kind.for_model(resumed := twins()[1]).load(tmp_path)
    assert_same(resumed.state_dict(), plain.state_dict())


def test_such_a_state_dict_loads():
    model = twins()[0]
    step(model, opt := sst.AdamW.for_model(model))
    saved = opt.state_dict()
    state = {at: {k: mapped(it) for k, it in entry.items()} for at, entry in saved["state"].items()}
    (other := sst.AdamW.for_model(model)).load_state_dict(saved | {"state": state})
    assert_same(other.state_dict()["state"], saved["state"])


def test_parameters_on_one_memory_still_share_it():
    memory = mapped(torch.ones(4))
    trained, frozen = nn.Parameter(memory), nn.Parameter(memory, requires_grad=False)
    opt = sst.AdamW([trained, frozen], lr=0.5, weight_decay=0)
    trained.grad = torch.ones(4)
    opt.step()
    assert trained.tolist() == frozen.tolist() == pytest.approx([0.5] * 4)


def test_the_head_reads_such_tensors():
    given = torch.randn(5, 8), torch.randn(30, 8), torch.arange(5)
    assert_same(sst.linear_cross_entropy(*map(mapped, given)), sst.linear_cross_entropy(*given))


def under_zero(comm):
    torch.manual_seed(comm.rank)
    sst.AdamW.for_model(model := twins()[1], zero=True)
    torch.manual_seed(0)
    assert_same(model.state_dict(), twins()[0].state_dict())


def test_zero_broadcasts_into_such_a_model():
    run_on_ranks("cpu", 2, under_zero)


def test_an_array_that_cannot_be_moved_is_refused_with_the_cure():
    with pytest.raises(ValueError, match=r'"w" is not aligned .* make a copy'):
        ss.Optimizer([ss.Group({"w": mapped(torch.ones(4))}, ss.AdamW())])
