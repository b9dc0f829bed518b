"""`offload="all"`: each gradient leaves for host memory as the backward pass makes it.

The core measures a gradient on its way, and that holds only while nobody writes to it. Writes
through `.data` leave no trace, so the first use of any `.grad` counts as a write to all of them.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.autograd import is_multithreading_enabled
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .._communicator import is_distributed
from .._compat import (
    AS_PLAIN_TENSORS,
    after_backward_pass,
    backward_pass_id,
    hook_first_after_accumulation,
    leaves_of,
    version_of,
)
from .members import Members, params_of
from .surrounded import SurroundedOptimizer

# Smaller gradients stay on the GPU, since sending one takes the host about 0.1 ms.
LEAST_BYTES = 64 << 10

# A gradient changes hands between two hooks. torch runs a GPU's hooks on one thread of its own, so
# neither Ctrl-C nor another backward pass comes between them, as they would on the CPU.
DEVICE_TYPES = {"cuda"}

Hooks = dict[int, tuple["weakref.ref[torch.Tensor]", list[RemovableHandle]]]  # By parameter's id.


class HostGradient(torch.Tensor):
    """A `.grad` that nobody has used yet. On first use it waits for its copy, and becomes plain."""

    sender: "weakref.ref[GradientSender]"
    stamp: tuple[int, int]  # Its parameter's id, and its own version.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in leaves_of([args, kwargs]):
            if type(each) is cls:
                if sender := each.sender():
                    sender.reveal()
                _make_plain(each)
        return func(*args, **(kwargs or {}))


class GradientSender:
    """The parameters' hooks. They refer to it weakly, and go with it."""

    def __init__(self, optimizer: SurroundedOptimizer) -> None:
        self._optimizer, self._hooks = weakref.proxy(optimizer), Hooks()
        self._members, self._names = Members(), dict[int, str]()
        # By id, those whose next gradient is ours to send, each with any earlier one to add it to.
        self._expected: dict[int, HostGradient | None] = {}
        self._unused: dict[int, torch.Tensor] = {}  # The parameters that were given a HostGradient.
        self._pass: int | None = None
        weakref.finalize(self, _unhook, self._hooks, ())
        self.follow()

    def follow(self) -> None:
        """Hook the parameters that the optimizer lists now, frozen ones too, and no others."""
        params = list(filter(_is_worth_hooking, params_of(self._optimizer._rules()).values()))
        _unhook(self._hooks, params)
        for param in (param for param in params if id(param) not in self._hooks):
            set_aside = self._hook(GradientSender._set_aside, param)
            watch = self._hook(lambda _, it, __, hook=set_aside: _watch_node(it, hook), param)
            with _requiring_grad(param):
                handles = [
                    param.register_hook(watch),  # type: ignore[no-untyped-call]
                    hook_first_after_accumulation(param, self._hook(GradientSender._send, param)),
                ]
            self._hooks[id(param)] = weakref.ref(param), handles

    def reveal(self) -> None:
        """The program is about to use a gradient."""
        with self._optimizer._lock:
            self._land()
            self._optimizer._sync.core.forget_measures()
            while self._unused:
                _make_plain(self._unused.popitem()[1].grad)

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Around a call that gives the core the gradients, which is no use of them."""
        sync = self._optimizer._sync
        for param in sync.weights:
            if type(held := param.grad) is HostGradient and not _is_unused(held, param):
                self.reveal()
            _make_plain(held)
        try:
            yield
        finally:
            self.reveal()
        self._catch_up()

    def _hook(self, method: Callable[..., None], param: torch.Tensor) -> Callable[[Any], None]:
        sender, held = weakref.ref(self), weakref.ref(param)

        def hook(given: Any) -> None:
            if (own := sender()) is not None and (hooked := held()) is not None:
                method(own, hooked, given)

        return unserializable_hook(torch.compiler.disable(hook))  # type: ignore[no-any-return, no-untyped-call]

    def _set_aside(self, param: torch.Tensor, incoming: tuple[torch.Tensor | None]) -> None:
        """torch would add to an earlier gradient over the link, while the backward pass waits."""
        (new,), held = incoming, param.grad
        self._expected.pop(id(param), None)
        plain = type(new) is torch.Tensor and new.layout == torch.strided
        if plain and not torch.is_grad_enabled() and self._may_send(param, held):
            self._expected[id(param)], param.grad = held, None  # type: ignore[assignment]
        elif new is not None and type(held) is HostGradient:
            self.reveal()

    def _may_send(self, param: torch.Tensor, held: torch.Tensor | None) -> bool:
        handles = self._hooks[id(param)][1] if id(param) in self._hooks else []
        hooked = handles and all(it.id in (it.hooks_dict_ref() or ()) for it in handles)
        if not hooked or param.device.type not in DEVICE_TYPES:
            return False
        return held is None or (_is_unused(held, param) and is_multithreading_enabled())

    def _send(self, param: torch.Tensor, _: object) -> None:
        if id(param) not in self._expected:
            return
        new, earlier, sent = param.grad, self._expected.pop(id(param)), None
        assert new is not None
        try:
            with self._optimizer._lock:
                if name := self._name_of(param):
                    core, guard = self._optimizer._sync.core, self._optimizer._guard()
                    with AS_PLAIN_TENSORS():
                        sent = core.send_gradient(name, new, earlier, guard)
        finally:
            if earlier is not None:
                param.grad = earlier if sent is not None else earlier.add_(new)
        if sent is None:
            return
        if earlier is None:
            param.grad = self._watched(torch.utils.dlpack.from_dlpack(sent), param)
        self._unused[id(param)] = param
        if is_distributed():  # A later DDP would use the gradient from C++, unseen.
            self.reveal()
        elif self._pass != backward_pass_id():
            self._pass = backward_pass_id()
            after_backward_pass(self._land)

    def _watched(self, tensor: Any, param: torch.Tensor) -> torch.Tensor:
        tensor.sender, tensor.stamp = weakref.ref(self), (id(param), version_of(tensor))
        tensor.__class__ = HostGradient
        return tensor  # type: ignore[no-any-return]

    def _name_of(self, param: torch.Tensor) -> str | None:
        """The first backward pass gives the core the parameters, as does the first after a thaw."""
        optimizer = self._optimizer
        if self._members is not optimizer._sync.members or id(param) not in self._names:
            if is_distributed():
                optimizer._check_offload("backward", optimizer._look())
            optimizer._sync.bind(call := optimizer._call("backward"))
            optimizer._sync.refresh(call)
            self._catch_up()
        return self._names.get(id(param))

    def _catch_up(self) -> None:
        if self._members is not (members := self._optimizer._sync.members):
            self._members = members
            self._names = {id(param): name for name, param in members.trained.items()}
            self.follow()

    def _land(self) -> None:
        with self._optimizer._lock:
            self._optimizer._sync.core.land_gradients()


def _watch_node(param: torch.Tensor, hook: Callable[[Any], None]) -> None:
    """Hook the node that writes `.grad`. A tensor's own hook runs under `autograd.grad` too."""
    node: Any = torch.autograd.graph.get_gradient_edge(param).node
    if hook not in node.metadata:
        node.metadata[hook] = node.register_prehook(hook)


def _is_unused(gradient: torch.Tensor, param: torch.Tensor) -> bool:
    return type(gradient) is HostGradient and gradient.stamp == (id(param), version_of(gradient))


def _make_plain(gradient: torch.Tensor | None) -> None:
    if type(gradient) is HostGradient:
        gradient.__class__ = torch.Tensor  # type: ignore[assignment]
        vars(gradient).clear()


def _is_worth_hooking(param: torch.Tensor) -> bool:
    shaped = not torch.nn.parameter.is_lazy(param)
    large = shaped and param.numel() * param.element_size() >= LEAST_BYTES
    return large and param.is_floating_point() and not param.is_inference()


def _unhook(hooks: Hooks, kept: Iterable[torch.Tensor]) -> None:
    ids = set(map(id, kept))
    for key in [key for key, (held, _) in hooks.items() if key not in ids or held() is None]:
        for handle in hooks.pop(key)[1]:
            handle.remove()


@contextlib.contextmanager
def _requiring_grad(param: torch.Tensor) -> Iterator[None]:
    """torch hooks no frozen tensor, but keeps the hooks of one that is frozen later."""
    before, param.requires_grad = param.requires_grad, True
    try:
        yield
    finally:
        param.requires_grad = before
