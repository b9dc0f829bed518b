"""No file that we write lets in more users than what it replaces, or is made from."""

import os

import pytest

from runs import Run


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(*folders):
    return {path.stat().st_mode & 0o777 for folder in folders for path in folder.iterdir()}


def restrict(folder, mode):
    for path in folder.iterdir():
        path.chmod(mode)


def saves(comm, folder, wait):
    if saving := Run(comm, "zero").opt.save(folder, wait=wait):
        saving.result()


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_a_save_keeps_the_mode_of_the_one_before(on_ranks, tmp_path, mode, wait):
    Run().opt.save(tmp_path)
    assert modes(tmp_path) == {0o644}
    restrict(tmp_path, mode)
    on_ranks(2, saves, tmp_path, wait)
    assert modes(tmp_path) == {mode}


def test_what_is_made_from_a_private_checkpoint_is_private(shardstep, tmp_path):
    source, resharded, split, whole, resumed = (tmp_path / name for name in "abcde")
    Run().opt.save(source)
    restrict(source, 0o600)
    whole.mkdir()
    shardstep("reshard", source, resharded, "--world-size", 2)
    shardstep("export", source, split, "--max-shard-size", 100)
    shardstep("export", source, whole / "model")
    (opt := Run().opt).load(source)
    opt.save(resumed)
    assert modes(resharded, split, whole, resumed) == {0o600}


def test_an_export_keeps_the_mode_of_the_one_before_and_of_a_private_folder(shardstep, tmp_path):
    source, target, other = (tmp_path / name for name in "abc")
    Run().opt.save(source)
    for expected in 0o644, 0o600:
        shardstep("export", source, target, "--max-shard-size", 100)
        assert modes(target) == {expected}
        restrict(target, 0o600)
    source.chmod(0o700)
    shardstep("export", source, other, "--max-shard-size", 100)
    assert modes(other) == {0o600}
