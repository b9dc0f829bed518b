"""Where a checkpoint goes, and whose checkpoint it may replace."""

import os

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardstep as ss
import shardstep.torch as sst
from runs import Run, listing


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working directory is empty, and the home directory is beside it."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs:/bucket", "hdfs+x://a", b"file:///run"])
def test_a_url_is_refused(home, url):
    opt = Run().opt
    for call in opt.save, opt.load:
        with pytest.raises(ValueError, match="is a URL, expected a path"):
            call(url)
    assert listing(".") == []


def test_a_tilde_is_the_home_directory(home, shardstep):
    opt = Run().opt
    opt.save("~/run", "saved")
    shardstep("reshard", "~/run", "~/two", "--world-size", 2)
    shardstep("export", "~/two", "~/model")
    with pytest.raises(SystemExit, match="is a URL"):
        shardstep("export", "~/two", "s3://bucket/model")
    assert (opt.load("~/two"), listing(home), listing(".")) == (
        "saved",
        ["model", "run", "two"],
        [],
    )


@pytest.mark.parametrize("path", ["~/run", "s3://bucket/run"])
def test_a_checkpoint_in_a_folder_of_such_a_name_still_opens(home, shardstep, path):
    opt = Run().opt
    opt.save(os.path.join(os.getcwd(), path), "literal")
    assert opt.load(f"./{path}") == "literal"
    assert "is whole" in shardstep("verify", f"./{path}")


def test_a_colon_elsewhere_is_part_of_a_name(home):
    Run().opt.save("runs/at:/12:30")
    Run().opt.save("step:10")
    assert listing(".") == ["runs", "step:10"]


def in_turn(comm, call):
    """Rank 0 calls it and then rank 1, which returns what it gives or raises."""
    for rank in range(2):
        try:
            result = call() if rank == comm.rank else None
        except (ss.CheckpointError, RuntimeWarning) as error:
            result = error
        torch.distributed.all_reduce(torch.zeros(1, device="cpu"))
    return result


def stages_save_in_turn(comm, folder):
    mesh = init_device_mesh(torch.ones(1).device.type, (2, 1), mesh_dim_names=("pp", "dp"))
    model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh["dp"])
    opt = sst.AdamW(model.named_parameters())
    for _ in range(2):
        opt.save(folder / str(comm.rank))
        problem = in_turn(comm, lambda: opt.save(folder / "both", comm.rank))
    assert opt.load(folder / "both") == 0
    return problem and str(problem)


def test_a_pipeline_stage_does_not_replace_anothers_checkpoint(on_ranks, tmp_path):
    problem = on_ranks(2, stages_save_in_turn, tmp_path)[1]
    assert "saved by other ranks" in problem
    assert "comm" in problem
    plain = sst.AdamW(torch.nn.Linear(4, 4).named_parameters())
    plain.save(tmp_path / "both", "another job")
    assert plain.load(tmp_path / "both") == "another job"


def groups_save_in_turn(comm, folder, same):
    group = [torch.distributed.new_group([rank]) for rank in range(2)][comm.rank]
    name = "w" if same else f"stage{comm.rank}"
    opt = sst.AdamW([(name, torch.nn.Parameter(torch.ones(2)))], comm=group)
    return type(in_turn(comm, lambda: opt.save(folder))).__name__


@pytest.mark.parametrize(("same", "told"), [(True, "RuntimeWarning"), (False, "CheckpointError")])
def test_groups_that_may_be_replicas_are_only_warned(on_ranks, tmp_path, same, told):
    assert on_ranks(2, groups_save_in_turn, tmp_path, same)[1] == told
