"""Small training runs in any placement, for the checkpoint tests."""

import contextlib
import errno
import json
import math
import os
import threading
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch

import inside
import shardstep as ss
from inside import Notes, checksum_of
from support import bits, state

FORMAT_1 = Path(__file__).parents[1] / "data" / "checkpoint_1"
# Name, shape, dtype and rule.
MIXED = [
    ("one", (1,), torch.float32, "adamw"),
    ("seven", (7,), torch.bfloat16, "adamw"),
    ("thirteen", (13,), torch.float16, "amsgrad"),
    ("unused", (), torch.float32, "adamw"),
    ("empty", (0, 3), torch.float32, "adamw"),
    ("matrix", (5, 7), torch.bfloat16, "muon"),
    ("codes", (3, 3), torch.int8, None),
]
PLACEMENTS = ["whole", "zero", "flat"]


def noise(shape, dtype, seed):
    """The same on every device. It is stored with its axes reversed."""
    values = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(seed), device="cpu")
    values = values if dtype.is_floating_point else values * 50
    return values.to(torch.ones(1).device, dtype).permute(tuple(range(len(shape)))[::-1])


class Run:
    """An optimizer whose weights come from `seed`, and whose gradients do not."""

    def __init__(self, comm=None, placement="whole", specs=MIXED, seed=0, **options):
        self.comm, self.placement, self.specs = comm, placement, specs
        rules = {
            "adamw": ss.AdamW(lr=0.1 + seed),
            "amsgrad": ss.AdamW(lr=0.2, amsgrad=True),
            "muon": ss.Muon(lr=0.3, matrices="flatten"),
            None: None,
        }
        if any(own == "normuon" for *_, own in specs):
            rules["normuon"] = ss.Muon(lr=0.3, matrices="batch", normuon_beta=0.9)
        self.weights = {
            name: self.place(noise(shape, dtype, 100 * seed + i))
            for i, (name, shape, dtype, _) in enumerate(specs)
        }
        groups = [
            ss.Group({name: self.weights[name] for name, *_, own in specs if own == kind}, rule)
            for kind, rule in rules.items()
        ]
        self.opt = ss.Optimizer(groups, comm=comm, zero=placement == "zero", **options)

    def place(self, whole):
        if self.placement != "flat":
            return whole
        return ss.FlatLayout(whole.shape, self.comm.world_size).partition(whole, self.comm.rank)

    def gradients(self, turn):
        own = self.comm.rank if self.placement == "zero" else 0
        placed = {
            name: self.place(noise(shape, dtype, 1000 * turn + 10 * i + own))
            for i, (name, shape, dtype, rule) in enumerate(self.specs)
            # Under ZeRO, some come from one rank alone.
            if rule and name != "unused" and not (own and i % 2)
        }
        return {name: getattr(each, "local", each) for name, each in placed.items()}

    def play(self, moves, first=0):
        """`s` steps, `a` accumulates, `x` skips."""
        for turn, move in enumerate(moves, first):
            if move == "a":
                self.opt.accumulate(self.gradients(turn), count=turn + 1)
            else:
                self.opt.step(None if self.opt.window else self.gradients(turn), skip=move == "x")
        return self

    def holdings(self):
        """This rank's part of everything: {(name, key): (first byte, bytes)}."""
        opt, found = self.opt, {}
        pending = inside.core_of(opt).pending_names()
        for name, shape, _, rule in self.specs:
            weight, arrays = self.weights[name], state(opt, name)
            if name in pending or (opt.window and rule and self.placement == "zero"):
                arrays["pending"] = torch.from_dlpack(inside.core_of(opt).pending(name))
            spans = dict.fromkeys(
                arrays, inside.core_of(opt).state_interval(name) or (0, math.prod(shape))
            )
            arrays["weight"] = torch.from_dlpack(getattr(weight, "local", weight))
            flat = isinstance(weight, ss.Shard)
            spans.update(
                weight=(weight.start, weight.stop) if flat else (0, math.prod(shape)), step=(0, 1)
            )
            if "neuron_variance" in arrays:
                spans["neuron_variance"] = 0, arrays["neuron_variance"].numel()
            for key, array in arrays.items():
                start, stop = spans[key]
                array = array.long() if key == "step" else array  # As the samples have it.
                assert not array.flatten()[stop - start :].any(), "padding stays zero"
                found[name, key] = start * array.itemsize, bits(array.flatten()[: stop - start])
        rules = [repr(group.rule) for group in opt.groups]
        counters = (
            opt.window,
            opt.skipped_steps,
            inside.scaler(opt),
            opt.max_grad_norm,
            opt.nonfinite,
        )
        return found, pending, (rules, counters)


def joined(ranks):
    """The logical run, from every rank's `holdings`."""
    parts, pending = defaultdict(set), {name for _, names, _ in ranks for name in names}
    for found, _, rest in ranks:
        assert rest == ranks[0][2]
        for (name, key), part in found.items():
            if key != "pending" or name in pending:
                parts[name, key].add(part)
    return {key: b"".join(data for _, data in sorted(each)) for key, each in parts.items()}, rest


def everything(run):
    return joined([run.holdings()])


def data_files(folder):
    return sorted(Path(folder).glob("*.safetensors"))


def listing(folder):
    return sorted(os.listdir(folder))


@contextlib.contextmanager
def held_writes(seconds=None):
    """Background saves that begin inside write nothing until its end, or for so many seconds."""
    go, start = threading.Event(), Notes.__init__

    def with_delay(self, *arguments):
        start(self, *arguments)
        finish = self.finish
        self.finish = lambda: (go.wait(60 if seconds is None else seconds), finish())[1]

    try:
        with mock.patch.object(Notes, "__init__", with_delay):
            yield go
    finally:
        if seconds is None:
            go.set()


def failing_writes(call="pwrite"):
    """That system call finds the disk full, on any thread but the main one."""
    real = getattr(os, call)

    def fail(*arguments):
        if threading.current_thread() is threading.main_thread():
            return real(*arguments)
        raise OSError(errno.ENOSPC, "No space left")

    return mock.patch.object(os, call, fail)


def rewrite(folder, change):
    """Change the manifest's content, and give it the checksum to match."""
    path = Path(folder) / "manifest.json"
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps({**content, "checksum": checksum_of(content)}))
