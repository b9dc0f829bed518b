"""Flat shards and ZeRO give the result of one rank."""

import contextlib
import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardstep as ss
from inside import core, core_of
from ranks import run_on_ranks
from runs import Run
from support import DTYPES, assert_close, bits, master, plain_adamw, relative_error, state

WORLDS = pytest.mark.parametrize("world", [1, 2, 3, 4])


def local_of(shard):
    return torch.from_dlpack(shard.local)


@given(shape=st.lists(st.integers(0, 7), max_size=3), old=st.integers(1, 9), new=st.integers(1, 9))
def test_repartition_equals_partition(device, shape, old, new):
    full = torch.randint(1, 99, shape[::-1], dtype=torch.int16).permute(
        tuple(range(len(shape)))[::-1]
    )
    layout, other = ss.FlatLayout(shape, old), ss.FlatLayout(shape, new)
    shards = [layout.partition(full, rank) for rank in range(old)]
    joined = torch.cat([local_of(shard) for shard in shards]).tolist()
    assert joined == full.flatten().tolist() + [0] * (layout.slots * old - full.numel())
    assert layout.slots == math.ceil(full.numel() / old)
    for rank in range(new):
        moved = layout.repartition(shards, rank, new)
        assert (moved.start, moved.stop) == other.range(rank)
        assert local_of(moved).tolist() == local_of(other.partition(full, rank)).tolist()


def test_repartition_never_builds_the_whole_tensor(device):
    # A terabyte, of which every shard is the same 16 MiB.
    local, layout = torch.arange(1 << 22, dtype=torch.float32), ss.FlatLayout((1 << 38,), 1 << 16)
    moved = layout.repartition([local] * layout.world_size, 40_000, 50_000)
    assert torch.equal(local_of(moved), torch.arange(moved.start, moved.stop) % (1 << 22))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layout: layout.range(2), "rank is 2"),
        (lambda layout: layout.partition(torch.ones(6), 0), r"expected \(2, 3\)"),
        (lambda layout: layout.repartition([torch.ones(3)], 0, 1), "got 1 shards"),
        (
            lambda layout: layout.repartition(
                [layout.partition(torch.ones(2, 3), r) for r in (1, 0)], 0, 1
            ),
            "shard 0 has",
        ),
        (
            lambda layout: plain_adamw({"w": layout.partition(torch.ones(2, 3), 0)}),
            "expected a comm",
        ),
        (lambda layout: plain_adamw({"w": ss.Shard(torch.ones(5), (6,), 0, 6)}), "at least 6"),
        (
            lambda layout: plain_adamw({"w": ss.Shard(torch.ones(3, 2).T, (6,), 0, 6)}),
            "contiguous",
        ),
        (lambda layout: plain_adamw({"w": ss.Shard(torch.ones(7), (6,), 0, 7)}), "within its 6"),
    ],
)
def test_bad_shards(call, message):
    with pytest.raises(ValueError, match=message):
        call(ss.FlatLayout((2, 3), 2))


def one_decision(comm):
    rank, last = comm.rank, comm.rank == comm.world_size - 1
    shard = ss.FlatLayout((2,), comm.world_size).partition(torch.ones(2), rank)
    whole = torch.ones(1)
    opt = plain_adamw({"w": shard, "whole": whole}, max_grad_norm=1, nonfinite="error", comm=comm)
    gradient = torch.tensor([[3.0, 4.0, math.nan, math.nan][rank]])
    assert opt.step({"w": gradient}).grad_norm == 5
    assert_close(state(opt, "w")["exp_avg"], [0.06, 0.08, 0, 0][rank])
    assert opt.step({"w": gradient, "whole": torch.tensor([12.0])}).grad_norms == {
        "w": 5,
        "whole": 12,
    }

    before = bits(local_of(shard)), bits(whole)
    with pytest.raises(ss.NonFiniteError, match='"w"'):
        opt.step({"w": gradient * (math.inf if rank == 1 else 1)})
    with pytest.raises(ss.NonFiniteError, match='"whole"'):
        opt.step({"w": gradient, "whole": whole * (math.inf if last else 1)})
    assert opt.step({"w": gradient}, skip=last).reason == "requested"
    assert opt.step({}).reason == "empty"
    opt.max_grad_norm = None
    with pytest.raises(ss.NonFiniteError, match="overflow"):
        opt.step({"w": gradient * (1e19 if rank == 1 else 1)})
    assert (bits(local_of(shard)), bits(whole), opt.skipped_steps) == (*before, 5)

    assert opt.step({"w": gradient if rank == 1 else None}).grad_norm == 4
    assert state(opt, "w")["step"] == 3

    before = bits(local_of(shard)), bits(whole)
    opt.nonfinite = "skip"
    opt.accumulate({"w": gradient}, count=rank)
    with pytest.warns(RuntimeWarning, match="the ranks differ"):
        assert (opt.step().reason, opt.skipped_steps) == ("mismatch", 6)
    assert opt.step({"w": gradient, "whole": torch.ones(1) if last else None}).reason == "mismatch"
    assert (bits(local_of(shard)), bits(whole)) == before


@pytest.mark.parametrize("world", [2, 3, 4])
def test_all_ranks_make_one_decision(on_ranks, world):
    on_ranks(world, one_decision)


CASES = [
    *[
        (shape, ss.Muon(lr=0.1))
        for shape in [(5, 7), (1, 3), (130, 300), (300, 130), (64, 64), (64, 64), (256, 512)]
    ],
    ((5, 72, 80), ss.Muon(lr=0.1, matrices="batch")),
    ((70, 8, 3, 3), ss.Muon(lr=0.1, matrices="flatten")),
    ((72, 260), ss.Muon(lr=0.1, split=[128, 66, 66], transposed=True)),
    *[(shape, ss.AdamW(lr=0.1)) for shape in [(), (0, 3), (7,), (150, 333), (3, 5)]],
    ((9000,), ss.AdamW(lr=0.1, amsgrad=True)),
]


def build(weights, **options):
    groups = [
        ss.Group({name: weight}, rule)
        for (name, weight), (_, rule) in zip(weights.items(), CASES, strict=True)
    ]
    return ss.Optimizer(groups, max_grad_norm=1, loss_scale=2, **options)


def randoms(scale, seed):
    choose = random.Random(seed).choice
    return {
        str(i): (scale * torch.randn(shape)).to(choose(DTYPES))
        for i, (shape, _) in enumerate(CASES)
    }


def assert_same_update(name, actual, expected, start):
    if expected.numel() == 0:
        return
    shape, rule = CASES[int(name)]
    rounding = torch.finfo(actual.dtype).eps
    if isinstance(rule, ss.AdamW):
        assert_close(actual, expected, rtol=rounding / 2 + 1e-5, atol=1e-6)
    else:
        allowed = (0.03 if min(shape[-2:]) < 64 else 0.005) + rounding / 2
        assert relative_error(actual.double() - start, expected.double() - start) <= allowed, name


def flat_against_whole(comm, seed):
    choose, whole = random.Random(seed), randoms(0.001, seed)
    start = {name: weight.double() for name, weight in whole.items()}
    bounds = {}
    for (
        name,
        weight,
    ) in whole.items():  # Even layouts, then cuts anywhere, with whole matrices on rank 0.
        layout = ss.FlatLayout(weight.shape, comm.world_size)
        cuts = [
            layout.range(r)[1]
            if seed == 0
            else choose.choice([choose.randint(0, weight.numel()), weight.numel()])
            for r in range(comm.world_size - 1)
        ]
        bounds[name] = [0, *sorted(cuts), weight.numel()][comm.rank :][:2]

    def own(tensors, padding):
        return {
            name: torch.cat([x.flatten()[slice(*bounds[name])], x.new_full((3,), padding)])
            for name, x in tensors.items()
        }

    locals_ = own(whole, 0)
    one = build(whole)
    sharded = build(
        {name: ss.Shard(x, whole[name].shape, *bounds[name]) for name, x in locals_.items()},
        comm=comm,
    )
    calls = []
    for step in range(3):
        gradients = {name: g for name, g in randoms(1, step).items() if step != 1 or int(name) % 3}
        before = comm.stats()["calls"]
        assert sharded.step(own(gradients, math.nan)).grad_norms == pytest.approx(
            one.step(gradients).grad_norms, rel=1e-6
        )
        calls.append(comm.stats()["calls"] - before)
    assert len(set(calls)) == 1
    assert calls[0] <= 5
    for name, weight in whole.items():
        joined = torch.zeros(weight.numel())
        joined[slice(*bounds[name])] = master(locals_[name], state(sharded, name))[:-3]
        comm.all_reduce(joined)
        assert_same_update(
            name, joined.view(weight.shape), master(weight, state(one, name)), start[name]
        )
        assert not any(
            x[-3:].any() for x in [locals_[name], *state(sharded, name).values()] if x.ndim
        )


@WORLDS
@pytest.mark.parametrize("seed", range(3))
def test_shards_cut_anywhere_give_the_one_rank_result(on_ranks, world, seed):
    on_ranks(world, flat_against_whole, seed)


def gathers(comm):
    full, layout = torch.randn(5, 7), ss.FlatLayout((5, 7), comm.world_size)
    assert torch.equal(
        torch.from_dlpack(layout.gather(layout.partition(full, comm.rank).local, comm)), full
    )


def test_gather_gives_the_logical_tensor(on_ranks):
    on_ranks(3, gathers)


def summable(seed):
    """Gradients that sum exactly in any order: AdamW magnifies the rounding of a sum near 0."""
    return {name: (gradient * 16).round() / 16 for name, gradient in randoms(1, seed).items()}


def zero_against_whole(comm, windows):
    whole = randoms(0.001, 0)
    start = {name: weight.double() for name, weight in whole.items()}
    # Only rank 0's weights count, and strides are each rank's own.
    weights = {name: x + comm.rank for name, x in whole.items()}
    weights = {
        name: x.mT.contiguous().mT if x.ndim > 1 and comm.rank % 2 else x
        for name, x in weights.items()
    }
    one, zero = build(whole), build(weights, comm=comm.bounded(1 << 16), zero=True)
    for step in range(3):
        batches = [
            [summable(step) for _ in range(comm.world_size)] for _ in range(2 if windows else 1)
        ]
        total = (
            sum(range(comm.world_size)) * 2 + 2 * comm.world_size if windows else comm.world_size
        )
        mean = {
            name: sum(each[name].double() for batch in batches for each in batch).div(total).float()
            for name in whole
        }
        for batch in batches if windows else ():
            zero.accumulate(batch[comm.rank], count=comm.rank + 1)
        assert zero.window == (ss.Window(total, 2) if windows else None)
        report = zero.step(None if windows else batches[0][comm.rank])
        assert report.grad_norm == pytest.approx(one.step(mean).grad_norm, rel=1e-6)
    for name, weight in weights.items():
        assert_same_update(name, weight, master(whole[name], state(one, name)), start[name])
    sizes = [next(x for x in state(zero, name).values() if x.ndim).numel() for name in whole]
    return [bits(weight) for weight in weights.values()], sum(sizes)


@WORLDS
@pytest.mark.parametrize("windows", [False, True])
def test_zero_gives_the_one_rank_result_and_the_same_bits_on_all(on_ranks, world, windows):
    weights, sizes = zip(*on_ranks(world, zero_against_whole, windows), strict=True)
    assert all(each == weights[0] for each in weights)
    assert sum(sizes) == sum(math.prod(shape) for shape, _ in CASES)
    assert max(sizes) <= 1.05 * sum(sizes) / world


def missing_gradients(comm):
    weights = {name: torch.ones(2) for name in "abc"}
    opt = ss.Optimizer([ss.Group(weights, ss.AdamW(lr=0.1, weight_decay=1))], comm=comm, zero=True)
    report = opt.step({"b": torch.full((2,), 4.0)} if comm.rank else {"a": torch.full((2,), 2.0)})
    assert report.grad_norms == pytest.approx({"a": 2**0.5, "b": 2 * 2**0.5, "c": 0})
    assert_close(torch.cat(list(weights.values())), [0.8] * 4 + [1] * 2)
    assert [state(opt, name)["step"] for name in "abc"] == [1, 1, 0]

    opt.accumulate(
        {"a": torch.full((2,), 6.0)} if comm.rank else {}, count=torch.tensor(3 * comm.rank)
    )
    assert opt.step().grad_norms == pytest.approx({"a": 2 * 2**0.5, "b": 0, "c": 0})
    assert [state(opt, name)["step"] for name in "abc"] == [2, 1, 0]


def test_under_zero_a_gradient_missing_on_some_ranks_is_zero_there(on_ranks):
    on_ranks(2, missing_gradients)


def starts_apart(comm):
    weight, codes = torch.full((3,), 5.0 + comm.rank), torch.full((3,), 7 + comm.rank)
    groups = [ss.Group({"w": weight}, ss.AdamW()), ss.Group({"codes": codes})]
    ss.Optimizer(groups, comm=comm, zero=True)
    return weight.tolist(), codes.tolist()


def test_zero_starts_from_rank_0s_weights_frozen_ones_too(on_ranks):
    assert on_ranks(2, starts_apart) == [([5] * 3, [7] * 3)] * 2


def narrow_gradients(comm):
    # Their own dtypes would round the first sum, and overflow in the second.
    gradients = {
        "a": torch.full((6,), [256, 1][comm.rank], dtype=torch.bfloat16),
        "b": torch.full((6,), 60000, dtype=torch.float16),
    }
    weights = {name: torch.ones_like(each) for name, each in gradients.items()}
    opt, before = plain_adamw(weights, comm=comm, zero=True), list(map(bits, gradients.values()))
    expected = pytest.approx({"a": 128.5 * 6**0.5, "b": 60000 * 6**0.5}, rel=1e-6)
    assert opt.step(gradients).grad_norms == expected
    opt.accumulate(gradients)
    pending = sum(math.prod(core_of(opt).pending(name).shape) for name in weights)
    assert opt.step().grad_norms == expected
    assert list(map(bits, gradients.values())) == before
    return pending


def test_zero_sums_in_float32_and_shards_its_pending_sums(on_ranks):
    assert on_ranks(2, narrow_gradients) == [6, 6]


def several_buckets(comm):
    sizes = {"a": 20_000_003, "b": 15_000_001}
    weights = {"a": torch.zeros(sizes["a"]), "b": torch.zeros(sizes["b"])}
    opt = ss.Optimizer(
        [ss.Group(weights, ss.AdamW(lr=1, betas=(0, 0), eps=1))], comm=comm, zero=True
    )
    gradients, before = {name: torch.rand(size) for name, size in sizes.items()}, comm.stats()
    for _ in range(2):
        opt.accumulate(gradients)
    opt.step()
    for name, gradient in gradients.items():
        assert (weights[name] + gradient / (gradient + 1)).abs().max() < 1e-6
    assert comm.stats()["calls"] - before["calls"] == 2 * (2 + 1) + 2 + 2


def test_zero_reduces_in_buckets(on_ranks):
    on_ranks(2, several_buckets)


def counted(comm, zero):
    shapes = [(64, 200), (130, 130), (9, 9)] * 3
    whole = {str(i): torch.randn(shape) for i, shape in enumerate(shapes)}
    weights = {
        n: x if zero else ss.FlatLayout(x.shape, comm.world_size).partition(x, comm.rank)
        for n, x in whole.items()
    }
    opt = ss.Optimizer([ss.Group(weights, ss.Muon())], comm=comm, zero=zero)
    before = comm.stats()
    opt.step({name: torch.ones_like(x if zero else local_of(x)) for name, x in weights.items()})
    plan = core.forecast([(shape, "float32", "muon") for shape in shapes], comm.world_size, zero)
    assert comm.stats()["calls"] - before["calls"] == plan["calls"]
    assert comm.stats()["bytes_sent"] - before["bytes_sent"] == plan["bytes_sent"][comm.rank]


@pytest.mark.parametrize("zero", [False, True])
def test_the_benchmarks_forecast_is_what_a_step_sends(on_ranks, zero):
    on_ranks(3, counted, zero)


def whatever_the_gradients(comm, placement):
    run, traffic = Run(comm, placement), []
    good = run.gradients(0)
    bad = {name: torch.from_dlpack(each) * math.nan for name, each in good.items()}
    run.opt.nonfinite = "error"
    for gradients, skip in (good, False), ({}, False), (good, comm.rank == 1), (bad, False):
        before = comm.stats()
        with pytest.raises(ss.NonFiniteError) if gradients is bad else contextlib.nullcontext():
            run.opt.step(gradients, skip)
        traffic.append(tuple(comm.stats()[key] - before[key] for key in ("calls", "bytes_sent")))
    assert (len(set(traffic)), run.opt.skipped_steps) == (1, 3)


@pytest.mark.parametrize("placement", ["flat", "zero"])
def test_a_step_makes_the_same_collectives_whatever_its_gradients(on_ranks, placement):
    on_ranks(2, whatever_the_gradients, placement)


def sent_for_muon(comm, cuts):
    """Bytes that this rank sends beyond AdamW's, with each matrix cut at its element of `cuts`."""
    sent = []
    for rule in ss.AdamW(), ss.Muon():
        bounds = {str(i): (0, cut, 64 * 64)[comm.rank :][:2] for i, cut in enumerate(cuts)}
        shards = {n: ss.Shard(torch.ones(b - a), (64, 64), a, b) for n, (a, b) in bounds.items()}
        opt = ss.Optimizer([ss.Group(shards, rule)], comm=comm)
        before = comm.stats()["bytes_sent"]
        opt.step({name: torch.randn_like(shard.local) for name, shard in shards.items()})
        sent.append(comm.stats()["bytes_sent"] - before)
    return sent[1] - sent[0]


@pytest.mark.parametrize(
    ("cuts", "elements"),
    [([4096, 0], 0), ([3072], 1024), ([4096, 4096], 4096)],
    ids=["one on each rank", "a quarter elsewhere", "both on one rank"],
)
def test_only_what_a_matrixs_owner_lacks_travels(on_ranks, cuts, elements):
    # One rank sends them there and the other back, in 16 bits and with a few sums.
    for sent in on_ranks(2, sent_for_muon, cuts):
        assert 2 * elements <= sent <= 2 * elements + 256


def several_rounds(comm):
    layout = ss.FlatLayout((4096, 8192), comm.world_size)
    whole = {str(i): torch.zeros(layout.shape) for i in range(18)}
    shards = {name: layout.partition(weight, comm.rank) for name, weight in whole.items()}
    gradients = {name: torch.randn(layout.shape) for name in whole}
    ss.Optimizer([ss.Group(whole, ss.Muon(lr=1))]).step(gradients)
    opt, before = ss.Optimizer([ss.Group(shards, ss.Muon(lr=1))], comm=comm), comm.stats()["calls"]
    opt.step(
        {name: layout.partition(gradient, comm.rank).local for name, gradient in gradients.items()}
    )
    for name, shard in shards.items():
        assert (
            relative_error(local_of(shard), whole[name].flatten()[shard.start : shard.stop])
            <= 0.005
        )
    assert comm.stats()["calls"] - before == 3 + 2 * 2


@pytest.mark.gpu
def test_a_large_exchange_goes_in_rounds():
    run_on_ranks("cuda", 2, several_rounds)
