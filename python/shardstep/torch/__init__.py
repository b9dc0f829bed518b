"""The guarded AdamW and Muon as `torch.optim.Optimizer` subclasses, and a sharded embedding."""

from ._adamw import AdamW
from ._communicator import broadcast_module, communicator
from ._muon import Muon
from ._vocab import VocabParallelEmbedding
from ._weights import receive_weights, send_weights

__all__ = [
    "AdamW",
    "Muon",
    "VocabParallelEmbedding",
    "broadcast_module",
    "communicator",
    "receive_weights",
    "send_weights",
]
