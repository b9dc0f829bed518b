"""Calls from several threads take turns, so that none sees half of another."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import shardstep.torch as sst
from support import plain_adamw


def made(api):
    """Return an optimizer, its weights, and a step that takes 0.1 off each."""
    weights = {str(i): nn.Parameter(torch.ones(20000)) for i in range(20)}
    gradients = {name: torch.ones(20000) for name in weights}
    if api == "core":
        opt = plain_adamw({name: each.detach() for name, each in weights.items()})
        return opt, weights, lambda: opt.step(gradients)
    for name, weight in weights.items():
        weight.grad = gradients[name]
    opt = sst.AdamW(weights.items(), lr=0.1, weight_decay=0)
    return opt, weights, opt.step


@contextlib.contextmanager
def repeating(call):
    done = threading.Event()

    def repeat():
        while not done.wait(1e-4):
            call()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        future.result()


def steps_of(opt, weights):
    """Return the one step that all weights and counts are at."""
    states = [opt.state(n) if callable(opt.state) else opt.state[w] for n, w in weights.items()]
    (count,) = {int(torch.from_dlpack(state["step"])) for state in states}
    (value,) = torch.cat(list(weights.values())).unique().tolist()
    assert value == pytest.approx(1 - 0.1 * count, abs=0.04)
    return count


@pytest.mark.parametrize("api", ["core", "torch"])
def test_a_save_holds_one_step_while_another_thread_steps(device, tmp_path, api):
    opt, _, step = made(api)
    with repeating(step):
        for turn in range(8):
            opt.save(tmp_path / str(turn))
    resumed, weights, _ = made(api)
    counts = []
    for turn in range(8):
        resumed.load(tmp_path / str(turn))
        counts.append(steps_of(resumed, weights))
    assert counts == sorted(counts)


@pytest.mark.parametrize("api", ["core", "torch"])
def test_a_load_is_not_mixed_with_another_threads_step(device, tmp_path, api):
    opt, weights, step = made(api)
    opt.save(tmp_path)
    for _ in range(4):
        with repeating(step):
            opt.load(tmp_path)
        steps_of(opt, weights)


def test_a_thread_may_read_the_counters_while_another_steps(device):
    opt, weights, step = made("torch")
    seen = []

    def log():
        seen.append((opt.report, opt.skipped_steps, opt.window, opt.loss_scale, opt.state_dict()))

    with repeating(log):
        for _ in range(50):
            step()
    assert steps_of(opt, weights) == 50
    assert {each[1:4] for each in seen} <= {(0, None, 1)}
