"""A small GPT."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import shardstep.torch as sst

WIDTH, HEADS, LAYERS, CONTEXT = 128, 4, 4, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(F.gelu(self.up(self.norm2(x)))))


class GPT(nn.Module):
    """With `vocab_parallel`, one table that is spread over the ranks is both embedding and head."""

    def __init__(self, vocabulary: int, vocab_parallel: bool = False) -> None:
        super().__init__()
        self.tokens: nn.Embedding | sst.VocabParallelEmbedding = (
            sst.VocabParallelEmbedding if vocab_parallel else nn.Embedding
        )(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = None if vocab_parallel else nn.Linear(WIDTH, vocabulary)
        if vocab_parallel:  # A head needs small weights.
            with torch.no_grad():
                self.tokens.weight.mul_(0.02)
                self.positions.weight.mul_(0.02)

    def forward(self, ids: Tensor) -> Tensor:
        """Return the logits, or this rank's columns of them."""
        x = self.norm(self.blocks(self.tokens(ids) + self.positions.weight[: ids.shape[1]]))
        if not isinstance(self.tokens, nn.Embedding):
            return self.tokens.logits(x)
        assert self.head is not None
        logits: Tensor = self.head(x)
        return logits

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        if not isinstance(self.tokens, nn.Embedding):
            return self.tokens.cross_entropy(logits, target)
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())
