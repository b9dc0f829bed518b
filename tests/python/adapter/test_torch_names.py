"""State goes with a parameter's name, wherever the parameter is listed."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.optimizer import move_to_device
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import shardstep.torch as sst
from support import assert_close

VALUES = {"q": 1.0, "k": 2.0, "v": 3.0}


def made(*groups, kind=sst.AdamW, prefix="", **options):
    """Return a model, and an optimizer whose groups hold the letters of each string."""
    model = nn.ParameterDict({name: torch.full((2, 2), each) for name, each in VALUES.items()})
    listed = [{"params": [(prefix + name, model[name]) for name in group]} for group in groups]
    listed = [group if group["params"] else {"params": [], "param_names": []} for group in listed]
    return model, kind(listed, **{"lr": 0, **options})


def stepped(*groups, **options):
    model, opt = made(*groups, **options)
    for param in model.values():
        param.grad = param.detach().clone()
    opt.step()
    return model, opt


def moments(model, opt):
    return {n: round(10 * opt.state[p]["exp_avg"][0, 0].item()) for n, p in model.items()}


def saved_weights(opt, folder, *groups):
    opt.save(folder)
    model, other = made(*groups)
    nn.utils.vector_to_parameters(torch.zeros(12), model.parameters())
    other.load(folder)
    return {name: param[0, 0].item() for name, param in model.items()}


def through_dcp(source, target, folder):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        dcp.save(get_optimizer_state_dict(*source), checkpoint_id=folder)
        packed = get_optimizer_state_dict(*target)
        dcp.load(packed, checkpoint_id=folder)
    set_optimizer_state_dict(*target, packed)


@pytest.mark.parametrize("way", ["ours", "torch's", "wrapped", "by key", "dcp"])
def test_the_same_names_match_in_any_order(device, tmp_path, way):
    kind = torch.optim.AdamW if way == "torch's" else sst.AdamW
    source = stepped("qkv", kind=kind, prefix="module._orig_mod." * (way == "wrapped"))
    model, opt = made("kvq")
    if way == "dcp":
        through_dcp(source, (model, opt), tmp_path / "dcp")
    else:
        packed = get_optimizer_state_dict(*source) if way == "by key" else source[1].state_dict()
        opt.load_state_dict(packed)
    assert (moments(model, opt), opt.param_groups[0]["param_names"]) == (VALUES, list("kvq"))
    assert saved_weights(opt, tmp_path, "qkv") == VALUES


@pytest.mark.parametrize(("groups", "decays"), [(["v", "kq"], [2, 1]), (["q", "vk"], [1, 2])])
def test_names_match_across_groups_and_options_follow_a_whole_group(device, groups, decays):
    _, source = stepped("qk", "v")
    for decay, group in enumerate(source.param_groups, 1):
        group["weight_decay"] = decay
    source.step(skip=True)
    model, opt = made(*groups)
    opt.load_state_dict(source.state_dict())
    assert (moments(model, opt), opt.skipped_steps) == (VALUES, 1)
    assert [group["weight_decay"] for group in opt.param_groups] == decays


def test_other_names_match_by_position_and_ours_stay(device):
    packed = stepped("qkv", prefix="old.")[1].state_dict()
    model, opt = made("kqv")
    opt.load_state_dict(packed)
    assert moments(model, opt) == {"k": 1, "q": 2, "v": 3}
    assert opt.param_groups[0]["param_names"] == list("kqv")
    unnamed = sst.AdamW(model.parameters())
    unnamed.load_state_dict(packed)
    assert "param_names" not in unnamed.param_groups[0]


def test_a_name_that_comes_twice_matches_in_turn(device):
    def optimizer(order):
        layers = [nn.Linear(1, 1) for _ in range(2)]
        return layers, sst.AdamW([{"params": [*x.named_parameters()][::order]} for x in layers])

    (layers, source), (others, opt) = optimizer(1), optimizer(-1)
    for value, param in enumerate(nn.Sequential(*layers).parameters()):
        source.state[param]["exp_avg"].fill_(value)
    opt.load_state_dict(source.state_dict())
    found = [opt.state[param]["exp_avg"].item() for param in nn.Sequential(*others).parameters()]
    assert found == [0, 1, 2, 3]


@pytest.mark.parametrize("steps", [False, True])
def test_names_follow_parameters_that_change_places_in_their_list(device, tmp_path, steps):
    model, opt = stepped("qkv")
    params = opt.param_groups[0]["params"]
    first = params.pop(0)
    if steps:
        opt.step(skip=True)
    params.append(first)
    other_model, other = made("qkv")
    other.load_state_dict(opt.state_dict())
    assert moments(other_model, other) == moments(model, opt) == VALUES
    params.reverse()
    assert saved_weights(opt, tmp_path, "qkv") == VALUES


def skipping(kind):
    model, opt = made("", "qkv", kind=kind, loss_scale="dynamic")
    opt.scale(torch.ones(()))
    model["q"].grad = torch.full((2, 2), torch.nan)
    for _ in range(3):
        opt.step()
    return model, opt


@pytest.mark.parametrize("way", ["dcp", "file", "copy"])
@pytest.mark.parametrize("kind", [sst.AdamW, sst.Muon])
def test_an_empty_first_group_keeps_the_counters(device, tmp_path, kind, way):
    source, (model, opt) = skipping(kind), made("", "qkv", kind=kind, loss_scale="dynamic")
    packed = get_optimizer_state_dict(*source)
    if way == "dcp":
        through_dcp(source, (model, opt), tmp_path)
        keys = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
        assert [key for key in keys if "skipped" in key] == ["param_groups.0.skipped_steps"]
    elif way == "file":
        torch.save(packed, file := io.BytesIO())
        packed = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        set_optimizer_state_dict(model, opt, packed)
    else:
        set_optimizer_state_dict(model, opt, copy.deepcopy(packed))
    assert (opt.loss_scale, opt.skipped_steps) == (8192, 3)
    assert opt.param_groups[1].keys() == source[1].param_groups[1].keys()


@pytest.mark.parametrize("option", ["cpu_offload", "full_state_dict"])
def test_counters_that_torch_has_dropped_are_missed_aloud(option):
    options, target = StateDictOptions(**{option: True}), made("", "qkv", loss_scale="dynamic")
    packed = get_optimizer_state_dict(*skipping(sst.AdamW), options=options)
    with pytest.warns(RuntimeWarning, match="first group is empty"):
        set_optimizer_state_dict(*target, packed, options=options)
    assert_close(target[1].loss_scale, 65536)


def test_a_dict_with_an_empty_first_group_can_be_rebuilt_and_saved(tmp_path):
    _, opt = skipping(sst.AdamW)
    opt.load_state_dict(move_to_device(opt.state_dict(), "cpu"))
    opt.save(tmp_path, opt.state_dict())
    opt.load_state_dict(opt.load(tmp_path))
    assert (opt.loss_scale, opt.skipped_steps) == (8192, 3)


def pair_with_state(names):
    weights = {name: torch.nn.Parameter(torch.ones(2)) for name in names}
    opt = sst.AdamW(weights.items())
    for sign, weight in zip((1.0, -1.0, 2.0), weights.values(), strict=False):
        weight.grad = torch.full((2,), sign)
    opt.step()
    return weights, opt


def test_a_held_dict_keeps_its_names_when_the_optimizer_is_reordered():
    _, opt = pair_with_state("ab")
    held = opt.state_dict()
    for key in "params", "param_names":
        opt.param_groups[0][key].reverse()
    weights, other = pair_with_state("ba")
    other.load_state_dict(held)
    assert other.state[weights["a"]]["exp_avg"].tolist() == pytest.approx([0.1, 0.1])


def test_a_rename_with_a_reorder_is_refused():
    saved = pair_with_state("qkv")[1].state_dict()
    pair_with_state("qkw")[1].load_state_dict(saved)
    with pytest.raises(ValueError, match='"k" would get the state of "q"'):
        pair_with_state("kqw")[1].load_state_dict(saved)
