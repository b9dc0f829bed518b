"""The step in a CUDA graph."""

import copy
import gc
import os

import numpy as np
import pytest
import torch
from torch import nn

import shardstep as ss
import shardstep.torch as sst
from ranks import run_on_ranks
from support import assert_close, bits, delay, plain_adamw, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


class Loop:
    """Muon and AdamW, with gradients that stay where they are."""

    def __init__(self, shape=(96, 300), **options):
        torch.manual_seed(0)
        self.params = [nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(99).bfloat16())]
        self.rates = [torch.tensor(0.1), torch.tensor(0.01, dtype=torch.float64)]
        groups = [
            {"params": self.params[:1], "lr": self.rates[0], "matrices": "batch"},
            {"params": self.params[1:], "lr": self.rates[1], "algorithm": "adamw"},
        ]
        self.opt = sst.Muon(groups, max_grad_norm=1, **options)
        assert self.opt.loss_scale >= 1
        for param in self.params:
            param.grad = torch.zeros_like(param)
        self.feed(0)
        self.opt.step()

    def feed(self, turn, size=1):
        torch.manual_seed(turn)
        for param, rate in zip(self.params, self.rates, strict=True):
            param.grad.normal_().mul_(size)
            rate.mul_(0.9)

    def bits(self):
        state = [each for param in self.params for each in self.opt.state[param].values()]
        return list(map(bits, self.params + state))


@pytest.mark.filterwarnings("ignore:shardstep skipped")
@pytest.mark.parametrize("shape", [(96, 300), (12, 512, 1024)], ids=str)
@pytest.mark.parametrize("loss_scale", [1, "dynamic"])
def test_replays_are_the_same_steps(shape, loss_scale):
    plain, replayed = (Loop(shape, loss_scale=loss_scale) for _ in range(2))
    graph, _ = captured(replayed.opt.step)
    report = replayed.opt.report
    assert replayed.bits() == plain.bits()
    for turn, size in enumerate([1e6, 1e-4, torch.nan, 1e5, torch.inf, 1], 1):
        for loop in plain, replayed:
            loop.feed(turn, size)
        plain.opt.step()
        delay()
        graph.replay()
        assert repr(report) == repr(plain.opt.report)
        assert report.grad_norms == plain.opt.report.grad_norms
        assert replayed.bits() == plain.bits()
    assert replayed.opt.skipped_steps == plain.opt.skipped_steps == 2
    assert replayed.opt.loss_scale == (1 if loss_scale == 1 else 16384)


def test_replays_count_their_skips_and_do_not_warn():
    loop = Loop()
    graph, _ = captured(loop.opt.step)
    with pytest.raises(ValueError, match="not been replayed"):
        loop.opt.report.skipped  # noqa: B018
    loop.feed(1, torch.nan)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        delay()
        for _ in range(10):
            graph.replay()
    assert loop.opt.skipped_steps == 10


@pytest.mark.parametrize("rate", [-1, torch.nan, torch.inf])
def test_a_rate_that_would_be_refused_skips_the_replay(rate):
    loop = Loop()
    graph, _ = captured(loop.opt.step)
    before = loop.bits()
    loop.rates[1].fill_(rate)
    graph.replay()
    assert (loop.opt.report.reason, loop.bits()) == ("nonfinite", before)


def test_graphs_and_plain_steps_keep_their_own_addresses_and_options():
    weight, gradients = torch.ones(3), torch.tensor([[1.0] * 3, [2] * 3, [3] * 3])
    twin = torch.ones(3)
    opt, expected = plain_adamw({"w": weight}), plain_adamw({"w": twin})
    graphs = []
    for index in range(2):
        opt.groups[0].rule.lr = 0.1 * (index + 1)
        graphs.append(captured(lambda index=index: opt.step({"w": gradients[index]}))[0])
    for index in 2, 0, 2, 1, 0, 2:
        opt.groups[0].rule.lr = 0.1 * 3
        graphs[index].replay() if index < 2 else opt.step({"w": gradients[2]})
        expected.groups[0].rule.lr = 0.1 * (index + 1)
        expected.step({"w": gradients[index]})
    assert bits(weight) == bits(twin)


@pytest.mark.parametrize("order", ["load, capture", "capture, load"])
def test_a_graph_goes_with_a_loaded_state_dict(order):
    plain, replayed = Loop((12, 512, 1024)), Loop((12, 512, 1024))
    for action in order.split(", "):
        if action == "capture":
            graph, _ = captured(replayed.opt.step)
        else:
            replayed.opt.load_state_dict(copy.deepcopy(plain.opt.state_dict()))
    gc.collect()
    plain.opt.step()
    graph.replay()
    assert replayed.bits() == plain.bits()
    replayed.params[0].grad.fill_(torch.nan)
    graph.replay()
    assert replayed.opt.skipped_steps == 1


def test_a_whole_iteration_with_a_dynamic_scale():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
        opt = sst.Muon.for_model(model, lr=0.01, loss_scale="dynamic")

        def iterate():
            with torch.autocast("cuda", torch.float16, cache_enabled=False):
                loss = 100 * model(x).float().square().mean()
            opt.zero_grad()
            opt.scale(loss).backward()
            opt.step()

        return model, opt, iterate

    x = torch.randn(8, 16)
    (model, opt, iterate), (twin, expected, plainly) = make(), make()
    torch.cuda.synchronize()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        iterate()
    torch.cuda.synchronize()
    opt.zero_grad()
    graph, _ = captured(iterate)
    for _ in range(12):
        graph.replay()
    for _ in range(13):
        plainly()
    assert 1 < opt.skipped_steps == expected.skipped_steps < 12
    assert opt.loss_scale == expected.loss_scale
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours, theirs)


def test_cupy_captures_the_core_optimizer():
    cupy = pytest.importorskip("cupy")
    weight, gradient = (cupy.asarray(np.ones(5, np.float32)) for _ in range(2))
    opt = plain_adamw({"w": ss.from_dlpack(weight)})
    opt.step({"w": gradient})
    opt.groups[0].rule.lr = cupy.asarray(np.float32(0.2))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        report = opt.step({"w": gradient})
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
        assert report.grad_norm == pytest.approx(5**0.5)
        assert_close(weight.get(), 0.5, atol=1e-6)


def refused(opt, call, message):
    filler = torch.ones(1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        filler.mul_(1)
        with pytest.raises(ValueError, match=message):
            call()
    opt.step()
    assert not opt.report.skipped


@pytest.mark.parametrize("obstacle", ["window", "error", "accumulate", "changed"])
def test_what_a_graph_cannot_hold_is_refused(obstacle):
    loop = Loop(nonfinite="error" if obstacle == "error" else "skip")
    if obstacle == "window":
        loop.opt.accumulate()
    elif obstacle == "changed":
        loop.opt.param_groups[1]["amsgrad"] = True
    call = loop.opt.accumulate if obstacle == "accumulate" else loop.opt.step
    refused(loop.opt, call, f"{obstacle}.*CUDA graph|CUDA graph.*{obstacle}")


def test_a_rate_that_replays_could_not_follow_is_refused():
    opt = Loop().opt
    opt.param_groups[1]["lr"] = torch.tensor(0.1, device="cpu")
    refused(opt, opt.step, "group 1: lr is on device cpu")


def with_communicator(comm):
    opt = Loop(comm=comm, zero=True).opt
    refused(opt, opt.step, "CUDA graph cannot capture a step with a communicator")


def test_a_communicator_is_refused():
    run_on_ranks("cuda", 2, with_communicator)


def test_the_first_step_can_be_captured():
    sst.AdamW([warm := nn.Parameter(torch.ones(1))]).step()
    weight = nn.Parameter(warm.detach().repeat(5))
    opt, weight.grad = sst.AdamW([weight], lr=0.1, weight_decay=0), torch.ones(5)
    graph, _ = captured(opt.step)
    graph.replay()
    graph.replay()
    assert_close(weight, 0.8, atol=1e-6)


def with_schedules():
    loop = Loop(normuon_beta=0.9, cautious_decay=True, track_norms=True)
    muon, adamw = loop.opt.param_groups
    muon.update(weight_decay=torch.tensor(0.2), momentum=torch.tensor(0.85, dtype=torch.float64))
    adamw.update(weight_decay=torch.tensor(0.3, dtype=torch.float64), cautious_decay=True)
    return loop, [muon["weight_decay"], muon["momentum"], adamw["weight_decay"]]


def test_replays_follow_a_decay_and_a_momentum_on_the_device():
    (eager, eager_values), (replayed, values) = with_schedules(), with_schedules()
    graph, _ = captured(replayed.opt.step)
    for turn in range(1, 4):
        for value in *eager_values, *values:
            value.add_(0.03)
        eager.feed(turn)
        replayed.feed(turn)
        eager.opt.step()
        graph.replay()
        assert list(map(bits, replayed.params)) == list(map(bits, eager.params))
        assert replayed.opt.report.update_norms == pytest.approx(eager.opt.report.update_norms)


@pytest.mark.parametrize(("which", "value"), [(0, -1), (1, 1), (1, torch.nan), (2, torch.inf)])
def test_a_decay_or_momentum_that_would_be_refused_skips_the_replay(which, value):
    loop, values = with_schedules()
    graph, _ = captured(loop.opt.step)
    before = list(map(bits, loop.params))
    values[which].fill_(value)
    graph.replay()
    assert (loop.opt.report.reason, loop.opt.report.weight_norms) == ("nonfinite", None)
    assert list(map(bits, loop.params)) == before


def test_the_first_step_is_captured_on_a_stream_that_torch_deals_out_again():
    graphed, plain, stream = Loop(), Loop(), torch.cuda.Stream()
    for _ in range(31):
        torch.cuda.Stream()
    for loop in graphed, plain:
        for param in loop.params:
            param.grad.fill_(0.5)
    fresh = sst.AdamW(graphed.params)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        fresh.step()
    graph.replay()
    sst.AdamW(plain.params).step()
    assert list(map(bits, graphed.params)) == list(map(bits, plain.params))


ASYNC_ALLOCATOR = """
import gc, torch, shardstep.torch as sst

def run(first, moves):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(96, 300, device="cuda"))
    weight.grad = torch.randn_like(weight)
    opt, graphs = sst.Muon([weight], lr=0.1), []
    for move in first + moves:
        if move == "c":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                opt.step()
            graphs.append(graph)
        elif move == "s":
            opt.step()
        elif move == "o":
            with torch.cuda.stream(other := torch.cuda.Stream()):
                other.wait_stream(torch.cuda.default_stream())
                weight.grad = weight.grad.clone()
                opt.step()
            torch.cuda.synchronize()
        else:
            graphs[int(move)].replay()
    return weight.detach().cpu()

assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
expected = run("s", "sss")
for first, moves in ("s", "cs00"), ("s", "cc101"), ("o", "oos"), ("", "cs0s0"):
    assert torch.equal(run(first, moves), expected), moves
gc.collect()
"""


def test_under_the_asynchronous_allocator_it_is_quiet_and_gives_the_same_bits():
    env = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert run_python("-W", "error::UserWarning", "-c", ASYNC_ALLOCATOR, env=env).stderr == ""


def test_a_scheduled_rate_that_the_graph_would_fix_is_refused():
    opt = sst.AdamW(Loop().params)
    torch.optim.lr_scheduler.StepLR(opt, 1)
    opt.step()
    with pytest.raises(ValueError, match="make lr a tensor on the GPU"):
        captured(opt.step)
    opt.step()
