"""Puts `linear_cross_entropy` into a Hugging Face model, which keeps its own `forward`."""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from ..._core import BadTypeError, BadValueError, Error
from .._compat import (
    forward_hooks,
    forward_pre_hooks,
    has_backward_hooks,
    is_fsdp_module,
    is_tensor_parallel,
)
from .deferred import HeadInput, Logits, refuse
from .trial import compare_losses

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
    if not _is_fused((inner := _inner_of(model)).forward):
        # Not a hook, since PEFT calls `forward` directly.
        inner.forward = _Method(_tried(model, inner), inner)
    return model


class Fusion:
    """Fuses a model's head within `active` alone, and leaves nothing of ours on the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.refusal = model, ""
        self._made: tuple[object, _Method] | None = None  # With the `forward` that it wraps.
        self._hooks: dict[int, Callable[..., Any]] = {}  # Compiled code guards on their ids too.
        try:
            self._inner = _inner_of(model)
            self._head = _head_of(self._inner).module
            with self._hooked():
                _tried(model, self._inner)
        except Error as error:
            self.refusal = _reason(error)

    def obstacle(self) -> str:
        """Why it cannot be fused now, if it cannot."""
        watched = not self.refusal and _is_watched([self.model, self._inner, self._head])
        return "a hook of yours may expect the logits" if watched else self.refusal

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """A call with labels returns no logits, in evaluation too."""
        before = (own := vars(self._inner)).get("forward")
        if self._made is None or self._made[0] is not before:  # Compiled code guards on it.
            self._made = before, _Method(_Attempt(self._inner.forward, self), self._inner)
        own["forward"] = self._made[1]
        try:
            with self._hooked():
                yield
        finally:
            del own["forward"]
            own.update({} if before is None else {"forward": before})

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        own, hooks = vars(self._head), forward_pre_hooks(self._head)
        if _DEFERRED in own:  # By `fuse_head`.
            yield
            return
        hooks.update(self._hooks)
        own.update({_DEFERRED: None} if self._hooks else {})
        try:
            yield
        finally:
            self._hooks = {key: hooks.pop(key) for key in [*hooks] if hooks[key] is _defer}
            own.pop(_DEFERRED, None)


def _reason(error: Exception) -> str:
    return str(error).removeprefix("fuse_head: ").partition(", expected")[0]


def _inner_of(model: nn.Module) -> nn.Module:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((each for each in modules if hasattr(type(each), "get_output_embeddings")), None)
    if inner is None:
        raise BadTypeError(
            f"fuse_head: got a {type(model).__name__}, expected a Hugging Face causal language "
            "model; in a model of your own, call linear_cross_entropy"
        )
    return inner


def _tried(model: nn.Module, inner: nn.Module) -> "_FusedForward":
    forward, head = _FusedForward(inner.forward), _head_of(inner).module
    if not any(is_fsdp_module(each) for each in model.modules()):
        compare_losses(inner, head, functools.partial(forward.fused, inner))
    return forward


def _is_fused(forward: Any) -> bool:
    while forward is not None and not isinstance(forward, _FusedForward):
        forward = getattr(forward, "__func__", None) or getattr(forward, "__wrapped__", None)
    return forward is not None


class _Method:
    """As a bound method, which Accelerate can bind anew. But it pickles, and makes no cycle."""

    __name__ = "forward"

    def __init__(self, function: "_FusedForward", model: nn.Module) -> None:
        self.__func__, self._model = function, weakref.ref(model)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer reads it."""
        return inspect.signature(functools.partial(self.__func__, None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self._model(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self.__func__, self._model())


class _FusedForward:
    """Wraps the function under a model's `forward`, and holds no model, so copies can share it."""

    __wrapped__: Callable[..., Any]

    def __init__(self, forward: Callable[..., Any]) -> None:
        names = list(inspect.signature(forward).parameters)
        if "labels" not in names:
            refuse("the model's forward takes no labels")
        self._position = names.index("labels")
        function = getattr(forward, "__func__", None) or _Unbound(forward)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.labels(args, kwargs) is None or not model.training or not torch.is_grad_enabled():
            return self.__wrapped__(model, *args, **kwargs)
        return self.fused(model, *args, **kwargs)

    def labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[self._position] if len(args) > self._position else kwargs.get("labels")

    def fused(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("fused_lm_head"):
            raise BadValueError(
                "fuse_head: TRL has fused this model's head already, so leave fuse_head out"
            )
        head, copies, watched = _head_of(model)
        if watched or getattr(head, _DEFERRED, None):  # The latter is within a `Fusion`.
            return self.__wrapped__(model, *args, **kwargs)
        deferred = _begin(head, copies)
        try:
            output = self.__wrapped__(model, *args, **kwargs)
        finally:
            _end(head)
        if not deferred.calls:
            refuse(
                "the model computes its loss without calling its head, as it does if another "
                "library has fused that"
            )
        if isinstance(output, tuple):
            return tuple(None if isinstance(each, Logits) else each for each in output)
        return type(output)(**{k: v for k, v in output.items() if not isinstance(v, Logits)})


class _Attempt(_FusedForward):
    """A model that cannot be tried beforehand, as under FSDP2, meets its obstacle in a call."""

    def __init__(self, forward: Callable[..., Any], fusion: Fusion) -> None:
        super().__init__(forward)
        self._fusion = weakref.proxy(fusion)

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.labels(args, kwargs) is None:
            return self.__wrapped__(model, *args, **kwargs)
        try:
            return self.fused(model, *args, **kwargs)
        except (Error, TypeError, AttributeError) as error:
            refusal = _reason(error)
        output = self.__wrapped__(model, *args, **kwargs)
        self._fusion.refusal = refusal
        return output


class _Unbound:
    """A `forward` that already has its model, such as a `partial`, as a function of the model."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward, own = forward, inspect.signature(forward)
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        self.__signature__ = own.replace(parameters=[first, *own.parameters.values()])

    def __call__(self, _: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)


class _Deferral:
    def __init__(self, copies: bool) -> None:
        self.copies, self.calls = copies, 0


class _Head(NamedTuple):
    module: nn.Module
    copies: bool  # Whether FSDP2 may free its parameters before the model returns.
    watched: bool  # Whether a hook of the user's expects tensors, where a stand-in would pass.


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _head_of(model: Any) -> _Head:
    """Return the head as it is now."""
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    head = model.get_output_embeddings()
    if head is None:
        linears = (each for each in model.modules() if isinstance(each, nn.Linear))
        head = next((each for each in reversed([*linears]) if each.out_features == size), None)
    if head is None:
        refuse(f"a {type(model).__name__} has no head over its vocabulary")
    if has_backward_hooks(head):
        refuse("the head has a backward hook, for which there would be no logits")
    # transformers 5.17 cuts a head into plain tensors.
    cut = (getattr(model, "tp_size", None) or 1) > 1 and forward_hooks(head)
    if cut or any(map(is_tensor_parallel, head.parameters())):
        refuse("the head is tensor-parallel")
    named = itertools.chain(model.named_children(), model.named_modules())  # Most are children.
    parts = next(name for name, each in named if each is head).split(".")
    around = [model.get_submodule(".".join(parts[:end])) for end in range(1, len(parts))]
    passed = [*around, *head.modules()]
    return _Head(head, any(map(is_fsdp_module, passed)), _is_watched(passed))


def _is_watched(modules: list[nn.Module]) -> bool:
    hooks = (hook for module in modules for hook in forward_hooks(module))
    makers = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    return any(not each.startswith(("torch.", "shardstep.")) for each in makers)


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
