"""The way by which tests reach the package's private names."""

import msgspec
import torch

from shardstep import _cli as cli
from shardstep import _core as core
from shardstep._checkpoint import snapshot
from shardstep._checkpoint.files import blocks, nonfinite, writer
from shardstep._checkpoint.files.folder import Folder
from shardstep._checkpoint.files.reader import Reader
from shardstep._checkpoint.format.manifest import checksum_of
from shardstep._checkpoint.format.schema import parse
from shardstep._checkpoint.saving import host_copy
from shardstep._checkpoint.saving.notes import Notes
from shardstep._checkpoint.tools import describe
from shardstep._state.guard import guard_of
from shardstep.torch import _communicator as process_groups
from shardstep.torch._compat import local
from shardstep.torch._dtensor import region_of
from shardstep.torch._optim import host_gradients
from shardstep.torch._optim.memory import Allocator
from shardstep.torch._vocab import head_operators

__all__ = [
    "Allocator",
    "Folder",
    "Notes",
    "Reader",
    "blocks",
    "checksum_of",
    "cli",
    "core",
    "describe",
    "head_operators",
    "host_copy",
    "host_gradients",
    "local",
    "nonfinite",
    "parse",
    "process_groups",
    "region_of",
    "snapshot",
    "writer",
]


def scaler(opt):
    """Return the loss scale and, if it is dynamic, the good steps since it changed."""
    guard = guard_of(opt)
    return guard.loss_scale, guard.good_steps


def given_scale(opt):
    return opt._loss_scale


def recent_norms(opt):
    return guard_of(opt).recent_norms


def set_counters(opt, **values):
    """For a core optimizer."""
    view = opt._view("load", None)
    rules = view.rules([{} for _ in view.groups()])
    view.core.resume(
        rules, opt._guard(), msgspec.structs.replace(guard_of(opt), **values), [], None
    )


def sync_of(opt):
    """Return what keeps a torch optimizer's core in step, with its parameters. Collective."""
    opt._sync.bind(opt._call("step"))
    return opt._sync


def pending_sums(opt):
    """Return a torch optimizer's, by name."""
    core = sync_of(opt).core
    return {name: torch.from_dlpack(core.pending(name)) for name in core.pending_names()}


def bytes_sent(module):
    """By a vocabulary-parallel module."""
    return module._ranks.comm.stats()["bytes_sent"]


def core_of(opt):
    return opt._handle()
