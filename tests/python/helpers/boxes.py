"""Random tilings of tensors, and core optimizers over them."""

import itertools
import random

import torch

import shardstep as ss
from inside import core_of
from runs import noise
from support import state

WHOLE = "step", "neuron_variance"


def cut(pick, box, pieces):
    """Halve boxes at random, so that the result need not be a grid. Some may be empty."""
    boxes = [box]
    while len(boxes) < pieces and box[1]:
        offset, size = boxes.pop(pick.randrange(len(boxes)))
        axis = pick.randrange(len(size))
        at = pick.randint(0, size[axis])
        for start, count in (0, at), (at, size[axis] - at):
            boxes.append(
                (replaced(offset, axis, offset[axis] + start), replaced(size, axis, count))
            )
    return boxes


def replaced(values, axis, value):
    return (*values[:axis], value, *values[axis + 1 :])


def random_layout(seed, specs, world):
    """For each name: each rank's box, "whole", or None if the rank does not list it."""
    pick, layout = random.Random(seed), {}
    for name, shape, *_ in specs:
        ranks = pick.sample(range(world), pick.randint(1, world))
        boxes = cut(pick, ((0,) * len(shape), shape), pick.randint(1, len(ranks)))
        if len(boxes) == 1 and pick.random() < 0.5:
            boxes = ["whole"]
        held = dict(zip(ranks, itertools.cycle(boxes)))
        layout[name] = [held.get(rank) for rank in range(world)]
    return layout


def inside(tensor, box):
    if box == "whole":
        return tensor
    return tensor[tuple(slice(start, start + count) for start, count in zip(*box, strict=True))]


class BoxRun:
    """As `Run`, with each rank's groups in an order of its own. A spec ends with its rule."""

    def __init__(self, comm, specs, layout=None, seed=0, **options):
        rank = comm.rank if comm else 0
        self.specs = specs
        self.boxes = {name: layout[name][rank] if layout else "whole" for name, *_ in specs}
        self.locals, groups = {}, [ss.Group({})]
        for index, (name, shape, dtype, rule) in enumerate(specs):
            if (box := self.boxes[name]) is None:
                continue
            # The copy keeps `noise`'s order of axes.
            own = self.locals[name] = inside(noise(shape, dtype, 100 * seed + index), box).clone()
            weight = own if box == "whole" else ss.Shard.box(own, shape, box[0])
            groups.append(ss.Group({name: weight}, rule and rule()))
        random.Random(rank).shuffle(groups)
        self.opt = ss.Optimizer(groups, comm=comm, **options)

    def play(self, moves, first=0):
        for turn, move in enumerate(moves, first):
            gradients = {
                name: inside(noise(shape, dtype, 1000 * turn + 10 * index + 1), self.boxes[name])
                for index, (name, shape, dtype, rule) in enumerate(self.specs)
                if rule and self.boxes[name] is not None
            }
            if move == "a":
                self.opt.accumulate(gradients, count=turn + 1)
            else:
                self.report = self.opt.step(None if self.opt.window else gradients)
        return self

    def holdings(self):
        """{(name, key): (box, values)}."""
        found, pending = {}, core_of(self.opt).pending_names()
        for name, own in self.locals.items():
            arrays = {"weight": own, **state(self.opt, name)}
            if name in pending:
                arrays["pending"] = torch.from_dlpack(core_of(self.opt).pending(name))
            for key, array in arrays.items():
                box, shape = (
                    ("whole", array.shape) if key in WHOLE else (self.boxes[name], own.shape)
                )
                if key == "packed_moments":
                    array = array[..., 0] + 256 * array[..., 1].int()
                # Not as tensors, which would travel between processes in shared memory.
                found[name, key] = box, array.reshape(shape).double().cpu().numpy()
        return found


def assembled(specs, ranks):
    """The whole arrays, from every rank's `holdings`. Replicas must have the same bits."""
    shapes, whole = {name: shape for name, shape, *_ in specs}, {}
    for found in ranks:
        for (name, key), (box, values) in found.items():
            if values.size:
                blank = torch.full(
                    values.shape if key in WHOLE else shapes[name], torch.nan, device="cpu"
                )
                part = inside(whole.setdefault((name, key), blank.double()), box)
                values = torch.from_numpy(values)
                assert part.isnan().all() or torch.equal(part, values), (name, key)
                part.copy_(values)
    assert not any(each.isnan().any() for each in whole.values())
    return whole


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
