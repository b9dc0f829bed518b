import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import shardstep.torch as sst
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
        (lambda d: d["param_groups"].pop(), r"have \[1\] parameters, expected \[1, 1\]"),
        (lambda d: d["param_groups"].reverse(), "saved by 'adamw', expected 'muon'"),
        (lambda d: d["param_groups"][0].update(shardstep_format=3), "upgrade"),
        (lambda d: d["param_groups"][0].update(skipped_steps=-1), "skip counts"),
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


def test_channels_last_state_is_laid_out_for_torchs_fused_kernel(device):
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


def test_a_step_count_that_is_written_in_the_dict_stays(device):
    opt = sst.AdamW(parameters())
    held = opt.state_dict()
    held["state"][0]["step"].fill_(7)
    widened = {key: value.double() for key, value in held["state"][1].items()}
    with pytest.warns(RuntimeWarning, match="changed in place"):
        train(opt, range(2))
    assert (widened["step"], widened["exp_avg"].any()) == (0, False)
    assert [each["step"].item() for each in held["state"].values()] == [7, 2]
    assert [f"{each['step']:d}" for each in opt.state.values()] == ["2", "2"]


def test_state_that_is_laid_out_anew_keeps_up_too(device):
    kernel = nn.Parameter(torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last))
    opt = sst.AdamW([kernel])
    held = opt.state_dict()
    train(opt, range(2))
    assert list(map(bits, through_a_file(held)["state"][0].values())) == list(
        map(bits, opt.state_dict()["state"][0].values())
    )
    assert held["state"][0]["exp_avg"].stride() == kernel.stride()


@pytest.mark.gpu
def test_a_dict_that_was_moved_to_the_cpu_stays_as_it_was(cuda):
    opt = sst.AdamW(parameters())
    entry = opt.state_dict()["state"][0]
    moved = {key: value.cpu() for key, value in entry.items()}
    train(opt, [0])
    assert (entry["step"], moved["step"], moved["exp_avg"].any()) == (1, 0, False)


def test_torchs_copy_of_16_bit_state_keeps_the_count_that_it_was_loaded_with(device):
    params = parameters(torch.bfloat16)
    opt, theirs = sst.AdamW(params), torch.optim.AdamW(copy.deepcopy(params))
    held = opt.state_dict()
    train(opt, range(3))
    theirs.load_state_dict(held)
    del held
    train(opt, range(5))
    train(theirs, [0])
    assert [(type(e["step"]), int(e["step"])) for e in theirs.state.values()] == [
        (torch.Tensor, 4)
    ] * 2


@pytest.mark.slow
def test_torchs_step_can_be_compiled_after_it_has_loaded_our_dict():
    params = parameters()
    opt, theirs = sst.AdamW(params), torch.optim.AdamW(params)
    train(opt, range(3))
    theirs.load_state_dict(opt.state_dict())
    torch.compile(theirs.step, backend="aot_eager")()
    assert [int(entry["step"]) for entry in theirs.state.values()] == [4, 4]


def test_a_write_to_a_held_count_needs_a_load(device):
    weight = nn.Parameter(torch.ones(3))
    opt, weight.grad = sst.AdamW([weight]), torch.ones(3)
    held = opt.state_dict()
    held["state"][0]["step"].detach().fill_(7)  # As torch.distributed.checkpoint writes.
    opt.load_state_dict(held)
    opt.step()
    assert held["state"][0]["step"] == 8
    held["state"][0]["step"].zero_()
    with pytest.warns(RuntimeWarning, match="does not reach the optimizer"):
        opt.step()
    opt.step()
    assert opt.state[weight]["step"] == 10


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
