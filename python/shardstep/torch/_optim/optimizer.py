"""What the two torch optimizers share."""

import copy
import functools
import textwrap
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, overload

import torch
from torch.optim.optimizer import ParamsT

from ... import _core, _warnings
from ..._arguments import zero_flag
from ..._checkpointed import Checkpointed
from ..._communicator import refusing
from ..._core import BadTypeError, BadValueError, Report
from ..._guarded import flag_of, is_dynamic
from ..._rules import LATER_OPTIONS, plain_options
from ..._types import LossScale, NonFinite, StreamLike
from ..._window import count_of
from .._communicator import Comm, device_of, is_distributed
from .._compat import asked_for_unflattened_state, local
from .._model import Model
from .._names import listed_once, names_of
from .._surroundings import calling_slicer, ddps_that_have_run, fsdp1_among
from . import dormant, formats, zero_layout
from . import state_dict as _state_dict
from .buffers import broadcast_buffers
from .core_sync import Call, CoreSync, Keepers
from .counters import Counters, add_counters
from .members import Rules, params_of
from .memory import outside_capture
from .portable import portable
from .ranks import choose_ranks, failing_together, has_stages
from .schedulers import refuse_captured_schedule
from .surrounded import SurroundedOptimizer
from .unbound import Unbound
from .view import TorchView

Loss = TypeVar("Loss")
Self = TypeVar("Self", bound="GuardedOptimizer")


class GuardedOptimizer(Checkpointed, SurroundedOptimizer):
    """`max_grad_norm`, `nonfinite`, `loss_scale` and `spike_sigmas` may change between steps.

    So may `track_norms`, on a single rank.
    """

    # For pickles that lack them.
    spike_sigmas: float | None = None
    track_norms = False
    _unbound: Unbound | None  # Until the first step.
    # Lightning's wrapper takes on our class, and passes on only the attributes that it lacks.
    _itself: Callable[[], Any]

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        """Wrap `step` as torch does, and keep the compiler out: it has nothing to trace there."""
        return torch.compiler.disable(torch.optim.Optimizer.profile_hook_step(func))  # type: ignore[no-untyped-call]

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        guard: tuple[float | None, NonFinite, LossScale, float | None, bool],
        zero: bool,
        comm: "Comm | Literal[False]",
    ) -> None:
        self.max_grad_norm, self.nonfinite, self._loss_scale = guard[:3]
        self.spike_sigmas, self.track_norms = guard[3:]
        self._itself, self._began_with_nan, self._earlier_ddps = weakref.ref(self), {}, set()
        self._lock, self._by_id, zero = threading.RLock(), {}, zero_flag(zero)
        self._alone, comm = comm is False, None if comm is False else comm
        if is_distributed() and (slicer := calling_slicer()):
            slicer.check(self._guard(), has_muon=False)
        with failing_together(self._by_id.values(), zero, comm):
            super().__init__(params, plain_options(defaults))
        del self._by_id
        if not zero:
            with failing_together((p for g in self.param_groups for p in g["params"]), zero, comm):
                rules = self._rules()
                self._check_fsdp1(rules, zero)
            self._start(rules, comm)
            self._check_alone(self._sync.ranks)
            self._earlier_ddps = ddps_that_have_run(params_of(rules))
            self._in_stages = has_stages(self._sync.ranks, params_of(rules))
            return
        with refusing(comm):
            listed = listed_once(self.param_groups)
            ranks = choose_ranks({name: p for name, (p, _) in listed.items()}, zero, comm)
        self._check_alone(ranks)
        with refusing(ranks.comm):
            rules = self._rules()
            self._check_fsdp1(rules, zero)
            model = self._look().model if ranks.several else None
        self._unbound = None
        self._sync = CoreSync(rules, self._state, self._guard(), ranks, Keepers.new())
        if ranks.comm and ranks.several:
            broadcast_buffers(model, ranks.comm)

    @classmethod
    def _for_model(
        cls: type[Self],
        model: torch.nn.Module,
        make_groups: Callable[[], list[dict[str, Any]]],
        lr: float | torch.Tensor,
        options: dict[str, Any],
    ) -> Self:
        params = dict(model.named_parameters()) if isinstance(model, torch.nn.Module) else {}
        with failing_together(params.values(), options.get("zero", False), options.get("comm")):
            if slicer := fsdp1_among(params):
                slicer.refuse("for_model")
            groups = make_groups()
        made = cls.__new__(cls)
        made._given_model, made._routed = Model.of(model), weakref.ref(model)
        made.__init__(groups, lr, **options)  # type: ignore[misc]
        listed = params_of(made._rules()).items()
        made._frozen_at_first = frozenset(name for name, p in listed if not p.requires_grad)
        return made

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}(max_grad_norm={self.max_grad_norm})"]
        for index, names in enumerate(names_of(self.param_groups)):
            group = self.param_groups[index]
            layout = filter(group.get, ("transposed", "matrices", "split"))
            keys = ["lr", "weight_decay", *layout, *filter(group.__contains__, LATER_OPTIONS)]
            shown = ", ".join(f"{key}={group[key]!r}" for key in keys)
            shaped = (param for param in group["params"] if not torch.nn.parameter.is_lazy(param))
            elements, algorithm = (
                sum(map(torch.numel, shaped)),
                group.get("algorithm", self._algorithms[0]),
            )
            lines.append(f"  group {index}: {algorithm}({shown}), {elements:,} elements")
            listing = ", ".join(
                (name if name.isprintable() else repr(name)) + " (frozen)" * _is_frozen(param)
                for name, param in zip(names, group["params"], strict=True)
            )
            wrapped = textwrap.wrap(listing, 96, break_long_words=False, break_on_hyphens=False)
            lines += ["    " + line for line in wrapped]
        return "\n".join(lines)

    @property
    def report(self) -> Report | None:
        """What the last step did, or None before the first."""
        with self._lock:
            return self._sync.core.report()

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """Return `loss` times `loss_scale`, which the step divides the gradients by. No wait."""
        scale = self._loss_scale
        if is_dynamic(scale):
            self._scale_seen = True
            wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
            return torch.mul(wide, self._dynamic_scale().to(loss.device))
        if scale is None or isinstance(scale, str):
            raise BadTypeError(f"scale: loss_scale is {scale!r}, expected a number or 'dynamic'")
        return loss if scale == 1 else loss * scale

    @overload
    def step(
        self, closure: None = None, skip: bool | torch.Tensor = False, *, stream: StreamLike = None
    ) -> None: ...
    @overload
    def step(
        self,
        closure: Callable[[], Loss],
        skip: bool | torch.Tensor = False,
        *,
        stream: StreamLike = None,
    ) -> Loss: ...
    def step(
        self,
        closure: Callable[[], Loss] | None = None,
        skip: bool | torch.Tensor = False,
        *,
        stream: StreamLike = None,
    ) -> Loss | None:
        """Queue one step with the parameters' `.grad`, and return the closure's loss.

        With a window open it applies the window's mean instead.
        The gradients are only read. `skip=True` counts the step and changes nothing. So does
        a true scalar of dtype bool on the weights' device, for which nothing waits.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._lock, _core.HeldInterrupt():
            call = self._call("step", stream)
            flag = flag_of(local(skip) if isinstance(skip, torch.Tensor) else skip)
            sync = self._ready(call)
            sync.core.peers = self._peers.for_step(flag) if self._peers else None
            sync.step(call, flag)
            if sync.core.in_graph():
                refuse_captured_schedule(self.param_groups, sync.weights)
            self._unbound = None
        return loss

    def accumulate(self, count: int | torch.Tensor = 1, *, stream: StreamLike = None) -> None:
        """Move `.grad`, of a loss that was summed over `count` tokens, into the window.

        Under ZeRO this is collective, and `count` is this rank's own.
        """
        own, counted = self._itself(), count_of(count)
        with own._lock, _core.HeldInterrupt():
            call = own._call("accumulate", stream)
            own._ready(call).accumulate(call, counted)
            own._unbound = None

    def state_dict(self) -> dict[str, Any]:
        """Return the state under torch's keys. As in torch, it may share the live memory."""
        with self._lock, _core.HeldInterrupt():
            self._need_closed_window("state_dict")
            if self._sync.ranks.zero and self._sync.ranks.several:
                self._check_giving_a_part()
            return self._packed()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state dict or torch's. One that does not fit raises, and changes nothing."""
        with self._lock:
            self._need_closed_window("load_state_dict")
            self._load_state_dict(state_dict)

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state, sync = self._state, self._current()
        saved: _state_dict.Saved

        # torch's loader would cast the state to each weight's dtype, so it gets only the groups.
        def withhold(_: object, packed: dict[str, Any]) -> dict[str, Any]:
            nonlocal saved
            saved = self._read(packed)
            sync.take_groups(self._rules(saved.groups), state)
            groups = [{**group, "params": range(len(group["params"]))} for group in saved.groups]
            groups = copy.deepcopy(groups)  # torch's own copy must not be the first to fail.
            if isinstance(sync, Unbound):
                sync.prepare_to_load(self._rules(saved.groups), state, saved.entries)
            sync.core.set_defined(False)
            return {"state": {}, "param_groups": groups}

        def install(_: object) -> None:
            self.state = state
            _state_dict.write(saved.entries, state, sync.weights, sync.intervals())
            if isinstance(sync, CoreSync):
                for param in sync.names.keys() - set(sync.weights):
                    sync.keep(param, state, state.get(param, {}).pop("interval", None))
            self._sync.loaded(self._rules(), state)
            self._sync.core.set_skip_counts(*saved.counters.skips)
            # Without the test, torch's broadcast would bring them to its first rank alone.
            norms = () if self.spike_sigmas is None else saved.counters.recent_norms
            self._sync.core.set_recent_norms(norms or ())
            scale, good_steps = saved.counters.loss_scale, saved.counters.good_steps
            if is_dynamic(self._loss_scale) and scale is not None and good_steps is not None:
                self._sync.core.set_dynamic_scale((scale, good_steps))
            self._has_loaded = True
            self._sync.core.set_defined(True)
            if norms is None and saved.entries:
                _warnings.warn(
                    "load_state_dict: it has no recent norms, so spike_sigmas skips nothing in the "
                    "next 64 steps"
                )
            if saved.counters.lost:
                _warnings.warn(
                    "load_state_dict: torch.distributed.checkpoint has dropped the loss scale and "
                    "the skip counts, because the first group is empty; put another group first"
                )

        with (
            _core.HeldInterrupt(),
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._need_closed_window("a copy")
        if self._sync.ranks.comm is not None:
            raise BadTypeError(
                "an optimizer with a communicator cannot be copied or pickled; use state_dict"
            )
        with self._lock:
            return {
                **super().__getstate__(),
                **{key: vars(self)[key] for key in ("max_grad_norm", "nonfinite", "_loss_scale")},
                "spike_sigmas": self.spike_sigmas,
                "track_norms": self.track_norms,
                **{
                    key: getattr(self, key) for key in ("_alone", "_frozen_at_first", "_scale_seen")
                },
                "recent_norms": self._sync.core.recent_norms(),
                "scaler": self._scaler(),
                "skip_counts": _warnings.skip_counts(self._sync.core, to_save=True),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        in_core = "skip_counts", "scaler", "recent_norms"
        super().__setstate__({k: v for k, v in state.items() if k not in in_core})
        if "skip_counts" in state:
            self._lock, self._itself = threading.RLock(), weakref.ref(self)
            self._began_with_nan, self._earlier_ddps = {}, set()
            self._start(self._rules(), None)
            self._sync.core.set_skip_counts(*state["skip_counts"])
            self._sync.core.set_recent_norms(state.get("recent_norms", ()))
        if "scaler" in state:
            self._take_scaler(*state["scaler"])

    def _target(self, call: str, stream: StreamLike) -> TorchView:
        own = self._itself()
        around = own._look(to_save=True)
        if around.slicer:
            around.slicer.refuse(call, around.slicer.saves_with)
        return TorchView(call, own, own._bound(own._call(call, stream)), around.model, stream)

    def _start(self, rules: Rules, comm: Comm) -> None:
        self._unbound = Unbound(self._guard(), comm)
        self._unbound.start(rules, self._state)
        self._unbound.remember(rules)
        self._sync = self._unbound

    def _current(self) -> CoreSync | Unbound:
        """Let go of a core that has not stepped yet, if its parameters have been replaced."""
        unbound, sync = self._unbound, self._sync
        if (
            unbound
            and isinstance(sync, CoreSync)
            and not sync.core.window_open()
            and unbound.has_replacements(self._rules(), self._state)
        ):
            unbound.unbind(sync)
            self._sync = unbound
        return self._sync

    def _bound(self, call: Call) -> CoreSync:
        """Collective the first time."""
        if isinstance(sync := self._current(), Unbound):
            with outside_capture(device_of(p for _, group in call.rules for p in group["params"])):
                self._sync = sync = sync.bind(call)
        return sync

    def _read(self, packed: Mapping[str, Any]) -> _state_dict.Saved:
        sync, packed = self._sync, dormant.put_back(_state_dict.keyed(packed), self.param_groups)
        read = functools.partial(_state_dict.read, packed, self._rules(), self._routing())
        if isinstance(sync, Unbound):
            return read({})
        before = sync.weights
        sync.catch_up(self._rules(), self._state)
        if zero_layout.is_misplaced(
            packed,
            self.param_groups,
            self._frozen_at_first,
            sync,
            not zero_layout.same(before, sync.weights),
        ):
            with refusing(sync.ranks.comm):
                saved = read(None)
            zero_layout.move_into_place(saved.entries, sync)
            return saved
        trained = set(sync.weights)
        wanted = {param: each for param, each in sync.intervals().items() if param in trained}
        return read(wanted)

    def _packed(self) -> dict[str, Any]:
        sync = self._current()
        sync.name_keeper.realign(self.param_groups)
        if isinstance(sync, CoreSync) and sync.ranks.comm is None:  # Else it would be collective.
            sync.refresh(self._call("state_dict"))
        counts = _warnings.skip_counts(sync.core, to_save=True)
        live, intervals = self._state, sync.intervals()
        shown = sync.entries(self._rules(), live) if isinstance(sync, Unbound) else live
        listed = [p for group in self.param_groups for p in group["params"] if shown.get(p)]
        entries = {p: portable(shown[p], p, intervals.get(p), sync.followers) for p in listed}
        self.state, self._packing = defaultdict(dict, entries), True
        try:
            if isinstance(sync, CoreSync):
                zero_layout.mark_strays(self._state, sync)
            packed = super().state_dict()
        finally:
            self.state, self._packing = live, False
        for group in packed["param_groups"]:
            group.update(plain_options(group))
            if "param_names" in group:  # The dict's order stays as it is now.
                group["param_names"] = copy.copy(group["param_names"])
        norms = None if self.spike_sigmas is None else tuple(sync.core.recent_norms())
        version = formats.mark(packed["param_groups"], norms is not None)
        add_counters(packed["param_groups"], Counters(counts, *self._scaler(), version, norms))
        if self._frozen_at_first and asked_for_unflattened_state():
            dormant.take_out(packed, self._frozen_at_first)
        return packed

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _dynamic_scale(self) -> torch.Tensor:
        with self._lock:
            if isinstance(self._sync, Unbound) and self._sync.is_alone(self._rules()):
                self._bound(self._call("scale"))
            return torch.utils.dlpack.from_dlpack(self._sync.core.dynamic_scale_view())

    def _need_closed_window(self, call: str) -> None:
        if self._sync.core.window_open():
            raise BadValueError(
                f"{call}: a window is open, and its sums would be lost; "
                "step first, or use save and load, which keep it"
            )


def _is_frozen(param: torch.Tensor) -> bool:
    return isinstance(param, torch.nn.Parameter) and not param.requires_grad
