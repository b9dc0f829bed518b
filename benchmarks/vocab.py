"""The embedding, its gradient and the loss, against torch's and Liger's."""

import functools
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import shardstep as ss
import shardstep.torch as sst
from timing import Call, bytes_per_ms, check, header, once, row

VOCABULARY, WIDTH, TOKENS, LOSS_TOKENS = 128256, 4096, 32768, 8192
Loss = Callable[[Tensor, Tensor], Tensor]


def median(call: Call, prepare: Call) -> float:
    for seconds in 0.1, 0.3:
        samples, end = list[float](), time.perf_counter() + seconds
        while len(samples) < 9 or time.perf_counter() < end:
            prepare()
            samples.append(once(call)[1])
    return statistics.median(samples)


def report(
    title: str, ours: Call, peer: str, theirs: Call, floor_bytes: int, prepare: Call = lambda: None
) -> None:
    times = median(ours, prepare), median(theirs, prepare), floor_bytes / bytes_per_ms()
    mine, other, floor = (f"{each:.3f}" for each in times)
    row(title, mine, f"{peer}: {other}", f"{times[1] / times[0]:.2f}x", floor)


def id_sets() -> dict[str, Tensor]:
    ranks = torch.multinomial(1 / torch.arange(1.0, VOCABULARY + 1), TOKENS, replacement=True)
    return {
        "Zipf": torch.randperm(VOCABULARY)[ranks],
        "uniform": torch.randint(VOCABULARY, (TOKENS,)),
        "one id": torch.full((TOKENS,), 77),
    }


def lookups(table: Tensor, ids: Tensor) -> None:
    module, weight = sst.VocabParallelEmbedding.from_shard(table, VOCABULARY), nn.Parameter(table)
    check("the lookup", [module(ids)], [F.embedding(ids, weight).float()], 0)
    moved = (TOKENS + len(torch.unique(ids))) * table[0].nbytes
    report("lookup", lambda: module(ids), "`F.embedding`", lambda: F.embedding(ids, weight), moved)

    # The second of eight ranks, without its communicator.
    start, stop = VOCABULARY // 8, VOCABULARY // 4
    shard = sst.VocabParallelEmbedding.from_full(table[start:stop])
    vars(shard._ranks).update(size=VOCABULARY, start=start, stop=stop)

    def masked() -> Tensor:
        foreign = (ids < start) | (ids >= stop)
        rows = F.embedding((ids - start).masked_fill_(foreign, 0), shard.weight)
        return rows.masked_fill_(foreign[:, None], 0)

    check("the shard's lookup", [shard(ids)], [masked().float()], 0)
    moved = (TOKENS + len(torch.unique(ids[(ids >= start) & (ids < stop)]))) * table[0].nbytes
    report("lookup in a 1/8 shard", lambda: shard(ids), "masked", masked, moved)


def gradients(table: Tensor, kind: str, ids: Tensor) -> None:
    module, weight = sst.VocabParallelEmbedding.from_shard(table, VOCABULARY), nn.Parameter(table)
    core = ss.VocabEmbedding(table, VOCABULARY, 0)
    incoming = torch.randn(TOKENS, WIDTH, dtype=table.dtype, device="cuda")
    out, their_out = module(ids), F.embedding(ids, weight)
    total = torch.zeros(table.shape, device="cuda")

    def ours() -> Tensor:
        return torch.autograd.grad(out, module.weight, incoming, retain_graph=True)[0]

    def theirs() -> Tensor:
        return torch.autograd.grad(their_out, weight, incoming, retain_graph=True)[0]

    exact = torch.zeros(table.shape, device="cuda").index_add_(0, ids, incoming.float())
    check("the gradient", [ours()], [exact], 2**-8)
    check("the sum", [core.backward(ids, incoming, total)], [exact], 1e-4)
    moved = table.nbytes + incoming.nbytes
    report(f"backward, {kind}", ours, "torch", theirs, moved)
    with torch.autograd.set_multithreading_enabled(False):
        report(f"backward on the caller's thread, {kind}", ours, "torch", theirs, moved)
    report(
        f"backward into float32, {kind}",
        lambda: core.backward(ids, incoming, total),
        "torch, then `add_`",
        lambda: total.add_(theirs()),
        incoming.nbytes + 2 * len(torch.unique(ids)) * total[0].nbytes,
    )


def losses(vocabulary: int) -> None:
    values = torch.randn(LOSS_TOKENS, vocabulary, dtype=torch.bfloat16, device="cuda")
    logits, target = (
        values.clone().requires_grad_(),
        torch.randint(vocabulary, (LOSS_TOKENS,)).cuda(),
    )

    def eager(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), target)

    def both_ways(loss_of: Loss) -> tuple[Tensor, Tensor]:
        loss = loss_of(logits, target)
        return loss.detach(), torch.autograd.grad(loss, logits)[0]

    def ours() -> tuple[Tensor, Tensor]:
        return both_ways(module.cross_entropy)

    module = sst.VocabParallelEmbedding(vocabulary, 1, device="cuda")
    expected = [each.float() for each in both_ways(eager)]
    check("the loss", ours()[:1], expected[:1], 1e-6)
    check("the logits' gradient", ours()[1:], expected[1:], 2**-8)
    del expected
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours()
    extra = (torch.cuda.max_memory_allocated() - before) / logits.nbytes

    peers: dict[str, Loss] = {"eager": eager, "compiled": torch.compile(eager, dynamic=False)}
    if importlib.util.find_spec("liger_kernel"):  # It writes over the logits.
        peers["Liger"] = importlib.import_module(
            "liger_kernel.transformers"
        ).LigerCrossEntropyLoss()
    for peer, loss_of in peers.items():
        title = f"cross entropy over {vocabulary}, {extra:.4f} of the logits in extra memory"
        report(
            title,
            ours,
            peer,
            functools.partial(both_ways, loss_of),
            3 * logits.nbytes,
            lambda: logits.data.copy_(values),
        )


def table() -> None:
    header("vocabulary, ms", "shardstep", "peer", "speed-up", "floor")
    torch.manual_seed(0)
    weights = torch.randn(VOCABULARY, WIDTH, dtype=torch.bfloat16, device="cuda")
    sets = {kind: ids.cuda() for kind, ids in id_sets().items()}
    lookups(weights, sets["Zipf"])
    for kind, ids in sets.items():
        gradients(weights, kind, ids)
    losses(VOCABULARY)
