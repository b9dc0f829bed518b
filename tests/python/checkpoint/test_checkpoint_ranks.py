"""Checkpoints between world sizes and placements."""

import math
import os
import random
from unittest import mock

import pytest
import torch

import shardstep as ss
from inside import Reader, blocks
from runs import MIXED, PLACEMENTS, Run, everything, joined, listing
from support import DTYPES, assert_close, plain_adamw, state


def begin(comm, placement, specs, moves, path):
    run = Run(comm, placement, specs, max_grad_norm=0.5, loss_scale=2.0).play(moves)
    with mock.patch.multiple(blocks, BLOCK=64, RUN=256):
        run.opt.save(path, {"rank": comm.rank})
    return run.holdings()


def pass_on(comm, placement, specs, path):
    run = Run(comm, placement, specs, seed=1, loss_scale=2.0)
    assert run.opt.load(path) == {"rank": 0}
    run.opt.save(path, {"rank": comm.rank})
    return run.holdings()


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.slow_on_gpu
def test_every_bit_survives_worlds_2_3_1_4(on_ranks, tmp_path, placement):
    saved = joined(on_ranks(2, begin, placement, MIXED, "sxsaa", tmp_path))
    assert any(saved[0]["matrix", "momentum_buffer"][-4:])
    for world in 3, 1, 4:
        assert joined(on_ranks(world, pass_on, placement, MIXED, tmp_path)) == saved


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_survive_random_worlds_and_placements(on_ranks, tmp_path, seed):
    pick, specs = random.Random(seed), []
    for index in range(pick.randint(1, 7)):
        rule = pick.choice(["adamw", "amsgrad", "muon", None])
        axes = pick.randint(2, 3) if rule == "muon" else pick.randint(0, 3)
        shape = tuple(pick.choice([0, 1, 1, 2, 3, 5, 8, 21]) for _ in range(axes))
        specs.append((f"p{index}", shape, pick.choice(DTYPES + [torch.int64] * (not rule)), rule))
    moves = "".join(pick.choices("ssaax", k=pick.randint(0, 4)))
    saved = joined(
        on_ranks(pick.randint(1, 4), begin, pick.choice(PLACEMENTS), specs, moves, tmp_path)
    )
    for _ in range(3):
        world, placement = pick.randint(1, 4), pick.choice(PLACEMENTS)
        assert joined(on_ranks(world, pass_on, placement, specs, tmp_path)) == saved
    alone = Run(specs=specs, seed=1, loss_scale=2.0)
    alone.opt.load(tmp_path)
    assert everything(alone) == saved


def resumes(comm, placement, path):
    for before in "", "sxs", "saa":
        run = Run(comm, placement, max_grad_norm=0.5).play(before)
        run.opt.save(path)
        resumed = Run(comm, placement, seed=1)
        # Under ZeRO, the load then has to deal the state out anew.
        resumed.opt.groups[1].rule.amsgrad = False
        resumed.play("sa").opt.load(path)
        assert resumed.play("ass", 5).holdings() == run.play("ass", 5).holdings()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_resumed_run_equals_the_uninterrupted_one(on_ranks, tmp_path, placement):
    on_ranks(3, resumes, placement, tmp_path)


def two_accumulate(comm, path):
    opt = plain_adamw({"w": torch.ones(5)}, comm=comm, zero=True)
    opt.accumulate({"w": torch.full((5,), 1.0 + comm.rank)})
    opt.save(path)


def three_go_on(comm, path):
    opt = plain_adamw({"w": torch.ones(5)}, comm=comm, zero=True)
    opt.load(path)
    assert opt.window == ss.Window(count=2, micro_batches=1)
    opt.accumulate({"w": torch.full((5,), 4.0 * 2**comm.rank)})
    assert opt.window == ss.Window(count=5, micro_batches=2)
    assert opt.step().grad_norm == pytest.approx(6.2 * math.sqrt(5))
    assert_close(state(opt, "w")["exp_avg"], 0.62)


def test_a_window_goes_on_with_more_ranks(on_ranks, tmp_path):
    on_ranks(2, two_accumulate, tmp_path)
    on_ranks(3, three_go_on, tmp_path)


def counts_reads(comm, path):
    run = Run(comm, "flat", [("w", (1 << 22,), torch.float32, "adamw")])
    read, sizes = Reader.read_bytes, []

    def counting(self, index, at, into):
        sizes.append(len(into))
        read(self, index, at, into)

    with mock.patch.object(Reader, "read_bytes", counting):
        run.opt.load(path)
    return sum(sizes)


def test_a_rank_reads_only_what_it_needs(on_ranks, tmp_path):
    Run(specs=[("w", (1 << 22,), torch.float32, "adamw")]).opt.save(tmp_path)
    # Three arrays of 4 MiB and a block more, once to check and once to copy, and the header.
    assert max(on_ranks(4, counts_reads, tmp_path)) <= (2 * 3 * 5 + 1) << 20


def differs(comm, path):
    odd = comm.rank == 1
    run = Run(comm).play("s")
    run.opt.save(path / "good", "old")
    before = listing(path / "good")

    def refused(message, call, *arguments):
        with pytest.raises(ss.Error, match=message):
            call(*arguments)
        assert listing(path / "good") == before

    refused("is a object", run.opt.save, path / "good", None if odd else object())
    refused("path is a NoneType", run.opt.save, None if odd else path / "good")
    refused("all ranks share", run.opt.save, path / ("other" if odd else "good"))
    refused("the call is", run.opt.load if odd else run.opt.save, path / "good")
    refused("manifest.json. is missing", run.opt.load, path / ("absent" if odd else "good"))
    run.opt.groups[0].rule.lr += odd
    refused('option "lr" is .* on rank 1', run.opt.save, path / "good")
    run.opt.load(path / "good")
    run.weights["codes"][2, 1] += odd
    refused('whole weight "codes" is .* on rank 1', run.opt.save, path / "good")
    run.opt.load(path / "good")
    run.opt.accumulate({"one": torch.full((1,), 1.0 + odd)})
    refused('pending sums of "one" is .* on rank 1', run.opt.save, path / "good")
    run.opt.load(path / "good")
    with mock.patch.object(os, "fsync", side_effect=OSError(5, "it broke") if odd else None):
        refused("cannot write .*safetensors.: it broke", run.opt.save, path / "good")
    with mock.patch.object(os, "replace", side_effect=OSError(5, "it broke")):
        refused("cannot write .*manifest.json.: it broke", run.opt.save, path / "good")
    overlapping = ss.Optimizer([ss.Group({"w": ss.Shard(torch.ones(2), (3,), 0, 2)})], comm=comm)
    refused('"w" do not tile', overlapping.save, path / "good")
    run.opt.save(path / "second")
    refused("id of the checkpoint", run.opt.load, path / ("second" if odd else "good"))
    assert run.opt.load(path / "good") == "old"


def test_one_rank_failing_fails_all_and_leaves_the_old_checkpoint(on_ranks, tmp_path):
    on_ranks(2, differs, tmp_path)


def refuses_damage(comm, path, message):
    run = Run(comm, "flat", seed=1).play("sa")
    before = run.holdings()
    with pytest.raises(ss.CheckpointError, match=message):
        run.opt.load(path)
    assert run.holdings() == before


def test_damage_that_one_rank_meets_leaves_every_rank_untouched(on_ranks, tmp_path):
    on_ranks(2, begin, "flat", MIXED, "s", tmp_path)
    (second,) = tmp_path.glob("*-1-0.safetensors")
    second.write_bytes(second.read_bytes()[:-1] + bytes([second.read_bytes()[-1] ^ 1]))
    on_ranks(2, refuses_damage, tmp_path, f"{second.name}. has been altered")


def dies(comm, path):
    run = Run(comm, "zero").play("ss")
    with (
        mock.patch.object(os, "fsync", side_effect=lambda _: comm.rank and os._exit(1)),
        pytest.raises(ss.CommunicationError),
    ):
        run.opt.save(path)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_rank_that_dies_leaves_the_old_checkpoint(on_ranks, tmp_path):
    run, resumed = Run().play("s"), Run(seed=1)
    run.opt.save(tmp_path)
    on_ranks(2, dies, tmp_path, exits=1)
    resumed.opt.load(tmp_path)
    assert everything(resumed) == everything(run)
