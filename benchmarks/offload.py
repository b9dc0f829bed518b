"""Training beyond the GPU's memory, beside the peers and the floor that the link sets."""

import functools
import importlib.util
import multiprocessing
import os
import resource
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

import shardstep.torch as sst
from llama import LLAMA_3B, VOCABULARY, Sizes
from offload_stacks import STACKS, Iteration, Stack, WithLoss
from timing import check, header, once, row
from workloads import WORKLOADS, Shape

BATCH, CONTEXT, ITERATIONS, MICRO_BATCHES = 4, 2048, 3, 4
HOST_SHARE, GPU_SHARE = 0.9, 0.75  # What the largest model's state and weights may take.


class Result(NamedTuple):
    seconds: float
    accumulating: float | None
    gpu_bytes: int
    host_bytes: int
    set_up: float
    loss: float
    elements: int


@functools.cache
def link_bytes_per_second(*, both_ways: bool = False) -> float:
    """From pinned memory to the GPU. With `both_ways`, as much goes out meanwhile."""
    host = torch.zeros(2, 1 << 30, dtype=torch.uint8, pin_memory=True)
    gpu, outward = torch.empty_like(host, device="cuda"), torch.Stream("cuda")

    def copy() -> None:
        gpu[0].copy_(host[0], non_blocking=True)
        if both_ways:
            with outward:
                host[1].copy_(gpu[1], non_blocking=True)

    return 1e3 * host[0].nbytes / statistics.median(once(copy)[1] for _ in range(5))


def _elements(model: WithLoss) -> int:
    return sum(map(torch.numel, model.parameters()))


def measure(stack: Stack, sizes: Sizes = LLAMA_3B) -> Result:
    torch.manual_seed(0)
    with torch.device("cuda"):
        torch.set_default_dtype(torch.bfloat16)
        model = WithLoss(sizes)
        torch.set_default_dtype(torch.float32)
        odds = 1 / torch.arange(1.0, VOCABULARY + 1)
        ids = torch.multinomial(odds, MICRO_BATCHES * BATCH * (CONTEXT + 1), replacement=True)
    batches = list(ids.view(-1, BATCH, CONTEXT + 1))
    made, losses = list[Iteration](), list[torch.Tensor]()
    torch.cuda.empty_cache()

    def iterate(count: int) -> None:
        losses.append(made[0](batches[:count]))

    def seconds(count: int, turns: int) -> float:
        return statistics.median(once(lambda: iterate(count))[1] for _ in range(turns)) / 1e3

    set_up = once(lambda: made.append(stack.make(model)))[1] / 1e3 + seconds(1, 1)
    torch.cuda.reset_peak_memory_stats()
    alone = seconds(1, ITERATIONS)
    peak, loss = torch.cuda.max_memory_allocated(), float(losses[-1])
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    several = seconds(MICRO_BATCHES, ITERATIONS) if stack.accumulates else None
    return Result(alone, several, peak, host, set_up, loss, _elements(model))


def table(stacks: Sequence[Stack] = STACKS) -> None:
    """Each stack has a process of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["offload"])
    titles = "s", "floor", f"s with {MICRO_BATCHES} micro-batches", "GPU GiB", "host GiB"
    header("beyond the card's memory", "clips", *titles, "set-up, s", "loss")
    results: list[Result] = []
    for stack in (each for each in stacks if importlib.util.find_spec(each.package)):
        with ProcessPoolExecutor(1, context) as pool:
            results.append(own := pool.submit(measure, stack).result())
        if stack.package == "shardstep" and not stack.bytes_in:
            resident = own
        floor = results[0].seconds + stack.bytes_in * own.elements / link_bytes_per_second()
        row(
            stack.label,
            "yes" if stack.clips else "no",
            f"{own.seconds:.3f}",
            f"{floor:.3f}" if stack.bytes_in else "",
            own.accumulating or "",
            *(
                f"{each:.1f}"
                for each in (own.gpu_bytes / 2**30, own.host_bytes / 2**30, own.set_up)
            ),
            f"{own.loss:.3f}",
        )
        if stack.bytes_in and not abs(own.loss / resident.loss - 1) <= 0.02:
            raise SystemExit(f"the loss under {stack.label} differs from that without offload")
    alone, at_once = link_bytes_per_second() / 1e9, link_bytes_per_second(both_ways=True) / 1e9
    print(f"\nThe link brings in {alone:.1f} GB/s, and {at_once:.1f} while as much goes out.")


def largest_table() -> None:
    """Train as many blocks of width 6144 as the card and the host hold, with packed moments."""
    sizes, stack = Sizes(6144, 16384, 0, 128, 1024), STACKS[1]._replace(accumulates=False)
    with torch.device("meta"):
        table, with_one = (_elements(WithLoss(sizes._replace(layers=n))) for n in (0, 1))
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    gpu = torch.cuda.mem_get_info()[1]
    most = int(min(HOST_SHARE * host / stack.bytes_in, GPU_SHARE * gpu / 2))
    blocks = (most - table) // (with_one - table)
    own = measure(stack, sizes._replace(layers=blocks))
    header("the largest model", "blocks", "s", "GPU GiB", "host GiB", "set-up, s", "loss")
    cells = own.seconds, own.gpu_bytes / 2**30, own.host_bytes / 2**30, own.set_up, own.loss
    row(f"{own.elements / 1e9:.1f} B parameters", blocks, *cells)


def _time_step(title: str, shapes: Sequence[Shape], dtype: torch.dtype, **options: Any) -> None:
    torch.manual_seed(0)
    gradients = [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]
    make: Any = sst.Muon if "matrices" in options else sst.AdamW
    times, weights = [], []
    for offload in None, "state", "all":
        params = [torch.nn.Parameter(each.clone()) for each in gradients]
        opt, samples = make(params, max_grad_norm=1.0, offload=offload, **options), []
        for _ in range(4):
            sending = once(functools.partial(torch.autograd.backward, params, gradients))[1]
            samples.append((sending, once(opt.step)[1]))
            opt.zero_grad()
        times.append([statistics.median(each) for each in zip(*samples[1:], strict=True)])
        weights.append([params[0].float(), params[-1].float()])
        check("an offloaded weight", weights[-1], weights[0], 0)
    state = sum(each.nbytes for entry in opt.state.values() for each in entry.values())
    floors = (1e3 * (state + n * sum(each.nbytes for each in gradients)) for n in (0, 1))
    state_floor, all_floor = (each / link_bytes_per_second() for each in floors)
    (backward, resident), (_, with_state), (sending, with_all) = times
    cells = resident, with_state, state_floor, with_all, all_floor, backward, sending
    row(title, *(f"{each:.1f}" for each in cells))


def steps_table() -> None:
    titles = "no offload", '"state"', "its floor", '"all"', "its floor", "backward", 'under "all"'
    header("offloaded steps, ms", *titles)
    narrow, packed = torch.bfloat16, {"moments": "packed", "master_bits": 24}
    small = [(128 * (1 + index % 128),) for index in range(5000)]
    _time_step("5000 small tensors, packed, 24", small, narrow, **packed)
    _time_step("one table of 1 B, packed, 24", [(262144, 4096)], narrow, **packed)
    _time_step("gpt2, float32", WORKLOADS["gpt2"].shapes, torch.float32)
    experts = [(128, 768, 2048), (128, 768, 2048), (128, 2048, 768)]
    muon = {"matrices": "batch", "moments": "bfloat16", "master_bits": 24}
    _time_step("stacked experts, Muon, bfloat16, 24", experts, narrow, **muon)
