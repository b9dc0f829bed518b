"""Compact state in any layout, and from one format into another."""

import functools
import itertools
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import shardstep as ss
from boxes import BoxRun, assembled, random_layout, same
from runs import FORMAT_1, noise, rewrite
from support import all_bits, assert_close, bits, master, moments, state

SAMPLE = FORMAT_1.with_name("checkpoint_2_compact")
FORMATS = [("float32", 32), ("bfloat16", 24), ("packed", 24), ("packed", 16)]
SPECS = [
    (name, shape, dtype, functools.partial(ss.AdamW, 0.1, moments=kind, master_bits=master_bits))
    for name, shape, dtype, kind, master_bits in [
        ("scalar", (), torch.bfloat16, "packed", 24),
        ("wide", (6, 16, 24), torch.bfloat16, "packed", 24),
        ("odd", (5, 7), torch.float16, "packed", 32),
        ("narrow", (8, 9), torch.bfloat16, "bfloat16", 16),
        ("master", (13,), torch.bfloat16, "float32", 24),
        ("empty", (0, 3), torch.float32, "packed", 32),
    ]
]
MUON = (
    "matrix",
    (8, 12),
    torch.bfloat16,
    functools.partial(ss.Muon, moments="bfloat16", master_bits=24),
)


def played(comm, specs, layout, moves, first, path):
    run = BoxRun(comm, specs, layout)
    if first:
        run.opt.load(path)
    run.play(moves, first).opt.save(path)
    return run.holdings()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow_on_gpu
def test_any_tilings_and_an_open_window_give_the_bits_of_one_process(on_ranks, tmp_path, seed):
    specs = [*SPECS, MUON]
    on_ranks(4, played, specs, random_layout(seed, specs, 4), "ssa", 0, tmp_path)
    ranks = on_ranks(3, played, specs, random_layout(seed + 9, specs, 3), "ass", 3, tmp_path)
    found, expected = (
        assembled(specs, each) for each in (ranks, [BoxRun(None, specs).play("ssaass").holdings()])
    )
    # Muon's products depend on which matrices go together.
    assert_close(found.pop(("matrix", "weight")), expected.pop(("matrix", "weight")), 2**-7)
    del found["matrix", "master_remainder8"], expected["matrix", "master_remainder8"]
    assert same(found, expected)


def in_columns(comm):
    """Contiguous boxes whose rows are whole quads, which a GPU reads as vectors."""
    start, width = 16 * comm.rank if comm else 0, 16 if comm else 32
    own, gradient = (
        noise((300, 32), torch.bfloat16, seed)[:, start : start + width].contiguous()
        for seed in (0, 1)
    )
    rule = ss.AdamW(moments="packed", master_bits=16)
    opt = ss.Optimizer([ss.Group({"w": ss.Shard.box(own, (300, 32), (0, start))}, rule)], comm=comm)
    for _ in range(3):
        opt.step({"w": gradient})
    return torch.cat(
        [own[..., None], state(opt, "w")["packed_moments"].view(300, -1, 2)], 2
    ).tolist()


def test_columns_give_the_bits_of_the_whole(on_ranks):
    assert np.concatenate(on_ranks(2, in_columns), 1).tolist() == in_columns(None)


def thirteen(comm, kind, placement, turns, path):
    weight = noise((13,), torch.bfloat16, 0)
    layout = ss.FlatLayout((13,), comm.world_size if comm else 1)

    def placed(whole):
        return layout.partition(whole, comm.rank) if placement == "flat" else whole

    group = ss.Group({"w": placed(weight)}, ss.AdamW(0.01, moments=kind, master_bits=24))
    opt = ss.Optimizer([group], comm=comm, zero=placement == "zero")
    if turns[0]:
        opt.load(path)
    for turn in turns:
        # Under ZeRO, a window leaves one rank's gradient as it is.
        gradient, gives = (
            placed(noise((13,), torch.bfloat16, turn + 1)),
            placement != "zero" or comm.rank == 0,
        )
        opt.accumulate({"w": getattr(gradient, "local", gradient)} if gives else {}, int(gives))
        opt.step()
    opt.save(path)
    return all_bits(opt) if comm is None else None


@pytest.mark.parametrize("kind", ["bfloat16", "packed"])
@pytest.mark.parametrize("placement", ["zero", "flat"])
@pytest.mark.slow_on_gpu
def test_thirteen_elements_through_worlds_of_3_1_and_4(on_ranks, tmp_path, kind, placement):
    on_ranks(3, thirteen, kind, placement, range(7), tmp_path)
    thirteen(None, kind, "whole", range(7, 12), tmp_path)
    on_ranks(4, thirteen, kind, placement, range(12, 19), tmp_path)
    resumed = thirteen(None, kind, "whole", [19], tmp_path)
    assert resumed == thirteen(None, kind, "whole", range(20), tmp_path)


def stepped(kind, master_bits, steps, lr=0.01):
    weight = noise((9, 11), torch.bfloat16, steps)
    opt = ss.Optimizer(
        [ss.Group({"w": weight}, ss.AdamW(lr, moments=kind, master_bits=master_bits))]
    )
    for turn in range(steps):
        opt.step({"w": noise((9, 11), torch.float32, 9 + turn)})
    return opt, weight


@pytest.mark.parametrize(("saved", "own"), list(itertools.permutations(FORMATS, 2)), ids=str)
def test_a_load_converts_to_the_constructors_format(device, tmp_path, saved, own):
    (source, saved_weight), (opt, weight) = stepped(*saved, 3), stepped(*own, 1, lr=1)
    source.save(tmp_path)
    opt.load(tmp_path)
    rule, before, after = opt.groups[0].rule, state(source, "w"), state(opt, "w")
    assert (rule.moments, rule.master_bits, rule.lr, after["step"]) == (*own, 0.01, 3)
    assert bits(weight) == bits(saved_weight)
    lost = 2.0 ** (9 - own[1]) if own[1] < saved[1] else 0
    assert_close(master(weight, after), master(weight, before), lost, 0)
    (m, v), expected = moments(after), moments(before)
    error = {"float32": 1e-6, "bfloat16": 2**-8, "packed": 1 / 10}[own[0]]
    assert_close(v, expected[1], error, 0)
    room = v.sqrt() / 95 * (own[0] == "packed")
    assert ((m - expected[0]).abs() <= error * expected[0].abs() + room).all()
    assert not opt.step({"w": torch.ones(9, 11)}).skipped


@pytest.mark.slow_on_gpu
def test_a_load_converts_alike_in_any_tiling(on_ranks, tmp_path):
    plain = [(*spec[:3], functools.partial(spec[3].func)) for spec in [*SPECS, MUON]]
    for before, after in itertools.permutations([plain, [*SPECS, MUON]]):
        BoxRun(None, before).play("ssa").opt.save(tmp_path / "a")
        shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
        ranks = on_ranks(4, played, after, random_layout(1, after, 4), "", 1, tmp_path / "a")
        alone = played(None, after, None, "", 1, tmp_path / "b")
        assert same(assembled(after, ranks), assembled(after, [alone]))
        assert ("matrix", "step") not in alone or alone["matrix", "step"][1] == 0


@pytest.mark.parametrize(("key", "value"), [("exp_avg_sq", 1e11), ("exp_avg", 1e3)])
def test_moments_that_cannot_be_packed_are_refused_and_change_nothing(device, tmp_path, key, value):
    source, opt = stepped("float32", 32, 3)[0], stepped("packed", 24, 1)[0]
    state(source, "w")[key][4, 4] = value
    source.save(tmp_path)
    before = all_bits(opt)
    with pytest.raises(ss.CheckpointError, match=r'"w" has exp_avg .* cannot hold'):
        opt.load(tmp_path)
    assert all_bits(opt) == before
    assert not opt.step({"w": torch.ones(9, 11)}).skipped


@pytest.mark.parametrize(("kind", "master_bits"), FORMATS[1:])
def test_the_command_line(shardstep, tmp_path, kind, master_bits):
    source, weight = stepped(kind, master_bits, 3)
    source.save(tmp_path / "a")
    shardstep("reshard", tmp_path / "a", tmp_path / "b", "--world-size", 7)
    shardstep("verify", tmp_path / "b")
    assert f"moments={kind!r}, master_bits={master_bits}" in shardstep("inspect", tmp_path / "b")
    shardstep("export", tmp_path / "b", tmp_path / "file")
    assert bits(load_file(tmp_path / "file")["w"]) == bits(
        master(weight, state(source, "w")).float()
    )
    opt = stepped(kind, master_bits, 1)[0]
    opt.load(tmp_path / "b")
    assert all_bits(opt) == all_bits(source)


def test_the_sample_still_opens_and_goes_on_as_it_did(device):
    run = BoxRun(None, [*SPECS, MUON], seed=1)
    extra = run.opt.load(SAMPLE)
    found = assembled(run.specs, [run.holdings()])
    assert same(
        found, {key: torch.from_numpy(np.asarray(each)) for key, each in extra["arrays"].items()}
    )
    run.opt.step({"narrow": torch.ones(8, 9)})
    assert run.locals["narrow"].tolist() == extra["next"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"moments": "novel"}, "moments is 'novel'"),
        ({"master_bits": "x"}, "master_bits is 'x'"),
        ({"moments": "float32"}, "expected a weight with step, exp_avg"),
    ],
)
def test_a_manifest_whose_format_does_not_fit_its_arrays_is_refused(tmp_path, options, cause):
    def change(content):
        for group in content["groups"]:
            group["options"]["dict"] = list(
                map(list, (dict(group["options"]["dict"]) | options).items())
            )

    rewrite(shutil.copytree(SAMPLE, tmp_path / "copy"), change)
    with pytest.raises(ss.CheckpointError, match=cause):
        BoxRun(None, [*SPECS, MUON]).opt.load(tmp_path / "copy")


def test_a_checkpoint_of_another_rule_is_refused_as_such(tmp_path):
    ss.Optimizer([ss.Group({"w": torch.ones(9, 11).bfloat16()}, ss.Muon())]).save(tmp_path)
    with pytest.raises(ss.CheckpointError, match='"w" has the rule muon there, but adamw here'):
        stepped("packed", 24, 1)[0].load(tmp_path)
