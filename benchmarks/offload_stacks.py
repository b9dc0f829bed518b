"""The ways to train a model whose state does not fit, ours and the peers'."""

import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import shardstep.torch as sst
from llama import Llama, Sizes

LR = 1e-5

# Trains on some micro-batches and steps. Returns the last one's loss.
Iteration = Callable[[Sequence[Tensor]], Tensor]


class WithLoss(nn.Module):
    """Every stack uses our head, so that only the optimizers differ."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.body = Llama(sizes, checkpointed=True)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.body(ids[:, :-1]).flatten(0, 1)
        loss: Tensor = sst.linear_cross_entropy(
            hidden, self.body.tokens.weight, ids[:, 1:].flatten()
        )
        return loss


class Stack(NamedTuple):
    label: str
    make: Callable[[WithLoss], Iteration]
    package: str = "shardstep"
    clips: bool = True
    accumulates: bool = False  # Whether it is timed with several micro-batches too.
    bytes_in: int = 0  # What our step must bring to the GPU, for each parameter.


def _iteration(model: WithLoss, step: Callable[[], object]) -> Iteration:
    def iterate(batches: Sequence[Tensor]) -> Tensor:
        for batch in batches:
            loss: Tensor = model(batch)
            torch.autograd.backward(loss / len(batches))
        step()
        model.zero_grad()
        return loss.detach()

    return iterate


def _ours(model: WithLoss, muon: bool = False, **options: Any) -> Iteration:
    make: Any = sst.Muon if muon else sst.AdamW
    scaled = {"adjust_lr_fn": "match_rms_adamw"} if muon else {}
    return _iteration(model, make.for_model(model, LR, max_grad_norm=1.0, **scaled, **options).step)


def _flashoptim(model: WithLoss) -> Iteration:
    flashoptim = importlib.import_module("flashoptim")
    held = flashoptim.enable_gradient_release(model, flashoptim.FlashAdamW(model.parameters(), LR))
    return _iteration(model, lambda: held)


def _torchao(model: WithLoss) -> Iteration:
    make = importlib.import_module("torchao.optim").CPUOffloadOptimizer
    return _iteration(model, make(model.parameters(), offload_gradients=True, lr=LR).step)


def _join_job_of_one() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = f"file://{tempfile.mkdtemp()}/store"
    dist.init_process_group("cpu:gloo,cuda:nccl", store, world_size=1, rank=0)


def _fsdp(model: WithLoss) -> Iteration:
    _join_job_of_one()
    precision = MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)
    for module in *model.float().body.blocks, model:
        fully_shard(module, mp_policy=precision, offload_policy=CPUOffloadPolicy())
    opt = torch.optim.AdamW(model.parameters(), LR, fused=True)
    return _iteration(
        model, lambda: (nn.utils.clip_grad_norm_(model.parameters(), 1.0), opt.step())
    )


def _deepspeed(model: WithLoss) -> Iteration:
    _join_job_of_one()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": LR}},
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
    }
    engine = importlib.import_module("deepspeed").initialize(model=model, config=config)[0]

    def iterate(batches: Sequence[Tensor]) -> Tensor:
        for index, batch in enumerate(batches, 1):
            engine.set_gradient_accumulation_boundary(index == len(batches))
            loss: Tensor = engine(batch)
            engine.backward(loss / len(batches))
            engine.step()
        return loss.detach()

    return iterate


def _shardstep(label: str, bytes_in: int, accumulates: bool = False, **options: Any) -> Stack:
    make = functools.partial(_ours, **options)
    return Stack(f"shardstep, {label}", make, accumulates=accumulates, bytes_in=bytes_in)


_PACKED: dict[str, Any] = {"moments": "packed", "master_bits": 24}
_MUON: dict[str, Any] = {"muon": True, "moments": "bfloat16", "master_bits": 24}

# The floors begin from the first's time. Each format has a row without offload to check it against.
STACKS = [
    _shardstep("packed, 24, no offload", 0, True, **_PACKED),
    _shardstep('packed, 24, "all"', 5, True, offload="all", **_PACKED),
    _shardstep('packed, 24, "state"', 3, offload="state", **_PACKED),
    _shardstep("the default format, no offload", 0),
    _shardstep('the default format, "all"', 12, offload="all"),
    _shardstep("Muon, bfloat16, 24, no offload", 0, **_MUON),
    _shardstep('Muon, bfloat16, 24, "all"', 5, offload="all", **_MUON),
    Stack("DeepSpeed's ZeRO-Offload", _deepspeed, "deepspeed", accumulates=True),
    Stack("FSDP2's CPUOffloadPolicy", _fsdp, "torch"),
    Stack("torchao's CPUOffloadOptimizer", _torchao, "torchao", clips=False),
    Stack("flashoptim, stepping in the backward pass", _flashoptim, "flashoptim", clips=False),
]
