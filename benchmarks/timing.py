"""Times an optimizer's step, and measures the rates behind the floors."""

import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workloads import Shape

Call = Callable[[], object]
TORCHS_DECAY = 0.01  # Of its AdamW. Ours would take Muon's, if it is beside one.


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def free_bytes() -> int:
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def once(call: Call) -> tuple[float, float]:
    """Return the milliseconds until the call returns, and until the device is done."""
    wait()
    start = time.perf_counter()
    call()
    returned = time.perf_counter()
    wait()
    return 1e3 * (returned - start), 1e3 * (time.perf_counter() - start)


def clipped(params: Iterable[Tensor], *optimizers: torch.optim.Optimizer) -> Call:
    """Return a step as torch's users take it: `clip_grad_norm_`, then each optimizer."""
    listed = list(params)

    def step() -> None:
        nn.utils.clip_grad_norm_(listed, 1.0)
        for opt in optimizers:
            opt.step()

    return step


def torch_muon_and_adamw(
    model: nn.Module, blocks: nn.Module, adamw_lr: float, **options: Any
) -> Call:
    """Return a clipped step of Muon on the blocks' matrices, and of AdamW on the rest."""
    matrices = dict.fromkeys(param for param in blocks.parameters() if param.ndim == 2)
    rest = [param for param in model.parameters() if param not in matrices]
    groups = [
        {"params": [param for param in rest if param.ndim == axes], "weight_decay": decay}
        for axes, decay in ((2, TORCHS_DECAY), (1, 0))
    ]
    adamw = torch.optim.AdamW(groups, adamw_lr, fused=True)
    return clipped(model.parameters(), torch.optim.Muon(list(matrices), **options), adamw)


class Model:
    """Random weights, and two sets of gradients that take turns, so each step's are elsewhere."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: str) -> None:
        torch.manual_seed(0)

        def make() -> list[Tensor]:
            return [0.02 * torch.randn(shape, dtype=dtype, device=device) for shape in shapes]

        self.params = [nn.Parameter(weight) for weight in make()]
        self.elements = sum(param.numel() for param in self.params)
        self._sets = itertools.cycle([make(), make()])
        self.next_gradients()

    def next_gradients(self) -> None:
        for param, gradient in zip(self.params, next(self._sets), strict=True):
            param.grad = gradient

    def time(self, step: Call) -> tuple[float, float]:
        """Return `once`'s medians over a second, and at least nine steps, after a warm-up."""
        for seconds, least in (0.3, 3), (1.0, 9):
            samples: list[tuple[float, float]] = []
            end = time.perf_counter() + seconds
            while len(samples) < least or time.perf_counter() < end:
                self.next_gradients()
                samples.append(once(step))
        host, wall = map(statistics.median, zip(*samples, strict=True))
        return host, wall

    def time_on_device(self, step: Call) -> float:
        """Return the median milliseconds of a step that was queued while the GPU was busy."""
        samples = []
        for _ in range(9):
            start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
            self.next_gradients()
            torch.cuda._sleep(10_000_000)  # type: ignore[no-untyped-call]
            start.record()
            step()
            end.record()
            wait()
            samples.append(start.elapsed_time(end))
        return statistics.median(samples)


def _repeated(call: Call, times: int) -> float:
    def run() -> None:
        for _ in range(times):
            call()

    return once(run)[1] / times


@functools.cache
def bytes_per_ms() -> float:
    """Bytes read and written by a large copy."""
    source = torch.randn(1 << 30, device="cuda")
    target = torch.zeros_like(source)
    return (
        2
        * source.nbytes
        / statistics.median(_repeated(lambda: target.copy_(source), 4) for _ in range(9))
    )


@functools.cache
def operations_per_ms() -> float:
    """Of a 16-bit product of side 8192, once the card has settled at its power limit."""
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    _repeated(lambda: a @ b, 600)
    return 2 * 8192**3 / _repeated(lambda: a @ b, 600)


def check(
    what: str, actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float
) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        error = float(
            torch.dist(ours.detach().float(), theirs.detach())
            / theirs.detach().square().sum().sqrt()
        )
        if not error <= tolerance:
            raise SystemExit(
                f"{what} differs from torch's by {error:.2g}, expected at most {tolerance}"
            )


def row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")
