"""A Llama with a tied table, up to its last hidden state."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

VOCABULARY = 128256


class Sizes(NamedTuple):
    width: int
    hidden: int
    layers: int
    head: int
    key_value: int


LLAMA_1B, LLAMA_3B = Sizes(2048, 8192, 16, 64, 512), Sizes(3072, 8192, 28, 128, 1024)


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, hidden, _, self.head, key_value = sizes
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, key_value, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        normed = self.norm1(x)
        q, k, v = (
            each(normed).unflatten(2, (-1, self.head)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(
            rotated(q, angles), rotated(k, angles), v, is_causal=True, enable_gqa=True
        )
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return torch.add(x, self.down(F.silu(self.gate(normed)) * self.up(normed)))


class Llama(nn.Module):
    def __init__(self, sizes: Sizes = LLAMA_1B, checkpointed: bool = False) -> None:
        super().__init__()
        width, self.head, self.checkpointed = sizes.width, sizes.head, checkpointed
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(width, 1e-5)
        for param in self.parameters():
            if param.ndim == 2:
                nn.init.normal_(param, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        rates = 500_000.0 ** (-torch.arange(0, self.head, 2, device=ids.device) / self.head)
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] * rates
        x = self.tokens(ids)
        for block in self.blocks:
            x = (
                checkpoint(block, x, angles, use_reentrant=False)
                if self.checkpointed
                else block(x, angles)
            )
        hidden: Tensor = self.norm(x)
        return hidden
