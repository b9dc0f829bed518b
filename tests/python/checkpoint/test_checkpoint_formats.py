"""The samples of each released format, which every later release must open."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch

import shardstep as ss
from boxes import BoxRun, assembled, random_layout, same
from runs import FORMAT_1, MIXED, Run, rewrite

FORMAT_2 = FORMAT_1.with_name("checkpoint_2")
RULES = {
    "adamw": ss.AdamW,
    "amsgrad": functools.partial(ss.AdamW, amsgrad=True),
    "muon": ss.Muon,
    None: None,
}
SPECS = [(name, shape, dtype, RULES[rule]) for name, shape, dtype, rule in MIXED]


def loads(comm, layout, path):
    run = BoxRun(comm, SPECS, layout, seed=1)
    run.opt.load(path)
    return run.holdings()


def test_format_2_still_opens(device):
    run = BoxRun(None, SPECS, seed=1)
    extra = run.opt.load(FORMAT_2)
    expected = {key: torch.from_numpy(np.asarray(each)) for key, each in extra["arrays"].items()}
    assert same(assembled(SPECS, [run.holdings()]), expected)
    assert (run.opt.window, run.opt.max_grad_norm) == (ss.Window(3, 1), 0.5)
    assert len(json.loads((FORMAT_2 / "manifest.json").read_text())["tilings"]) == 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("path", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_each_format_loads_into_any_tiling(on_ranks, path, seed):
    ranks = on_ranks(4, loads, random_layout(seed, SPECS, 4), path)
    assert same(assembled(SPECS, ranks), assembled(SPECS, [loads(None, None, path)]))


def matrix(content):
    return next(each for each in content["parameters"] if each["name"] == "matrix")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c["tilings"][matrix(c)["tiling"]].pop(), "have only"),
        (
            lambda c: c["tilings"][matrix(c)["tiling"]][0][0].append(0),
            r"one is a box .* expected one within \(5, 7\)",
        ),
        (lambda c: c["tilings"].__setitem__(matrix(c)["tiling"], [7]), "Expected `array`.*tilings"),
        (lambda c: matrix(c).update(tiling=2), "tiling 2"),
        (lambda c: matrix(c)["tensors"].update(novel=0), '"novel".*upgrade shardstep'),
        (lambda c: c["guard"].update(novel=0), "`novel`.*upgrade shardstep"),
    ],
)
def test_boxes_that_do_not_tile_and_newer_state_are_refused(tmp_path, change, cause):
    rewrite(shutil.copytree(FORMAT_2, tmp_path / "copy"), change)
    with pytest.raises(ss.CheckpointError, match=cause):
        Run().opt.load(tmp_path / "copy")
