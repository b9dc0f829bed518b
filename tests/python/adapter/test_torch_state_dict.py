import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import shardstep as ss
import shardstep.torch as sst
from inside import recent_norms
from support import DTYPES, assert_close, bits, master, relative_error


def parameters(dtype=torch.float32):
    return [
        nn.Parameter(torch.linspace(-1, 1, 64 * size).view(64, size).to(dtype)) for size in (64, 80)
    ]


def both_rules(params, **options):
    adamw = {"params": params[1:], "algorithm": "adamw", "amsgrad": True}
    return sst.Muon([{"params": params[:1]}, adamw], **options)


def train(opt, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        for group in opt.param_groups:
            for param in group["params"]:
                param.grad = torch.randn_like(param)
        opt.step()


def through_a_file(packed):
    file = io.BytesIO()
    torch.save(packed, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def everything(opt):
    return [
        [bits(param), {key: bits(value) for key, value in opt.state[param].items()}]
        for group in opt.param_groups
        for param in group["params"]
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(device, dtype):
    params = parameters(dtype)
    opt = both_rules(params, lr=0.02, loss_scale=4)
    train(opt, range(3))
    opt.step(skip=True)
    resumed = both_rules(copy.deepcopy(params), loss_scale=4)
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    for each in (opt, resumed):
        train(each, range(3, 6))
    assert everything(resumed) == everything(opt)
    assert (resumed.skipped_steps, resumed.loss_scale) == (1, 4)
    assert resumed.param_groups[0].keys() == opt.param_groups[0].keys()


def test_every_trained_parameter_has_torchs_keys_from_the_start(device):
    packed = both_rules(parameters()).state_dict()
    assert packed.keys() == {"state", "param_groups"}
    assert packed["state"][0].keys() == {"momentum_buffer"}
    assert packed["state"][1].keys() == {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
    assert packed["state"][1]["step"].dtype == torch.float64


@pytest.mark.parametrize("way", ["state dict", "save"])
def test_a_step_count_beyond_32_bits_is_kept(device, tmp_path, way):
    params = parameters()
    opt, other = sst.AdamW(params), sst.AdamW(params)
    opt.state[params[0]]["step"].fill_(2**40 + 1)
    if way == "save":
        opt.save(tmp_path)
        other.load(tmp_path)
    else:
        other.load_state_dict(through_a_file(opt.state_dict()))
    assert [other.state[param]["step"].item() for param in params] == [2**40 + 1, 0]


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        (torch.optim.AdamW, sst.AdamW, 1e-6),
        (sst.AdamW, torch.optim.AdamW, 1e-6),
        (torch.optim.Muon, sst.Muon, 1e-3),
        (sst.Muon, torch.optim.Muon, 1e-3),
    ],
)
def test_training_moves_between_torch_and_us(device, first, second, tolerance, steps):
    params = parameters()
    opt = first(params, lr=0.02)
    train(opt, range(steps))
    moved = copy.deepcopy(params)
    other = second(moved)
    other.load_state_dict(through_a_file(opt.state_dict()))
    for each in (opt, other):
        train(each, range(3, 6))
    for ours, theirs in zip(moved, params, strict=True):
        assert relative_error(ours, theirs.detach()) < tolerance
        for key, value in opt.state[theirs].items():
            assert_close(other.state[ours][key], value.float())


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_master_that_torch_has_cast_is_dropped(device, dtype):
    params = parameters(dtype)
    opt, theirs = sst.AdamW(params), torch.optim.AdamW(params)
    train(opt, range(2))
    theirs.load_state_dict(through_a_file(opt.state_dict()))
    opt.load_state_dict(theirs.state_dict())
    assert bits(master(params[0], opt.state[params[0]])) == bits(params[0].float())
    assert opt.state[params[0]]["exp_avg"].dtype == torch.float32


def test_loading_copies_and_keeps_the_live_views(device):
    source, params = sst.AdamW(parameters()), parameters()
    opt = sst.AdamW(params)
    train(source, range(2))
    before, view = everything(source), opt.state[params[0]]["exp_avg"]
    opt.load_state_dict(source.state_dict())
    train(opt, [5])
    assert everything(source) == before
    assert opt.state[params[0]]["exp_avg"] is view


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda it: it.pop("packed_moments"), "lacks 'packed_moments'"),
        (lambda it: it.update(master_remainder=it["master_remainder"].long()), "int64"),
    ],
)
def test_spoilt_compact_state_is_refused(spoil, message):
    opt = sst.AdamW([nn.Parameter(torch.ones(3, dtype=torch.bfloat16))], moments="packed")
    opt.step()
    packed = opt.state_dict()
    spoil(packed["state"][0])
    with pytest.raises((ValueError, TypeError), match=message):
        opt.load_state_dict(packed)


def test_its_own_dict_loads_even_when_rearranged(device):
    a, b = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    a.grad, b.grad = torch.tensor([1.0]), torch.tensor([2.0])
    opt = sst.AdamW([a, b])
    opt.step()
    opt.load_state_dict(opt.state_dict())
    packed = opt.state_dict()
    packed["param_groups"][0]["params"].reverse()
    opt.load_state_dict(packed)
    assert_close(torch.cat([opt.state[a]["exp_avg"], opt.state[b]["exp_avg"]]), [0.2, 0.1])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.pop("state"), "'state' and 'param_groups'"),
        (lambda d: d.update(state=None), "'state' is None, expected a dict"),
        (lambda d: d["state"].update({1: None}), r"state\[1\] is None, expected a dict"),
        (lambda d: d["param_groups"][1].pop("params"), "params of group 1 is None"),
        (lambda d: d["param_groups"][0].update(param_names=3), "param_names of group 0 is 3"),
        (lambda d: d["param_groups"].pop(), r"have \[1\] parameters, expected \[1, 1\]"),
        (lambda d: d["param_groups"].reverse(), "the rule adamw there, but muon here"),
        (lambda d: d["param_groups"][0].update(shardstep_format=3), "upgrade"),
        (lambda d: d["param_groups"][0].update(skipped_steps=-1), "skipped_steps"),
        (lambda d: d["param_groups"][0].update(loss_scale=0), "loss_scale"),
        (lambda d: d["param_groups"][1].update(lr=-1), "lr is -1"),
        (lambda d: d["state"][1].pop("exp_avg_sq"), "lacks 'exp_avg_sq'"),
        (
            lambda d: d["state"][1].update(exp_avg=torch.ones(1)),
            r"has shape \(1,\), expected \(64, 80\)",
        ),
        (lambda d: d["state"][1].update(step=torch.tensor(-1.0)), "step of"),
    ],
)
def test_a_dict_that_does_not_fit_changes_nothing(device, spoil, message):
    opt = both_rules(parameters())
    packed = through_a_file(both_rules(parameters(), lr=0.5).state_dict())
    train(opt, [0])
    before = everything(opt)
    spoil(packed)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(packed)
    assert (everything(opt), opt.param_groups[0]["lr"]) == (before, 1e-3)


def test_format_1_still_opens(device):
    saved = torch.load(Path(__file__).parents[1] / "data" / "state_dict_1.pt", weights_only=True)
    params = [nn.Parameter(weight.to(device)) for weight in saved["weights"]]
    opt = both_rules(params)
    opt.load_state_dict(saved["optimizer"])
    for index, entry in saved["optimizer"]["state"].items():
        assert opt.state[params[index]].keys() == entry.keys()
        assert all(
            opt.state[params[index]][key].tolist() == value.tolist() for key, value in entry.items()
        )
    assert (opt.skipped_steps, opt.param_groups[0]["lr"]) == (1, 0.02)


def test_channels_last_state_suits_torchs_optimizer_even_if_fused(device):
    params = [nn.Parameter(torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last))]
    opt = sst.AdamW(params, lr=0.01, fused=True)
    train(opt, range(3))
    moved = copy.deepcopy(params)
    theirs = torch.optim.AdamW(moved)
    theirs.load_state_dict(through_a_file(opt.state_dict()))
    for each in (opt, theirs):
        train(each, [3])
    assert relative_error(moved[0], params[0].detach()) < 1e-6


def test_an_optimizer_made_in_inference_mode_loads(device):
    source, params = both_rules(parameters()), parameters()
    train(source, [0])
    with torch.inference_mode():
        opt = both_rules(params)
    opt.load_state_dict(source.state_dict())
    assert [entry for _, entry in everything(opt)] == [entry for _, entry in everything(source)]


def opens_a_zero_part(comm):
    path = Path(__file__).parents[1] / "data" / "state_dict_1_zero.pt"
    saved = torch.load(path, weights_only=True)[comm.rank]
    params = [nn.Parameter(torch.ones(shape, dtype=torch.bfloat16)) for shape in [(5, 7), (9,)]]
    opt = sst.AdamW(params, zero=True, comm=comm)
    opt.load_state_dict(saved)
    for param, entry in zip(params, saved["state"].values(), strict=True):
        for key in "step", "exp_avg", "exp_avg_sq", "master_remainder":
            assert opt.state[param][key].tolist() == entry[key].tolist()
    return sum(opt.state[param]["exp_avg"].count_nonzero().item() for param in params)


def test_format_1_still_opens_under_zero(on_ranks):
    assert sum(on_ranks(2, opens_a_zero_part)) == 44


def test_objects_that_an_earlier_release_pickled_whole_still_open():
    saved = torch.load(
        Path(__file__).parents[1] / "data" / "pickled_objects_1.pt", weights_only=False
    )
    table, (adamw, muon) = saved["table"], saved["optimizers"]
    table(torch.tensor([1])).sum().backward()
    adamw.step()
    assert_close(adamw.state[table.weight]["exp_avg"], [[0], [0.19], [0]])
    assert_close(next(iter(muon.state.values()))["momentum_buffer"], 0.05 * torch.eye(2))
    assert [rule.lr for rule in (*saved["rules"], saved["group"].rule)] == [0.5, 0.25, 2]


def test_an_optimizer_with_an_empty_weight_can_be_pickled_whole(device):
    empty, weight = (nn.Parameter(torch.ones(size, dtype=torch.bfloat16)) for size in (0, 2))
    opt = sst.AdamW([empty, weight])
    train(opt, [0])
    torch.save(opt, file := io.BytesIO())
    assert everything(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) == everything(
        opt
    )


@pytest.mark.parametrize("way", ["itself", "file", "copy", "torch"])
def test_a_dict_that_is_held_through_steps_stays_one_state(device, way):
    params = parameters()
    opt = sst.AdamW(params)
    train(opt, [0])
    held = opt.state_dict()
    snapshot = copy.deepcopy(held)
    train(opt, range(1, 5))
    other = (torch.optim.AdamW if way == "torch" else sst.AdamW)(copy.deepcopy(params))
    other.load_state_dict(
        {"itself": held, "file": through_a_file(held)}.get(way, copy.deepcopy(held))
    )
    for ours, theirs in zip(opt.state.values(), other.state.values(), strict=True):
        assert (int(theirs["step"]), bits(theirs["exp_avg"])) == (5, bits(ours["exp_avg"]))
    assert (snapshot["state"][0]["step"], f"{held['state'][1]['step']:.0f}") == (1, "5")


@pytest.mark.parametrize("steps", [0, 2])
def test_a_step_count_in_a_dict_is_the_live_one(device, steps):
    opt = sst.AdamW(parameters())
    train(opt, range(steps))
    counts = [each["step"].detach() for each in opt.state_dict()["state"].values()]
    counts[0].fill_(7)
    train(opt, range(2))
    assert [type(each) for each in counts] == [torch.Tensor] * 2
    assert [each.item() for each in counts] == [9, steps + 2]
    assert [each["step"].item() for each in opt.state.values()] == [9, steps + 2]


def test_the_state_of_a_channels_last_weight_is_live_too(device):
    kernel = nn.Parameter(torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last))
    opt = sst.AdamW([kernel])
    held = opt.state_dict()
    train(opt, range(2))
    assert {key: bits(each) for key, each in held["state"][0].items()} == everything(opt)[0][1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_distributed_checkpoint_loads_into_a_new_dict_in_place(device, tmp_path, layout, dtype):
    params = [nn.Parameter(torch.randn(8, 4, 3, 3, dtype=dtype).to(memory_format=layout))]
    opt = sst.AdamW(params)
    train(opt, range(200))
    dcp.save(opt.state_dict(), checkpoint_id=tmp_path)
    resumed = sst.AdamW(copy.deepcopy(params))
    dcp.load(resumed.state_dict(), checkpoint_id=tmp_path)
    for each in opt, resumed:
        train(each, [200])
    assert [each["step"] for each in resumed.state.values()] == [201]
    assert everything(resumed) == everything(opt)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:shardstep skipped")
@pytest.mark.parametrize("way", ["folder", "file"])
def test_a_flattened_dict_keeps_the_guards_counters(device, tmp_path, way):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    models = [nn.Linear(3, 2) for _ in range(2)]
    opt, resumed = (
        sst.AdamW(it.parameters(), loss_scale="dynamic", spike_sigmas=6) for it in models
    )
    for value in [torch.inf] * 3 + [1, 2]:
        opt.scale(value * models[0].weight.sum()).backward()
        opt.step()
        opt.zero_grad()
    packed = get_optimizer_state_dict(models[0], opt, options=options)
    if way == "folder":
        dcp.save(packed, checkpoint_id=tmp_path)
        packed = get_optimizer_state_dict(models[1], resumed, options=options)
        dcp.load(packed, checkpoint_id=tmp_path)
    set_optimizer_state_dict(models[1], resumed, through_a_file(packed), options=options)
    assert (resumed.loss_scale, resumed.skipped_steps) == (8192, 3)
    assert len(recent_norms(opt)) == 2
    assert recent_norms(resumed) == recent_norms(opt)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("between", ["nothing", "state", "state_dict", "an earlier step"])
def test_masters_outlast_a_cast_after_the_load(device, dtype, between):
    params = parameters(dtype)
    opt = both_rules(params)
    train(opt, range(3))
    wide = nn.ParameterList(each.detach().float() for each in params)
    resumed = both_rules(list(wide))
    if between == "an earlier step":
        resumed.step(skip=True)
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    if between == "state":
        assert len(resumed.state) == 2
    if between == "state_dict":
        resumed.load_state_dict(resumed.state_dict())
    wide.to(dtype)
    for each in opt, resumed:
        train(each, [3])
    assert everything(resumed) == everything(opt)


def shrink(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes // 2)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda entry, _: entry.update(exp_avg=None), "exp_avg of {} is a NoneType"),
        (lambda entry, _: entry.update(step=None), "step of {} is a NoneType"),
        (lambda entry, _: entry.update(exp_avg=np.ones((64, 64))), "exp_avg of {} is a ndarray"),
        (lambda entry, _: entry.update(exp_avg=entry["exp_avg_sq"]), "exp_avg_sq of {} overlap"),
        (lambda entry, weight: entry.update(exp_avg=weight.data), "exp_avg of {} overlap"),
        (lambda entry, _: shrink(entry["exp_avg"]), "exp_avg of {} has a storage of 8192 bytes"),
        (lambda _, weight: shrink(weight), "weight {} has a storage of 8192 bytes"),
    ],
)
def test_a_spoilt_entry_is_refused_by_name(device, steps, spoil, message):
    weight = nn.Parameter(torch.ones(64, 64))
    opt, weight.grad = sst.AdamW([("w", weight)]), torch.ones(64, 64)
    train(opt, range(steps))
    spoil(opt.state[weight], weight)
    with pytest.raises(ss.Error, match=message.format('"w"')):
        opt.step()


def test_a_rate_tensor_that_a_graph_may_hold_takes_the_loaded_value(device):
    rate = torch.tensor(0.5)
    opt, source = sst.AdamW(parameters(), lr=rate), sst.AdamW(parameters(), lr=torch.tensor(0.25))
    group = opt.param_groups[0]
    opt.load_state_dict(source.state_dict())
    assert (opt.param_groups[0] is group, group["lr"] is rate, rate.item()) == (True, True, 0.25)


@pytest.mark.gpu
def test_a_dict_that_was_moved_to_the_cpu_stays_as_it_was(cuda):
    opt = sst.AdamW(parameters())
    entry = opt.state_dict()["state"][0]
    moved = {key: value.cpu() for key, value in entry.items()}
    train(opt, [0])
    assert (entry["step"], moved["step"], moved["exp_avg"].any()) == (1, 0, False)


@pytest.mark.slow
def test_torchs_step_can_be_compiled_after_it_has_loaded_our_dict():
    params = parameters()
    opt, theirs = sst.AdamW(params), torch.optim.AdamW(params)
    train(opt, range(3))
    theirs.load_state_dict(opt.state_dict())
    torch.compile(theirs.step, backend="aot_eager")()
    assert [int(entry["step"]) for entry in theirs.state.values()] == [4, 4]


def test_a_held_strided_moment_follows_a_rollback(device):
    weight = nn.Parameter(torch.ones(2, 3).t())
    opt, weight.grad = sst.AdamW([weight]), torch.ones(3, 2)
    start = copy.deepcopy(opt.state_dict())
    opt.step()
    held = opt.state_dict()
    opt.load_state_dict(start)
    weight.grad.fill_(5)
    opt.step()
    assert_close(held["state"][0]["exp_avg"], 0.5)
