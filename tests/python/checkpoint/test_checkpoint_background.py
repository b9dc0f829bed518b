"""A background save in one process: what it holds, in what order, and how its failures are told."""

import concurrent.futures
import gc
import os
from unittest import mock

import numpy as np
import pytest
import torch

import shardstep as ss
import shardstep.torch as sst
from inside import core, host_copy
from runs import Run, data_files, everything, held_writes, listing
from support import run_python

PROLOGUE = """
import atexit, os, sys, time, numpy, shardstep as ss
opt = ss.Optimizer([ss.Group({"w": numpy.ones(1 << 20, "f")}, ss.AdamW())])
real = os.pwrite
os.pwrite = lambda *given: time.sleep(0.2) or real(*given)
"""


def loaded(path):
    run = Run(seed=1)
    return run.opt.load(path), everything(run)


@pytest.mark.parametrize("moves", ["sx", "saa"], ids=["closed", "with a window"])
def test_it_holds_the_moment_of_the_call(device, tmp_path, monkeypatch, moves):
    monkeypatch.setattr(host_copy, "SLAB", 4096)
    monkeypatch.chdir(tmp_path)
    run = Run().play(moves)
    extra = {"step": [1], "tensor": torch.arange(5000), "array": np.ones(3)}
    expected = everything(run)
    with held_writes():
        saving = run.opt.save("saved", extra, wait=False)
        for weight in run.weights.values():
            weight.zero_()
        extra["step"].append(2)
        extra["tensor"].zero_()
        extra["array"][:] = 0
        run.opt.groups[0].rule.lr = 9.0
        run.play("xsa", 5)
        os.chdir("/")
        assert isinstance(saving, concurrent.futures.Future)
        assert (saving.cancel(), saving.done()) == (False, False)
        with pytest.raises(concurrent.futures.TimeoutError):
            saving.result(0)
    assert (saving.result(), saving.done()) == (None, True)
    extra, found = loaded(tmp_path / "saved")
    assert (extra["step"], extra["array"].tolist(), found) == ([1], [1] * 3, expected)
    assert torch.equal(torch.from_dlpack(extra["tensor"]), torch.arange(5000))


def test_its_files_are_a_blocking_saves(device, tmp_path):
    run = Run().play("sa")
    with mock.patch("uuid.uuid4", return_value=mock.Mock(hex="0" * 32)):
        run.opt.save(tmp_path / "a", torch.ones(2))
        run.opt.save(tmp_path / "b", torch.ones(2), wait=False).result()
    assert listing(tmp_path / "a") == listing(tmp_path / "b")
    for name in listing(tmp_path / "a"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_a_second_save_waits_and_then_reuses_the_snapshot(device, tmp_path, monkeypatch):
    monkeypatch.setattr(host_copy, "SLAB", 1 << 16)
    specs = [("w", (300, 100), torch.bfloat16, "adamw"), ("v", (70000,), torch.float32, "adamw")]
    run, expected, savings = Run(specs=specs), [], []
    for turn in range(3):
        expected.append(everything(run.play("s", turn)))
        with mock.patch.object(core, "free_host_bytes", wraps=core.free_host_bytes) as asked:
            with held_writes(0.1):
                savings.append(run.opt.save(tmp_path / str(turn), wait=False))
            assert asked.called == (turn == 0)
        assert all(each.done() for each in savings[:-1])
    resumed = Run(specs=specs, seed=1)
    for turn in range(3):
        resumed.opt.load(tmp_path / str(turn))
        assert everything(resumed) == expected[turn]


@pytest.mark.parametrize("same", [True, False], ids=["its optimizer", "another"])
def test_a_load_during_it_gets_the_new_checkpoint(tmp_path, same):
    opt = Run().opt
    opt.save(tmp_path, "old")
    with held_writes(0.1):
        opt.save(tmp_path, "new", wait=False)
    assert (opt if same else Run().opt).load(tmp_path) == "new"


def test_another_optimizer_saves_elsewhere_meanwhile(tmp_path):
    with held_writes():
        savings = [Run().opt.save(tmp_path / name, name, wait=False) for name in "ab"]
        gc.collect()
    assert not concurrent.futures.wait(savings).not_done
    assert [loaded(tmp_path / name)[0] for name in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    "ending",
    [
        "opt.save(sys.argv[1], 7, wait=False)",
        "opt.save(sys.argv[1], 7, wait=False); del opt; sys.exit()",
        "atexit.register(opt.save, sys.argv[1], 7, wait=False)",
        # The child has no writer to wait for.
        "opt.save(sys.argv[1], 7, wait=False)\n"
        "if not os.fork(): opt.save(sys.argv[1] + '/child', wait=False).result(); os._exit(0)\n"
        "assert os.wait()[1] == 0",
    ],
    ids=["at the end", "without its optimizer", "in an exit handler", "with a fork"],
)
def test_exit_waits_for_it(tmp_path, ending):
    assert "shardstep" not in run_python("-c", PROLOGUE + ending, tmp_path).stderr
    assert ss.Optimizer([ss.Group({"w": np.ones(1 << 20, "f")}, ss.AdamW())]).load(tmp_path) == 7


TOO_LARGE = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, 5_000_000))
"""
IN_A_CHILD = """
import multiprocessing
save = lambda: opt.save(sys.argv[1], wait=False)
(child := multiprocessing.get_context("fork").Process(target=save)).start()
child.join()
sys.exit(child.exitcode)
"""
INTERRUPTED = """
import os, signal, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)

def stall(*_):
    while threading.main_thread().is_alive():
        time.sleep(0.01)
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)

os.posix_fadvise = stall
opt.save(sys.argv[1], wait=False)
"""


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (TOO_LARGE + "opt.save(sys.argv[1], wait=False)", "File too large"),
        (TOO_LARGE + "opt.save(sys.argv[1], wait=False); del opt", "File too large"),
        (TOO_LARGE + IN_A_CHILD, "File too large"),
        (INTERRUPTED, "did not wait for its end"),
    ],
    ids=["at exit", "dropped", "in a forked child", "Ctrl-C"],
)
def test_a_failure_that_nobody_read_fails_the_process(tmp_path, ending, cause):
    told = run_python("-c", PROLOGUE + ending, tmp_path, status=1).stderr
    assert "shardstep: save: the background save to" in told
    assert cause in told
    assert not (tmp_path / "manifest.json").exists()


def test_a_failure_that_was_read_leaves_the_status_alone(tmp_path):
    ending = TOO_LARGE + "print(opt.save(sys.argv[1], wait=False).exception())"
    assert "File too large" in run_python("-c", PROLOGUE + ending, tmp_path).stdout


def test_a_forked_child_that_outlives_a_killed_save_does_not_hold_its_lock(tmp_path):
    ending = """
import os, time
os.posix_fadvise = lambda *_: time.sleep(60)
opt.save(sys.argv[1], wait=False)
read, write = os.pipe()
if (child := os.fork()) == 0:
    os.closerange(0, 3)
    os.write(write, b"!")
    time.sleep(60)
    os._exit(0)
os.read(read, 1)
print(child, flush=True)
os.kill(os.getpid(), 9)
"""
    orphan = int(run_python("-c", PROLOGUE + ending, tmp_path, status=-9).stdout)
    try:
        Run().opt.save(tmp_path, "next")
    finally:
        os.kill(orphan, 9)
    assert loaded(tmp_path)[0] == "next"


def test_what_is_not_finite_is_refused_or_warned_of_as_in_a_blocking_save(tmp_path):
    run = Run()
    run.opt.save(tmp_path / "good", "old")
    run.weights["one"].fill_(torch.inf)
    with pytest.raises(ss.CheckpointError, match='weight of "one" is not finite, so the check'):
        run.opt.save(tmp_path / "good", wait=False).result()
    with pytest.warns(RuntimeWarning, match='weight of "one" is not finite'):
        run.opt.save(tmp_path / "new", wait=False).result()
    assert loaded(tmp_path / "good")[0] == "old"


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"extra": object()}, TypeError),
        ({"path": "s3://a/b"}, ValueError),
        ({"wait": 0}, TypeError),
    ],
)
def test_bad_arguments_are_refused_by_the_call(tmp_path, arguments, kind):
    with pytest.raises(kind, match=r"^save: "):
        Run().opt.save(**{"path": tmp_path, "wait": False} | arguments)
    assert not listing(tmp_path)


@pytest.mark.gpu
def test_it_follows_the_stream_and_spares_a_capture(cuda, tmp_path):
    weight, side = torch.nn.Parameter(torch.zeros(20 << 20)), torch.cuda.Stream()
    opt, graph = sst.AdamW([weight]), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side), torch.no_grad():
        for value in 1, 2:
            torch.cuda._sleep(100_000_000)
            weight.fill_(value)
            saving = opt.save(tmp_path, wait=False)
            if value == 1:  # The snapshot is being pinned meanwhile.
                with torch.cuda.graph(graph, stream=side):
                    weight.fill_(-1)
            graph.replay()
            saving.result()
            opt.load(tmp_path)
            assert weight.eq(value).all()
    assert len(data_files(tmp_path)) == 2
