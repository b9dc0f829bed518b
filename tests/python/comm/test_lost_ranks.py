"""A rank is killed or stopped before each kind of collective call; Ctrl-C in the wait for it."""

import datetime
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import shardstep as ss
import shardstep.torch as sst
from ranks import run_on_ranks
from support import plain_adamw


def with_deadline(comm, seconds):
    dist.all_reduce(torch.zeros(1, device="cpu"))
    if not isinstance(comm, ss.NcclCommunicator):
        return sst.communicator(dist.new_group(timeout=datetime.timedelta(seconds=seconds)))
    ids = [ss.nccl_unique_id() if comm.rank == 0 else None]
    dist.broadcast_object_list(ids, device=torch.device("cpu"))
    return ss.NcclCommunicator(ids[0], comm.rank, comm.world_size, "cuda:0", timeout=seconds)


def calls_of(comm, folder):
    world, layout = comm.world_size, ss.FlatLayout((6, 8), comm.world_size)
    shard = layout.partition(torch.ones(6, 8), comm.rank)
    zero = plain_adamw({"w": torch.ones(64)}, comm=comm, zero=True)
    zero.save(folder)
    muon = ss.Optimizer([ss.Group({"w": shard}, ss.Muon())], comm=comm)
    table = ss.VocabEmbedding.from_full(torch.ones(6, 8), comm)
    ids, whole, part = torch.arange(6), torch.ones(world), torch.ones(1)
    rows, gradients, own = torch.ones(6, 8), {"w": torch.ones(64)}, {"w": torch.ones(layout.slots)}
    return {
        "all_reduce": lambda: comm.all_reduce(part),
        "reduce_scatter": lambda: comm.reduce_scatter(whole, part),
        "all_gather": lambda: comm.all_gather(part, whole),
        "broadcast": lambda: comm.broadcast(whole),
        "gather": lambda: layout.gather(shard.local, comm),
        "constructor": lambda: plain_adamw({"w": whole}, comm=comm, zero=True),
        "zero step": lambda: zero.step(gradients).skipped,
        "muon step": lambda: muon.step(own).skipped,
        "accumulate": lambda: zero.accumulate(gradients),
        "save": lambda: zero.save(folder),
        "load": lambda: zero.load(folder),
        "embedding": lambda: ss.VocabEmbedding.from_full(rows, comm),
        "lookup": lambda: table.forward(ids),
    }


def lose_the_last(comm, how):
    """Return the last rank's process id to the others, once it is about to be sent `how`."""
    process = torch.tensor([os.getpid()], device="cpu")
    dist.broadcast(process, comm.world_size - 1)
    dist.all_reduce(torch.zeros(1, device="cpu"))
    if comm.rank == comm.world_size - 1:
        time.sleep(0.1)
        os.kill(os.getpid(), how)
    return process.item()


def meets_a_lost_rank(comm, kind, how, folder):
    deadline = 2 if comm.device == "cpu" else 6
    call = calls_of(with_deadline(comm, deadline), folder)[kind]
    call()
    assert torch.ones(1).item() == 1
    lost = lose_the_last(comm, how)
    start = time.monotonic()
    with pytest.raises(ss.CommunicationError):  # noqa: PT012
        call()
        assert torch.ones(1).item() == 1  # A call that only queues its work fails in the next.
        call()
    assert time.monotonic() - start < deadline + 5
    assert torch.ones(1).item() == 1  # The stream is free.
    if how == signal.SIGSTOP and comm.rank == 0:
        os.kill(lost, signal.SIGKILL)


HOW = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
KINDS = "all_reduce", "reduce_scatter", "all_gather", "broadcast", "gather", "constructor"
KINDS += "zero step", "muon step", "accumulate", "save", "load", "embedding", "lookup"


@HOW
@pytest.mark.parametrize("kind", KINDS)
def test_each_call_raises_within_the_deadline(on_ranks, tmp_path, kind, how):
    on_ranks(2, meets_a_lost_rank, kind, how, tmp_path, exits=1)


@pytest.mark.slow_on_gpu
def test_every_other_rank_raises(on_ranks, tmp_path):
    on_ranks(3, meets_a_lost_rank, "zero step", signal.SIGKILL, tmp_path, exits=1)


def steps_against_accumulate(comm):
    opt = plain_adamw({"w": torch.ones(64)}, comm=with_deadline(comm, 6), zero=True)
    if comm.rank == 0:
        with pytest.raises(ss.CommunicationError, match="another call, such as accumulate for"):
            _ = opt.step({"w": torch.ones(64)}).skipped
    else:
        opt.accumulate({"w": torch.ones(64)})
    dist.all_reduce(torch.zeros(1, device="cpu"))


@pytest.mark.gpu
@pytest.mark.slow_on_gpu
def test_accumulate_against_step_ends_at_the_deadline_with_a_hint():
    run_on_ranks("cuda", 2, steps_against_accumulate, exits=0)


def press_ctrl_c():
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()


def interrupts_a_stall(comm, wait, folder):
    calls = calls_of(with_deadline(comm, 600), folder)
    if wait != "first use":
        calls["all_reduce"]()
    assert torch.ones(1).item() == 1
    lost = lose_the_last(comm, signal.SIGSTOP)
    press_ctrl_c()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        try:
            calls[wait if wait in calls else "all_reduce"]()
            torch.cuda.synchronize()
        finally:
            time.sleep(0.01)  # Python looks for signals here at the latest.
    with pytest.raises(ss.CommunicationError, match="interrupted"):
        calls["broadcast"]()
    os.kill(lost, signal.SIGKILL)


@pytest.mark.gpu
@pytest.mark.parametrize("wait", ["zero step", "save", "in torch", "first use"])
@pytest.mark.slow_on_gpu
def test_ctrl_c_ends_a_wait_for_a_stalled_rank(tmp_path, wait):
    run_on_ranks("cuda", 2, interrupts_a_stall, wait, tmp_path, exits=1)


def interrupts_a_slow_step(comm, folder):
    opt, gradients = plain_adamw({"w": torch.ones(64)}, comm=comm, zero=True), {"w": torch.ones(64)}
    assert not opt.step(gradients).skipped
    for _ in range(50):  # Longer than a stalled rank would be given.
        torch.cuda._sleep(200_000_000)
    report = opt.step(gradients)
    press_ctrl_c()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        _ = report.skipped
        time.sleep(5)
    opt.save(folder)
    assert not opt.step(gradients).skipped


@pytest.mark.gpu
@pytest.mark.slow_on_gpu
def test_after_ctrl_c_healthy_ranks_can_still_save(tmp_path):
    run_on_ranks("cuda", 1, interrupts_a_slow_step, tmp_path, exits=0)
