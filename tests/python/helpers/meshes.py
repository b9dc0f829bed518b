"""A small model of every kind of layer that torch can spread, and the ways to spread it."""

import functools

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import shardstep.torch as sst
from networks import whole

WIDTH = 16


def mesh_of(**sizes):
    return _mesh(torch.ones(1).device.type, tuple(sizes.items()))


@functools.cache
def _mesh(device, sizes):
    """Each new mesh costs process groups, and on a GPU memory."""
    names, shape = zip(*sizes, strict=True)
    with torch.device("cpu"):
        return init_device_mesh(device, shape, mesh_dim_names=names)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.tokens = nn.Embedding(12, WIDTH)
        self.blocks = nn.ModuleDict({"a": Block(), "b": Block()})
        self.head = nn.Linear(WIDTH, 12)

    def forward(self, x):
        x = self.tokens(x) if self.tokens else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) if self.head else x


def stage_of(model, index):
    del model.blocks["ba"[index]]
    setattr(model, ["head", "tokens"][index], None)
    return model


def tensor_parallel(model, mesh):
    """Between layers, activations are cut along the sequence, so norms have Partial gradients."""
    plan = {"tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))}
    plan |= {"head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())}
    plan = {name: style for name, style in plan.items() if getattr(model, name)}
    for name in model.blocks:
        plan[f"blocks.{name}.norm"] = SequenceParallel()
        plan[f"blocks.{name}.up"] = ColwiseParallel(input_layouts=Shard(1))
        plan[f"blocks.{name}.down"] = RowwiseParallel(output_layouts=Shard(1))
    return parallelize_module(model, mesh, plan)


def fsdp(model, mesh, **options):
    for module in *model.blocks.values(), model:
        fully_shard(module, mesh=mesh, **options)
    return model


def by_columns(param):
    return Shard(1) if param.ndim == 2 else None


def spread(model, how, **sizes):
    """Return the model, and this rank's place among those that have data of their own."""
    mesh = mesh_of(**sizes)
    data = tuple(name for name in ("replicas", "dp") if name in sizes)
    if "tp" in sizes:
        tensor_parallel(model, mesh["tp"])
    if data:
        fsdp(model, mesh[data], **({"shard_placement_fn": by_columns} if how == "columns" else {}))
    index, count = 0, 1
    for name in data:
        index, count = index * sizes[name] + mesh.get_local_rank(name), count * sizes[name]
    return model, slice(index, None, count)


def optimizer_for(model, algorithm, **options):
    if algorithm == "adamw":
        return sst.AdamW(model.named_parameters(), lr=0.01, eps=1e-4, max_grad_norm=0.1, **options)
    overrides = {"*.up.weight": {"split": [7, 17]}, "*.down.weight": {"transposed": True}}
    adamw = {"lr": 0.01, "eps": 1e-4}
    return sst.Muon.for_model(
        model, 0.02, adamw=adamw, overrides=overrides, max_grad_norm=0.1, **options
    )


def batch(turn):
    ids = torch.randint(12, (8, 9), generator=torch.Generator().manual_seed(turn), device="cpu")
    return ids.to(torch.ones(1).device)


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def train(model, opt, turn, share=slice(None)):
    ids = batch(turn)[share]
    loss_of(model(ids[:, :-1]), ids[:, 1:]).backward()
    opt.step()
    opt.zero_grad()
    return opt.report


def everything(model, opt):
    """Whole weights and state, by name and key, as lists."""
    names, found = {param: name for name, param in model.named_parameters()}, {}
    params = [param for group in opt.param_groups for param in group["params"]]
    for index, entry in opt.state_dict()["state"].items():
        for key, value in {**entry, "weight": params[index]}.items():
            found[names[params[index]], key] = whole(
                value.int() if value.dtype == torch.int16 else value
            ).tolist()
    return found
