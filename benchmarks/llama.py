"""A Llama of 1.2 B parameters with a tied table, up to its last hidden state."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY, WIDTH, HIDDEN, LAYERS, HEAD, KEY_VALUE = 128256, 2048, 8192, 16, 64, 512


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.q, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(WIDTH, KEY_VALUE, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        normed = self.norm1(x)
        q, k, v = (
            each(normed).unflatten(2, (-1, HEAD)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(
            rotated(q, angles), rotated(k, angles), v, is_causal=True, enable_gqa=True
        )
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return torch.add(x, self.down(F.silu(self.gate(normed)) * self.up(normed)))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH, 1e-5)
        for param in self.parameters():
            if param.ndim == 2:
                nn.init.normal_(param, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        rates = 500_000.0 ** (-torch.arange(0, HEAD, 2, device=ids.device) / HEAD)
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] * rates
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, angles)
        hidden: Tensor = self.norm(x)
        return hidden
