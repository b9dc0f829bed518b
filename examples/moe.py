"""Train a small mixture-of-experts GPT with FSDP x TP x EP, stop, and resume in another layout.

    torchrun --nproc-per-node 4 examples/moe.py --tp 2 --ep 2 --checkpoint runs/moe --stop-after 30
    torchrun --nproc-per-node 2 examples/moe.py --ep 2 --checkpoint runs/moe

Attention is cut over --tp ranks, and the experts over --ep ranks. FSDP2 shards both over the ranks
that are left, so they lie on two meshes. One optimizer steps and saves it all. It runs on CPUs too.
"""

import argparse
import os
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

import shardstep as ss
import shardstep.torch as sst
from corpus import encode, read_text
from gpt import CONTEXT
from launch import RANKS, start, stop

WIDTH, HEAD_WIDTH, LAYERS, EXPERTS, CHOSEN, BATCH = 64, 16, 2, 4, 2, 32


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.mix = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            each(x).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.as_tensor(self.mix(attended.transpose(1, 2).flatten(2)))


class Experts(nn.Module):
    """Takes each expert's tokens, as (experts, tokens, width), to the ranks that have it."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * WIDTH) / (4 * WIDTH**0.5))

    def forward(self, tokens: Tensor) -> Tensor:
        up, down = cast(DTensor, self.up), cast(DTensor, self.down)

        def recut(x: Tensor, before: int, after: int) -> Tensor:
            placed = DTensor.from_local(x, up.device_mesh, [Shard(before)])
            return placed.redistribute(placements=[Shard(after)]).to_local()

        hidden = F.gelu(recut(tokens, 1, 0) @ up.to_local().mT)
        return recut(hidden @ down.to_local().mT, 0, 1).clone()  # FSDP2 warns of a view.


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.norm2, self.router = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = Experts()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        tokens = self.norm2(x).flatten(0, 1)
        odds = self.router(tokens).softmax(1)
        gates = (odds * (odds >= odds.topk(CHOSEN).values[:, -1:])).T.unsqueeze(2)
        # Each expert has a slot for every token, so that no shape depends on the routing.
        answers = self.experts(tokens * (gates > 0))
        return torch.add(x, (gates * answers).sum(0).view_as(x))


class Model(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        """Return the loss of predicting each id from those before it."""
        x = self.blocks(self.tokens(ids[:, :-1]) + self.positions.weight)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), ids[:, 1:].flatten())


def spread(model: Model, dense: DeviceMesh, sparse: DeviceMesh) -> None:
    plan = {"q": ColwiseParallel(), "k": ColwiseParallel(), "v": ColwiseParallel()}
    for block in model.blocks:
        assert isinstance(block, Block)
        parallelize_module(block.attention, dense["tp"], {**plan, "mix": RowwiseParallel()})
        for name, param in block.experts.named_parameters():
            placed = distribute_tensor(param, sparse["ep"], [Shard(0)])
            block.experts.register_parameter(name, nn.Parameter(placed))
        fully_shard(block.experts, mesh=sparse["dp"], shard_placement_fn=lambda _: Shard(1))
        # An expert has summed the gradients of all --ep ranks, where the others take their mean.
        for param in block.experts.parameters():
            param.register_post_accumulate_grad_hook(lambda p: scale(p, 1 / sparse["ep"].size()))  # type: ignore[no-untyped-call]
        fully_shard(block, mesh=dense["dp"])
    fully_shard(model, mesh=dense["dp"])


def scale(param: Tensor, factor: float) -> None:
    assert param.grad is not None
    param.grad.mul_(factor)


def train(args: argparse.Namespace, device: str) -> None:
    torch.manual_seed(0)
    letters, data = encode(read_text(args.text))
    model = Model(len(letters)).to(device)
    dense = init_device_mesh(device, (RANKS // args.tp, args.tp), mesh_dim_names=("dp", "tp"))
    sparse = init_device_mesh(device, (RANKS // args.ep, args.ep), mesh_dim_names=("dp", "ep"))
    spread(model, dense, sparse)
    # What TP does not cut lies on a mesh of some ranks only, so the optimizer is told of all.
    opt = sst.Muon.for_model(
        model, lr=0.02, adamw={"lr": 3e-3}, max_grad_norm=1.0, comm=dist.group.WORLD
    )

    done = 0
    if args.checkpoint and (args.checkpoint / "manifest.json").exists():
        done = opt.load(args.checkpoint)["step"]
        print(f"resumed after step {done}")
    print(f"FSDP {RANKS // args.tp} x TP {args.tp}, and FSDP {RANKS // args.ep} x EP {args.ep}")
    windows, last = data.unfold(0, CONTEXT + 1, 1), min(args.stop_after or args.steps, args.steps)
    for step in range(done + 1, last + 1):
        # The batch depends on the step alone, so any layout follows the same curve.
        drawn = torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(step))
        batch = windows[drawn[dense.get_local_rank("dp") :: RANKS // args.tp]].to(device)
        loss = model(batch)
        torch.autograd.backward(loss)
        opt.step()
        opt.zero_grad()
        if (step % args.log_every == 0 or step == last) and (report := opt.report):
            dist.all_reduce(mean := loss.detach() / RANKS)
            norm = "skipped" if report.skipped else f"gradient norm {report.grad_norm:.4f}"
            print(f"step {step:4}/{args.steps}  loss {mean:.4f}  {norm}", flush=True)
    if args.checkpoint:
        opt.save(args.checkpoint, {"step": max(done, last)})


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--tp", type=int, default=1, choices=[1, 2, 4], help="ranks that cut attention"
    )
    parser.add_argument(
        "--ep", type=int, default=1, choices=[1, 2, 4], help="ranks that cut the experts"
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--log-every", type=int, default=10, metavar="STEPS")
    parser.add_argument(
        "--checkpoint", type=Path, metavar="DIR", help="resume from it, and save there"
    )
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="as if pre-empted")
    args = parser.parse_args()
    if "RANK" not in os.environ or BATCH % RANKS or RANKS % args.tp or RANKS % args.ep:
        parser.error(
            f"run it with torchrun, on ranks that divide {BATCH} and that --tp and --ep divide"
        )
    if min(args.steps, args.log_every, 1 if args.stop_after is None else args.stop_after) < 1:
        parser.error("--steps, --log-every and --stop-after must be at least 1")
    return args


def main() -> None:
    args = arguments()
    try:
        train(args, start())
    except ss.CheckpointError as error:
        raise SystemExit(str(error)) from None
    stop()


if __name__ == "__main__":
    main()
