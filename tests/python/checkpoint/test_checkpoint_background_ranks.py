"""Background saves on several ranks, while training goes on and makes collectives."""

import concurrent.futures
import contextlib
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import inside
import shardstep as ss
from networks import make, network, train, whole, wrapped
from runs import PLACEMENTS, Run, everything, failing_writes, held_writes, joined, listing
from support import bits

CPU_ONLY = pytest.mark.parametrize("device", ["cpu"], indirect=True)


def trains_meanwhile(comm, placement, path):
    run = Run(comm, placement, max_grad_norm=0.5).play("sxaa")
    expected = run.holdings()
    for _ in range(2):
        with held_writes():
            saving = run.opt.save(path, {"rank": ss.PerRank(comm.rank)}, wait=False)
            run.play("sxs", 5)
            calls = comm.stats()["calls"]
        saving.result()
        assert comm.stats()["calls"] == calls
        assert not [name for name in listing(path) if not name.endswith(("json", "safetensors"))]
        assert run.opt.load(path) == {"rank": [0, 1, 2]}
        assert run.holdings()[::2] == expected[::2]
    return expected


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_it_holds_the_moment_of_the_call_and_leaves_the_communicator_alone(
    on_ranks, tmp_path, placement
):
    expected, alone = joined(on_ranks(3, trains_meanwhile, placement, tmp_path)), Run(seed=1)
    alone.opt.load(tmp_path)
    assert everything(alone) == expected


def under_torch(comm, how, path):
    model = wrapped(network(), how, comm.world_size)
    opt, batch = make(model, "muon", zero=how == "zero"), torch.randn(4, 64)
    weights = []
    for step in range(3):
        train(model, opt, batch)
        weights.append([bits(whole(each)) for each in model.parameters()])
        # One rank is slow, so its writers meet the others' next collectives.
        with held_writes(0.1 * (comm.rank == 1)):
            opt.save(path / str(step), step, wait=False)
    for step in range(3):
        assert opt.load(path / str(step)) == step
        assert [bits(whole(each)) for each in model.parameters()] == weights[step]
        assert opt.state[next(model.parameters())].get("step", step + 1) == step + 1


@pytest.mark.parametrize("how", ["ddp", "zero", "fsdp", "hsdp"])
def test_saves_in_a_row_keep_their_order_under_every_wrapper(on_ranks, tmp_path, how):
    on_ranks(4, under_torch, how, tmp_path)


def fails(comm, path):
    run = Run(comm, "zero").play("s")
    run.opt.save(path, "old")
    before = listing(path)

    def failed(culprit, *calls):
        with failing_writes(*calls) if comm.rank == culprit else contextlib.nullcontext():
            saving = run.opt.save(path, "new", wait=False)
            run.play("ss")
            concurrent.futures.wait([saving])
        return saving

    for culprit, call in (0, "pwrite"), (2, "pwrite"), (1, "fsync"), (0, "replace"), (1, "rename"):
        # A rank that cannot even say so is as one that is lost.
        with mock.patch.object(comm, "_timeout", 1 if call == "rename" else 60):
            error = failed(culprit, call).exception()
        assert isinstance(error, ss.CheckpointError)
        assert "No space left" in str(error) or (call, comm.rank != 1) == ("rename", True)
        assert f"rank {culprit}" in str(error) or comm.rank == culprit or call == "rename"
        dist.barrier()
        assert listing(path) == before

    for call in run.opt.save, run.opt.load:
        failed(1, "pwrite")
        with pytest.raises(ss.CheckpointError, match=r"background save .* failed: .*No space"):
            call(path)
    saving = failed(1, "pwrite")
    assert comm.rank != 2 or saving.exception()
    assert run.opt.load(path) == "old"

    run.weights["codes"][2, 1] += comm.rank
    with pytest.raises(ss.CheckpointError, match=r'whole weight "codes" is .* on rank 1'):
        run.opt.save(path, wait=False)
    with pytest.raises(ss.CheckpointError, match="wait is False on rank 1"):
        run.opt.save(path, wait=comm.rank != 1)
    run.opt.load(path)
    run.weights["one"].fill_(torch.inf)
    with pytest.warns(RuntimeWarning, match='weight of "one" is not finite'):
        run.opt.save(path / "other", wait=False).result()


@pytest.mark.slow_on_gpu
def test_a_failure_on_one_rank_is_raised_on_all(on_ranks, tmp_path):
    on_ranks(3, fails, tmp_path)


def loses(comm, path, victim, call):
    run = Run(comm, "zero").play("ss")
    comm._timeout, real = 1, getattr(os, call)

    def fatal(*arguments):
        if call == "replace":
            real(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(os, call, fatal if comm.rank == victim else real), held_writes() as go:
        saving = run.opt.save(path, "new", wait=False)
        run.play("ss")
        dist.barrier()
        go.set()
        error = saving.exception()
    return error and str(error)


@CPU_ONLY
@pytest.mark.parametrize(("victim", "call"), [(1, "fsync"), (0, "fsync"), (0, "replace")])
def test_a_rank_that_is_killed_leaves_a_whole_checkpoint(on_ranks, tmp_path, victim, call):
    run = Run()
    run.opt.save(tmp_path, "old")
    told = on_ranks(3, loses, tmp_path, victim, call, exits=1)
    committed = call == "replace"
    for error in told[:victim] + told[victim + 1 :]:
        assert error is None if committed else f"rank {victim} has not finished" in error
    assert run.opt.load(tmp_path) == ("new" if committed else "old")
    run.opt.save(tmp_path)
    assert len(listing(tmp_path)) == 2


def without_room(comm, path):
    run = Run(comm, "zero").play("s")
    unpinned = inside.core.HostBuffer.unpinned
    refusing = mock.Mock(unpinned=lambda size: unpinned(size and 1 << 62))
    for patch in (
        mock.patch.object(inside.core, "free_host_bytes", return_value=100),
        mock.patch.object(
            inside.host_copy, "_core", mock.Mock(wraps=inside.core, HostBuffer=refusing)
        ),
    ):
        with (
            patch if comm.rank == 1 else contextlib.nullcontext(),
            pytest.warns(RuntimeWarning, match="no room for a snapshot .* training waits"),
        ):
            saving = run.opt.save(path, "new", wait=False)
        assert (saving.done(), saving.result(), run.opt.load(path)) == (True, None, "new")


@pytest.mark.slow_on_gpu
def test_without_room_on_one_host_all_ranks_save_in_the_blocking_way(on_ranks, tmp_path):
    on_ranks(3, without_room, tmp_path)


def counts_its_listings(comm, folder):
    opt = Run(comm, "zero").opt
    with (
        held_writes(0.3 if comm.rank == 0 else 0),
        mock.patch("os.listdir", wraps=os.listdir) as listed,
    ):
        opt.save(folder, wait=False).result()
    return listed.call_count


def test_only_rank_0_lists_the_directory_while_the_ranks_wait(on_ranks, tmp_path):
    leader, *others = on_ranks(3, counts_its_listings, tmp_path)
    assert (leader > 0, others) == (True, [0, 0])
