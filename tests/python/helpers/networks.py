"""A small torch model, and the ways to spread it over ranks."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardstep.torch as sst


def network():
    torch.manual_seed(0)
    # Rows that the ranks do not divide, and fewer rows than ranks.
    layers = [nn.Linear(64, 67), nn.Linear(67, 130), nn.Linear(130, 2), nn.Linear(2, 5)]
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh())))


def mesh_of(*shape):
    return init_device_mesh(
        torch.ones(1).device.type, shape, mesh_dim_names=("replicas", "shards")[-len(shape) :]
    )


def wrapped(model, how, world):
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if how != "zero":
        mesh = mesh_of(2, world // 2) if how == "hsdp" else mesh_of(world)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    return model


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def make(model, algorithm, **options):
    if algorithm == "muon":
        return sst.Muon.for_model(model, lr=0.01, max_grad_norm=0.1, **options)
    return sst.AdamW(model.named_parameters(), eps=1e-4, max_grad_norm=0.1, **options)


def train(model, opt, batch):
    model(batch).square().mean().backward()
    opt.step()
    opt.zero_grad()
    return opt.report
