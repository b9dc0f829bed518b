"""The core on any tiling: boxes, replicas, and ranks that hold different names."""

import functools
import random

import pytest
import torch

import shardstep as ss
from boxes import BoxRun, assembled, random_layout, same
from runs import noise
from support import DTYPES, assert_close, plain_adamw, relative_error, state


def random_specs(seed):
    pick, specs = random.Random(seed), []
    for index in range(pick.randint(3, 7)):
        kind = pick.choice(["adamw", "amsgrad", "matrix", "flatten", "batch", None])
        axes = {"matrix": 2, "flatten": 4, "batch": pick.randint(3, 4)}.get(
            kind, pick.randint(0, 3)
        )
        shape = tuple(pick.choice([2, 3, 5, 8, 12][: 7 - axes]) for _ in range(axes))
        rule = kind and functools.partial(ss.AdamW, lr=0.1, amsgrad=kind == "amsgrad")
        if kind in ("matrix", "flatten", "batch"):
            transposed, matrices = pick.random() < 0.5, None if kind == "matrix" else kind
            sides = (shape[0], torch.Size(shape[1:]).numel()) if kind == "flatten" else shape[-2:]
            first = pick.randint(0, sides[transposed] - 1)
            split = [first, sides[transposed] - first] if first else None
            options = {"transposed": transposed, "matrices": matrices, "split": split}
            if (seed + index) % 2:
                options |= {
                    "normuon_beta": 0.8,
                    "normuon_axis": ["outputs", "longer"][seed // 2 % 2],
                }
            rule = functools.partial(ss.Muon, lr=0.3, **options)
        specs.append((f"p{index}", shape, pick.choice(DTYPES), rule))
    return specs


def trains(comm, specs, layout, moves):
    run = BoxRun(comm, specs, layout, max_grad_norm=2).play(moves)
    return run.holdings(), run.report.grad_norm, run.report.grad_norms


@pytest.mark.parametrize("seed", range(16))
def test_random_tilings_follow_one_process(on_ranks, seed):
    specs, world = random_specs(seed), 2 + seed % 3
    specs = [(name, shape, torch.float32, rule) for name, shape, _, rule in specs]
    ranks = on_ranks(world, trains, specs, random_layout(seed, specs, world), "saas")
    alone, norm, norms = trains(None, specs, None, "saas")
    for _, own_norm, own_norms in ranks:
        assert (own_norm, list(own_norms.items())) == (ranks[0][1], list(ranks[0][2].items()))
        assert (own_norm, own_norms) == (pytest.approx(norm), pytest.approx(norms))
    ours, expected = assembled(specs, [each[0] for each in ranks]), assembled(specs, [alone])
    start = assembled(specs, [BoxRun(None, specs).holdings()])
    for (name, key), values in expected.items():
        if key == "weight" and (name, "momentum_buffer") in expected:
            change = ours[name, key] - start[name, key], values - start[name, key]
            assert relative_error(*change) < 0.01
        elif key == "neuron_variance":
            assert relative_error(ours[name, key], values) < 0.01
        else:
            assert_close(ours[name, key], values, rtol=1e-5, atol=1e-6)


def saves(comm, specs, layout, path):
    run = BoxRun(comm, specs, layout).play("ssa")
    run.opt.save(path)
    return run.holdings()


def passes_on(comm, specs, layout, path):
    run = BoxRun(comm, specs, layout, seed=1)
    run.opt.load(path)
    run.opt.save(path)
    return run.holdings()


@pytest.mark.parametrize("seed", range(8))
def test_any_tiling_loads_into_any_other(on_ranks, shardstep, tmp_path, seed):
    from safetensors.torch import load_file

    specs, path = random_specs(seed), tmp_path / "run"
    saved = assembled(specs, on_ranks(4, saves, specs, random_layout(seed, specs, 4), path))
    for world in 3, 4:
        layout = random_layout(100 * world + seed, specs, world)
        assert same(assembled(specs, on_ranks(world, passes_on, specs, layout, path)), saved)
    assert "is whole" in shardstep("verify", path)
    shardstep("export", path, tmp_path / "weights")
    shardstep("reshard", path, tmp_path / "flat", "--world-size", 3)
    for folder in path, tmp_path / "flat":
        assert same(assembled(specs, [passes_on(None, specs, None, folder)]), saved)
    for name, _, dtype, _ in specs:
        exported = load_file(tmp_path / "weights")[name].double()
        assert_close(exported, saved[name, "weight"], rtol=torch.finfo(dtype).eps, atol=0)


def stages(comm, path):
    own, size = ("a", 3.0) if comm.rank == 0 else ("b", 4.0)
    weights = {own: torch.ones(1), "c": torch.ones(1)}
    opt = plain_adamw(dict(reversed(weights.items())) if comm.rank else weights, comm=comm)
    report = opt.step({own: torch.full((1,), size), "c": torch.full((1,), 12.0)})
    assert (report.grad_norm, report.grad_norms) == (13, {"a": 3, "c": 12, "b": 4})
    opt.save(path)
    with pytest.warns(RuntimeWarning, match='gradient of "b"'):  # noqa: PT031
        report = opt.step({own: torch.full((1,), torch.nan if comm.rank else 1.0)})
        assert (opt.skipped_steps, report.nonfinite_names) == (1, ["b"])
    assert_close(weights[own], 0.9)


def test_stages_share_one_norm_one_skip_and_one_checkpoint(on_ranks, tmp_path):
    on_ranks(2, stages, tmp_path)
    opt = plain_adamw(weights := {name: torch.zeros(1) for name in "abc"})
    opt.load(tmp_path)
    assert_close(torch.cat(list(weights.values())), 0.9)
    assert_close(torch.cat([state(opt, name)["exp_avg"] for name in "abc"]), [0.3, 0.4, 1.2])


def stages_with_options(comm, path):
    def make(lr, amsgrad):
        rule = ss.AdamW(lr=torch.tensor(lr), amsgrad=amsgrad)
        return ss.Optimizer([ss.Group({"ab"[comm.rank]: torch.ones(1)}, rule)], comm=comm)

    opt = make(0.25 * (1 + comm.rank), False)
    opt.groups[0].rule.amsgrad = comm.rank == 1  # A change that one stage alone has.
    opt.save(path, {"own": torch.ones(2)})
    other = make(1.0, False)
    other.load(path)
    rule = other.groups[0].rule
    assert (float(rule.lr), rule.amsgrad) == (0.25 * (1 + comm.rank), comm.rank == 1)


def test_each_stage_gets_its_own_options_back(on_ranks, tmp_path):
    on_ranks(2, stages_with_options, tmp_path)
    with pytest.raises(ss.CheckpointError, match=r'"a" and "b" are in one group here.*"lr"'):
        plain_adamw({"a": torch.ones(1), "b": torch.ones(1)}).load(tmp_path)


def experts_stay(comm):
    held = [3, 1, 0][comm.rank]  # Far from an even load.
    own = noise((held, 8, 12), torch.float32, comm.rank).contiguous()
    shard = ss.Shard.box(own, (4, 8, 12), ([0, 3, 4][comm.rank], 0, 0))
    opt = ss.Optimizer(
        [ss.Group({"w": shard}, ss.Muon(lr=1, weight_decay=0, matrices="batch"))], comm=comm
    )
    before, start = comm.stats()["calls"], own.clone()
    opt.step({"w": start})
    assert comm.stats()["calls"] - before == 2  # The guard's.
    if held:
        assert relative_error(start - own, torch.from_dlpack(ss.orthogonalize(start))) < 0.01


def test_experts_that_a_rank_holds_whole_stay_there(on_ranks):
    on_ranks(3, experts_stay)


def warns_on_schedule(opt, gradients, message):
    with pytest.warns(RuntimeWarning, match=message) as caught:  # noqa: PT031
        for _ in range(10):
            report = opt.step(gradients)
        assert opt.skipped_steps == 0
    assert ["1 step so far" in str(each.message) for each in caught] == [True, False]
    return report


def unlike_replicas(comm, path):
    # Ranks 0 and 2 hold the first column, and ranks 1 and 3 the second.
    own = torch.ones(2, 1)
    shard = ss.Shard.box(own, (2, 2), (0, comm.rank % 2))
    opt = ss.Optimizer([ss.Group({"w": shard}, ss.Muon())], comm=comm)
    assert opt.step({"w": torch.full((2, 1), 1 + 0.004 * comm.rank)}).skipped is False
    gradient = torch.full((2, 1), 1e6 if comm.rank >= 2 else 1.0)
    report = warns_on_schedule(opt, {"w": gradient}, 'gradient of "w" differs.*All-reduce it')
    assert report.grad_norm == pytest.approx(2e6)
    assert own.isfinite().all()
    with pytest.raises(ss.CheckpointError, match=r'checksum of the shard of "w" is .* on rank 2'):
        opt.save(path)


def test_replicas_that_differ_count_by_the_larger_and_are_warned_of(on_ranks, tmp_path):
    on_ranks(4, unlike_replicas, tmp_path)


def options_drift(comm, zero):
    for key, value in ("lr", 0.2), ("weight_decay", 0.5), ("eps", 0.5), ("max_grad_norm", 9):
        opt = plain_adamw({"w": torch.ones(4)}, comm=comm, zero=zero)
        if comm.rank:
            setattr(opt if key == "max_grad_norm" else opt.groups[0].rule, key, value)
        shared = "" if key == "max_grad_norm" else ' that share "w"'
        warns_on_schedule(opt, {"w": torch.ones(4)}, f"{key}.* differs between the ranks{shared}")


@pytest.mark.parametrize("zero", [False, True])
def test_an_option_that_drifts_apart_is_warned_of(on_ranks, zero):
    on_ranks(2, options_drift, zero)


def bad_tilings(comm):
    for boxes, message in [
        ([((0, 0), (4, 2)), ((0, 2), (4, 1))], "only 12 of its 16 elements"),
        ([((0, 0), (4, 3)), ((0, 2), (4, 2))], "they overlap"),
        ([((0, 0), (4, 2)), ((0, 1), (4, 2))], "overlap, and leave a gap"),
        ([((0, 0), (4, 2)), ((0, 0), (2, 4))], "overlap, and leave a gap"),
    ]:
        offset, size = boxes[comm.rank]
        with pytest.raises(ValueError, match=f'shards of "w" do not tile it: .*{message}'):
            plain_adamw({"w": ss.Shard.box(torch.ones(size), (4, 4), offset)}, comm=comm)
    backwards = ss.FlatLayout((4,), 2).partition(torch.ones(4), 1 - comm.rank)
    assert plain_adamw({"w": backwards}, comm=comm).step({"w": torch.ones(2)}).grad_norm == 2


def test_regions_must_tile_in_any_order(on_ranks):
    on_ranks(2, bad_tilings)


@pytest.mark.parametrize("offset", [(3, 0), (0, -1), (0,)])
def test_a_box_must_lie_within_its_tensor(offset):
    with pytest.raises(ValueError, match=r"Shard.box: local is a box .* within \(4, 4\)"):
        ss.Shard.box(torch.ones(2, 2), (4, 4), offset)
