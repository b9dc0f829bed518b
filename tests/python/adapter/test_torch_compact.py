"""Compact state under the torch optimizers: groups, state dicts and meshes."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import shardstep as ss
import shardstep.torch as sst
from meshes import Model, batch, everything, optimizer_for, spread, train
from runs import FORMAT_1
from support import assert_close, bits, master, moments

DATA = FORMAT_1.parent
PACKED = {"moments": "packed", "master_bits": 24}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def formats(opt):
    return [(group.get("moments"), group.get("master_bits")) for group in opt.param_groups]


def trained(steps, algorithm="muon", seed=0, **options):
    opt = optimizer_for(model := Model(seed).bfloat16(), algorithm, **options)
    for turn in range(steps):
        train(model, opt, turn)
    return model, opt


def test_for_model_gives_the_format_to_all_groups_that_name_none():
    overrides = {"head.weight": {"moments": "float32"}, "*.up.weight": {"master_bits": 16}}
    opt = sst.Muon.for_model(Model(), overrides=overrides, **PACKED)
    assert formats(opt) == [
        ("bfloat16", 24),
        ("bfloat16", 16),
        ("packed", 24),
        (None, 24),
        ("packed", 24),
    ]
    assert "moments='packed', master_bits=24" in repr(opt)
    with pytest.raises(ValueError, match="Muon takes"):
        sst.Muon([nn.Parameter(torch.ones(2, 2))], moments="packed")


def test_a_dict_has_format_1_unless_a_group_is_compact():
    plain = trained(0, moments="float32", master_bits=32)[1]
    for opt, version in (plain, 1), (trained(0, master_bits=24)[1], 2):
        groups = opt.state_dict()["param_groups"]
        assert groups[0]["shardstep_format"] == version
        assert {key for group in groups for key in group} & PACKED.keys() == (
            {"master_bits"} if version == 2 else set()
        )


def test_a_run_that_the_first_release_stored_through_torch_still_loads():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)).bfloat16()
    opt = sst.Muon.for_model(model)
    packed = {"opt": get_optimizer_state_dict(model, opt), "momentum": torch.zeros(4, 4)}
    dcp.load(packed, checkpoint_id=DATA / "torch_checkpoint_1")
    set_optimizer_state_dict(model, opt, packed["opt"])
    assert packed["momentum"].all()
    assert bits(opt.state[model[1].weight]["momentum_buffer"]) == bits(packed["momentum"])
    assert opt.state[model[1].bias]["step"] == 2


def test_format_2_still_loads(device):
    saved, (_, opt) = torch.load(DATA / "state_dict_2.pt", weights_only=True), trained(0, **PACKED)
    opt.load_state_dict(saved)
    for index, entry in opt.state_dict()["state"].items():
        assert {k: bits(v) for k, v in entry.items()} == {
            k: bits(v) for k, v in saved["state"][index].items()
        }


@pytest.mark.parametrize("options", [PACKED, {"moments": "bfloat16", "master_bits": 16}], ids=str)
@pytest.mark.parametrize("way", ["file", "pickle", "flattened"])
def test_a_resumed_run_has_the_same_bits(device, options, way):
    (model, opt), (other, resumed) = trained(2, **options), trained(0, seed=1, **options)
    other.load_state_dict(model.state_dict())
    if way == "pickle":
        other, resumed = copy.deepcopy((model, opt))
    elif way == "flattened":
        flat = StateDictOptions(flatten_optimizer_state_dict=True)
        set_optimizer_state_dict(
            other, resumed, get_optimizer_state_dict(model, opt, options=flat), options=flat
        )
    else:
        torch.save(opt.state_dict(), file := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for pair in (model, opt), (other, resumed):
        train(*pair, 2)
    assert everything(other, resumed) == everything(model, opt)


@pytest.mark.parametrize("steps", [0, 1])
def test_torchs_dict_is_packed_and_ours_is_unpacked(device, steps):
    theirs = torch.optim.AdamW((model := Model()).parameters())
    for turn in range(3):
        model(torch.arange(12) % 11).square().mean().mul(turn + 1).backward()
        theirs.step()
    (narrow, opt), (wide, plain) = trained(steps, "adamw", **PACKED), trained(steps, "adamw")
    opt.load_state_dict(theirs.state_dict())
    plain.load_state_dict(opt.state_dict())
    assert (formats(opt), formats(plain)) == ([("packed", 24)], [(None, None)])
    for first, second, third in zip(
        *(each.parameters() for each in (model, narrow, wide)), strict=True
    ):
        (m, v), expected = moments(opt.state[second]), moments(theirs.state[first])
        assert_close(v, expected[1], 1 / 10, 2e-31)
        assert ((m - expected[0]).abs() <= expected[0].abs() / 12 + v.sqrt() / 95).all()
        assert_close(torch.stack(moments(plain.state[third])), torch.stack([m, v]), 2e-6, 0)
        assert opt.state[second]["step"] == plain.state[third]["step"] == 3
    assert not train(narrow, opt, 0).skipped


def test_muons_step_count_comes_and_goes_and_the_master_stays(device):
    (model, plain), (other, opt) = trained(2), trained(1, **PACKED)
    opt.load_state_dict(plain.state_dict())
    weight, entry = model.blocks["a"].up.weight, opt.state[other.blocks["a"].up.weight]
    before = master(weight, plain.state[weight])
    assert entry["step"] == 0
    assert_close(master(weight, entry), before, 2**-15, 0)
    plain.load_state_dict(opt.state_dict())
    assert plain.state[weight].keys() == {"momentum_buffer", "master_remainder"}
    assert bits(master(weight, plain.state[weight])) == bits(master(weight, entry))


def as_packed(packed, moments):
    packed["state"][0] = {"step": 1, "packed_moments": moments}
    del packed["param_groups"][0]["shardstep_format"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d["state"][0]["exp_avg_sq"].fill_(1e12), '"tokens.weight" has .* cannot hold'),
        (lambda d: d["state"][0]["exp_avg"].fill_(torch.nan), "exp_avg nan"),
        (lambda d: as_packed(d, torch.zeros(12, 16, 2)), "dtype float32, expected uint8"),
        (lambda d: as_packed(d, torch.zeros(12, 16).byte()), "expected a last axis of 2"),
        (lambda d: as_packed(d, torch.zeros(16, 12, 2).byte()), r"expected \(12, 16\)"),
        (lambda d: d["param_groups"][0].update(amsgrad=True), "amsgrad needs"),
        (lambda d: d["param_groups"][0].update(betas=(0.9, 0.9999)), "can reach 23"),
    ],
)
def test_a_dict_that_the_format_cannot_take_changes_nothing(device, spoil, message):
    spoil(packed := trained(1, "adamw")[1].state_dict())
    model, opt = trained(2, "adamw", **PACKED)
    before = everything(model, opt)
    with pytest.raises(ss.Error, match=message):
        opt.load_state_dict(packed)
    assert everything(model, opt) == before
    assert not train(model, opt, 2).skipped


def test_the_format_may_be_chosen_until_there_is_state(device):
    model, opt = trained(0, "adamw")
    assert "exp_avg" in opt.state[model.head.bias]
    opt.param_groups[0].update(PACKED)
    train(model, opt, 0)
    assert opt.state[model.head.bias].keys() == {"step", "packed_moments", "master_remainder8"}
    other, loaded = trained(0, "adamw", **PACKED)
    loaded.load_state_dict(opt.state_dict())
    for pair in (model, opt), (other, loaded):
        pair[1].param_groups[0]["moments"] = "bfloat16"
        with pytest.raises(ValueError, match='moments has changed from "packed" to "bfloat16"'):
            train(*pair, 1)
        pair[1].param_groups[0]["moments"] = "packed"
        train(*pair, 1)
        assert pair[1].state[pair[0].head.bias]["step"] == 2


@pytest.mark.parametrize("saved", [PACKED, {}], ids=str)
def test_a_frozen_parameter_keeps_its_state_in_any_format_until_it_thaws(device, tmp_path, saved):
    (model, opt), (other, resumed) = trained(2, **saved), trained(0, moments="bfloat16")
    for each in model, other:
        each.head.requires_grad_(False)
    opt.save(tmp_path)
    resumed.load(tmp_path)
    other.head.requires_grad_(True)
    resumed.step(skip=True)
    found, expected = (moments(o.state[m.head.weight]) for m, o in [(other, resumed), (model, opt)])
    assert_close(torch.stack(found), torch.stack(expected), 2**-8, 0)


def through_torchs_checkpoint(comm, folder, full):
    def built(seed, how, **sizes):
        model, share = spread(Model(seed).bfloat16(), how, **sizes)
        return model, optimizer_for(model, "muon", **PACKED), share

    (model, opt, share), (other, resumed, _) = (
        built(0, "rows", dp=2, tp=2),
        built(1, "columns", dp=4),
    )
    train(model, opt, 0, share)
    options = StateDictOptions(full_state_dict=full)
    weights, packed = get_state_dict(model, opt, options=options)
    if not full:
        assert packed["state"]["head.weight"]["packed_moments"].shape == (12, 16, 2)
        dcp.save({"weights": weights, "opt": packed}, checkpoint_id=folder)
        weights, packed = get_state_dict(other, resumed)
        dcp.load({"weights": weights, "opt": packed}, checkpoint_id=folder)
    set_state_dict(
        other, resumed, model_state_dict=weights, optim_state_dict=packed, options=options
    )
    assert everything(other, resumed) == everything(model, opt)
    assert not train(other, resumed, 1).skipped
    opt.save(folder / "ours")
    return everything(model, opt)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.slow_on_gpu
def test_torchs_checkpoint_takes_it_to_another_mesh(on_ranks, tmp_path, full):
    saved = on_ranks(4, through_torchs_checkpoint, tmp_path, full)[0]
    model, opt = trained(0, seed=1, **PACKED)
    opt.load(tmp_path / "ours")
    assert everything(model, opt) == saved


def under_zero(comm, folder):
    warnings.filterwarnings("ignore", "state_dict: under zero=True")
    model, opt = trained(2, zero=True, **PACKED)
    dcp.save({"opt": get_optimizer_state_dict(model, opt)}, checkpoint_id=folder)
    opt.save(folder / "before")
    model.tokens.requires_grad_(False)  # This moves the others' state between the ranks.
    opt.step(skip=True)
    torch.save(opt.state_dict(), file := io.BytesIO())
    other, resumed = trained(0, zero=True, **PACKED)
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed.save(folder / "after")
    dist.barrier()


def test_zero_moves_it_and_its_dicts_reshard(on_ranks, tmp_path):
    on_ranks(2, under_zero, tmp_path)
    found = []
    for name in "before", "after":
        model, opt = trained(0, **PACKED)
        opt.load(tmp_path / name)
        found.append(everything(model, opt))
    opt = optimizer_for(model, "muon", **PACKED)
    packed = {"opt": get_optimizer_state_dict(model, opt)}
    dcp.load(packed, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, opt, packed["opt"])
    assert everything(model, opt) == found[0] == found[1]


def resumed_in_another_format(comm, saved, own, broadcast):
    def built(options):
        model, share = spread(Model().bfloat16(), "rows", dp=4)
        if options is None:
            return model, torch.optim.AdamW(model.named_parameters()), share
        return model, optimizer_for(model, "adamw", **options), share

    (model, opt, share), (other, resumed, _) = built(saved), built(own)
    model(batch(0)[share]).float().mean().backward()
    opt.step()
    options = StateDictOptions(True, cpu_offload=broadcast, broadcast_from_rank0=broadcast)
    packed = get_optimizer_state_dict(model, opt, options=options)
    try:
        set_optimizer_state_dict(other, resumed, packed, options=options)
    except (ValueError, KeyError) as error:  # The second is torch's, for a group's key.
        assert not any(entry["step"] for entry in resumed.state.values())
        return str(error)


@pytest.mark.parametrize("broadcast", [False, True])
def test_a_full_dict_in_another_format_is_not_taken_for_zeros(on_ranks, broadcast):
    for saved, own in ({}, PACKED), (PACKED, {}), ({"master_bits": 24}, PACKED), (None, PACKED):
        errors = on_ranks(4, resumed_in_another_format, saved, own, broadcast)
        # Only rank 0 sees torch's own keys in a broadcast.
        for error in errors[:1] if saved is None else errors:
            assert "other moments or master_bits" in error or error.startswith("'param_groups.0.")
