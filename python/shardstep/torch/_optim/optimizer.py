"""What the two torch optimizers share."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import torch
from torch.optim.optimizer import ParamsT

from ... import _core, _warnings
from ..._arguments import flag, offload_number
from ..._checkpointed import Checkpointed
from ..._communicator import refusing
from ..._core import BadTypeError, BadValueError, Report
from ..._errors import retold
from ..._guarded import flag_of, is_dynamic
from ..._rules import plain_options
from ..._state import migrate
from ..._state.guard import guard_of
from ..._state.restore import restore
from ..._state.snapshot import Parts
from ..._types import LossScale, NonFinite, Offload, StreamLike
from ..._window import count_of
from .._communicator import Comm, is_distributed
from .._compat import local, run_hooks
from .._model import Model
from .._names import listed_once
from .._surroundings import calling_slicer, ddps_that_have_run, fsdp1_among
from .buffers import broadcast_buffers
from .core_sync import CoreSync
from .dict_snapshot import DictSnapshot, brings_state
from .host_gradients import GradientSender
from .members import params_of
from .model_view import ModelView
from .printout import lines_of
from .ranks import choose_ranks, failing_together, has_stages, refuse_offloading_all
from .schedulers import refuse_captured_schedule
from .state_dict import packed
from .surrounded import SurroundedOptimizer
from .view import TorchView

_PICKLED = ["max_grad_norm", "nonfinite", "_loss_scale", "spike_sigmas", "track_norms"]
_PICKLED += ["_alone", "_frozen_at_first", "_scale_seen"]

Loss = TypeVar("Loss")
Self = TypeVar("Self", bound="GuardedOptimizer")


class GuardedOptimizer(Checkpointed, SurroundedOptimizer):
    """`max_grad_norm`, `nonfinite`, `loss_scale` and `spike_sigmas` may change between steps.

    So may `track_norms`, on a single rank.
    """

    # Lightning's wrapper takes on our class, and passes on only the attributes that it lacks.
    _itself: Callable[[], Any]
    _sender: GradientSender | None

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        """Wrap `step` as torch does, and keep the compiler out: it has nothing to trace there."""
        return torch.compiler.disable(torch.optim.Optimizer.profile_hook_step(func))  # type: ignore[no-untyped-call]

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        guard: tuple[float | None, NonFinite, LossScale, float | None, bool],
        offload: Offload,
        zero: bool,
        comm: "Comm | Literal[False]",
    ) -> None:
        self.max_grad_norm, self.nonfinite, self._loss_scale = guard[:3]
        self.spike_sigmas, self.track_norms = guard[3:]
        self._itself, self._began_with_nan, self._earlier_ddps = weakref.ref(self), {}, set()
        self._lock, self._by_id, zero = threading.RLock(), {}, flag("Optimizer: zero", zero)
        self._sender = None
        self._alone, comm = comm is False, None if comm is False else comm
        if is_distributed() and (slicer := calling_slicer()):
            slicer.check(self._guard(), has_muon=False)
        with failing_together(self._by_id.values(), zero, comm):
            super().__init__(params, plain_options(defaults))
            offload_number(offload)
            if offload == "all" and zero:
                refuse_offloading_all("Optimizer", "zero=True")
        del self._by_id
        if not zero:
            with failing_together((p for g in self.param_groups for p in g["params"]), zero, comm):
                rules = self._rules()
                self._check_fsdp1(rules, zero)
            self._start(comm, offload)
            self._check_alone(self._sync.ranks)
            if is_distributed() or self._sync.ranks.several:
                self._earlier_ddps = ddps_that_have_run(named := params_of(rules))
                self._in_stages = has_stages(self._sync.ranks, named)
            return
        with refusing(comm):
            listed = listed_once(self.param_groups)
            ranks = choose_ranks({name: p for name, (p, _) in listed.items()}, zero, comm)
        self._check_alone(ranks)
        with refusing(ranks.comm):
            rules = self._rules()
            self._check_fsdp1(rules, zero)
            model = self._look().model if ranks.several else None
        self._sync = CoreSync(ranks.comm, offload)
        self._sync.early = None
        self._sync.start(self._call("Optimizer"), ranks)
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
        return "\n".join(lines_of(self))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._sender:
            self._sender.follow()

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

        In a CUDA graph, an option's tensor is float32 or float64, and a value out of range skips
        the replay as "nonfinite". A scheduled rate must be such a tensor, in every group. If other
        steps run on another stream, make the replay's stream wait for it. Until the optimizer is
        freed, a capture holds about 2 KiB a parameter, the state that it saw, and Muon's scratch.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._lock, _core.HeldInterrupt(), self._lending():
            call = self._call("step", stream)
            skips = flag_of(local(skip) if isinstance(skip, torch.Tensor) else skip)
            sync = self._ready(call)
            sync.core.peers = self._peers.for_step(skips) if self._peers else None
            sync.step(call, skips)
            if sync.core.in_graph():
                refuse_captured_schedule(self.param_groups, sync.weights)
        return loss

    def accumulate(self, count: int | torch.Tensor = 1, *, stream: StreamLike = None) -> None:
        """Move `.grad`, of a loss that was summed over `count` tokens, into the window.

        Under ZeRO this is collective, and `count` is this rank's own. A `count` that is a tensor is
        int32 or int64. If one on the GPU is negative, the step is skipped as "empty".
        """
        own, counted = self._itself(), count_of(count)
        with own._lock, _core.HeldInterrupt(), own._lending():
            call = own._call("accumulate", stream)
            own._ready(call).accumulate(call, counted)

    def state_dict(self) -> dict[str, Any]:
        """Return the state under torch's keys. As in torch, its tensors are the live ones.

        It never communicates. Options and counters are copies, and so is all state under ZeRO once
        it has moved between ranks. Before the first step, its zeros take no memory until used.
        """
        own = self._itself()
        with own._lock, _core.HeldInterrupt():
            own._need_closed_window("state_dict")
            if own._sync.ranks.zero and own._sync.ranks.several:
                own._check_giving_a_part()
            run_hooks(own, "state_dict_pre")
            return run_hooks(own, "state_dict_post", packed(own))  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state dict or torch's. One that does not fit raises, and changes nothing.

        A dict with the same names may have any order and groups, and may lack frozen parameters.
        Otherwise state goes by position, unless a name that both have would get another parameter's
        state, which is refused. A group takes the options of the saved group that most of its
        parameters come from, and the next step puts a scheduler's `base_lrs` in line with them.
        """
        own = self._itself()
        given = run_hooks(own, "load_state_dict_pre", dict(state_dict))
        with own._lock, _core.HeldInterrupt():
            own._need_closed_window("load_state_dict")
            own._sync.settle()
            own._sync.let_go_if_replaced(own._rules(), own._state)
            if own._sync.offload and brings_state(given):
                own._bind_early("load_state_dict")  # Else it is held twice on its way to be pinned.
            view = TorchView("load_state_dict", own, None, None)
            with retold("load_state_dict: "):
                saved = DictSnapshot(given, view)
            restore(view, saved, Parts(), strict=True)
            if saved.guard.recent_norms is None and any(each.arrays for each in saved.records):
                _warnings.warn(
                    "load_state_dict: it has no recent norms, so spike_sigmas skips nothing in the "
                    "next 64 steps"
                )
            run_hooks(own, "load_state_dict_post")

    def __getstate__(self) -> dict[str, Any]:
        self._need_closed_window("a copy")
        if self._sync.ranks.comm is not None:
            raise BadTypeError(
                "an optimizer with a communicator cannot be copied or pickled; use state_dict"
            )
        with self._lock:
            own = {key: getattr(self, key) for key in _PICKLED} | {"offload": self._sync.offload}
            return super().__getstate__() | own | migrate.to_pickle(guard_of(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, guard = migrate.from_pickle(state)
        offload = attributes.pop("offload")
        super().__setstate__(attributes)
        self._lock, self._itself = threading.RLock(), weakref.ref(self)
        self._began_with_nan, self._earlier_ddps = {}, set()
        self._start(None, offload)
        self._sync.core.resume(self._rules(), self._guard(), guard, [], None)
        self._sync.has_state = True

    def _view(self, call: str, stream: StreamLike) -> ModelView:
        own = self._itself()
        around = own._look(to_save=True)
        if around.slicer:
            around.slicer.refuse(call, around.slicer.saves_with)
        own._sync.bind(own._call(call, stream))
        return ModelView(call, own, around.model, stream)

    def _start(self, comm: Comm, offload: Offload) -> None:
        sync = CoreSync(comm, offload)
        sync.rehearse(self._call("Optimizer"))
        self._sync = sync
        self._sender = GradientSender(self) if offload == "all" else None

    def _bind_early(self, call: str) -> None:
        """Give the core the parameters before the first step, if that involves no other rank."""
        if not self._sync.bound and self._sync.is_alone(self._rules()):
            self._sync.bind(self._call(call))

    def _lending(self) -> contextlib.AbstractContextManager[None]:
        return self._sender.lending() if self._sender else contextlib.nullcontext()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _dynamic_scale(self) -> torch.Tensor:
        with self._lock:
            self._bind_early("scale")
            return torch.utils.dlpack.from_dlpack(self._sync.core.dynamic_scale_view())

    def _need_closed_window(self, call: str) -> None:
        if self._sync.core.window_open():
            raise BadValueError(
                f"{call}: a window is open, and its sums would be lost; "
                "step first, or use save and load, which keep it"
            )
