"""Under DDP the ranks' replicas stay equal, and each rank keeps the freedoms that it had."""

import copy
import math
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import shardstep.torch as sst
from networks import network, train, wrapped
from ranks import run_on_ranks
from support import bits, delay


def weights(model):
    return list(map(bits, model.parameters()))


def backward(model, rank):
    (loss := model(torch.full((2, 64), 1.0 + rank)).square().mean()).backward()
    return loss


def disagrees(comm, maker, folder):
    model = network()
    opt = sst.Muon.for_model(model) if maker == "for_model" else sst.AdamW(model.parameters())
    opt.save(folder)  # The wrapper may come after a save or a load.
    ddp, reasons, start = DDP(model), [], weights(model)
    for skip in comm.rank == 1, torch.tensor(comm.rank == 0):
        backward(ddp, comm.rank)
        opt.step(skip=skip)
        reasons.append(opt.report.reason)
    with pytest.warns(RuntimeWarning, match="window's count"):  # noqa: PT031
        opt.accumulate(count=3 + comm.rank)
        opt.step()
        reasons.append(opt.report.reason)
        backward(ddp, comm.rank)
        model[0].bias.grad[0] = math.nan if comm.rank else 0
        opt.step()
        reasons.append(opt.report.reason)
        assert opt.skipped_steps == 4
    assert (reasons, weights(model)) == (["requested"] * 2 + ["mismatch", "nonfinite"], start)
    opt.zero_grad()
    assert not train(ddp, opt, torch.full((2, 64), 1.0 + comm.rank)).skipped
    return weights(model)


@pytest.mark.parametrize("maker", ["for_model", "constructor"])
def test_all_ranks_skip_if_one_would(on_ranks, tmp_path, maker):
    first, second = on_ranks(2, disagrees, maker, tmp_path)
    assert first == second


def goes_alone(comm):
    ddp = DDP(network())
    together, alone = sst.AdamW(ddp.parameters()), sst.AdamW(ddp.parameters(), comm=False)
    backward(ddp, comm.rank)
    together.step()
    alone.step(skip=comm.rank == 0)
    assert alone.report.skipped == (comm.rank == 0)
    with ddp.no_sync():
        for _ in range(comm.rank):
            together.step(skip=True)
    if comm.rank == 0:
        together.state_dict()
        together.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.5})
        copy.deepcopy(together).step()
    together.step()
    assert together.skipped_steps == comm.rank
    for make in (
        lambda: sst.AdamW(network().parameters(), zero=True, comm=False),
        lambda: sst.AdamW.for_model(wrapped(network(), "fsdp", 2), comm=False),
    ):
        with pytest.raises(ValueError, match="comm is False"):
            make()


def test_comm_false_and_no_sync_step_alone_and_nothing_but_the_step_is_collective(on_ranks):
    on_ranks(2, goes_alone)


def goes_on_alone(comm):
    ddp = DDP(model := network())
    train(ddp, sst.AdamW(ddp.parameters()), torch.ones(2, 64))
    later = sst.AdamW(model.parameters())
    if comm.rank == 0:
        assert not train(model, later, torch.ones(2, 64)).skipped
    backward(ddp, comm.rank)
    later.step(skip=comm.rank == 0)
    assert later.report.skipped


def test_a_later_optimizer_steps_alone_until_the_wrapper_is_used_again(on_ranks):
    on_ranks(2, goes_on_alone)


def joins(comm, folder):
    ddp = DDP(network())
    opt = sst.AdamW(ddp.parameters())
    for uneven in 0, 1:  # In the first round, rank 0 has no batch at all.
        with Join([ddp]):
            for _ in range(uneven + 2 * comm.rank):
                backward(ddp, comm.rank)
                with pytest.raises(ValueError, match="inside Join"):
                    opt.step(skip=torch.tensor(False))
                opt.step()
        backward(ddp, comm.rank)
        opt.step(skip=comm.rank == 0)
        assert opt.report.skipped
    dist.broadcast_object_list(packed := [copy.deepcopy(opt.state_dict())], 1)
    opt.load_state_dict(*packed)
    opt.save(folder)


def test_inside_join_a_rank_steps_alone(on_ranks, tmp_path):
    on_ranks(2, joins, tmp_path)


def wraps_again(comm):
    model = network()
    model[0].requires_grad_(False)
    opt = sst.AdamW.for_model(model)
    for _ in range(2):
        ddp = None
        backward(ddp := DDP(model), comm.rank)
        opt.step(skip=comm.rank == 0)
        assert opt.report.skipped
        model.requires_grad_()
    with ddp.no_sync():
        backward(ddp, comm.rank)
    with pytest.raises(ValueError, match="under no_sync"):
        opt.accumulate()


def thaws_inside(comm, steps):
    model = network()
    model[0].requires_grad_(False)
    ddp, opt = DDP(model), sst.AdamW.for_model(model)
    for _ in range(steps):
        train(ddp, opt, torch.ones(2, 64))
    model.requires_grad_()
    with pytest.raises(ValueError, match="wrap the model anew"):
        train(ddp, opt, torch.ones(2, 64))


def test_a_thaw_takes_a_new_wrapper_and_a_window_takes_averaged_gradients(on_ranks):
    on_ranks(2, wraps_again)
    for steps in 0, 1:
        on_ranks(2, thaws_inside, steps)


def with_zero_redundancy(comm, folder):
    ddp = DDP(network())
    with pytest.raises(
        ValueError, match=r"ZeroRedundancyOptimizer gives.*max_grad_norm.*zero=True"
    ):
        ZeroRedundancyOptimizer(ddp.parameters(), sst.AdamW, max_grad_norm=1.0)
    sharded = ZeroRedundancyOptimizer(ddp.parameters(), sst.AdamW)
    backward(ddp, comm.rank)
    sharded.step()
    with pytest.raises(ValueError, match="consolidate_state_dict"):
        sharded.optim.save(folder)
    sharded.optim.max_grad_norm = 1.0
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer gives"):
        sharded.step()
    return weights(ddp)


def test_zero_redundancy_optimizer_gets_no_global_option(on_ranks, tmp_path):
    first, second = on_ranks(2, with_zero_redundancy, tmp_path)
    assert first == second


def does_not_wait(comm):
    ddp = DDP(network())
    opt = sst.AdamW(ddp.parameters())
    for _ in range(2):
        train(ddp, opt, torch.ones(2, 64))
    skip = backward(ddp, comm.rank) > 1e9
    delay()
    (delayed := torch.cuda.Event()).record()
    opt.step(skip=skip)
    assert not delayed.query()
    assert not opt.report.skipped

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        with pytest.raises(ValueError, match="in a CUDA graph"):
            opt.step(skip=skip)
        opt.step()
    before = weights(ddp)
    for _ in range(1 + comm.rank):
        graph.replay()
    assert weights(ddp) != before


@pytest.mark.gpu
def test_the_step_does_not_wait_and_a_graph_steps_alone():
    run_on_ranks("cuda", 2, does_not_wait)


def drops_a_local(_):
    loaded = torch.ones(3)
    gone, _opt = weakref.ref(loaded), sst.AdamW(network().parameters())
    del loaded
    assert gone() is None


def test_the_constructor_keeps_none_of_its_callers_variables_alive():
    run_on_ranks("cpu", 2, drops_a_local)
