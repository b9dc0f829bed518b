"""The guarded AdamW and Muon step, on any tensors that speak DLPack.

The optimizers for PyTorch are in `shardstep.torch`.
"""

from ._adamw import AdamW
from ._communicator import Communicator, NcclCommunicator
from ._core import (
    CommunicationError,
    Error,
    GradientStats,
    NonFiniteError,
    Report,
    Tensor,
    build_info,
    from_dlpack,
    nccl_unique_id,
    zeros,
)
from ._errors import CheckpointError
from ._group import Group
from ._guard import gradient_stats
from ._muon import Muon, orthogonalize
from ._optimizer import Optimizer
from ._per_rank import PerRank
from ._shard import FlatLayout, Shard
from ._vocab import VocabEmbedding
from ._window import Window

__all__ = [
    "AdamW",
    "CheckpointError",
    "CommunicationError",
    "Communicator",
    "Error",
    "FlatLayout",
    "GradientStats",
    "Group",
    "Muon",
    "NcclCommunicator",
    "NonFiniteError",
    "Optimizer",
    "PerRank",
    "Report",
    "Shard",
    "Tensor",
    "VocabEmbedding",
    "Window",
    "build_info",
    "from_dlpack",
    "gradient_stats",
    "nccl_unique_id",
    "orthogonalize",
    "zeros",
]
