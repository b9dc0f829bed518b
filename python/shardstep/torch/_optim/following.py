"""The entries of a state dict that cannot be views of the live state, and must keep up with it."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from ... import _warnings
from .._compat import AS_PLAIN_TENSORS, is_faking, is_operator, writes_to

T = TypeVar("T")


class Following(torch.Tensor):
    """A copy that is made again when it is used after a step. A write ends that, until a load."""

    # A function, because torch.distributed.checkpoint copies the tensors among our attributes.
    renewed: Callable[[], torch.Tensor | None]
    writes: int  # Those that a load has made good.
    source_device: torch.device
    partner: "weakref.ref[torch.Tensor]"

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        given = [*args, *kwargs.values()]
        with AS_PLAIN_TENSORS():
            reads = name != "__get__" or getattr(func.__self__, "__name__", "") == "data"
            for each in among(given, Following) if reads and not is_faking() else ():
                if writes_to(each) == each.writes and (values := each.renewed()) is not None:
                    each.data = values
            if is_operator(func):  # A compiled graph calls these, and refuses subclasses.
                args = [_plain(each) for each in args]
            result = func(*args, **kwargs)
            if name not in ("cpu", "to", "double") or not isinstance(result, Following):
                return result
            # Taking a dict off the GPU or to float64 copies its views, so its counts too.
            widened = name == "double" or any(each is torch.float64 for each in given)
            return result.clone() if widened or result.device != result.source_device else result

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class Followers:
    """Those that an optimizer's state dicts still hold."""

    def __init__(self) -> None:
        self._held = weakref.WeakValueDictionary[int, Following]()
        self._loads = 0

    def add(self, counter: Any, copy: Callable[[float], torch.Tensor]) -> Following:
        """Return `copy(count)`, which follows the step count in `counter`."""
        seen = float(counter), self._loads

        def renewed() -> torch.Tensor | None:
            nonlocal seen
            before, seen = seen, (float(counter), self._loads)
            with torch.inference_mode(False):
                return None if seen == before else copy(seen[0])

        with torch.inference_mode(False):
            made = copy(seen[0]).data.as_subclass(Following)  # `data` has not been written yet.
        made.renewed, made.writes = renewed, 0
        made.source_device = getattr(counter, "device", torch.device("cpu"))
        self._held[id(made)] = made
        return made

    def loaded(self) -> None:
        """The state may be another at the same count, and may be what was written to them."""
        self._loads += 1
        with AS_PLAIN_TENSORS():
            for each in self._following():
                each.writes = writes_to(each)

    def warn_of_writes(self) -> None:
        if not self._held:
            return
        with AS_PLAIN_TENSORS():
            written = [each for each in self._following() if writes_to(each) != each.writes]
        for each in written:
            del self._held[id(each)]
        if written:
            _warnings.warn(
                "a step count in a state dict of this optimizer's was changed in place, which does "
                "not reach the optimizer, though a change to its moments does; "
                "call load_state_dict with it, or change a copy.deepcopy"
            )

    def _following(self) -> list[Following]:
        return [each for each in self._held.values() if type(each) is Following]


def follow_beside(step: Following, moment: torch.Tensor) -> None:
    """Make `step` a plain tensor once `moment` is gone: its keeper has then copied the rest."""
    kept = weakref.ref(step)

    def settle(_: object) -> None:
        if (held := kept()) is not None:
            held.detach()  # It catches up.
            held.__class__ = torch.Tensor  # type: ignore[assignment]
            vars(held).clear()

    step.partner = weakref.ref(moment, settle)


def among(values: Iterable[object], kind: type[T]) -> Iterator[T]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, list | tuple):
            yield from among(value, kind)


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return value.as_subclass(torch.Tensor) if isinstance(value, Following) else value
