"""Scalers, averages, meshes and process groups around an optimizer on several ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import shardstep.torch as sst
from networks import network, train, wrapped
from support import bits


def scales(comm, how):
    device = torch.ones(1).device.type
    weight = nn.Parameter(torch.ones(2))
    name = f"stage{comm.rank}" if how == "stages" else "w"
    opt = sst.AdamW([(name, weight)], zero=how == "zero", comm=comm)
    scaler = torch.amp.GradScaler(device)
    scaler.scale(weight.sum()).backward()
    if how == "replicas":
        scaler.step(opt)
    else:
        with pytest.raises(ValueError, match=r"GradScaler cannot work.*loss_scale='dynamic'"):
            scaler.step(opt)
        opt.zero_grad()
        (scaler := ShardedGradScaler(device)).scale(weight.sum()).backward()
        scaler.step(opt)
    assert not opt.report.skipped


@pytest.mark.parametrize("how", ["zero", "stages", "replicas"])
def test_a_scaler_that_would_decide_alone_is_refused(on_ranks, how):
    on_ranks(2, scales, how)


def scales_in_the_last_stage(comm):
    weight = nn.Parameter(torch.ones(1))
    opt = sst.AdamW([(f"stage{comm.rank}", weight)], loss_scale="dynamic", comm=comm)
    weight.grad = torch.full((1,), 65536.0)
    with pytest.raises(ValueError, match="has not been multiplied"):
        opt.step()
    if comm.rank == 1:
        opt.scale(weight.sum())
    opt.step()
    assert opt.report.grad_norm == pytest.approx(2**0.5)


def test_in_a_pipeline_one_stage_must_scale_the_loss(on_ranks):
    on_ranks(2, scales_in_the_last_stage)


def averages(comm, how, folder):
    model = wrapped(network(), how, comm.world_size)
    opt = sst.AdamW.for_model(model, zero=how == "zero")
    means = {f"average.{name}": param.detach().clone() for name, param in model.named_parameters()}
    opt.add_param_group({"params": means.items()})
    train(model, opt, torch.ones(2, 64))
    opt.save(folder)
    opt.load(folder)
    assert not any(opt.state.get(mean) for mean in means.values())


@pytest.mark.parametrize("how", ["zero", "fsdp"])
def test_an_average_of_the_weights_takes_no_state(on_ranks, tmp_path, how):
    on_ranks(2, averages, how, tmp_path)


def hands_out_gradients(comm):
    early, late = torch.ones(4), torch.ones(4)
    opt = sst.AdamW([early, late], zero=True)
    for each in early, late:
        each.grad = torch.ones(4) if comm.rank == 1 else None
        opt.step()
    return early.tolist() + late.tolist()


def test_plain_tensors_train_if_one_rank_alone_has_their_gradients(on_ranks):
    first, second = on_ranks(2, hands_out_gradients)
    assert first == second
    assert max(first) < 1


def announces_twice(comm):
    own = nn.ModuleDict({f"{name}{comm.rank}": nn.Linear(2, 2) for name in "abc"})
    opt = sst.AdamW.for_model(own, comm=comm)
    opt.step()
    for name in "ab":
        if comm.rank == 0:
            own[f"{name}0"].requires_grad_(False)
        opt.add_param_group({"params": []})
        opt.param_groups.pop()
    sum(param.sum() for param in own.parameters()).backward()
    opt.step()
    return sorted(opt.report.grad_norms)


def test_a_pipeline_may_announce_two_freezes_between_steps(on_ranks):
    first, second = on_ranks(2, announces_twice)
    assert first == second
    assert {name[:2] for name in first} == {"c0", "a1", "b1", "c1"}


def trains_beside_a_spare_rank(comm):
    early = dist.new_group([0, 4])
    mesh = DeviceMesh(torch.ones(1).device.type, [[0, 1], [2, 3]], mesh_dim_names=("a", "b"))
    if comm.rank < 4:
        model = fully_shard(network(), mesh=mesh)
        assert not train(model, sst.AdamW.for_model(model), torch.ones(2, 64)).skipped
    late = dist.new_group([0, 4])
    for group in (early, late) if comm.rank in (0, 4) else ():
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == 2


@pytest.mark.slow_on_gpu
def test_a_mesh_in_a_larger_job_trains_and_leaves_the_users_groups_alone(on_ranks):
    on_ranks(5, trains_beside_a_spare_rank, exits=0)


def shards_in_reverse(comm, folder):
    mesh, model = DeviceMesh(torch.ones(1).device.type, [1, 0]), nn.Linear(3, 4, bias=False)
    expected = bits(model.weight)
    if comm.rank == 2:
        assert [bits(each) for _, each in sst.receive_weights()] == [expected]
        return expected
    sst.AdamW.for_model(fully_shard(model, mesh=mesh)).save(folder)
    return sst.send_weights(model)


def test_rows_keep_their_order_on_a_mesh_that_lists_its_ranks_in_reverse(on_ranks, tmp_path):
    expected = on_ranks(3, shards_in_reverse, tmp_path)[2]
    sst.AdamW.for_model(model := nn.Linear(3, 4, bias=False)).load(tmp_path)
    assert bits(model.weight) == expected


def records_its_legs(comm):
    model, events = wrapped(network(), "hsdp", 4), []
    opt, exchange, allocate = (
        sst.Muon.for_model(model),
        dist.batch_isend_irecv,
        torch.UntypedStorage,
    )

    def exchanging(legs):
        events.append({leg.peer for leg in legs})
        return exchange(legs)

    def allocating(*arguments, **options):
        events.append("memory")
        return allocate(*arguments, **options)

    model(torch.ones(2, 64)).sum().backward()
    with (
        mock.patch.object(dist, "batch_isend_irecv", exchanging),
        mock.patch.object(torch, "UntypedStorage", allocating),
        mock.patch.object(dist, "all_to_all_single", None),
    ):
        opt.step()
    assert events[0] == {comm.rank ^ 1}
    assert "memory" in events
    assert all(each in ("memory", events[0]) for each in events)


def test_muon_connects_only_the_ranks_that_exchange_pieces_and_before_it_takes_memory(on_ranks):
    on_ranks(4, records_its_legs)
