"""The head beside compiled torch on shapes that are drawn from a seed, in time and in memory."""

import math
import os
import random
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

import shardstep.torch as sst
from head import Loss, median, plain
from timing import check, header, row

SHAPES = 12
MOST_LOGITS = 1 << 32  # torch holds them all, and so must the card.


class Shape(NamedTuple):
    tokens: int
    width: int
    vocabulary: int
    frozen: bool
    labelled: float


def draw(seed: int) -> Iterator[Shape]:
    """Sizes are uniform in their logarithm. Half of the vocabularies are padded, as models' are."""
    generator = random.Random(seed)

    def size(least: int, most: int, unit: int) -> int:
        return unit * round(math.exp(generator.uniform(math.log(least), math.log(most))) / unit)

    while True:
        tokens, width = size(256, 65536, 1), size(384, 8192, 64)
        vocabulary = size(8192, 262144, generator.choice([1, 64]))
        labelled = generator.choice([1, generator.uniform(0.02, 1)])
        if tokens * vocabulary * labelled <= MOST_LOGITS:
            yield Shape(tokens, width, vocabulary, generator.random() < 0.25, labelled)


def dropping_ignored(loss_of: Loss) -> Loss:
    def call(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        (places,) = (target >= 0).nonzero(as_tuple=True)
        return loss_of(hidden[places], weight, target[places])

    return call


def measure(shape: Shape, peer: Loss) -> list[tuple[float, float]]:
    """Return our milliseconds and peak MiB, gradients included, and then the peer's."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        hidden = torch.randn(shape.tokens, shape.width, dtype=torch.bfloat16, requires_grad=True)
        weight = 0.02 * torch.randn(shape.vocabulary, shape.width, dtype=torch.bfloat16)
        target = torch.randint(shape.vocabulary, (shape.tokens,))
        target[torch.rand(shape.tokens) >= shape.labelled] = -100
    wanted = [hidden] if shape.frozen else [hidden, weight.requires_grad_()]
    losses = sst.linear_cross_entropy, peer if shape.labelled == 1 else dropping_ignored(peer)

    def both_ways(loss_of: Loss) -> list[Tensor]:
        loss = loss_of(hidden, weight, target)
        return [loss.detach(), *torch.autograd.grad(loss, wanted)]

    def cost(loss_of: Loss) -> tuple[float, float]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ms = median(lambda: both_ways(loss_of))
        return ms, (torch.cuda.max_memory_allocated() - before) / 2**20

    check(str(shape), both_ways(losses[0]), [each.float() for each in both_ways(losses[1])], 0.02)
    return [cost(each) for each in losses]


def table() -> None:
    seed = int(os.environ.get("SHARDSTEP_SEED", "0"))
    titles = "ms", "torch, ms", "MiB", "torch, MiB"
    header(f"seed {seed}: tokens x width x vocabulary", "weight", "labelled", *titles)
    ratios = []
    for shape in islice(draw(seed), SHAPES):
        torch.compiler.reset()
        (ms, mib), (peer_ms, peer_mib) = measure(shape, torch.compile(plain, dynamic=False))
        sizes, weight = " x ".join(map(str, shape[:3])), "frozen" if shape.frozen else "trained"
        row(sizes, weight, f"{shape.labelled:.0%}", ms, peer_ms, round(mib), round(peer_mib))
        ratios.append((ms / peer_ms, mib / peer_mib))
    time, memory = map(max, zip(*ratios, strict=True))
    print(f"\nThe worst ratio to compiled torch is {time:.2f} in time and {memory:.2f} in memory.")
