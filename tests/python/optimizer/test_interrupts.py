"""Real signals, at moments all through each call."""

import contextlib
import copy
import gc
import itertools
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch

import shardstep as ss
import shardstep.torch as sst
from inside import blocks, snapshot
from support import plain_adamw, run_python


@pytest.fixture(autouse=True)
def handlers():
    """Has both signals raise, as Ctrl-C does unless the tests are a background job."""
    numbers = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(number, signal.default_int_handler) for number in numbers]
    yield
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def signalled(call, moment, number=signal.SIGINT, files=(*ss.__path__, "optim/optimizer.py")):
    """Send a signal during the given one of the calls that those files make, if it comes."""
    left = itertools.count(moment, -1)

    def watch(frame, event, _):
        caller = (frame.f_back if event == "call" else frame).f_code.co_filename
        inside = any(name in caller for name in files)
        if event in ("call", "c_return") and inside and next(left) == 0:
            signal.raise_signal(number)

    gc.disable()  # A finalizer would swallow the exception.
    sys.setprofile(watch)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    assert next(left) >= 0, "the signal was lost"
    return False


class Run:
    def __init__(self, lr=0.1, loss_scale=2):
        *self.weights, self.late = [torch.nn.Parameter(torch.ones(4)) for _ in range(3)]
        self.opt = sst.AdamW(self.weights, lr, loss_scale=loss_scale)
        for weight in self.weights:
            weight.grad = torch.full((4,), lr)
        self.opt.step()

    def seen(self):
        """What a user can tell now, and after one more step."""
        opt, weights = self.opt, self.weights
        now = [opt.window, opt.loss_scale, [group["lr"] for group in opt.param_groups]]
        now += [(weight._version, weight.grad is None) for weight in weights]
        opt.step()
        state = [[each.tolist() for each in opt.state[weight].values()] for weight in weights]
        return now, state, [weight.tolist() for weight in weights]


@pytest.mark.parametrize(
    "kind", ["step", "accumulate", "add_param_group", "state_dict", "load_state_dict", "load"]
)
@pytest.mark.slow_on_gpu
def test_ctrl_c_leaves_the_optimizer_as_before_the_call_or_after(device, tmp_path, kind):
    other = Run(0.5, 8)
    other.opt.save(tmp_path)
    saved = copy.deepcopy(other.opt.state_dict())

    def call_of(run):
        given = {"add_param_group": [{"params": [run.late]}], "load_state_dict": [saved]}
        return lambda: getattr(run.opt, kind)(*{**given, "load": [tmp_path]}.get(kind, []))

    finished = Run()
    call_of(finished)()
    ends, found = [Run().seen(), finished.seen()], []
    # The moments are the same Python calls on a GPU, where each try costs far more.
    stride = {"load": 23, "load_state_dict": 5}.get(kind, 1) * (1 if device == "cpu" else 5)
    for moment in itertools.count(0, stride):
        run = Run()
        if not signalled(call_of(run), moment):
            break
        found.append(run.seen())
        assert found[-1] in ends, moment
    assert all(end in found for end in ends)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_no_signal_costs_a_checkpoint(tmp_path, number):
    opt, found = plain_adamw({"w": torch.ones(4)}), set()
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        opt.save(folder, "old")
        if not signalled(lambda at=folder: opt.save(at, "new"), moment, number, ["/folder.py"]):
            break
        found.add(opt.load(folder))
        if number == signal.SIGINT:
            opt.save(folder)  # It is not left locked.
    assert found == {"old", "new"}


def pressing(times):
    real = snapshot.CheckpointSnapshot.copy

    def press_and_copy(*arguments):
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        real(*arguments)

    return mock.patch.object(snapshot.CheckpointSnapshot, "copy", press_and_copy)


def test_a_second_ctrl_c_goes_through_at_once(tmp_path):
    run = Run()
    run.opt.save(tmp_path)
    with pressing(2), pytest.raises(KeyboardInterrupt):
        run.opt.load(tmp_path)
    with pytest.raises(RuntimeError, match="undefined"):
        run.opt.step()
    with pressing(1), pytest.raises(KeyboardInterrupt):
        run.opt.load(tmp_path)
    assert run.seen()[1] == Run().seen()[1]


def test_a_programs_own_handler_is_called_once_and_stays(tmp_path):
    run, calls = Run(), []
    run.opt.save(tmp_path)
    signal.signal(signal.SIGINT, lambda *_: calls.append("own"))
    with pressing(1):
        run.opt.load(tmp_path)
    assert calls == ["own"]

    run.opt.register_state_dict_pre_hook(
        lambda _: signal.signal(signal.SIGINT, signal.SIG_IGN) and None
    )
    run.opt.state_dict()
    signal.raise_signal(signal.SIGINT)
    assert calls == ["own"]


def test_threads_do_not_outlive_work_that_a_signal_ends():
    started, done = threading.Event(), []

    def body(_, worker):
        if worker == 0:
            started.wait()
            return
        started.set()
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        time.sleep(0.1)
        done.append(worker)

    with contextlib.suppress(KeyboardInterrupt):
        blocks.IoPool().each([0, 1], body)
        done.append("not interrupted")
    assert done == [1]


# Stands for a library that puts its own handler of Ctrl-C first, and passes the signal on.
CHAINING = """
import faulthandler, signal, numpy as np, shardstep as ss
signal.signal(signal.SIGINT, signal.default_int_handler)
class Pressing:
    def __float__(self):
        signal.raise_signal(signal.SIGINT)
        return 0.1
weight = np.ones(1, "f")
opt = ss.Optimizer([ss.Group({"w": weight}, rule := ss.AdamW(lr=0.1, weight_decay=0))])
opt.step({"w": np.ones(1, "f")})
faulthandler.register(signal.SIGINT, all_threads=False, chain=True)
rule.lr = Pressing()
for _ in range(2):
    try:
        opt.step({"w": np.ones(1, "f")})
    except KeyboardInterrupt:
        print(round(float(weight[0]), 3))
"""


def test_ctrl_c_is_still_held_and_reaches_a_handler_that_another_library_adds():
    done = run_python("-c", CHAINING)
    assert done.stdout.split() == ["0.8", "0.7"]
    assert done.stderr.count("Stack (most recent call first)") == 2
