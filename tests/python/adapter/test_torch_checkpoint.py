"""`save` and `load` through the torch adapter, and `torch.distributed.checkpoint`."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import inside
import shardstep as ss
import shardstep.torch as sst
from inside import local, region_of
from networks import make, network, train, wrapped
from runs import joined
from support import assert_close, bits, plain_adamw


def batch(turn, dtype=torch.float32):
    generator = torch.Generator().manual_seed(turn)
    return torch.randn(8, 64, generator=generator, device="cpu").to(torch.ones(1).device, dtype)


def build(comm, how, fresh, dtype=torch.bfloat16):
    model = network().to(dtype)
    model[4].weight.requires_grad_(False)
    for param in model.parameters() if fresh else ():
        nn.init.zeros_(param)
    model = model if how == "alone" else wrapped(model, how, comm.world_size)
    matrices = [(name, p) for name, p in model.named_parameters() if p.ndim == 2]
    vectors = [(name, p) for name, p in model.named_parameters() if p.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "algorithm": "adamw"}]
    return model, sst.Muon(groups, lr=0.5 if fresh else 0.01, zero=how == "zero")


def play(comm, model, opt, moves, first=0):
    for turn, move in enumerate(moves, first):
        if move == "a" or not opt.window:
            model(batch(10 * turn + comm.rank, next(model.parameters()).dtype)).sum().backward()
        opt.accumulate(count=3) if move == "a" else opt.step()
        opt.zero_grad()


def holdings(model, opt):
    """As `Run.holdings`."""
    sync, found, pending = inside.sync_of(opt), {}, inside.pending_sums(opt)
    names = {param: name for name, param in sync.members.trained.items()}
    for index, param in enumerate(model.parameters()):
        arrays = dict(opt.state.get(param, {}))
        if names.get(param) in pending:
            arrays["pending"] = pending[names[param]]
        first = region.interval[0] if (region := region_of("", param)) else 0
        starts = dict.fromkeys(arrays, sync.intervals.get(param, (first,))[0])
        starts.update(step=0, weight=first)
        for key, array in {**arrays, "weight": local(param)}.items():
            found[names.get(param, index), key] = starts[key] * array.itemsize, bits(array)
    return found, list(pending), ([group["lr"] for group in opt.param_groups], opt.window)


def begins(comm, how, path):
    model, opt = build(comm, how, False)
    play(comm, model, opt, "ssa")
    opt.save(path)
    return holdings(model, opt)


def passes_on(comm, how, path):
    model, opt = build(comm, how, True)
    opt.load(path)
    opt.save(path)
    return holdings(model, opt)


@pytest.mark.slow_on_gpu
def test_every_bit_survives_every_placement(on_ranks, tmp_path):
    saved = joined(on_ranks(3, begins, "fsdp", tmp_path))
    for how, world in ("zero", 2), ("hsdp", 4), ("ddp", 3), ("alone", 1), ("zero", 4), ("fsdp", 2):
        assert joined(on_ranks(world, passes_on, how, tmp_path)) == saved


def resumes(comm, how, path):
    for before in "", "ss", "saa":
        runs = [build(comm, how, fresh) for fresh in (False, True)]
        play(comm, *runs[0], before)
        runs[0][1].save(path)
        runs[1][1].load(path)
        for run in runs:
            play(comm, *run, "ass", 5)
        assert holdings(*runs[0]) == holdings(*runs[1])


@pytest.mark.parametrize(("how", "world"), [("ddp", 2), ("zero", 3), ("fsdp", 3), ("hsdp", 4)])
def test_a_resumed_run_equals_the_uninterrupted_one(on_ranks, tmp_path, how, world):
    on_ranks(world, resumes, how, tmp_path)


def drifts(comm, how, path):
    model, opt = build(comm, "alone" if how == "ddp" else how, False)
    with torch.no_grad():
        if how == "hsdp":
            opt.param_groups[0]["lr"] += comm.rank == 3
        else:
            model[0].bias[5] += comm.rank
    with pytest.raises(ss.CheckpointError, match='"lr"' if how == "hsdp" else '"0.bias"'):
        opt.save(path)


@pytest.mark.parametrize(("how", "world"), [("ddp", 2), ("zero", 2), ("hsdp", 4)])
def test_ranks_that_have_drifted_apart_are_refused(on_ranks, tmp_path, how, world):
    on_ranks(world, drifts, how, tmp_path)


def freezes(comm, how, path):
    model, opt = build(comm, how, False)
    play(comm, model, opt, "s")
    model[0].requires_grad_(False)
    before = holdings(model, opt)[0]
    opt.save(path)
    return {key: part for key, part in before.items() if key[0] in ("0.weight", "0.bias")}, [], 0


def thaws(comm, how, path):
    model, opt = build(comm, how, True)
    model[0].requires_grad_(False)
    opt.load(path)
    opt.save(path)
    model[0].requires_grad_()
    opt.step(skip=True)
    after = holdings(model, opt)[0]
    return {key: part for key, part in after.items() if key[0] in ("0.weight", "0.bias")}, [], 0


@pytest.mark.slow_on_gpu
def test_a_frozen_parameter_keeps_its_state_for_when_it_thaws(on_ranks, tmp_path):
    saved = joined(on_ranks(2, freezes, "zero", tmp_path))
    assert any(saved[0]["0.bias", "exp_avg"])
    for how, world in ("zero", 3), ("fsdp", 2), ("alone", 1):
        assert joined(on_ranks(world, thaws, how, tmp_path)) == saved


def test_a_scheduler_in_extra_still_decays(device, tmp_path):
    def start():
        opt = sst.AdamW([nn.Parameter(torch.ones(1))], lr=1.0)
        return opt, torch.optim.lr_scheduler.MultiStepLR(opt, [1, 3], gamma=0.5)

    def advance(opt, scheduler):
        for _ in range(2):
            opt.step()
            scheduler.step()
        return opt.param_groups[0]["lr"]

    opt, scheduler = start()
    assert advance(opt, scheduler) == 0.5
    opt.param_groups[0]["label"] = ("mine", 1)
    opt.save(tmp_path, {"scheduler": scheduler.state_dict()})
    opt, scheduler = start()
    scheduler.load_state_dict(opt.load(tmp_path)["scheduler"])
    assert (advance(opt, scheduler), opt.param_groups[0]["label"]) == (0.25, ("mine", 1))


def test_tensors_in_extra_come_back_as_torchs_and_where_they_were(device, tmp_path):
    norm = nn.BatchNorm1d(3)
    opt = sst.AdamW(norm.parameters())
    extra = {"random": torch.get_rng_state(), **norm.state_dict()}
    opt.save(tmp_path, extra)
    torch.testing.assert_close(opt.load(tmp_path), extra, rtol=0, atol=0)


def test_autograd_notices_a_load(device, tmp_path):
    weights = [nn.Parameter(torch.ones(2), trained) for trained in (True, False)]
    opt = sst.AdamW(weights)
    opt.save(tmp_path)
    losses = [(weight * torch.ones(2, requires_grad=True)).sum() for weight in weights]
    opt.load(tmp_path)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_model_that_changed_since_the_last_step_is_followed(device, tmp_path):
    models = [network() for _ in range(2)]
    opts = [make(model, "adamw") for model in models]
    train(models[0], opts[0], batch(0))
    for model in models:
        model.half()
    opts[0].save(tmp_path)
    opts[1].load(tmp_path)
    for model, opt in zip(models, opts, strict=True):
        train(model, opt, batch(1, torch.float16))
    assert holdings(models[0], opts[0]) == holdings(models[1], opts[1])


def test_the_core_and_plain_torch_tensors_share_a_checkpoint(device, tmp_path):
    core = plain_adamw({"w": torch.ones(2)})
    core.accumulate({"w": torch.ones(2)})
    core.save(tmp_path)
    weight = torch.zeros(2)
    opt = sst.AdamW([("w", weight)])
    opt.load(tmp_path)
    opt.step()
    opt.save(tmp_path)
    core.load(tmp_path)
    assert_close(torch.cat([weight, core.groups[0].params["w"]]), 0.9)


def test_a_state_dict_in_mid_window_points_to_save(device):
    opt = sst.AdamW([nn.Parameter(torch.ones(1))])
    opt.accumulate()
    with pytest.raises(ValueError, match="use save"):
        opt.state_dict()


def conv_network(fresh):
    model = network()
    model.register_parameter("kernel", nn.Parameter(torch.randn(3, 5, 7, 2)))
    for param in model.parameters() if fresh else ():
        nn.init.zeros_(param)
    return model.bfloat16()


def through_dcp(comm, how, path, way, partial=False):
    model = wrapped(conv_network(way == "load"), how, comm.world_size)
    opt = sst.Muon.for_model(model, loss_scale=8, zero=how == "zero")
    if way != "load":
        for param in model.parameters():
            param.grad = param.detach() * 3
        opt.step()
    options = StateDictOptions(cpu_offload=way == "offload")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*one rank's part")
        state = dict(
            zip(("model", "opt"), get_state_dict(model, opt, options=options), strict=True)
        )
        if way == "load":
            dcp.load(
                state,
                checkpoint_id=path,
                planner=dcp.DefaultLoadPlanner(allow_partial_load=partial),
            )
            set_state_dict(
                model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"]
            )
        elif way == "async":
            dcp.async_save(state, checkpoint_id=path).result()
        else:
            dcp.save(state, checkpoint_id=path)
    return holdings(model, opt)


@pytest.mark.parametrize("way", ["save", "offload", "async"])
@pytest.mark.parametrize("how", ["zero", "fsdp"])
def test_torchs_checkpoints_resume_at_another_world_size(on_ranks, tmp_path, how, way):
    saved = joined(on_ranks(3, through_dcp, how, tmp_path, way))
    for loader, world in (how, 2), (how, 4), (how, 1), ("fsdp", 2), ("ddp", 1):
        assert joined(on_ranks(world, through_dcp, loader, tmp_path, "load")) == saved
    assert joined(on_ranks(2, through_dcp, "zero", tmp_path, "load", how != "zero")) == saved


def pickles_its_part(comm, how):
    (model, opt), (_, other) = (build(comm, how, fresh) for fresh in (False, True))
    play(comm, model, opt, "s")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*one rank's part")
        packed = opt.state_dict()
    if how == "zero":
        start, stop = packed["state"][0]["interval"]
        assert copy.deepcopy(packed)["state"][0]["momentum_buffer"].size() == (stop - start,)
        part = packed["state"][0]["momentum_buffer"]
        assert torch.empty(part.size()).shape == part.shape == (part.size(0),)
    torch.save(packed, file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for ours, theirs in zip(opt.state.values(), other.state.values(), strict=True):
        assert [bits(ours[key]) for key in ours] == [bits(theirs[key]) for key in ours]


@pytest.mark.parametrize("how", ["zero", "fsdp"])
def test_a_ranks_state_dict_goes_through_a_file_with_its_empty_parts(on_ranks, how):
    on_ranks(3, pickles_its_part, how)


def takes_a_whole_dict(comm, how):
    alone, model = network(), wrapped(network(), how, comm.world_size)
    theirs, opt = (
        torch.optim.AdamW(alone.parameters()),
        sst.AdamW(model.parameters(), zero=how == "zero"),
    )
    alone(batch(0)).sum().backward()
    theirs.step()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*one rank's part")
        packed = get_optimizer_state_dict(alone, theirs)
        del packed["param_groups"][0]["decoupled_weight_decay"]
        set_optimizer_state_dict(model, opt, packed, options=StateDictOptions(full_state_dict=True))
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        interval = slice(*(inside.sync_of(opt).intervals.get(ours) or region_of("", ours).interval))
        assert torch.equal(
            opt.state[ours]["exp_avg"], theirs.state[expected]["exp_avg"].flatten()[interval]
        )


@pytest.mark.parametrize("how", ["zero", "fsdp"])
def test_a_whole_dict_of_torchs_loads_through_set_state_dict(on_ranks, how):
    on_ranks(2, takes_a_whole_dict, how)


def evaluates_then_loads(comm, path):
    model, opt = build(comm, "fsdp", False, torch.float32)
    opt.save(path)
    with torch.no_grad():
        expected = model(batch(0))
    play(comm, model, opt, "ss")
    with torch.no_grad():
        assert not torch.equal(model(batch(0)), expected)
        opt.load(path)
        assert torch.equal(model(batch(0)), expected)


def test_fsdp_forgets_the_weights_that_it_has_gathered(on_ranks, tmp_path):
    on_ranks(2, evaluates_then_loads, tmp_path)


def test_a_rate_that_is_a_tensor_is_restored_in_place(device, tmp_path):
    rate, weight = torch.tensor(0.5), nn.Parameter(torch.ones(1))
    core = ss.Optimizer([ss.Group({"w": weight.detach()}, ss.AdamW(lr=rate))])
    for opt in core, sst.AdamW([weight], lr=rate):
        opt.save(tmp_path)
        rate.zero_()
        opt.load(tmp_path)
        assert rate == 0.5
    assert core.groups[0].rule.lr is opt.param_groups[0]["lr"] is rate


def test_a_failed_load_does_not_enlist_a_plain_tensor(tmp_path):
    plain_adamw({"w": torch.ones(2)}).save(tmp_path)
    opt = sst.AdamW([("w", torch.ones(3))])
    with pytest.raises(ss.CheckpointError, match="shape"):
        opt.load(tmp_path)
    assert not opt.state_dict()["state"]


def test_the_users_own_entries_in_the_state_are_saved(device, tmp_path):
    (opt, weight), (resumed, other) = (
        (sst.AdamW([each]), each) for each in (nn.Parameter(torch.ones(1)) for _ in range(2))
    )
    opt.state[weight].update(average=torch.full((1,), 3.0), seen=[7])
    opt.save(tmp_path)
    resumed.load(tmp_path)
    assert (resumed.state[other]["average"], resumed.state[other]["seen"]) == (3, [7])
    assert resumed.state[other]["average"].device == other.device

    opt.state[weight]["maker"] = print
    with pytest.warns(RuntimeWarning, match="maker.* The checkpoint lacks it"):
        opt.save(tmp_path)


def freezes_before_dcp_loads(comm, path):
    model, resumed = network(), network()
    opt, other = (make(each, "adamw", zero=True) for each in (model, resumed))
    train(model, opt, batch(0))
    for each in model, resumed:
        each[2].requires_grad_(False)
    resumed.load_state_dict(model.state_dict())
    with warnings.catch_warnings(action="ignore"):
        dcp.save(get_state_dict(model, opt)[1], checkpoint_id=path)
        weights, packed = copy.deepcopy(get_state_dict(resumed, other))
    dcp.load(packed, checkpoint_id=path)
    set_state_dict(resumed, other, model_state_dict=weights, optim_state_dict=packed)
    train(model, opt, batch(1))
    train(resumed, other, batch(1))
    assert list(map(bits, resumed.parameters())) == list(map(bits, model.parameters()))


def test_torchs_checkpoint_loads_under_zero_just_after_a_freeze(on_ranks, tmp_path):
    on_ranks(2, freezes_before_dcp_loads, tmp_path)
