"""What a torch optimizer does about its surroundings: the model, wrappers, scalers and trainers."""

import sys

import torch

from ... import _warnings
from ..._core import BadValueError
from ..._guarded import is_dynamic
from ..._rules import Rules
from .._communicator import device_of, is_distributed
from .._model import Model
from .._surroundings import Slicer, Surroundings, calling_modules, fsdp1_among, look_around
from .core_sync import Call, CoreSync
from .groups import GroupedOptimizer
from .members import params_of
from .memory import outside_capture
from .peers import Peers
from .ranks import Ranks, refuse_offloading_all
from .schedulers import follow_loaded_groups, separate_rates

# By package or module: those that save rank 0's state dict alone.
_SAVE_RANK_0 = {
    "transformers": "Trainer",
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
    "accelerate.checkpointing": "Accelerate's save_state",
}


class SurroundedOptimizer(GroupedOptimizer):
    _alone = False  # Whether `comm` was False.
    _in_stages = False  # Whether the ranks of `comm` have different parameters.
    _given_model: Model | None = None
    _around: Surroundings | None = None  # From the first step on.
    _began_with_nan: dict[str, bool]  # For each buffer, when it was first seen.
    _peers: Peers | None = None
    _earlier_ddps: set[tuple[int, ...]]  # See `Peers`.
    _has_loaded = False  # Since the last step.
    _warned_of_fsdp1 = False

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler` reads this before it decides, by this rank's gradients, whether to step."""
        scaler, ranks = sys._getframe(1).f_locals.get("self"), self._sync.ranks
        alone = isinstance(scaler, torch.amp.GradScaler) and not hasattr(scaler, "process_group")
        if alone and ranks.several and (ranks.zero or self._in_stages):
            raise BadValueError(
                f"GradScaler cannot work {'with zero=True' if ranks.zero else 'across stages'}: "
                "one rank would withhold a step that the others take. Give the optimizer "
                "loss_scale='dynamic', and call opt.scale(loss).backward()"
            )
        return False

    def _look(self, to_save: bool = False) -> Surroundings:
        """Until the first step the model may yet be wrapped, so each call looks anew.

        A step is content with the module that `for_model` was given. A checkpoint needs the whole
        model, of which that may be a part.
        """
        if self._around and not (to_save and self._around.model is self._given_model is not None):
            return self._around
        params = params_of(self._rules())
        around = look_around(self, params, None if to_save else self._given_model)
        if around.model:
            with outside_capture(device_of(params.values())):
                self._began_with_nan = around.model.buffers_with_nan() | self._began_with_nan
        self._around = self._around and around
        return around

    def _check_fsdp1(self, rules: Rules, zero: bool) -> None:
        if slicer := fsdp1_among(params_of(rules)):
            if zero:
                slicer.refuse("zero=True")
            self._check_slicer(slicer, rules)

    def _check_slicer(self, slicer: Slicer, rules: Rules) -> None:
        slicer.check(self._guard(), any(rule == "muon" and g["params"] for rule, g in rules))
        if "FullySharded" in slicer.gives and not self._warned_of_fsdp1:
            self._warned_of_fsdp1 = True
            _warnings.warn(
                f"{slicer.gives}, so each rank decides alone whether to skip a step, and reports "
                f"its own norm; {slicer.cure}"
            )

    def _check_alone(self, ranks: Ranks) -> None:
        if self._alone and ranks.several:
            raise BadValueError(
                "comm is False, but a rank cannot decide alone on its shards of the parameters or "
                "of their state; leave comm out"
            )

    def _check_offload(self, call: str, around: Surroundings) -> None:
        if self._sync.offload == "all" and (around.ddp or around.slicer):
            refuse_offloading_all(call, "DDP" if around.ddp else "a wrapper that shards the model")

    def _ready(self, call: Call) -> CoreSync:
        """Return the core for a step or an accumulation. Collective the first time."""
        self._check_offload(call.name, around := self._look())
        if around.slicer:
            self._check_slicer(around.slicer, call.rules)
        if self._around is None or self._sync.ranks.early:
            self._refuse_to_start(call, self._sync.ranks)
        (sync := self._sync).bind(call)
        if self._around is None:
            self._check_alone(sync.ranks)
            self._meet(around, sync)
            separate_rates(self.param_groups)
        if self._has_loaded:
            self._has_loaded = False
            follow_loaded_groups(self.param_groups)
        self._need_scaled_loss(call, sync)
        if self._peers:
            self._check_peers(call, sync, self._peers)
        self._around = around
        return sync

    def _refuse_to_start(self, call: Call, ranks: Ranks) -> None:
        if ranks.early and is_distributed() and torch.distributed.get_world_size() > 1:
            raise BadValueError(
                f"{call.name}: this optimizer was made with zero=True before init_process_group, "
                "so each rank would train alone; make it afterwards"
            )
        if ranks.zero and ranks.several:
            _refuse_savers_of_rank_0(call.name, calling_modules())

    def _check_giving_a_part(self) -> None:
        """For a state dict under ZeRO."""
        _refuse_savers_of_rank_0("state_dict", callers := calling_modules())
        if "accelerate.accelerator" not in callers:  # `prepare` only loads it back.
            _warnings.warn(
                "state_dict: under zero=True this is one rank's part; use save, or keep all parts"
            )

    def _meet(self, around: Surroundings, sync: CoreSync) -> None:
        chose_ranks = self._alone or (sync.ranks.comm and not sync.ranks.from_mesh)
        self._peers = None
        if around.ddp and not around.slicer and not chose_ranks:
            self._peers = Peers(
                around.ddp, device_of(params_of(self._rules()).values()), self._earlier_ddps
            )

    def _check_peers(self, call: Call, sync: CoreSync, peers: Peers) -> None:
        if peers.is_stale():  # A thaw takes a new wrapper.
            self._meet(look_around(self, params_of(call.rules), self._given_model), sync)
        if self._peers:
            self._peers.check(call.name)

    def _need_scaled_loss(self, call: Call, sync: CoreSync) -> None:
        if not is_dynamic(self._loss_scale):
            return
        seen = self._scale_seen or sync.core.window_open()
        if sync.ranks.comm and self._around is None:  # In a pipeline only one stage has a loss.
            seen = any(sync.ranks.comm._core.share(call.name, "seen" * seen))
        elif self._in_stages:
            return
        self._scale_seen = seen
        if not seen:
            raise BadValueError(
                f"{call.name}: loss_scale is 'dynamic', so gradients are divided by it, but the "
                "loss has not been multiplied; call opt.scale(loss).backward()"
            )


def _refuse_savers_of_rank_0(call: str, callers: set[str]) -> None:
    packages = {name.partition(".")[0] for name in callers}
    for name in (name for name in _SAVE_RANK_0 if name in callers | packages):
        raise BadValueError(
            f"{call}: {_SAVE_RANK_0[name]} saves rank 0's state alone, which under zero=True is "
            "one part, and cannot resume; use its FSDP2 mode, or opt.save in a loop of your own"
        )
