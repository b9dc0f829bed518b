"""The vocabulary-parallel embedding for torch."""

import sys

from . import ranks
from .embedding import VocabParallelEmbedding

__all__ = ["VocabParallelEmbedding"]

# A model that was pickled whole may name its VocabRanks under this module.
sys.modules["shardstep.torch._vocab_ranks"] = ranks
