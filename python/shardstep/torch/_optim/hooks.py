"""Leaves out torch's wrapper around `step` while it has nothing to do.

The wrapper runs step hooks and marks the step for profilers. With neither, it still costs a tenth
of a small step.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")

_MODULE: Any = sys.modules[torch.optim.Optimizer.__module__]


def _is_watched(opt: Any) -> bool:
    try:
        return bool(
            opt._optimizer_step_pre_hooks
            or opt._optimizer_step_post_hooks
            or _MODULE._global_optimizer_pre_hooks
            or _MODULE._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
            or torch._C._autograd._profiler_enabled()
        )
    except AttributeError:  # These names are torch's own, and a later torch may change them.
        return True


def wrap_when_watched(func: Callable[P, R]) -> Callable[P, R]:
    wrapped = torch.optim.Optimizer.profile_hook_step(func)
    uncompiled: Callable[P, R] = torch.compiler.disable(wrapped)  # type: ignore[no-untyped-call]

    @functools.wraps(func)
    def choose(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():  # There is nothing in the step for it to trace.
            return uncompiled(*args, **kwargs)
        return (wrapped if _is_watched(args[0]) else func)(*args, **kwargs)

    return choose
