"""The head with its loss, forward and backward: time, memory and error, beside the peers'."""

import functools
import importlib
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

import shardstep.torch as sst
from timing import Call, check, header, once, operations_per_ms, row

SHAPES = (16384, 2048, 128256), (32768, 768, 50257)  # Tokens, width and vocabulary.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def median(call: Call) -> float:
    """The warm-up is long enough for the card to settle at its power limit."""
    for seconds in 0.5, 1.0:
        samples, end = list[float](), time.perf_counter() + seconds
        while len(samples) < 5 or time.perf_counter() < end:
            samples.append(once(call)[1])
    return statistics.median(samples)


def outside_torch() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


class Problem:
    def __init__(
        self, tokens: int, width: int, vocabulary: int, frozen: bool = False, labelled: float = 1
    ) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.hidden = torch.randn(tokens, width).bfloat16().requires_grad_()
            self.weight = (0.02 * torch.randn(vocabulary, width)).bfloat16()
            self.target = torch.randint(vocabulary, (tokens,))
            self.advantages = (0.5 + torch.rand(tokens)) / tokens
            self.target[torch.rand(tokens) >= labelled] = -100
        self.weight.requires_grad_(not frozen)

    @property
    def floor(self) -> float:
        return 6 * len(self.hidden) * self.weight.numel() / operations_per_ms()

    def both_ways(self, loss_of: Loss) -> tuple[Tensor, ...]:
        loss = loss_of(self.hidden, self.weight, self.target)
        wanted = [each for each in (self.hidden, self.weight) if each.requires_grad]
        return loss.detach(), *torch.autograd.grad(loss, wanted)

    def cost(self, loss_of: Loss) -> tuple[float, int]:
        """Return the milliseconds, and the peak in bytes with the gradients."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() + outside_torch()
        ms = median(lambda: self.both_ways(loss_of))
        return ms, torch.cuda.max_memory_allocated() + outside_torch() - before

    @functools.cache  # noqa: B019
    def exact(self, weighted: bool) -> list[Tensor]:
        """In float32, a few tokens at a time."""
        hidden, weight = (
            each.detach().float().requires_grad_() for each in (self.hidden, self.weight)
        )
        total = hidden.new_zeros(())
        for part in (slice(at, at + 1024) for at in range(0, len(hidden), 1024)):
            losses = F.cross_entropy(hidden[part] @ weight.T, self.target[part], reduction="none")
            loss = losses @ self.advantages[part] if weighted else losses.sum() / len(hidden)
            loss.backward()  # type: ignore[no-untyped-call]
            total += loss.detach()
        assert hidden.grad is not None
        assert weight.grad is not None
        return [total, hidden.grad, weight.grad]

    def measure(self, title: str, loss_of: Loss, weighted: bool = False) -> None:
        exact, found = self.exact(weighted), self.both_ways(loss_of)
        check(title, found, exact, 4e-3 if title.startswith("shardstep") else 0.1)
        error = float(torch.dist(found[2].float(), exact[2]) / torch.linalg.norm(exact[2]))
        gradients = sum(each.nbytes for each in found)
        del found
        ms, peak = self.cost(loss_of)
        row(title, ms, ms / self.floor, f"{(peak - gradients) / 2**30:.3f}", 1000 * error)


def plain(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy((hidden @ weight.T).float(), target, reduction=reduction)


def ours(problem: Problem, title: str) -> None:
    each = functools.partial(sst.linear_cross_entropy, reduction="none")
    problem.measure(f'{title}, `"mean"`', sst.linear_cross_entropy)
    problem.measure(f'{title}, `"none"`', lambda *given: each(*given).mean())


def fused_peers() -> dict[str, Loss]:
    """Return those that are installed, and take any vocabulary."""
    found: dict[str, Loss] = {}
    if importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.fused_linear_cross_entropy")
        fused = liger.LigerFusedLinearCrossEntropyLoss()
        found["Liger"] = lambda hidden, weight, target: fused(weight, hidden, target)
    if importlib.util.find_spec("cut_cross_entropy"):
        cut = importlib.import_module("cut_cross_entropy")
        found["Cut Cross Entropy"] = cut.linear_cross_entropy
    return found


def peers(vocabulary: int) -> dict[str, Loss]:
    found: dict[str, Loss] = {"compiled torch": torch.compile(plain, dynamic=False)}
    if hasattr(F, "linear_cross_entropy"):
        found["`F.linear_cross_entropy`"] = functools.partial(
            F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions()
        )
    found |= fused_peers()
    # It wants aligned rows, and tuning it takes many minutes.
    if importlib.util.find_spec("quack") and vocabulary % 8 == 0:
        quack = importlib.import_module("quack.linear_cross_entropy")
        found["quack, untuned"] = functools.partial(quack.chunked_linear_cross_entropy, tuned=False)
    return found


def weighted(problem: Problem) -> None:
    """Each token's loss has a factor of its own, as in reinforcement learning."""

    def of(losses_of: Callable[..., Tensor]) -> Loss:
        return lambda *given: losses_of(*given, reduction="none") @ problem.advantages

    problem.measure('shardstep, `"none"`, weighted', of(sst.linear_cross_entropy), True)
    problem.measure("compiled torch, weighted", torch.compile(of(plain), dynamic=False), True)


def with_logits(problem: Problem) -> None:
    size = len(problem.weight)
    module = sst.VocabParallelEmbedding.from_shard(problem.weight, size)
    problem.weight = module.weight
    problem.measure(
        f"shardstep with `logits`, {size} columns",
        lambda hidden, _, target: module.cross_entropy(module.logits(hidden), target),
    )


def table() -> None:
    for tokens, width, vocabulary in SHAPES:
        problem = Problem(tokens, width, vocabulary)
        header(f"{tokens} x {width} x {vocabulary}", "ms", "floors", "GiB", "error, in 1/1000")
        row("floor", problem.floor, 1.0, "", "")
        ours(problem, "shardstep")
        weighted(problem)
        with mock.patch.dict(os.environ, SHARDSTEP_PRODUCTS="cublas"):
            ours(problem, "shardstep without Hopper's kernel")
        for title, loss_of in peers(vocabulary).items():
            problem.measure(title, loss_of)
        with_logits(problem)
        if vocabulary % 64:
            with_logits(Problem(tokens, width, vocabulary + -vocabulary % 64))
        Problem.exact.cache_clear()
