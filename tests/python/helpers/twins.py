"""Runs one program with and without offload, and compares every bit."""

import torch

import shardstep.torch as sst
from inside import local

BF16 = torch.bfloat16
SMALL = [((33, 20), BF16), ((20,), torch.float32), ((64, 130), torch.float16), ((9000,), BF16)]


def piece_bytes():
    """About what a step moves at a time."""
    return 60 << 20 if torch.empty(0).is_cuda else 1 << 20


class Run:
    """Parameters whose gradients are drawn from a seed, and arrive through autograd."""

    def __init__(self, offload, specs=SMALL, make=sst.AdamW, **options):
        torch.manual_seed(0)
        self.params = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape, dtype in specs]
        self.offload, self.make, self.options = offload, make, options
        self.opt, self.seen = self.optimizer(offload), []

    def optimizer(self, offload):
        named = [(f"p{at}", param) for at, param in enumerate(self.params)]
        return self.make(named, offload=offload, **self.options)

    def loss(self, seed, used=None):
        torch.manual_seed(seed)
        used = self.params if used is None else [self.params[at] for at in used]
        return sum((it * torch.randn_like(it)).sum(dtype=torch.float32) for it in used)

    def backward(self, seed, used=None):
        self.loss(seed, used).backward()

    def step(self, **options):
        self.opt.step(**options)
        self.seen.append(report_of(self.opt))
        self.opt.zero_grad()

    def train(self, steps=2, first=0):
        for seed in range(first, first + steps):
            self.backward(seed)
            self.step()
        return self

    def everything(self):
        return [self.seen, *everything(self.opt)]


def report_of(opt):
    report = opt.report
    return repr([report.reason, report.grad_norm, report.clip, report.grad_norms])


def everything(opt):
    params = [param for group in opt.param_groups for param in group["params"]]
    return [
        {"weight": local(param).detach().clone()}
        | {key: each.clone() for key, each in opt.state.get(param, {}).items()}
        for param in params
    ]


def assert_same(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        own, theirs = (
            local(each).to(local(expected).device).contiguous().view(-1).view(torch.uint8)
            for each in (actual, expected)
        )
        assert torch.equal(own, theirs)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def assert_twins(offload, program, **options):
    """`program(run)` may return more to compare."""
    results = []
    for each in offload, None:
        run = Run(each, **options)
        results.append([program(run), run.everything()])
    assert_same(*results)
    assert results[0][1][0], "the program takes no step"
