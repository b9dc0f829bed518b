"""Joins and leaves the other ranks, under `torchrun` or alone. Only rank 0 prints."""

import io
import os
import sys

import torch
import torch.distributed as dist

import shardstep as ss

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
_kept: list[object] = []


def start() -> str:
    """Return this rank's device, after joining the other ranks if there are any."""
    gpus = torch.cuda.device_count() if ss.build_info()["devices"] else 0
    # NCCL lets ranks share a card only if each has a host id of its own.
    gpu = gpus >= (1 if "NCCL_HOSTID" in os.environ else int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if gpu else "gloo")
    if RANK > 0:
        sys.stdout = io.StringIO()
    else:
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return "cuda" if gpu else "cpu"


def stop() -> None:
    if dist.is_initialized():
        # gloo's threads abort the process if they free a tensor while Python exits. The barrier
        # lets them finish, and is kept, since it may hold the last collective's tensors.
        barrier = dist.barrier(async_op=True)
        barrier.wait()
        _kept.append(barrier)
        dist.destroy_process_group()
