"""The torch optimizers on what torch's own tools make of a model, against one process."""

import copy
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardstep.torch as sst
from inside import local
from meshes import (
    Model,
    batch,
    everything,
    fsdp,
    loss_of,
    mesh_of,
    optimizer_for,
    spread,
    stage_of,
    train,
)
from networks import whole
from ranks import run_on_ranks
from support import assert_close, bits, relative_error

LAYOUTS = {
    "tp": ("rows", {"tp": 4}),
    "fsdp x tp": ("rows", {"dp": 2, "tp": 2}),
    "tp of one": ("rows", {"dp": 4, "tp": 1}),
    "columns": ("columns", {"dp": 4}),
    "hsdp x tp": ("rows", {"replicas": 2, "dp": 2, "tp": 2}),
    "uneven": ("rows", {"dp": 4, "tp": 2}),
}


def assert_follows(model, alone, algorithm):
    start = dict(Model().named_parameters())
    for name, ours in model.named_parameters():
        change = (
            whole(ours).to(start[name].device) - start[name],
            alone.get_parameter(name) - start[name],
        )
        assert relative_error(change[0], change[1].detach()) < (
            0.03 if algorithm == "muon" else 1e-3
        )


def follows_one_process(comm, layout):
    for algorithm in "adamw", "muon":
        how, sizes = LAYOUTS[layout]
        alone, (model, share) = Model(), spread(Model(), how, **sizes)
        one, opt = optimizer_for(alone, algorithm), optimizer_for(model, algorithm)
        for turn in range(3):
            norms, expected = (
                train(model, opt, turn, share).grad_norms,
                train(alone, one, turn).grad_norms,
            )
            assert norms == pytest.approx(expected, rel=0.01 if algorithm == "muon" else 1e-4)
        assert_follows(model, alone, algorithm)


@pytest.mark.parametrize(
    "layout",
    [pytest.param(each, marks=[pytest.mark.slow] * (each == "uneven")) for each in LAYOUTS],
)
def test_torchs_layouts_follow_one_process(on_ranks, layout):
    on_ranks(math.prod(LAYOUTS[layout][1].values()), follows_one_process, layout)


def in_a_pipeline(comm, sizes, algorithm, path):
    mesh = mesh_of(**sizes)
    index, device = mesh.get_local_rank("pp"), torch.ones(1).device
    alone, (model, share) = Model(), spread(stage_of(Model(), index), "rows", **sizes)
    one, opt = (
        optimizer_for(alone, algorithm),
        optimizer_for(model, algorithm, comm=dist.group.WORLD),
    )
    schedule = ScheduleGPipe(
        PipelineStage(model, index, 2, device, group=mesh.get_group("pp")), 2, loss_of
    )
    for turn in range(2):
        ids = batch(turn)[share]
        schedule.step(target=ids[:, 1:]) if index else schedule.step(ids[:, :-1].contiguous())
        opt.step()
        opt.zero_grad()
        expected = train(alone, one, turn).grad_norms
        assert opt.report.grad_norms == pytest.approx(expected, rel=0.01)
    assert_follows(model, alone, algorithm)
    opt.save(path)
    return everything(model, opt)


@pytest.mark.parametrize(
    ("sizes", "algorithm"),
    [({"pp": 2}, "adamw"), ({"pp": 2, "dp": 2}, "muon"), ({"pp": 2, "dp": 2, "tp": 2}, "muon")],
    ids=str,
)
def test_a_pipeline_has_one_guard_and_one_checkpoint(on_ranks, tmp_path, sizes, algorithm):
    stages = on_ranks(math.prod(sizes.values()), in_a_pipeline, sizes, algorithm, tmp_path)
    opt = optimizer_for(model := Model(1), algorithm)
    opt.load(tmp_path)
    assert everything(model, opt) == stages[0] | stages[-1]


def resharded(comm, sizes, path, first):
    model = Model(int(not first)).bfloat16()
    model, share = spread(model, "rows", **sizes) if sizes else (model, slice(None))
    opt = optimizer_for(model, "muon", zero=not sizes)
    train(model, opt, 0, share) if first else opt.load(path)
    opt.save(path)
    return everything(model, opt) if sizes or comm is None else None


@pytest.mark.slow_on_gpu
def test_every_bit_survives_fsdp_x_tp_then_tp_then_zero_then_one_process(on_ranks, tmp_path):
    saved = on_ranks(4, resharded, {"dp": 2, "tp": 2}, tmp_path, True)[0]
    assert on_ranks(4, resharded, {"tp": 4}, tmp_path, False)[0] == saved
    on_ranks(3, resharded, {}, tmp_path, False)
    assert resharded(None, {}, tmp_path, False) == saved


def through_torchs_checkpoint(comm, folder):
    model, share = spread(Model(), "rows", dp=2, tp=2)
    opt = optimizer_for(model, "muon")
    train(model, opt, 0, share)
    weights, packed = get_state_dict(model, opt)
    for name, param in model.named_parameters():
        moments = [each for key, each in packed["state"][name].items() if key != "step"]
        assert {each.placements for each in moments} == {param.placements}
    dcp.save({"weights": weights, "opt": packed}, checkpoint_id=folder)
    other, _ = spread(Model(1), "columns", dp=4)
    resumed = optimizer_for(other, "muon")
    weights, packed = get_state_dict(other, resumed)
    dcp.load(both := {"weights": weights, "opt": packed}, checkpoint_id=folder)
    set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=both["opt"])
    assert everything(other, resumed) == everything(model, opt)

    # A whole dict loads into any layout.
    one = optimizer_for(alone := Model(), "muon")
    train(alone, one, 0)
    opt.load_state_dict(one.state_dict())
    ours, expected = everything(model, opt), everything(alone, one)
    assert all(ours[key] == expected[key] for key in expected if key[1] != "weight")


def test_state_dicts_are_placed_as_their_parameters(on_ranks, tmp_path):
    on_ranks(4, through_torchs_checkpoint, tmp_path)


def placed(values, mesh, placements):
    """Cut as FSDP2 does, where a strided shard takes the later axis's part as its whole."""
    own, place = values, mesh.get_coordinate()
    strided = [axis for axis, each in enumerate(placements) if isinstance(each, _StridedShard)]
    for axis in [axis for axis in range(mesh.ndim) if axis not in strided] + strided:
        if not (each := placements[axis]).is_replicate():
            chunks = own.chunk(mesh.size(axis), each.dim) if own.size(each.dim) else []
            own = chunks[place[axis]] if place[axis] < len(chunks) else own.narrow(each.dim, 0, 0)
    return DTensor.from_local(
        own.clone(), mesh, placements, shape=values.shape, stride=values.stride()
    )


def steps_as_one_process(comm, cases):
    """Each case is a shape, a mesh's sizes and placements."""
    meshes = [mesh_of(**dict(zip("abc", sizes, strict=False))) for _, sizes, _ in cases]
    for make in sst.AdamW, lambda params, **options: sst.Muon(params, matrices="batch", **options):
        torch.manual_seed(0)
        alone = [nn.Parameter(torch.zeros(shape)) for shape, _, _ in cases]
        spreads = [
            lambda values, m=mesh, p=case[2]: placed(values, m, p)
            for mesh, case in zip(meshes, cases, strict=True)
        ]
        ours = [
            nn.Parameter(each(param.detach())) for each, param in zip(spreads, alone, strict=True)
        ]
        one, opt = (make(params, lr=0.1, max_grad_norm=1) for params in (alone, ours))
        for _ in range(2):
            for each, param, twin in zip(spreads, ours, alone, strict=True):
                twin.grad = torch.randn_like(twin)
                param.grad = each(twin.grad)
            one.step()
            opt.step()
            assert opt.report.grad_norms == pytest.approx(one.report.grad_norms)
        for each, param, twin in zip(spreads, ours, alone, strict=True):
            error = (local(param) - local(each(twin.detach()))).norm() / twin.norm()
            assert error < (1e-6 if make is sst.AdamW else 0.01)


def strided(dim, factor):
    return _StridedShard(dim, split_factor=factor)


def test_a_5_by_7_weight_on_a_2_by_2_mesh(on_ranks):
    placements = [
        (Shard(0), Shard(1)),
        (Shard(1), Shard(0)),
        (strided(0, 2), Shard(0)),
        (Replicate(), Shard(1)),
    ]
    on_ranks(4, steps_as_one_process, [((5, 7), (2, 2), each) for each in placements])


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_meshes_and_placements(on_ranks, seed):
    pick, cases, world = random.Random(seed), [], [4, 4, 8][seed % 3]
    for _ in range(6):
        shape = tuple(pick.choice([1, 2, 5, 7, 16]) for _ in range(pick.randint(2, 3)))
        sizes = pick.choice({4: [(4,), (2, 2), (1, 4)], 8: [(2, 2, 2), (4, 2)]}[world])
        placements = [pick.choice([Replicate(), *map(Shard, range(len(shape)))]) for _ in sizes]
        if (
            placements[-1].is_shard()
            and placements[:-1].count(placements[-1]) == 1
            and pick.random() < 0.7
        ):
            placements[placements.index(placements[-1])] = strided(placements[-1].dim, sizes[-1])
        cases.append((shape, sizes, placements))
    on_ranks(world, steps_as_one_process, cases)


def experts_on_another_mesh(comm):
    experts = nn.Parameter(distribute_tensor(torch.ones(3, 4, 6), mesh_of(ep=4), [Shard(0)]))
    dense = nn.Parameter(
        distribute_tensor(torch.ones(4, 4), mesh_of(a=2, b=2), [Shard(0), Shard(1)])
    )
    opt = sst.Muon([("experts", experts), ("dense", dense)], matrices="batch")
    experts.grad, dense.grad = torch.ones_like(experts), torch.ones_like(dense)
    if comm.rank == 1:
        local(experts.grad)[0, 2, 3] = torch.nan
    with pytest.warns(RuntimeWarning, match='"experts"'):  # noqa: PT031
        opt.step()
        assert (opt.skipped_steps, opt.report.nonfinite_names) == (1, ["experts"])
    assert local(dense).eq(1).all()


def test_a_nan_in_one_expert_makes_all_ranks_skip(on_ranks):
    on_ranks(4, experts_on_another_mesh)


def partial_gradients(comm):
    mesh = mesh_of(tp=2)

    def give(param, value, kind="sum"):
        own = value and torch.full(param.shape, value, dtype=param.dtype)
        param.grad = own if own is None else DTensor.from_local(own, mesh, [Partial(kind)])

    weight = nn.Parameter(distribute_tensor(torch.ones(1).bfloat16(), mesh, [Replicate()]))
    rows = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
    opt = sst.AdamW([("w", weight), ("rows", rows)], lr=0.1)
    for values, kind, norm in [
        ((None, 2), "sum", 2),  # Even the first may be missing.
        ((1, 2), "sum", 3),
        ((256, 1), "sum", 257),  # Not in bfloat16.
        ((3, None), "sum", 3),
        ((1, 2), "avg", 1.5),
    ]:
        for param in weight, rows:
            give(param, values[comm.rank], kind)
        given = weight.grad
        opt.step()
        assert opt.report.grad_norms == {"w": norm, "rows": 2 * norm}
        assert weight.grad is given
        assert given is None or local(given).item() == values[comm.rank]
    opt.zero_grad()
    opt.step()
    assert opt.report.reason == "empty"
    for values in (1, None), (None, None), (2, 6):
        give(weight, values[comm.rank], "avg")
        opt.accumulate(count=1)
    before = bits(local(rows))
    opt.step()
    assert (opt.report.grad_norm, bits(local(rows))) == (pytest.approx(1.5), before)
    give(weight, 1, "max")
    with pytest.raises(ValueError, match=r'gradient of "w" has placements.*max'):
        opt.step()


def test_partial_gradients_are_summed_in_float32(on_ranks):
    on_ranks(2, partial_gradients)


def a_plain_parameter_beside_fsdp(comm):
    model, plain = fully_shard(nn.Linear(2, 2), mesh=mesh_of(dp=2)), nn.Parameter(torch.ones(1))
    opt = sst.AdamW([*model.named_parameters(), ("plain", plain)], max_grad_norm=1)
    plain.grad = torch.full((1,), 1e6 if comm.rank else 1.0)
    with pytest.warns(RuntimeWarning, match='gradient of "plain" differs'):  # noqa: PT031
        opt.step()
        assert (opt.skipped_steps, opt.report.grad_norm) == (0, pytest.approx(1e6))
    assert opt.state[plain]["exp_avg"] <= 0.1001


def test_of_a_plain_parameter_the_largest_gradient_counts(on_ranks):
    on_ranks(2, a_plain_parameter_beside_fsdp)


def refusals(comm):
    def parameter(mesh, *placements):
        own = torch.ones(4, 4)
        return nn.Parameter(DTensor.from_local(own, mesh, placements, shape=(8, 4), stride=(4, 1)))

    mesh = mesh_of(dp=2, tp=2)
    with pytest.raises(ValueError, match=r'weight "w" has placements.*not one box'):
        sst.AdamW([("w", parameter(mesh, strided(0, 2), Replicate()))])
    apart = [(name, parameter(mesh[name], Shard(0))) for name in ("dp", "tp")]
    with pytest.raises(
        ValueError, match=r'"dp" and "tp" are on meshes of different ranks; pass comm'
    ):
        sst.AdamW(apart)
    opt = sst.AdamW(apart, comm=dist.group.WORLD)
    for _, param in apart:
        param.grad = torch.ones_like(param)
    opt.step()
    assert opt.report.grad_norm == 8
    stage = [nn.Parameter(torch.ones(1)) for _ in range(1 + comm.rank // 2)]
    with pytest.raises(ValueError, match=r"different parameters.*named_parameters"):
        sst.AdamW(stage, comm=dist.group.WORLD)


def test_what_cannot_work_is_refused_on_all_ranks(on_ranks):
    on_ranks(4, refusals)


def stages_apart(comm):
    """Each stage has a mesh of two axes, and no group of torch's has just its ranks."""
    mesh = mesh_of(pp=2, dp=2, tp=2)
    stage = mesh.get_local_rank("pp")
    weight = nn.Parameter(
        distribute_tensor(torch.ones(2, 2), mesh["dp", "tp"], [Shard(0), Shard(1)])
    )
    opt, weight.grad = sst.AdamW([weight]), torch.full_like(weight, 1 + stage)
    opt.step()
    assert opt.report.grad_norm == 2 + 2 * stage


def test_without_comm_a_mesh_of_some_ranks_decides_by_itself(on_ranks):
    on_ranks(8, stages_apart)


def a_stage_changes(comm, path):
    first, second = (nn.Parameter(torch.ones(2), comm.rank == 0) for _ in range(2))
    named = [(f"{comm.rank}.first", first), (f"{comm.rank}.second", second)]
    opt = sst.AdamW(named, lr=0.1 * (1 + comm.rank), weight_decay=0, comm=dist.group.WORLD)

    def step():
        for param in first, second:
            param.grad = torch.ones(2) if param.requires_grad else None
        opt.step()
        return list(opt.report.grad_norms)

    assert step() == ["0.first", "0.second"]  # The other stage trains nothing yet.
    first.requires_grad_()
    opt.add_param_group({"params": []})
    opt.param_groups.pop()
    assert step() == ["0.first", "0.second", "1.first"]
    second.requires_grad_()
    opt.save(path)
    assert step() == ["0.first", "0.second", "1.first", "1.second"]
    assert_close(torch.cat([first, second]), [0.6, 0.6, 0.8, 0.8] if comm.rank else 0.7)


def test_one_stage_may_thaw_what_the_others_do_not_have(on_ranks, tmp_path):
    on_ranks(2, a_stage_changes, tmp_path)


def scales_in_the_last_stage(comm):
    weight = nn.Parameter(torch.ones(1))
    opt = sst.AdamW([("ab"[comm.rank], weight)], loss_scale="dynamic", comm=dist.group.WORLD)
    for gradient in torch.inf if comm.rank == 0 else 1, 1:
        sent = opt.scale(torch.ones(1)) if comm.rank else torch.empty(1)
        dist.broadcast(sent, 1)
        weight.grad = sent * gradient
        opt.step()
    assert (opt.skipped_steps, opt.loss_scale) == (1, 32768)
    assert opt.report.grad_norms == {"a": 1, "b": 1}


def test_stages_share_one_dynamic_scale(on_ranks):
    on_ranks(2, scales_in_the_last_stage)


def hsdp_with_the_comm_of_its_shards(comm):
    mesh = mesh_of(replicas=2, dp=2)
    model = fsdp(Model(), mesh)
    opt = optimizer_for(model, "adamw", comm=mesh.get_group("dp"))
    opt.param_groups[0]["lr"] *= 1 + (comm.rank == 3)
    with pytest.warns(RuntimeWarning, match="lr differs between the ranks"):  # noqa: PT031
        opt.step(skip=comm.rank == 0)
        assert (opt.skipped_steps, opt.report.reason) == (1, "requested")


def test_a_comm_over_one_axis_stands_for_the_whole_mesh(on_ranks):
    on_ranks(4, hsdp_with_the_comm_of_its_shards)


def offloads(comm, path):
    for algorithm in "adamw", "muon":
        alone, model = Model(), fsdp(Model(), mesh_of(dp=2), offload_policy=CPUOffloadPolicy())
        one, opt = optimizer_for(alone, algorithm), optimizer_for(model, algorithm)
        for turn in range(2):
            report = train(model, opt, turn, slice(comm.rank, None, 2))
            assert report.grad_norm == pytest.approx(train(alone, one, turn).grad_norm, rel=0.01)
        held = opt.state_dict()["state"][0]
        assert all(local(each).is_cpu for each in [*held.values(), *model.parameters()])
        opt.save(path / algorithm)
        saved = copy.deepcopy(alone)
        optimizer_for(saved, algorithm).load(path / algorithm)
        assert_follows(saved, alone, algorithm)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "nccl"])
@pytest.mark.slow_on_gpu
def test_fsdp_may_keep_its_shards_on_the_cpu(tmp_path, backend):
    run_on_ranks("cuda", 2, offloads, tmp_path, exits=0, backend=backend)


def with_a_vocabulary(comm, how, path):
    class Tied(nn.Module):
        def __init__(self, comm):
            super().__init__()
            torch.manual_seed(0)
            self.mix = nn.Linear(6, 6)
            self.tokens = sst.VocabParallelEmbedding(13, 6, comm=comm)

        def forward(self, ids):
            return self.tokens.logits(self.mix(self.tokens(ids)))

    mesh, share = mesh_of(dp=2, tp=2), slice(comm.rank // 2, None, 2)
    alone, inner = Tied(mesh_of(dp=4, tp=1)["tp"]), Tied(mesh["tp"])
    if how == "fsdp":
        model = fully_shard(inner, mesh=mesh["dp"])
        torch.manual_seed(1)
        inner.tokens.reset_parameters()
        torch.manual_seed(1)
        alone.tokens.reset_parameters()
    else:
        model = nn.parallel.DistributedDataParallel(inner, device_mesh=mesh["dp"])
    one, opt = optimizer_for(alone, "adamw"), optimizer_for(model, "adamw", comm=dist.group.WORLD)
    for turn in range(3):
        for module, table, each, ids in (
            (model, inner.tokens, opt, batch(turn)[share]),
            (alone, alone.tokens, one, batch(turn)),
        ):
            table.cross_entropy(module(ids[:, :-1]), ids[:, 1:]).backward()
            each.step()
            each.zero_grad()
        assert opt.report.grad_norms == pytest.approx(one.report.grad_norms, rel=1e-4)
    opt.save(path)
    expected = copy.deepcopy(alone.state_dict())
    one.load(path)
    for name, param in alone.named_parameters():
        assert_close(param, expected[name], atol=1e-5)
    if how == "fsdp":
        with pytest.raises(ValueError, match="inside the forward pass"):
            inner.tokens.logits(torch.ones(6))


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_the_vocabulary_with_data_parallelism_over_another_axis(on_ranks, tmp_path, how):
    on_ranks(4, with_a_vocabulary, how, tmp_path)
