"""The head beside compiled torch on shapes that are drawn from a seed, in time and in memory."""

import importlib
import importlib.util
import math
import os
import random
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

import shardstep.torch as sst
from head import Loss, Problem, plain
from timing import check, header, row

SHAPES = 12
MOST_LOGITS = 1 << 32  # torch holds them all, and so must the card.


class Shape(NamedTuple):
    tokens: int
    width: int
    vocabulary: int
    frozen: bool
    labelled: float


FINE_TUNING = Shape(16384, 2048, 128256, False, 0.25)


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


def trl_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """With the settings that its trainers give it, and none of its optional outputs."""
    chunked = importlib.import_module("trl.kernels").ChunkedLogProbFunction
    log_probs: Tensor = chunked.apply(hidden, weight, None, target, 1.0, 32768, None, 1.0, ())[0]
    return -log_probs.mean()


def compare(shape: Shape, peer: Loss) -> tuple[float, float, float]:
    """Print a row, and return our ratios to the peer in time and in memory, and our further MiB."""
    problem = Problem(*shape)
    losses = sst.linear_cross_entropy, peer if shape.labelled == 1 else dropping_ignored(peer)
    found = map(problem.both_ways, losses)
    check(str(shape), next(found), [each.float() for each in next(found)], 0.02)
    (ms, peak), (peer_ms, peer_peak) = map(problem.cost, losses)
    sizes, weight = " x ".join(map(str, shape[:3])), "frozen" if shape.frozen else "trained"
    row(sizes, weight, f"{shape.labelled:.0%}", ms, peer_ms, peak >> 20, peer_peak >> 20)
    return ms / peer_ms, peak / peer_peak, (peak - peer_peak) / 2**20


def table() -> None:
    def begin(title: str, peer: str) -> None:
        header(title, "weight", "labelled", "ms", f"{peer}, ms", "MiB", f"{peer}, MiB")

    seed = int(os.environ.get("SHARDSTEP_SEED", "2"))
    begin(f"seed {seed}: tokens x width x vocabulary", "torch")
    ratios = []
    for shape in islice(draw(seed), SHAPES):
        torch.compiler.reset()
        ratios.append(compare(shape, torch.compile(plain, dynamic=False)))
    time, memory, more = map(max, zip(*ratios, strict=True))
    print(f"\nThe worst ratio to compiled torch is {time:.2f} in time and {memory:.2f} in memory.")
    print(f"The most that we take beyond its memory is {more:.0f} MiB.")
    if importlib.util.find_spec("trl"):
        begin("tokens x width x vocabulary", "TRL")
        compare(FINE_TUNING, trl_head)
