"""Random lives of a run, on changing ranks and placements, against the float64 reference.

SHARDSTEP_LIVES sets how many there are.
"""

import copy
import math
import os
import random
import warnings
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import reference
import shardstep.torch as sst
from runs import data_files, noise
from shardstep._checkpoint.schema import parse
from support import DTYPES, assert_close, master, relative_error

KINDS = ["step"] * 4 + ["accumulate"] * 3 + ["skip", "options", "options", "state dict"]


@dataclass
class Spec:
    shape: tuple
    dtype: torch.dtype
    group: int  # Muon, AdamW, or AdamW with amsgrad.
    reversed: bool

    def values(self, seed):
        values = noise(self.shape, self.dtype, seed)
        return values if self.reversed else values.contiguous()


@dataclass
class Move:
    kind: str
    seed: int
    present: list
    spoiled: int | None
    count: int
    options: dict

    def gradient(self, index, spec):
        if not self.present[index]:
            return None
        values = spec.values(self.seed + index)
        return values.fill_(torch.nan) if index == self.spoiled else values


def draw(rng):
    """Return the parameters, and for each stretch between two saves its ranks and moves."""
    specs = []
    for group in [0, 1, 2, *rng.choices(range(3), k=3)]:
        sizes = [1, 2, 7, 40, 131] if group == 0 else [0, 1, 3, 5, 33, 100]
        shape = tuple(rng.choices(sizes, k=2 if group == 0 else rng.randint(1, 2)))
        specs.append(Spec(shape, rng.choice(DTYPES), group, rng.random() < 0.5))

    def move():
        options = {
            "lr": rng.choice([0, 0.01, 0.1]),
            "weight_decay": rng.choice([0, 0.3]),
            "max_grad_norm": rng.choice([None, 0.5, 1e4]),
            "loss_scale": rng.choice([1, 3, "dynamic"]),
        }
        present = [rng.random() < 0.8 for _ in specs]
        spoiled = rng.randrange(len(specs)) if rng.random() < 0.15 else None
        return Move(
            rng.choice(KINDS), rng.randrange(1 << 30), present, spoiled, rng.randint(0, 5), options
        )

    placements = "whole", "zero", "rows"
    return specs, [
        (rng.randint(1, 3), rng.choice(placements), [move() for _ in range(8)]) for _ in range(4)
    ]


def live(comm, specs, placement, moves, folder):
    """Return what each step reported."""
    mesh = placement == "rows" and init_device_mesh(torch.ones(1).device.type, (comm.world_size,))

    def placed(whole):
        if whole is None or not mesh:
            return whole
        return distribute_tensor(whole.contiguous(), mesh, [Shard(0)], src_data_rank=None)

    resumed = (folder / "manifest.json").exists()
    params = [torch.nn.Parameter(placed(s.values(i + 100 * resumed))) for i, s in enumerate(specs)]
    groups = [
        {
            "params": [(str(i), params[i]) for i, s in enumerate(specs) if s.group == group],
            **options,
        }
        for group, options in enumerate(
            [{}, {"algorithm": "adamw"}, {"algorithm": "adamw", "amsgrad": True}]
        )
    ]
    opt = sst.Muon(groups, zero=placement == "zero", comm=None if mesh else comm)
    if resumed:
        opt.load(folder)
    reports = []
    warnings.filterwarnings("ignore", "shardstep skipped|state_dict: under zero|loss_scale is")
    for move in moves:
        closed = opt.window is None
        # Under ZeRO a micro-batch comes from one rank, and a step's gradients from all.
        mine = placement != "zero" or move.seed % comm.world_size == comm.rank
        if mine if move.kind == "accumulate" else closed and move.kind in ("step", "skip"):
            for index, (param, spec) in enumerate(zip(params, specs, strict=True)):
                param.grad = placed(move.gradient(index, spec))
        if move.kind == "accumulate":
            opt.accumulate(move.count * mine)
        elif move.kind in ("step", "skip"):
            opt.step(skip=move.kind == "skip")
            opt.zero_grad()
            reports.append((opt.report.reason, opt.report.grad_norm))
        elif move.kind == "options":
            for group in opt.param_groups:
                group.update(lr=move.options["lr"], weight_decay=move.options["weight_decay"])
            opt.max_grad_norm = move.options["max_grad_norm"]
            if closed:
                opt.loss_scale = move.options["loss_scale"]
        elif closed:
            packed = copy.deepcopy(opt.state_dict())
            for entry in opt.state.values():
                for value in entry.values():
                    value.zero_()
            opt.load_state_dict(packed)
    opt.save(folder)
    warnings.simplefilter("error", RuntimeWarning)
    return reports


class Expected:
    def __init__(self, specs):
        self.specs = specs
        self.rules = [
            reference.AdamW(s.values(i), amsgrad=s.group == 2)
            if s.group
            else reference.Muon(s.values(i))
            for i, s in enumerate(specs)
        ]
        self.slack = [0.0] * len(specs)  # What the accuracy rule has allowed Muon so far.
        self.limit, self.scale, self.dynamic, self.skips = None, 1, False, 0
        self.sums, self.count = None, 0

    def play(self, move):
        given = {i: move.gradient(i, spec) for i, spec in enumerate(self.specs)}
        given = {i: each.double() for i, each in given.items() if each is not None and each.numel()}
        if move.kind == "accumulate":
            self.sums = self.sums or {}
            self.sums.update({i: self.sums.get(i, 0) + each for i, each in given.items()})
            self.count += move.count
        elif move.kind == "options":
            self.take(**move.options)
        elif move.kind in ("step", "skip"):
            gradients, count = (given, 1) if self.sums is None else (self.sums, self.count)
            self.sums, self.count = None, 0
            reason, norm = (
                ("requested", None) if move.kind == "skip" else self.step(gradients, count)
            )
            self.skips += reason is not None
            return reason, norm and pytest.approx(norm, rel=1e-6)
        return None

    def take(self, lr, weight_decay, max_grad_norm, loss_scale):
        for rule in self.rules:
            rule.lr, rule.weight_decay = lr, weight_decay
        self.limit = max_grad_norm
        if self.sums is None and not (self.dynamic and loss_scale == "dynamic"):
            self.dynamic = loss_scale == "dynamic"
            self.scale = 65536 if self.dynamic else loss_scale

    def step(self, gradients, count):
        if not gradients or not count:
            return "empty", None
        clipped, norm = reference.guard(gradients.values(), self.limit, self.scale * count)
        if math.isnan(norm):
            self.scale /= 2 if self.dynamic else 1
            return "nonfinite", math.inf
        for index, gradient in zip(gradients, clipped, strict=True):
            rule = self.rules[index]
            rule.step(gradient)
            if isinstance(rule, reference.Muon):
                direction = (1 - rule.momentum) * gradient + rule.momentum * rule.buffer
                exact = reference.orthogonalize(direction)
                rough = relative_error(
                    reference.orthogonalize(direction, dtype=torch.bfloat16), exact
                )
                self.slack[index] += rule.lr * rule.scale * float(exact.norm()) * max(0.03, rough)
        return None, norm

    def check(self, folder):
        manifest = parse((folder / "manifest.json").read_bytes())
        assert (manifest.skips[0], manifest.guard["loss_scale"]) == (self.skips, self.scale)
        assert (manifest.window and manifest.window.count) == (
            None if self.sums is None else self.count
        )
        files = {path.name: load_file(path) for path in data_files(folder)}
        for record in filter(lambda record: record.size, manifest.parameters):
            parts = [files[manifest.files[i].name] for i in record.files]
            found = {
                key: torch.cat([part[record.label(key)].flatten() for part in parts]).view(
                    record.shape
                )
                for key in record.arrays
            }
            rule, weight = self.rules[int(record.name)], master(found["weight"], found)
            if isinstance(rule, reference.Muon):
                assert (weight - rule.weight).norm() <= self.slack[
                    int(record.name)
                ] + 1e-5 * rule.weight.norm()
                moments = {"momentum_buffer": rule.buffer}
            else:
                assert record.step == rule.steps
                assert_close(weight, rule.weight, atol=1e-4)
                moments = {"exp_avg": rule.first, "exp_avg_sq": rule.second}
            for key, values in moments.items():
                assert (found[key] - values).norm() <= 1e-5 * values.norm()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDSTEP_LIVES", 6))))
def test_a_random_life_follows_float64(on_ranks, tmp_path, seed):
    specs, stretches = draw(random.Random(seed))
    with torch.device("cpu"):
        expected = Expected(specs)
        for world, placement, moves in stretches:
            reports = [report for move in moves if (report := expected.play(move))]
            assert on_ranks(world, live, specs, placement, moves, tmp_path) == [reports] * world
            expected.check(tmp_path)
