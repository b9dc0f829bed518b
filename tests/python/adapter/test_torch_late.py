"""Until the first step, parameters may be swapped, sharded, moved or on the meta device."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.optimizer import move_to_device
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardstep.torch as sst
from meshes import Model, everything, fsdp, mesh_of, optimizer_for, train
from support import assert_close


def hand_over(opt, model):
    for group in opt.param_groups:
        group["params"] = list(map(model.get_parameter, group["param_names"]))


def made_before_sharding(algorithm, before=lambda opt: None, seed=0):
    opt = optimizer_for(model := Model(seed), algorithm)
    before(opt)
    hand_over(opt, fsdp(model, mesh_of(dp=2)))
    return model, opt


def resumes_at_the_sixth_step(comm, algorithm, folder):
    model, opt = made_before_sharding(algorithm)
    for turn in range(5):
        train(model, opt, turn)
    dcp.save(dict(zip("wo", get_state_dict(model, opt), strict=True)), checkpoint_id=folder)
    other, resumed = made_before_sharding(algorithm, lambda opt: len(opt.state), seed=1)
    dcp.load(
        both := dict(zip("wo", get_state_dict(other, resumed), strict=True)), checkpoint_id=folder
    )
    set_state_dict(other, resumed, model_state_dict=both["w"], optim_state_dict=both["o"])
    train(model, opt, 5)
    train(other, resumed, 5)
    assert everything(other, resumed) == everything(model, opt)
    assert (resumed.state[other.head.bias]["step"], len(resumed.state)) == (6, 15)


@pytest.mark.parametrize("algorithm", ["adamw", "muon"])
def test_an_optimizer_that_was_made_before_sharding_resumes(on_ranks, tmp_path, algorithm):
    on_ranks(2, resumes_at_the_sixth_step, algorithm, tmp_path)


def loads_and_then_shards(comm, folder):
    one = optimizer_for(alone := Model(), "muon")
    train(alone, one, 0)
    one.step(skip=True)
    one.save(folder)
    expected = everything(alone, one)
    for load in lambda opt: opt.load_state_dict(one.state_dict()), lambda opt: opt.load(folder):
        model, opt = made_before_sharding("muon", load)
        opt.step(skip=True)
        ours = everything(model, opt)
        assert all(ours[key] == expected[key] for key in expected if key[1] != "weight")
        assert opt.skipped_steps == 2


def test_state_that_was_loaded_before_sharding_follows_its_parameters(on_ranks, tmp_path):
    on_ranks(2, loads_and_then_shards, tmp_path)


def asks_on_one_rank(comm):
    opt = optimizer_for(model := fsdp(Model(), mesh_of(dp=2)), "adamw")
    if comm.rank:
        assert not opt.state[model.head.bias]["exp_avg"].any()
        opt.load_state_dict(opt.state_dict())
    assert not train(model, opt, 0).skipped


def test_asking_for_state_needs_no_other_rank(on_ranks):
    on_ranks(2, asks_on_one_rank)


def test_a_model_may_start_on_the_meta_device(device):
    with torch.device("meta"):
        opt = optimizer_for(model := Model(), "muon")
    opt.load_state_dict(move_to_device(opt.state_dict(), torch.device(device)))
    assert opt.state[model.head.weight]["exp_avg"].is_meta
    with pytest.raises(ValueError, match=r'"blocks.*" is on the meta device'):
        opt.step()
    model.load_state_dict(Model().state_dict(), assign=True)
    hand_over(opt, model)
    one = optimizer_for(alone := Model(), "muon")
    train(model, opt, 0)
    train(alone, one, 0)
    assert everything(model, opt) == everything(alone, one)


def test_it_holds_no_parameter_that_has_left_its_groups(device):
    opt = sst.AdamW([weight := nn.Parameter(torch.ones(3))])
    packed, gone = opt.state_dict(), weakref.ref(weight)
    opt.load_state_dict(packed)
    opt.param_groups[0]["params"][0] = weight = nn.Parameter(torch.ones(5))
    gc.collect()
    assert gone() is None
    assert packed["state"][0]["exp_avg"].tolist() == [0] * 3


def test_state_that_nobody_has_used_takes_no_memory(device):
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    opt = sst.AdamW([weight])
    weight.data = weight.data.repeat(1 << 20, 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        packed = move_to_device(opt.state_dict(), torch.device("meta"))
        opt.load_state_dict(opt.state_dict())
    assert packed["state"][0]["exp_avg"].shape == (1 << 20, 1)
    assert max(max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events()) < 4096


def test_a_dict_from_before_the_first_step_is_as_good_as_any(device):
    weight = nn.Parameter(torch.ones(3, dtype=torch.float16))
    opt, weight.grad = sst.AdamW([weight]), torch.ones(3, dtype=torch.float16)
    held, twin = opt.state_dict(), opt.state_dict()
    torch.save(held, file := io.BytesIO())
    for entry in (
        copy.deepcopy(held)["state"][0],
        torch.load(io.BytesIO(file.getvalue()))["state"][0],
    ):
        assert (entry["master"].tolist(), type(entry["exp_avg"])) == ([1] * 3, torch.Tensor)
    held["state"][0]["exp_avg"].copy_(torch.tensor([1.0, 2, 3]))
    opt.step()
    assert_close(twin["state"][0]["exp_avg"], [1, 1.9, 2.8])
    assert twin["state"][0]["step"] == 1
