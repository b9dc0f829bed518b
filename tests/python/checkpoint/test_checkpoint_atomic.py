"""Whatever stops a save, the directory holds one whole checkpoint."""

import errno
import fcntl
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

import shardstep as ss
from inside import Folder, Reader, writer
from runs import Run, data_files, everything, listing
from support import run_python

CALLS = ["open", "pwrite", "fsync", "replace", "unlink", "close"]
WAIT = pytest.mark.parametrize("wait", [True, False], ids=["blocking", "background"])


def save(opt, path, extra, wait):
    saving = opt.save(path, extra, wait=wait)
    return saving and saving.result()


# Kills a saver before each system call in turn, and then at random moments.
KILLER = f"""
import itertools, os, random, signal, sys, time
import numpy as np, shardstep as ss
from shardstep._checkpoint.files import blocks, writer

blocks.BLOCK, blocks.RUN, writer.LANE_BYTES = 1024, 8192, 20000
path, weight = sys.argv[1], np.zeros(4000, "f")
opt = ss.Optimizer([ss.Group({{"w": weight}}, ss.AdamW())])

def save(value):
    weight[:] = np.asarray(opt.state("w")["exp_avg"])[:] = value
    saving = opt.save(path, value, wait=sys.argv[2] == "True")
    while saving and not saving.done():
        opt.step({{"w": np.ones(4000, "f")}})
        time.sleep(0.001)

def loaded():
    value = opt.load(path)
    assert (weight == value).all() and (np.asarray(opt.state("w")["exp_avg"]) == value).all()
    return value

def fatal(call, left):
    return lambda *args, **kw: os.kill(os.getpid(), 9) if next(left) <= 0 else call(*args, **kw)

save(-1)
outcomes = []
for moment in itertools.count():
    old = loaded()
    if not (child := os.fork()):
        left = itertools.count(moment, -1)
        for name in {CALLS}:
            setattr(os, name, fatal(getattr(os, name), left))
        save(moment)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    assert status in (0, 9) and loaded() in (old, moment)
    outcomes.append(loaded() == moment)
    if status == 0:
        break
random.seed(0)
for _ in range(40):
    if not (child := os.fork()):
        for value in itertools.count():
            save(value)
    time.sleep(random.uniform(0, 0.05))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == 9
    loaded()
save(0)
print(outcomes.count(False), outcomes.count(True), len(os.listdir(path)))
"""


@WAIT
def test_a_killed_saver_leaves_the_old_checkpoint_or_the_new(tmp_path, wait):
    old, new, files = map(int, run_python("-c", KILLER, tmp_path, str(wait)).stdout.split())
    assert (old > 20, new > 5, files) == (True, True, 4)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("call", ["open", "pwrite", "fsync", "replace"])
@WAIT
def test_a_failure_of_any_call_leaves_a_whole_checkpoint(
    tmp_path, monkeypatch, call, failure, wait
):
    monkeypatch.setattr(writer, "LANE_BYTES", 500)
    runs, resumed, real = [Run().play("s"), Run().play("ssa")], Run(seed=1), getattr(os, call)
    for moment in itertools.count():
        runs[0].opt.save(tmp_path, 0)
        before, left = listing(tmp_path), itertools.count(moment, -1)

        def failing(*arguments, left=left):
            if next(left) == 0:
                raise failure
            return real(*arguments)

        try:
            with mock.patch.object(os, call, failing):
                save(runs[1].opt, tmp_path, 1, wait)
            break
        except (ss.CheckpointError, KeyboardInterrupt) as error:
            told = str(error)
        assert "No space left" in told or isinstance(failure, KeyboardInterrupt)
        which = resumed.opt.load(tmp_path)
        assert everything(resumed) == everything(runs[which])
        assert which == 1 or listing(tmp_path) == before
    assert moment > 0


def test_a_disk_that_fills_leaves_the_old_checkpoint(tmp_path):
    code = """
import resource, sys, numpy, shardstep as ss
opt = ss.Optimizer([ss.Group({"w": numpy.ones(1 << 20, "f")}, ss.AdamW())])
opt.save(sys.argv[1], "old")
resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, 5_000_000))
try:
    opt.save(sys.argv[1], "new")
except ss.CheckpointError as error:
    print(error, opt.load(sys.argv[1]))
"""
    assert run_python("-c", code, tmp_path).stdout.endswith('.safetensors": File too large old\n')
    assert len(listing(tmp_path)) == 2


@WAIT
def test_files_and_directory_are_synced_around_the_rename(tmp_path, wait):
    Run().opt.save(tmp_path)
    events = []

    def noting(name):
        real = getattr(os, name)

        def call(target, *rest):
            path = Path(os.readlink(f"/proc/self/fd/{target}") if name == "fsync" else target)
            real(target, *rest)
            events.append(f"{name} {path.suffix or 'directory'}")

        return call

    with mock.patch.multiple(os, **{name: noting(name) for name in ["fsync", "replace", "unlink"]}):
        save(Run().opt, tmp_path, None, wait)
    assert events == [
        "fsync .safetensors",
        "fsync .draft",
        "fsync directory",
        "replace .draft",
        "fsync directory",
        "unlink .safetensors",
    ]


def test_a_save_removes_its_own_leftovers_and_nothing_else(tmp_path):
    opt = Run().opt
    opt.save(tmp_path)
    (old,) = data_files(tmp_path)
    theirs = ["model.safetensors", "shardstep-notes.txt", old.name + ".bak"]
    for name in [*theirs, f"shardstep-{'0' * 32}-7-0.safetensors", f"shardstep-{'0' * 32}.draft"]:
        shutil.copy(old, tmp_path / name)
    opt.load(tmp_path)
    opt.save(tmp_path)
    (new,) = Folder("load", tmp_path).read().files
    assert listing(tmp_path) == sorted([*theirs, "manifest.json", new.name])


@pytest.mark.parametrize("text", ['{"name": "a web app"}', "notes"])
def test_another_programs_manifest_is_not_replaced(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(ss.CheckpointError, match="not a shardstep manifest, and would be lost"):
        Run().opt.save(tmp_path)
    assert (tmp_path / "manifest.json").read_text() == text


def test_a_damaged_checkpoint_can_be_saved_over(tmp_path):
    opt = Run().opt
    opt.save(tmp_path)
    os.truncate(tmp_path / "manifest.json", 0)
    opt.save(tmp_path, "new")
    assert (opt.load(tmp_path), len(listing(tmp_path))) == ("new", 2)


def test_two_saves_to_one_directory_do_not_overlap(tmp_path):
    with (
        Folder("save", tmp_path).claim("0" * 32),
        pytest.raises(ss.CheckpointError, match="another save"),
    ):
        Run().opt.save(tmp_path)


@pytest.mark.parametrize("other_commits", [True, False])
@pytest.mark.parametrize("call", [*CALLS, "listdir"])
def test_overlapping_saves_leave_a_whole_checkpoint_without_locks(tmp_path, call, other_commits):
    runs = [Run().play("s" * count) for count in range(3)]
    resumed, real = Run(seed=1), getattr(os, call)
    for moment in itertools.count():
        runs[0].opt.save(tmp_path, 0)
        left, saved = itertools.count(moment, -1), []

        def other_job_first(*arguments, left=left, saved=saved, **options):
            if next(left) == 0:
                if other_commits:
                    saved.append(runs[2].opt.save(tmp_path, 2) or 2)
                else:
                    with Folder("save", tmp_path).claim("0" * 32):
                        pass
            return real(*arguments, **options)

        with mock.patch.object(fcntl, "flock"), mock.patch.object(os, call, other_job_first):
            try:
                saved.append(runs[1].opt.save(tmp_path, 1) or 1)
                told = "another save"
            except ss.CheckpointError as error:
                told = str(error)
        assert "another save" in told
        which = resumed.opt.load(tmp_path)
        assert which in (saved or [0])
        assert everything(resumed) == everything(runs[which])
        if next(left) >= 0:
            break
    assert moment > 0


def test_a_load_outlasts_a_save_that_replaces_its_files(tmp_path):
    run, resumed, read = Run().play("s"), Run(seed=1), Reader.read
    run.opt.save(tmp_path)

    def read_then_replace(*arguments):
        read(*arguments)
        Run().opt.save(tmp_path)

    with mock.patch.object(Reader, "read", read_then_replace):
        resumed.opt.load(tmp_path)
    assert everything(resumed) == everything(run)
