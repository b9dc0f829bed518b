"""The guarded AdamW and Muon as torch optimizers, a sharded embedding, and a head with its loss."""

from ._adamw import AdamW
from ._communicator import broadcast_module, communicator
from ._muon import Muon
from ._trainer import attach
from ._vocab import VocabParallelEmbedding, fuse_head, linear_cross_entropy
from ._weights import receive_weights, send_weights

__all__ = [
    "AdamW",
    "Muon",
    "VocabParallelEmbedding",
    "attach",
    "broadcast_module",
    "communicator",
    "fuse_head",
    "linear_cross_entropy",
    "receive_weights",
    "send_weights",
]
