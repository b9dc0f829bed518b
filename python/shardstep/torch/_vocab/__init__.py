"""The vocabulary-parallel embedding for torch, and the head with its loss."""

import sys

from . import ranks
from .embedding import VocabParallelEmbedding
from .fuse import fuse_head
from .head import linear_cross_entropy

__all__ = ["VocabParallelEmbedding", "fuse_head", "linear_cross_entropy"]

# A model that was pickled whole may name its VocabRanks under this module.
sys.modules["shardstep.torch._vocab_ranks"] = ranks
