"""A checkpoint with NaNs never replaces a good one, and never goes untold."""

import math
import shutil
import warnings
from unittest import mock

import pytest
import torch

import shardstep as ss
import shardstep.torch as sst
from inside import blocks, nonfinite
from runs import Run, data_files, everything, listing
from support import DTYPES, plain_adamw, state

SPOILED = [
    ("one", "weight"),
    ("seven", "weight"),
    ("thirteen", "weight"),
    ("seven", "exp_avg"),
    ("one", "exp_avg_sq"),
    ("thirteen", "max_exp_avg_sq"),
    ("matrix", "momentum_buffer"),
]


def spoil(run, name, key, value=math.inf):
    tensor = run.weights[name] if key == "weight" else state(run.opt, name)[key]
    tensor[(-1,) * tensor.ndim] = value


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize(("name", "key"), SPOILED)
@pytest.mark.slow_on_gpu
def test_a_good_checkpoint_is_not_replaced(device, tmp_path, name, key, value):
    run = Run().play("s")
    run.opt.save(tmp_path)
    good, files = everything(run), listing(tmp_path)
    spoil(run, name, key, value)
    with pytest.raises(ss.CheckpointError, match=f'{key} of "{name}" is not finite.*, so'):
        run.opt.save(tmp_path)
    run.opt.load(tmp_path)
    assert (everything(run), listing(tmp_path)) == (good, files)


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize(("name", "key"), SPOILED)
def test_a_nan_is_saved_nowhere(device, tmp_path, name, key, wait):
    run = Run().play("s")
    spoil(run, name, key, math.nan)
    with pytest.raises(ss.CheckpointError, match=f'{key} of "{name}" .*NaN.*nothing was saved'):
        run.opt.save(tmp_path, wait=wait).result()
    assert listing(tmp_path) == []


def test_a_new_path_takes_an_infinity_with_a_warning_and_so_does_load(device, tmp_path):
    run, resumed = Run().play("s"), Run(seed=1)
    spoil(run, "seven", "exp_avg")
    spoil(run, "one", "weight")
    with pytest.warns(RuntimeWarning, match='save: weight of "one" and 1 more are not finite'):
        run.opt.save(tmp_path)
    with pytest.warns(RuntimeWarning, match='load: weight of "one" and 1 more are not finite'):
        resumed.opt.load(tmp_path)
    assert everything(resumed) == everything(run)


def test_what_was_not_finite_before_may_stay_so(tmp_path):
    run = Run().play("s")
    spoil(run, "seven", "weight", -math.inf)
    with pytest.warns(RuntimeWarning, match="not finite"):
        run.opt.save(tmp_path, "first")
    run.play("s").opt.save(tmp_path, "second")
    spoil(run, "matrix", "weight")
    with pytest.raises(ss.CheckpointError, match='weight of "matrix" is not finite'):
        run.opt.save(tmp_path, "third")
    with pytest.warns(RuntimeWarning, match='"seven" is not finite'):
        assert run.opt.load(tmp_path) == "second"


def test_a_checkpoint_that_cannot_vouch_for_the_tensor_stays(tmp_path):
    run = Run()
    plain_adamw({"other": torch.ones(1)}).save(tmp_path / "other")
    run.opt.save(tmp_path / "damaged")
    data_files(tmp_path / "damaged")[0].unlink()
    spoil(run, "one", "weight")
    for folder in ["other", "damaged"]:
        with pytest.raises(ss.CheckpointError, match='weight of "one" is not finite'):
            run.opt.save(tmp_path / folder)


def test_frozen_tensors_pending_sums_and_extra_may_hold_anything(device, tmp_path):
    nan = torch.full((3,), math.nan)
    opt = ss.Optimizer([ss.Group({"w": torch.ones(3)}, ss.AdamW()), ss.Group({"mask": nan}, None)])
    opt.save(tmp_path)
    opt.accumulate({"w": nan})
    opt.save(tmp_path, nan)
    assert opt.load(tmp_path).shape == (3,)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_element_is_looked_at_and_the_largest_passes(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(blocks, "BLOCK", 64)
    monkeypatch.setattr(blocks, "RUN", 256)
    weight = torch.full((301,), -torch.finfo(dtype).max, dtype=dtype)
    opt = plain_adamw({"w": weight})
    opt.save(tmp_path)
    for index in [*range(0, 301, 13), 300]:
        weight[index] = math.inf
        with pytest.raises(ss.CheckpointError, match="not finite"):
            opt.save(tmp_path)
        weight[index] = 0


def saves_a_nan_of_the_last_rank(comm, folder):
    weight = torch.nn.Parameter(torch.ones(64))
    opt = sst.AdamW([("w", weight)], zero=True)
    opt.save(folder / "good")
    if comm.rank == comm.world_size - 1:
        opt.state[weight]["exp_avg"][-1] = math.inf
    with pytest.raises(ss.CheckpointError, match='exp_avg of "w" is not finite'):
        opt.save(folder / "good")
    for call in opt.save, opt.load:
        with pytest.warns(RuntimeWarning, match='exp_avg of "w" is not finite'):
            call(folder / "new")
    if comm.rank == comm.world_size - 1:
        opt.state[weight]["exp_avg"][-1] = math.nan
    with pytest.raises(ss.CheckpointError, match=r'exp_avg of "w" is not finite \(NaN'):
        opt.save(folder / "newer")
    opt.load(folder / "good")


def test_all_ranks_hear_of_one_ranks_nan(on_ranks, tmp_path):
    on_ranks(2, saves_a_nan_of_the_last_rank, tmp_path)


def test_the_commands_say_so(shardstep, tmp_path):
    run = Run().play("s")
    run.opt.save(tmp_path / "good")
    spoil(run, "seven", "weight")
    with warnings.catch_warnings(action="ignore"):
        run.opt.save(tmp_path / "bad")
    shutil.copytree(tmp_path / "bad", tmp_path / "copy")
    for command, *rest in [
        ["verify"],
        ["export", tmp_path / "model.safetensors"],
        ["reshard", tmp_path / "new", "--world-size", 2],
        ["reshard", tmp_path / "copy", "--world-size", 2],
    ]:
        told = shardstep(command, tmp_path / "bad", *rest, errors=True)
        assert told.startswith(f'shardstep {command}: warning: weight of "seven" is not finite')
    with pytest.raises(SystemExit, match='weight of "seven" is not finite'):
        shardstep("reshard", tmp_path / "bad", tmp_path / "good", "--world-size", 2)
    assert shardstep("verify", tmp_path / "good", errors=True) == ""


def test_verify_fails_on_a_nan_that_an_earlier_release_saved(shardstep, tmp_path):
    spoil(run := Run(), "seven", "weight", math.nan)
    with mock.patch.object(nonfinite, "refuse_nans"), warnings.catch_warnings(action="ignore"):
        run.opt.save(tmp_path)
    with pytest.raises(SystemExit, match="no run can go on"):
        shardstep("verify", tmp_path)
    with pytest.warns(RuntimeWarning, match="not finite"):
        Run().opt.load(tmp_path)
