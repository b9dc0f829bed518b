"""The groups that `for_model` makes, and the options that groups take."""

import copy
import enum
import io
from collections import UserList

import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import shardstep as ss
import shardstep.torch as sst
from frameworks import tiny_llama
from stored import Net, set_up, train
from support import assert_close, bits


def options_by_name(opt, *keys):
    return {
        name: tuple(map(group.get, keys))
        for group in opt.param_groups
        for name in group["param_names"]
    }


def test_adamw_decays_all_but_vectors_and_follows_torch(device):
    model = tiny_llama()
    twin, overrides = copy.deepcopy(model), {"*.q_proj.weight": {"lr": 0.5}}
    opt = sst.AdamW.for_model(model, 0.1, weight_decay=0.2, overrides=overrides)
    theirs = torch.optim.AdamW(
        {"params": p, "lr": 0.5 if "q_proj" in name else 0.1, "weight_decay": 0.2 * (p.ndim > 1)}
        for name, p in twin.named_parameters()
    )
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        param.grad = other.grad = torch.randn_like(param)
    opt.step()
    theirs.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert "adamw(lr=0.5, weight_decay=0.2)" in repr(opt)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr": 2e-5, "weight_decay": 0}, (2e-5, 0)),
        ({"lr": 0.02}, (1e-3, 0.01)),
        ({"lr": 0.02, "adjust_lr_fn": "match_rms_adamw"}, (0.02, 0.1)),
        ({"lr": 2e-5, "weight_decay": 0, "adamw": {"lr": 0.5}}, (0.5, 0)),
    ],
)
def test_what_adamw_leaves_open_follows_muons_options(options, expected):
    found = options_by_name(sst.Muon.for_model(Net(), **options), "lr", "weight_decay")
    assert (found["head.weight"], found["head.bias"]) == (expected, (expected[0], 0))


def test_an_adamw_group_that_is_given_to_muon_takes_its_format():
    matrix, vector, other = (nn.Parameter(torch.ones(2, 2).bfloat16()) for _ in range(3))
    groups = [{"params": [each], "algorithm": "adamw"} for each in (vector, other)]
    groups[1]["amsgrad"] = True
    opt = sst.Muon([{"params": [matrix]}, *groups], moments="bfloat16", master_bits=24)
    assert opt.state[vector]["exp_avg"].dtype == torch.bfloat16
    assert opt.state[other]["exp_avg"].dtype == torch.float32
    assert "master_remainder8" in opt.state[vector].keys() & opt.state[other].keys()


@pytest.mark.parametrize("kind", [sst.AdamW, sst.Muon])
def test_a_frozen_layer_takes_no_state_is_saved_and_trains_once_it_thaws(device, tmp_path, kind):
    model, resumed = Net(), Net(seed=1)
    opt = kind.for_model(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    train(model, opt, scheduler, range(2))
    assert not opt.state.get(model.mixer.weight)
    opt.save(tmp_path)
    kind.for_model(resumed).load(tmp_path)
    assert bits(resumed.mixer.weight) == bits(model.mixer.weight)

    model.requires_grad_()
    train(model, opt, scheduler, range(2, 3))
    assert bits(resumed.mixer.weight) != bits(model.mixer.weight)
    assert bits(resumed.blocks[0].fixed.weight) != bits(model.blocks[0].fixed.weight)


def test_groups_with_only_frozen_parameters_come_last():
    opt = sst.Muon.for_model(Net())
    assert opt.param_groups[-1]["param_names"] == ["mixer.weight"]
    assert opt.param_groups[0]["param_names"] == ["blocks.0.qkv.weight"]
    assert "mixer.weight (frozen)" in repr(opt)


def test_a_thawed_layer_takes_the_group_that_it_is_added_in():
    model = Net()
    opt, scheduler = set_up(model)
    train(model, opt, scheduler, range(1))
    before = options_by_name(opt, "lr")
    with pytest.raises(ValueError, match="more than two axes"):
        opt.add_param_group({"params": model.mixer.requires_grad_().named_parameters("mixer")})
    assert options_by_name(opt, "lr") == before
    group = {"params": model.mixer.named_parameters("mixer"), "algorithm": "adamw", "lr": 7e-6}
    opt.add_param_group(group)
    assert options_by_name(opt, "lr") == before | {"mixer.weight": (7e-6,), "mixer.bias": (7e-6,)}
    assert all(group["params"] for group in opt.param_groups)


def test_a_peft_models_base_and_quantised_weights_stay_out():
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(target_modules=["q_proj"]))
    model.add_adapter("spare", peft.LoraConfig(target_modules=["v_proj"]))
    outer = nn.ModuleDict({"model": model, "fixed": nn.Linear(2, 2).requires_grad_(False)})
    outer.codes = nn.Parameter(torch.ones(2, 2, dtype=torch.uint8), requires_grad=False)
    listed = options_by_name(sst.AdamW.for_model(outer))
    assert {name for name in listed if "lora_" not in name} == {"fixed.weight", "fixed.bias"}
    assert any("spare" in name for name in listed)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["state dict", "by name", "full", "flattened", "save"])
def test_a_frozen_groups_scheduled_rate_is_resumed(tmp_path, way):
    model, resumed = Net(), Net()
    opt, other = sst.Muon.for_model(model, 0.02), sst.Muon.for_model(resumed, 0.02)
    train(model, opt, torch.optim.lr_scheduler.ExponentialLR(opt, 0.5), range(2))
    torch.optim.lr_scheduler.ExponentialLR(other, 0.5)
    options = StateDictOptions(way == "full", flatten_optimizer_state_dict=way == "flattened")
    if way == "state dict":
        other.load_state_dict(copy.deepcopy(opt.state_dict()))
    elif way == "save":
        opt.save(tmp_path)
        other.load(tmp_path)
    else:
        dcp.save(get_optimizer_state_dict(model, opt, options=options), checkpoint_id=tmp_path)
        packed = get_optimizer_state_dict(resumed, other, options=options)
        dcp.load(packed, checkpoint_id=tmp_path)
        set_optimizer_state_dict(resumed, other, packed, options=options)
    assert options_by_name(other, "lr")["mixer.weight"] == (0.005,)
    assert options_by_name(other, "lr") == options_by_name(opt, "lr")


def test_the_default_routing_is_the_careful_one():
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    found = options_by_name(sst.Muon.for_model(transformers.ViTModel(config)), "algorithm")
    assert found["embeddings.patch_embeddings.projection.weight"] == ("adamw",)


def test_a_stage_of_bare_blocks_without_a_head_is_routed_as_in_the_whole_model():
    model = nn.Module()
    blocks = {str(i): nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)) for i in range(2)}
    model.layers, model.head = nn.ModuleDict(blocks), nn.Linear(4, 9)
    expected = options_by_name(sst.Muon.for_model(model), "algorithm")
    model.head = None
    del model.layers["1"]
    found = options_by_name(sst.Muon.for_model(model), "algorithm")
    assert found["layers.0.2.weight"] == ("muon",)
    assert found.items() <= expected.items()


def test_a_linear_attentions_queries_keys_and_values_are_split():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    widths = {"linear_key_head_dim": 4, "linear_value_head_dim": 6, "hidden_size": 8}
    config = transformers.Qwen3_5TextConfig(
        **heads, **widths, num_hidden_layers=1, intermediate_size=8, vocab_size=9
    )
    found = options_by_name(sst.Muon.for_model(transformers.Qwen3_5ForCausalLM(config)), "split")
    assert found["model.layers.0.linear_attn.in_proj_qkv.weight"] == ([8, 8, 24],)


@pytest.mark.parametrize(
    ("key", "ours"), [("use_muon", "algorithm"), ("beta2", "betas"), ("cautious_wd", "cautious_d")]
)
def test_another_librarys_spelling_is_refused_and_other_keys_stay(key, ours):
    weight = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(ValueError, match=f"a group has {key}.*{ours}"):
        sst.Muon([{"params": [weight], key: False}])
    assert sst.Muon([{"params": [weight], "lr_scale": 2}]).param_groups[0]["lr_scale"] == 2


class Format(str, enum.Enum):
    NARROW = "bfloat16"


class Listed(UserList):
    """As Hydra's ListConfig."""


def test_options_are_stored_as_plain_values(tmp_path):
    weight = nn.Parameter(torch.ones(2))
    opt = sst.AdamW([weight], np.float64(0.1), Listed([0.9, 0.95]), moments=Format.NARROW)
    opt.param_groups[0].update(eps=np.float32(0.5), stages=Listed([Listed([1])]))
    opt.save(tmp_path)
    torch.save(opt.state_dict(), file := io.BytesIO())
    loaded, reloaded = (sst.AdamW([nn.Parameter(torch.ones(2))]) for _ in range(2))
    loaded.load(tmp_path)
    reloaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in loaded, reloaded:
        group = each.param_groups[0]
        assert (group["betas"], group["eps"], group["stages"]) == ([0.9, 0.95], 0.5, [[1]])
    ss.Optimizer([ss.Group({"w": torch.ones(2)}, ss.AdamW(betas=Listed([0, 0])))]).save(tmp_path)


def test_a_scheduler_cuts_a_rate_that_groups_share_once():
    model = Net()
    opt = sst.AdamW.for_model(model, torch.tensor(0.02))
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=0)
    for loss in 1, 2:
        opt.step()
        scheduler.step(loss)
    assert_close([group["lr"] for group in opt.param_groups], [0.01, 0.01])
