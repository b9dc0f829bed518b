"""What several test files need."""

import gc
import os
import subprocess
import sys

import torch

import shardstep as ss

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def plain_adamw(weights, **guard):
    """Turns a weight of 1 with a gradient of 1 into 0.9."""
    return ss.Optimizer([ss.Group(weights, ss.AdamW(lr=0.1, weight_decay=0))], **guard)


def state(opt, name):
    return {key: torch.from_dlpack(value) for key, value in opt.state(name).items()}


def master(weight, entry):
    """The float32 value that a weight and its state stand for."""
    for key, shift in ("master_remainder", 0), ("master_remainder8", 8):
        if key in entry:
            upper = weight.detach().view(torch.int16).to(torch.int32) << 16
            return (upper + (entry[key].to(torch.int32) << shift)).view(torch.float32)
    return entry.get("master", weight.detach())


def moments(entry):
    """AdamW's two in float64. Packed ones are decoded as the format's page describes them."""
    if "packed_moments" not in entry:
        return entry["exp_avg"].double(), entry["exp_avg_sq"].double()
    low, high = entry["packed_moments"].long().unbind(-1)
    code = low + 256 * high
    v, r = code % 32768 // 48, (code % 32768 % 48).double()
    square = (1 + (v % 5).double() / 5) * 2 ** (v // 5 - 102).double()
    ratio = torch.where(r < 6, r / 48, (1 + r % 6 / 6) * 2 ** (r // 6 - 4))
    return (1 - 2 * (code // 32768)) * ratio * square.sqrt(), square * (code != 0)


def bits(tensor):
    return bytes(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())


def all_bits(opt):
    """Of every weight and all state."""
    weights = {name: weight for group in opt.groups for name, weight in group.params.items()}
    return {
        name: [bits(weight), *map(bits, state(opt, name).values())]
        for name, weight in weights.items()
    }


def laid_out(tensor, how):
    """The same values in other memory."""
    if how == "offset":
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    if how == "reversed":
        axes = tuple(range(tensor.ndim))[::-1]
        return tensor.permute(axes).contiguous().permute(axes)
    if how == "padded":
        room = tensor.new_empty([size + 8 for size in tensor.shape])
        return room[tuple(map(slice, tensor.shape))].copy_(tensor)
    return tensor.clone()


def assert_close(actual, expected, rtol=1e-6, atol=1e-7):
    actual = torch.as_tensor(actual).detach().double()
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device).detach()
    torch.testing.assert_close(actual, expected.expand_as(actual), rtol=rtol, atol=atol)


def relative_error(actual, expected):
    return float((actual.detach().double() - expected).norm() / expected.norm())


def delay():
    """Keeps the current stream busy for a tenth of a second."""
    torch.cuda._sleep(200_000_000)


def used_outside_torch():
    """Bytes of the whole card, so other processes must leave it alone meanwhile."""
    gc.collect()
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def run_python(*arguments, env=None, status=0):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=env, timeout=240
    )
    assert done.returncode == status, done.stderr
    return done


def run_example(*arguments, env=None):
    """Return what it prints. Any warning of ours is an error, but for that of an injected fault."""
    allowed = ",default:shardstep skipped a step (1 in all)" * bool(
        {"--inject-nan", "--poison"} & set(arguments)
    )
    strict = {**(env or os.environ), "PYTHONWARNINGS": f"error::RuntimeWarning{allowed}"}
    done = run_python(*arguments, env=strict)
    assert done.stderr.count("RuntimeWarning") == done.stderr.count("skipped a step") * bool(
        allowed
    )
    return done.stdout
