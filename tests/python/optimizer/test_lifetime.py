"""Random lives of a run, on changing ranks and placements, against the float64 reference.

SHARDSTEP_LIVES sets how many there are.
"""

import io
import math
import os
import random
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import inside
import reference
import shardstep.torch as sst
from inside import parse
from runs import data_files, noise
from support import DTYPES, assert_close, master, relative_error

# With a window open, these are plain steps.
CHANGES = ["freeze", "freeze", "remove", "regroup", "load", "state dict", "state dict", "dcp"]
KINDS = ["step"] * 4 + ["accumulate"] * 3 + ["skip", "options", "options", *CHANGES]
GROUPS = [{}, {"algorithm": "adamw"}, {"algorithm": "adamw", "amsgrad": True}]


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

    @property
    def chosen(self):
        """The parameter that it freezes, thaws or removes. The first is always trained."""
        return 1 + self.seed % (len(self.present) - 1)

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
        (rng.randint(1, 3), rng.choice(placements), [move() for _ in range(12)]) for _ in range(4)
    ]


class Life:
    """One rank's parameters and optimizer. Each start shuffles the names, and may offload."""

    def __init__(self, comm, specs, placement):
        self.comm, self.specs, self.zero = comm, specs, placement == "zero"
        device = torch.ones(1).device.type
        self.mesh = placement == "rows" and init_device_mesh(device, (comm.world_size,))

    def placed(self, whole):
        if whole is None or not self.mesh:
            return whole
        return distribute_tensor(whole.contiguous(), self.mesh, [Shard(0)], src_data_rank=None)

    def start(self, weights, frozen, seed):
        self.params = torch.nn.ParameterList(
            torch.nn.Parameter(weight, i not in frozen) for i, weight in enumerate(weights)
        )
        named = random.Random(seed).sample(list(self.params.named_parameters()), len(weights))
        groups = [
            {"params": [(n, p) for n, p in named if self.specs[int(n)].group == group], **options}
            for group, options in enumerate(GROUPS)
        ]
        comm, offload = None if self.mesh else self.comm, [None, "state"][seed % 2]
        self.opt = sst.Muon(groups, offload=offload, zero=self.zero, comm=comm)

    def restart(self, way, seed, folder):
        params, old = self.params, self.opt
        if way == "load":
            old.save(folder)
        elif way == "state dict":
            torch.save(old.state_dict(), file := io.BytesIO())
        else:
            params.requires_grad_()  # torch leaves out the state of frozen parameters.
            dcp.save(get_optimizer_state_dict(params, old), checkpoint_id=folder)
        frozen = {i for i, param in enumerate(params) if not param.requires_grad}
        self.start([param.detach().clone() for param in params], frozen, seed)
        self.opt.max_grad_norm, self.opt.loss_scale = old.max_grad_norm, inside.given_scale(old)
        self.opt.scale(torch.ones(()))
        if way == "load":
            self.opt.load(folder)
        elif way == "state dict":
            self.opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        else:
            packed = get_optimizer_state_dict(self.params, self.opt)
            # As in torch, a parameter that has had no step may have no state.
            planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
            dcp.load(packed, checkpoint_id=folder, planner=planner)
            set_optimizer_state_dict(self.params, self.opt, packed)

    def give_gradients(self, move):
        for index, (param, spec) in enumerate(zip(self.params, self.specs, strict=True)):
            param.grad = self.placed(move.gradient(index, spec)) if param.requires_grad else None

    def step(self, move):
        if self.opt.window is None:
            self.give_gradients(move)
        self.opt.step(skip=move.kind == "skip")
        self.params.zero_grad()
        return self.opt.report.reason, self.opt.report.grad_norm

    def play(self, move, folder):
        """Return what its step reported, if it has one."""
        opt, closed, report = self.opt, self.opt.window is None, None
        if move.kind == "accumulate":
            # Under ZeRO a micro-batch comes from one rank, and a step's gradients from all.
            if mine := not self.zero or move.seed % self.comm.world_size == self.comm.rank:
                self.give_gradients(move)
            opt.accumulate(move.count * mine)
        elif move.kind == "options":
            for group in opt.param_groups:
                group.update(lr=move.options["lr"], weight_decay=move.options["weight_decay"])
            opt.max_grad_norm = move.options["max_grad_norm"]
            if closed:
                opt.loss_scale = move.options["loss_scale"]
                opt.scale(torch.ones(()))
        elif move.kind in ("step", "skip") or not closed:
            report = self.step(move)
        elif move.kind == "freeze":
            self.params[move.chosen].requires_grad ^= True
        elif move.kind == "remove":
            listed = opt.param_groups[self.specs[move.chosen].group]["params"]
            listed[:] = [param for param in listed if param is not self.params[move.chosen]]
            report = self.step(move)
            listed.append(self.params[move.chosen])
        elif move.kind == "regroup":
            group = opt.param_groups.pop()
            report = self.step(move)
            opt.add_param_group(group)
        else:
            self.restart(move.kind, move.seed, folder / str(move.seed))
        return report


def live(comm, specs, placement, moves, frozen, scale, folder):
    """Return what each step reported."""
    life, resumed = Life(comm, specs, placement), (folder / "manifest.json").exists()
    weights = [life.placed(spec.values(i + 100 * resumed)) for i, spec in enumerate(specs)]
    life.start(weights, frozen, moves[0].seed)
    life.opt.loss_scale = scale
    life.opt.scale(torch.ones(()))
    if resumed:
        life.opt.load(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "shardstep skipped|state_dict: under zero")
        reports = [report for move in moves if (report := life.play(move, folder))]
        life.opt.save(folder)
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
        self.sums, self.count, self.frozen = None, 0, set()

    def play(self, move):
        kind = "step" if move.kind in CHANGES and self.sums is not None else move.kind
        last_group = {i for i, spec in enumerate(self.specs) if spec.group == 2}
        idle = self.frozen | {"remove": {move.chosen}, "regroup": last_group}.get(kind, set())
        given = {i: move.gradient(i, spec) for i, spec in enumerate(self.specs) if i not in idle}
        given = {i: each.double() for i, each in given.items() if each is not None and each.numel()}
        if move.kind == "accumulate":
            self.sums = self.sums or {}
            self.sums.update({i: self.sums.get(i, 0) + each for i, each in given.items()})
            self.count += move.count
        elif move.kind == "options":
            self.take(**move.options)
        elif kind in ("freeze", "dcp"):
            self.frozen = self.frozen ^ {move.chosen} if kind == "freeze" else set()
        elif kind in ("step", "skip", "remove", "regroup"):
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
        assert (manifest.guard.skipped_steps, manifest.guard.loss_scale) == (self.skips, self.scale)
        assert (manifest.guard.window and manifest.guard.window.count) == (
            None if self.sums is None else self.count
        )
        files = {path.name: load_file(path) for path in data_files(folder)}
        for record in filter(lambda record: record.size, manifest.parameters):
            parts = [files[manifest.files[i].name] for i in record.files]
            found = {
                key: torch.cat([part[f"{key}:{record.name}"].flatten() for part in parts]).view(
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
                assert (record.step or 0) == rule.steps
                assert_close(weight, rule.weight, atol=1e-4)
                moments = {"exp_avg": rule.first, "exp_avg_sq": rule.second}
            for key, values in moments.items():
                assert (found.get(key, 0) - values).norm() <= 1e-5 * values.norm()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDSTEP_LIVES", 6))))
@pytest.mark.slow_on_gpu
def test_a_random_life_follows_float64(on_ranks, tmp_path, seed):
    specs, ranges = draw(random.Random(seed))
    with torch.device("cpu"):
        expected = Expected(specs)
        for world, placement, moves in ranges:
            frozen, scale = expected.frozen, "dynamic" if expected.dynamic else expected.scale
            reports = [report for move in moves if (report := expected.play(move))]
            found = on_ranks(world, live, specs, placement, moves, frozen, scale, tmp_path)
            assert found == [reports] * world
            expected.check(tmp_path)
