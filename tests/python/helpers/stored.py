"""The run that `data/for_model_2` holds: batch norm, frozen layers and a scheduler.

Under each routing it was stored after three steps: by `save`, as a state dict, and by
torch.distributed.checkpoint with and without `get_state_dict`; under "careful" also flattened.
`after` has the model two steps on.
"""

from pathlib import Path

import torch
from torch import nn

import shardstep.torch as sst

SAMPLES = Path(__file__).parents[1] / "data" / "for_model_2"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed, self.qkv, self.up = nn.Linear(6, 6), nn.Linear(6, 18), nn.Linear(6, 6)

    def forward(self, x):
        return x + self.up(self.qkv(self.fixed(x)).unflatten(-1, (3, 6)).prod(-2))


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem, self.norm = nn.Conv1d(2, 6, 1), nn.BatchNorm1d(6)
        self.mixer = nn.Conv1d(6, 6, 1).requires_grad_(False)
        self.blocks, self.head = nn.Sequential(Block()), nn.Linear(6, 3)
        self.blocks[0].fixed.requires_grad_(False)

    def forward(self, x):
        return self.head(self.blocks(self.mixer(self.norm(self.stem(x))).mean(2)))


def set_up(model, **options):
    opt = sst.Muon.for_model(model, lr=0.02, max_grad_norm=1.0, **options)
    return opt, torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.8**step)


def train(model, opt, scheduler, steps):
    for step in steps:
        batch = torch.randn(8, 2, 4, generator=torch.Generator().manual_seed(step), device="cpu")
        model(batch.to(model.head.bias.device)).square().mean().backward()
        opt.step()
        opt.zero_grad()
        scheduler.step()
