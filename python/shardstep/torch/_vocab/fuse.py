"""Puts `linear_cross_entropy` into a Hugging Face model, which keeps its own `forward`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._core import BadTypeError
from .._compat import is_fsdp_module
from .deferred import HeadInput, Logits, NotUnderstood, refuse

Model = TypeVar("Model", bound=nn.Module)

# A head's attribute: the calls that it has deferred, or None while it computes logits as usual.
_DEFERRED = "_shardstep_deferred"


def fuse_head(model: Model) -> Model:
    """Make a causal language model's training calls compute their loss without the logits.

    A call with `labels`, in training mode and with gradients on, then returns the same loss and
    `logits=None`. All other calls are unchanged. A model whose loss is not the cross entropy of a
    linear head, scaled or capped, is refused with a `ValueError`: here if it can be tried on a few
    tokens, and otherwise by its first training call.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((each for each in modules if hasattr(type(each), "get_output_embeddings")), None)
    if inner is None:
        raise BadTypeError(
            f"fuse_head: got a {type(model).__name__}, expected a Hugging Face causal language "
            "model; in a model of your own, call linear_cross_entropy"
        )
    wrapped = inspect.unwrap(inner.forward, stop=lambda each: isinstance(each, _FusedForward))
    if not isinstance(wrapped, _FusedForward):
        fused = _FusedForward(inner)
        if not any(is_fsdp_module(each) for each in model.modules()):
            _compare_losses(fused)
        # Not a hook, since PEFT calls `forward` directly.
        inner.forward = fused
    return model


class _FusedForward:
    """Stands for a model's `forward`, with its signature, which Trainer reads."""

    __wrapped__: Callable[..., Any]

    def __init__(self, model: nn.Module) -> None:
        self.model, self.position = model, _position_of_labels(model.forward)
        functools.update_wrapper(self, model.forward, updated=())
        _head_of(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.position] if len(args) > self.position else kwargs.get("labels")
        if labels is None or not self.model.training or not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return self.fused(*args, **kwargs)

    def fused(self, *args: Any, **kwargs: Any) -> Any:
        head, copies = _head_of(self.model)
        deferred = _begin(head, copies)
        try:
            output = self.__wrapped__(*args, **kwargs)
        finally:
            _end(head)
        if not deferred.calls:
            refuse("the model computes its loss without calling its head")
        if isinstance(output, tuple):
            return tuple(None if isinstance(each, Logits) else each for each in output)
        return type(output)(**{k: v for k, v in output.items() if not isinstance(v, Logits)})


class _Deferral:
    def __init__(self, copies: bool) -> None:
        self.copies, self.calls = copies, 0


def _position_of_labels(forward: Callable[..., Any]) -> int:
    names = list(inspect.signature(forward).parameters)
    if "labels" not in names:
        refuse("the model's forward takes no labels")
    return names.index("labels")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _head_of(model: Any) -> tuple[nn.Module, bool]:
    """Return the head as it is now, and whether FSDP2 may free it before the model returns."""
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    head = model.get_output_embeddings()
    if head is None:
        linears = (each for each in model.modules() if isinstance(each, nn.Linear))
        head = next((each for each in reversed([*linears]) if each.out_features == size), None)
    if head is None:
        refuse(f"a {type(model).__name__} has no head over its vocabulary")
    parts = next(name for name, each in model.named_modules() if each is head).split(".")
    around = [model.get_submodule(".".join(parts[:end])) for end in range(1, len(parts))]
    return head, any(is_fsdp_module(each) for each in (*around, *head.modules()))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(head: nn.Module, copies: bool) -> _Deferral:
    # The hook stays, because compiled code does not notice one that comes and goes.
    if _DEFERRED not in vars(head):
        head.register_forward_pre_hook(_defer)
    vars(head)[_DEFERRED] = deferral = _Deferral(copies)
    return deferral


def _end(head: nn.Module) -> None:
    setattr(head, _DEFERRED, None)


def _defer(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    deferral: _Deferral | None = getattr(head, _DEFERRED)
    if deferral is None or not args:
        return None
    deferral.calls += 1
    return HeadInput(args[0], deferral.copies), *args[1:]


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(each, each.training) for each in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for each, training in modes:
            each.training = training


def _compare_losses(fused: _FusedForward) -> None:
    """Try both on a few tokens, if the model can run here and now."""
    head, _ = _head_of(fused.model)
    weight = next(head.parameters(), None)
    if weight is None or weight.is_meta:
        return
    ids = torch.arange(1, 9, device=weight.device)[None]

    def loss_of(forward: Callable[..., Any]) -> Tensor:
        devices = [ids.device] if ids.is_cuda else []
        with _evaluating(fused.model), torch.random.fork_rng(devices):
            loss: Tensor = forward(input_ids=ids, labels=ids.flip(1))[0]
        return loss.float()

    try:
        own = loss_of(fused.__wrapped__)
    except Exception:  # It needs other inputs, or another device.
        return
    try:
        ours = loss_of(fused.fused)
    except NotUnderstood:
        raise
    except (TypeError, AttributeError, RuntimeError) as error:
        refuse(f"the model does something else with its logits ({error})")
    # The model rounds its logits to the weight's dtype, and we do not.
    slack = max(8 * torch.finfo(weight.dtype).eps, 1e-2)
    if not torch.allclose(ours, own, rtol=slack, atol=slack, equal_nan=True):
        refuse(f"the model's loss on a few tokens is {own.mean():.6g}, and ours {ours.mean():.6g}")
