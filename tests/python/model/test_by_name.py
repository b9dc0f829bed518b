"""What a load matches by name, or by stage, and not by position."""

import copy

import pytest
import torch
from torch import nn

import shardstep as ss
import shardstep.torch as sst


def layers(order):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in order})


def grouped(model, rates, **options):
    groups = [
        {"params": model[name].named_parameters(name), "lr": lr} for name, lr in rates.items()
    ]
    return sst.AdamW(groups, **options)


def rates_of(opt):
    return {group["param_names"][0][0]: group["lr"] for group in opt.param_groups}


@pytest.mark.parametrize("way", ["save", "state dict"])
def test_frozen_groups_get_their_own_options(tmp_path, way):
    model = layers("abc").requires_grad_(False)
    model.c.requires_grad_()
    opt, other = (
        grouped(model, {"a": 1e-5, "b": 0.01, "c": 0.5}),
        grouped(model, dict.fromkeys("bca", 1)),
    )
    if way == "save":
        opt.save(tmp_path)
        other.load(tmp_path)
    else:
        other.load_state_dict(opt.state_dict())
    assert rates_of(other) == rates_of(opt)


@pytest.mark.parametrize("way", ["save", "state dict"])
def test_a_schedulers_rates_follow_groups_that_are_in_another_order(tmp_path, way):
    model = layers("ab")
    opt, other = grouped(model, {"a": 0.1, "b": 0.4}), grouped(model, {"b": 0.4, "a": 0.1})
    saved, own = (torch.optim.lr_scheduler.LambdaLR(it, lambda n: 0.5**n) for it in (opt, other))
    if way == "save":
        opt.save(tmp_path)
        other.load(tmp_path)
    else:
        other.load_state_dict(copy.deepcopy(opt.state_dict()))
    own.load_state_dict(saved.state_dict())
    other.step()
    own.step()
    assert rates_of(other) == {"a": 0.05, "b": 0.2}


def test_unnamed_parameters_in_another_order_are_refused(tmp_path):
    saved, swapped, renamed = layers("ab"), layers("ba"), layers("bc")
    sst.AdamW(saved.parameters()).save(tmp_path)
    with pytest.raises(ss.CheckpointError, match=r'"a.weight" where the optimizer has "b.weight"'):
        sst.AdamW(swapped.parameters()).load(tmp_path)
    sst.AdamW(renamed.parameters()).load(tmp_path)
    assert torch.equal(renamed.b.weight, saved.a.weight)


def stage(comm, rates):
    own = {name: rates[name] for name in ("ab", "cd")[comm.rank // 2]}
    model = layers(own)
    model[max(own)].requires_grad_(False)
    return grouped(model, own, comm=comm)


def saves_in_stages(comm, folder):
    opt = stage(comm, {"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.4})
    extra = {"stage": torch.tensor(comm.rank // 2), "position": ss.PerRank(torch.tensor(comm.rank))}
    opt.save(folder / "differs", extra)
    opt.save(folder / "same", {"step": torch.tensor(3)} if comm.rank < 3 else None)
    other = stage(comm, dict.fromkeys("abcd", 1))
    assert other.load(folder / "same") == {"step": 3}
    assert other.load(folder / "differs") == {"stage": comm.rank // 2, "position": [0, 1, 2, 3]}
    assert rates_of(other) == rates_of(opt)


@pytest.mark.slow_on_gpu
def test_each_stage_gets_back_its_extra_and_other_stages_get_rank_0s(on_ranks, tmp_path):
    on_ranks(4, saves_in_stages, tmp_path)
    model = layers("abcd")
    for name in "bd":
        model[name].requires_grad_(False)
    opt = grouped(model, dict.fromkeys("dcba", 1))
    assert opt.load(tmp_path / "same") == {"step": 3}
    with pytest.warns(RuntimeWarning, match="they get rank 0's"):
        assert opt.load(tmp_path / "differs")["stage"] == 0
    assert rates_of(opt) == {"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.4}
