"""Imports, the command, threads and forks."""

import copy
import inspect
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import pytest
import torch

import shardstep as ss
import shardstep.torch as sst
from support import all_bits, plain_adamw, run_python

TRAIN = """
import hashlib, numpy as np, shardstep as ss

def train():
    random = np.random.default_rng(0)
    make = lambda: {name: random.standard_normal(shape, np.float32)
                    for name, shape in {"a": (300, 700), "b": (600, 600), "c": 300_001}.items()}
    w = make()
    groups = [ss.Group({"a": w["a"], "b": w["b"]}, ss.Muon()), ss.Group({"c": w["c"]}, ss.AdamW())]
    opt = ss.Optimizer(groups, max_grad_norm=1)
    norms = [opt.step(make()).grad_norm for _ in range(2)]
    return norms, hashlib.sha256(b"".join(map(bytes, w.values()))).hexdigest()
"""


def test_importing_loads_no_framework_driver_or_blas():
    code = "import sys, shardstep; print(*sys.modules, open('/proc/self/maps').read())"
    loaded = run_python("-c", code).stdout
    assert not [
        name for name in (" torch", " cupy", "libcuda", "libcublas", "openblas") if name in loaded
    ]


def test_info_describes_this_build():
    info = ss.build_info()
    assert info["version"] == version("shardstep")
    assert os.path.exists(info["libraries"]["openblas"])
    assert bool(info["devices"]) != bool(info["device_problem"])
    printed = run_python("-m", "shardstep", "info").stdout
    assert info["version"] in printed
    assert all(gpu["name"] in printed for gpu in info["devices"])


def test_a_missing_gpu_is_a_clear_error():
    with pytest.raises(ss.Error, match=r"CUDA|cuda:99"):
        ss.zeros((1,), device="cuda:99")


def prose_of(item):
    """Its own docstring, without the signatures that dataclasses and pybind11 write there."""
    lines = (item.__doc__ or "").splitlines()
    return " ".join(line for line in lines if not re.match(r"\w+\(.*\)( -> .*)?$", line)).strip()


@pytest.mark.parametrize("module", [ss, sst])
def test_every_public_name_and_member_is_documented(module):
    items = {name: getattr(module, name) for name in module.__all__}
    for name, owner in list(items.items()):
        for base in getattr(owner, "__mro__", ()):
            members = vars(base) if base.__module__.startswith("shardstep") else {}
            for key, member in members.items():
                if key[0] != "_" and (inspect.isroutine(member) or isinstance(member, property)):
                    items[f"{name}.{key}"] = getattr(base, key)
    assert not [name for name, item in items.items() if not prose_of(item).endswith(".")]


def test_the_thread_count_changes_no_bit():
    outputs = {
        run_python(
            "-c", TRAIN + "print(train())", env={**os.environ, "SHARDSTEP_NUM_THREADS": count}
        ).stdout
        for count in ("1", "2", "7")
    }
    assert len(outputs) == 1


def test_a_forked_child_can_step():
    code = """
import os
first = train()
if os.fork() == 0:
    os._exit(train() != first)
print(os.wait()[1])
"""
    assert run_python("-c", TRAIN + code).stdout.strip() == "0"


def test_a_child_that_is_forked_during_another_threads_step_can_step():
    code = """
import os, signal, threading, time, numpy as np, shardstep as ss
def stepper():
    weight, gradient = np.ones((2, 256, 512), np.float32)
    opt = ss.Optimizer([ss.Group({"w": weight}, ss.Muon())])
    return lambda: opt.step({"w": gradient})
def run(step=stepper()):
    while step():
        started.set()
started = threading.Event()
threading.Thread(target=run, daemon=True).start()
started.wait()
for _ in range(6):
    time.sleep(0.02)
    if os.fork() == 0:
        signal.alarm(20)
        os._exit(stepper()().skipped)
    assert os.wait()[1] == 0
print("done", flush=True)
os._exit(0)
"""
    assert run_python("-c", code).stdout == "done\n"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_may_fork_after_our_threads_have_started(device):
    model = torch.nn.Linear(600, 600)
    opt = sst.Muon([model.weight])
    with torch.device("cpu"):
        loader = torch.utils.data.DataLoader(
            torch.ones(2, 600), num_workers=2, multiprocessing_context="fork", timeout=60
        )
        norms = []
        for _ in range(3):
            for x in loader:
                model(x.to(device)).sum().backward()
                opt.step()
                opt.zero_grad()
                norms.append(opt.report.grad_norm)
    assert norms == [600] * 6


def test_exiting_while_a_daemon_thread_is_in_a_call_is_clean():
    code = """
import threading, time, numpy as np, shardstep as ss
class Slow:
    def __del__(self, sleep=time.sleep):  # Keeps the interpreter in its shutdown.
        sleep(0.5)
weight = np.ones(1 << 22, np.float32)
def measure():
    while True:
        ss.gradient_stats({"w": weight})
threading.Thread(target=measure, daemon=True).start()
time.sleep(0.2)
time.slow = Slow()
"""
    assert not run_python("-c", code).stderr


def test_the_core_optimizer_says_that_it_cannot_be_copied():
    with pytest.raises(TypeError, match="use save and load"):
        copy.deepcopy(plain_adamw({"w": np.ones(1, np.float32)}))


def test_exiting_with_work_in_flight_is_clean_and_warns(device):
    code = f"""
import torch, shardstep as ss
weight = torch.ones(512, 512, device="{device}")
opt = ss.Optimizer([ss.Group({{"w": weight}}, ss.Muon())])
view = torch.from_dlpack(opt.state("w")["momentum_buffer"])
opt.step({{"w": weight * torch.nan}}, stream=0)
"""
    lines = run_python("-c", code).stderr.splitlines()
    assert len(lines) == 1
    assert "RuntimeWarning" in lines[0]


def test_a_warning_that_comes_only_at_exit_is_one_line():
    code = """
import weakref, shardstep._warnings as module
weakref.finalize(module, module.warn, "late")
"""
    (line,) = run_python("-c", code).stderr.splitlines()
    assert line.endswith("RuntimeWarning: late")


def test_optimizers_on_other_threads_give_the_same_bits(device):
    gradients = torch.randn(3, 300, 600)
    opts = [
        ss.Optimizer([ss.Group({"w": torch.ones(300, 600)}, ss.Muon())], max_grad_norm=1)
        for _ in range(4)
    ]
    together = threading.Barrier(3)

    def train(opt, start=together.wait):
        start()
        return [opt.step({"w": gradient}).grad_norm for gradient in gradients], all_bits(opt)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, opts[1:])) == [train(opts[0], list)] * 3
