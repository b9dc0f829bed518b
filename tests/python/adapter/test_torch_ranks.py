"""The torch optimizers under ZeRO, DDP and FSDP2."""

import contextlib
import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardstep as ss
import shardstep.torch as sst
from networks import make, mesh_of, network, train, whole, wrapped
from support import assert_close, bits, relative_error


def follows_one_rank(comm, how, algorithm):
    alone, model = network(), wrapped(network(), how, comm.world_size)
    one, opt = make(alone, algorithm), make(model, algorithm, zero=how == "zero")
    for batch in torch.randn(3, comm.world_size, 200, 64):
        norms = train(model, opt, batch[comm.rank]).grad_norms
        assert norms == pytest.approx(
            train(alone, one, batch).grad_norms, rel=0.01 if algorithm == "muon" else 1e-4
        )
    for ours, expected, start in zip(
        model.parameters(), alone.parameters(), network().parameters(), strict=True
    ):
        assert relative_error(whole(ours) - start, (expected - start).detach()) < (
            0.03 if algorithm == "muon" else 1e-3
        )
    if how != "ddp":
        model(batch[0]).sum().backward()
        opt.step(skip=comm.rank == comm.world_size - 1)
        assert opt.report.reason == "requested"
    return [bits(whole(param)) for param in model.parameters()]


@pytest.mark.parametrize("algorithm", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("how", "world"), [("zero", 2), ("zero", 3), ("ddp", 2), ("fsdp", 2), ("fsdp", 3), ("hsdp", 4)]
)
def test_training_follows_one_rank(on_ranks, how, world, algorithm):
    weights = on_ranks(world, follows_one_rank, how, algorithm)
    assert all(each == weights[0] for each in weights)


def zero_changes(comm):
    def parameter(size, **options):
        return nn.Parameter(torch.full((size,), 1.0 + comm.rank), **options)

    first, frozen, late = parameter(5), parameter(3, requires_grad=False), parameter(4)
    opt = sst.AdamW([first, frozen], lr=0.1, weight_decay=0, zero=True)
    assert frozen.tolist() == [1] * 3
    for step in range(3):
        for param in (first, frozen, late):
            param.grad = torch.ones_like(param) if param.requires_grad else None
        opt.step()
        if step == 0:
            opt.add_param_group({"params": [late]})
            first.data = first.data.clone()
        frozen.requires_grad_(step == 1)
    assert_close(torch.cat([first, late, frozen]), [0.7] * 5 + [0.8] * 4 + [0.9] * 3)
    assert_close(opt.state[first]["exp_avg"], 0.271)


def test_zero_follows_new_groups_thawing_and_moved_weights(on_ranks):
    on_ranks(2, zero_changes)


def state_dicts(comm, how):
    alone, batches = network(), torch.randn(2, 8, 64)
    one = make(alone, "adamw")
    train(alone, one, batches[0])
    models = [wrapped(copy.deepcopy(alone), how, comm.world_size) for _ in range(2)]
    opts = [make(model, "adamw", zero=how == "zero") for model in models]
    opts[0].load_state_dict(one.state_dict())
    with (
        pytest.warns(RuntimeWarning, match="one rank's part")
        if how == "zero"
        else contextlib.nullcontext()
    ):
        packed = opts[0].state_dict()
    opts[1].load_state_dict(packed)
    if how == "zero":
        with pytest.raises(ValueError, match="another rank's part"):
            one.load_state_dict(packed)
        parts = [None] * comm.world_size
        torch.distributed.all_gather_object(parts, pickle.dumps(packed))
        with pytest.raises(ValueError, match="another rank's part"):
            opts[1].load_state_dict(pickle.loads(parts[comm.rank - 1]))
    else:
        assert torch.equal(
            whole(packed["state"][0]["exp_avg"]), one.state[alone[0].weight]["exp_avg"]
        )
    for model, opt in zip([alone, *models], [one, *opts], strict=True):
        train(model, opt, batches[1])
    for expected, *others in zip(
        alone.parameters(), *(model.parameters() for model in models), strict=True
    ):
        for other in others:
            assert_close(whole(other), expected)


@pytest.mark.parametrize("how", ["zero", "fsdp"])
def test_a_state_dict_loads_where_it_covers_this_rank(on_ranks, how):
    on_ranks(3, state_dicts, how)


def loads_directly(comm, folder):
    def trained(steps):
        torch.manual_seed(0)
        model = nn.Linear(4, 6)
        opt = sst.Muon.for_model(model, zero=True)
        for _ in range(steps):
            model(torch.arange(4.0)).sum().backward()
            opt.step()
        return opt

    saved, loaded = trained(3), trained(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*one rank's part")
        dcp.save({"opt": saved}, checkpoint_id=folder)
        dcp.load({"opt": loaded}, checkpoint_id=folder)
    own, expected = (
        [{key: bits(each) for key, each in entry.items()} for entry in opt.state.values()]
        for opt in (loaded, saved)
    )
    assert own == expected


def test_torchs_distributed_checkpoint_loads_into_zeros_own_state_dict(on_ranks, tmp_path):
    on_ranks(2, loads_directly, tmp_path)


def placements(comm):
    def parameter(mesh, *placed):
        return nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, placed))

    mesh = mesh_of(2)
    with pytest.raises(ValueError, match="zero=True") as caught:
        sst.AdamW([parameter(mesh, Shard(0))], zero=True)
    assert isinstance(caught.value, ss.Error)

    params = [
        parameter(mesh, Shard(0)),
        parameter(mesh, Replicate()),
        nn.Parameter(torch.ones(4, 4)),
    ]
    opt = sst.AdamW(params)
    for param in params:
        param.grad = torch.ones_like(param)
    opt.accumulate(count=2)
    losses = [param.square().sum() for param in params]
    opt.step()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert list(opt.report.grad_norms.values()) == [2, 2, 2]


def test_dtensor_placements(on_ranks):
    on_ranks(2, placements)


def test_zero_in_one_process_is_the_plain_step(device):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    sst.AdamW([weight], lr=0.1, weight_decay=0, zero=True).step()
    assert_close(weight, 0.9)


def histories(comm):
    def groups_of(params):
        return [{"params": params[:2]}, {"params": params[2:]}]

    def step(*opts):
        for opt in opts:
            for param in (param for group in opt.param_groups for param in group["params"]):
                gradient = torch.arange(param.numel()).view(param.shape).to(param.dtype) % 7 - 3
                param.grad = gradient * (1 + len(steps)) if param.requires_grad else None
            opt.step()
        steps.append(None)

    def saved(opt):
        with pytest.warns(RuntimeWarning, match="one rank's part"):
            return copy.deepcopy(opt.state_dict())

    steps, shapes = [], [(30, 20), (50,), (50,), (50,)]
    ours = [nn.Parameter(torch.randn(shape, dtype=torch.bfloat16)) for shape in shapes]
    alone = copy.deepcopy(ours)
    opt, one = sst.AdamW(ours[:2], zero=True), sst.AdamW(alone[:2])
    step(opt, one)
    for each, params in (opt, ours), (one, alone):
        each.add_param_group({"params": params[2:]})
    step(opt, one)
    for params in ours, alone:
        params[0].requires_grad_(False)
    if comm.rank == 0:
        saved(opt)  # Is local, though a change is pending.
    step(opt, one)

    copies = [copy.deepcopy(ours) for _ in range(2)]
    resumed = [sst.AdamW(groups_of(params), zero=True) for params in copies]
    resumed[0].load_state_dict(saved(opt))
    resumed[1].load_state_dict(one.state_dict())
    for each in (opt, one, *resumed):
        each.param_groups[0]["params"][0].requires_grad_()
    step(opt, one, *resumed)
    for each in (opt, one, *resumed):
        each.param_groups[1]["params"].reverse()
    step(opt, one, *resumed)
    for params in (ours, *copies):
        assert list(map(bits, params)) == list(map(bits, alone))


@pytest.mark.parametrize("world", [2, 3])
def test_zeros_state_survives_changes_to_what_is_trained(on_ranks, world):
    on_ranks(world, histories)


def one_rank_differs(comm):
    overrides = {"nothing": {"lr": 1}} if comm.rank else None
    with pytest.raises(ValueError, match="matches no parameter"):
        sst.Muon.for_model(network(), zero=True, overrides=overrides)
    with pytest.raises(ValueError, match="uninitialized"):
        sst.broadcast_module(nn.LazyLinear(3) if comm.rank else nn.Linear(3, 3))
    plain = torch.ones(6)
    opt = sst.AdamW([plain], lr=0.1, weight_decay=0, zero=True)
    plain.grad = None if comm.rank else torch.ones(6)
    opt.step()
    assert_close(plain, 0.9)


def test_what_happens_on_one_rank_alone_leaves_none_waiting(on_ranks):
    on_ranks(2, one_rank_differs)


def leaves_and_returns(comm):
    results = []
    for zero in True, False:
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(size)) for size in (30, 7, 50)]
        opt = sst.AdamW(params, zero=zero)
        for listed in params, params[1:], params[2:], params:
            opt.param_groups[0]["params"] = list(listed)
            for param in params:
                param.grad = param.detach().square()
            opt.step()
        results.append(list(map(bits, params)))
    assert results[0] == results[1]


def test_zero_keeps_the_state_of_a_parameter_that_leaves_its_group(on_ranks):
    on_ranks(2, leaves_and_returns)


def leaves_muon_and_returns(comm, away):
    results = []
    for zero in True, False:
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(shape)) for shape in [(6, 5), (9, 4), (3, 8)]]
        opt = sst.Muon(params, zero=zero)
        for listed in params, *[params[:away] + params[away + 1 :]] * 2, params, params:
            opt.param_groups[0]["params"] = list(listed)
            for param in params:
                param.grad = param.detach().square()
            opt.step()
        results.append(params)
    for ours, alone in zip(*results, strict=True):
        assert relative_error(ours, alone.detach()) < 1e-4


@pytest.mark.parametrize("away", range(3))
def test_zero_keeps_the_momentum_of_a_matrix_that_leaves_its_group(on_ranks, away):
    on_ranks(2, leaves_muon_and_returns, away)


def freezes_and_resumes(comm, algorithm, steps_frozen, frozen_first, folder):
    def start(zero):
        model = network()
        return model, make(model, algorithm, zero=zero)

    results = []
    for zero in True, False:
        model, opt = start(zero)
        train(model, opt, torch.ones(2, 64))
        model[2].requires_grad_(False)
        for _ in range(steps_frozen):
            train(model, opt, torch.ones(2, 64))
        with warnings.catch_warnings(action="ignore"):
            torch.save(opt.state_dict(), file := io.BytesIO())
        resumed, opt = start(zero)
        resumed.load_state_dict(model.state_dict())
        resumed[2].requires_grad_(not frozen_first)
        opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        resumed[2].requires_grad_(False)
        train(resumed, opt, torch.ones(2, 64))
        opt.save(folder / str(zero))
        opt.load(folder / str(zero))
        resumed[2].requires_grad_(True)
        train(resumed, opt, torch.ones(2, 64))
        results.append(list(resumed.parameters()))
    for ours, alone in zip(*results, strict=True):
        assert relative_error(ours, alone.detach()) < (1e-3 if algorithm == "muon" else 1e-6)


@pytest.mark.parametrize("frozen_first", [False, True])
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(("algorithm", "world"), [("adamw", 2), ("muon", 3)])
def test_zero_resumes_from_state_dicts_with_a_frozen_layer(
    on_ranks, tmp_path, algorithm, world, steps, frozen_first
):
    on_ranks(world, freezes_and_resumes, algorithm, steps, frozen_first, tmp_path)


def loads_rank_0s_part_after_freezing(comm):
    model = network()
    opt = make(model, "adamw", zero=True)
    train(model, opt, torch.ones(2, 64))
    with warnings.catch_warnings(action="ignore"):
        parts = [copy.deepcopy(opt.state_dict())]
    torch.distributed.broadcast_object_list(parts, device=torch.device("cpu"))
    model[2].requires_grad_(False)
    train(model, opt, torch.ones(2, 64))
    before = [bits(entry["exp_avg"]) for entry in opt.state.values()]
    with pytest.raises(ValueError, match="do not tile it"):
        opt.load_state_dict(parts[0])
    assert [bits(entry["exp_avg"]) for entry in opt.state.values()] == before


def test_parts_that_must_move_and_do_not_tile_are_refused_on_all_ranks(on_ranks):
    on_ranks(2, loads_rank_0s_part_after_freezing)
