"""State dicts in torch's layout. docs/torch.md describes the format."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._core import BadValueError
from ..._guarded import fits_dynamic_scale
from ..._rules import MASTER_DTYPES, STATE_KEYS, STEP, slots_of
from .._compat import local
from .._dtensor import is_dtensor, like, part_of
from .members import Interval, State
from .names import names_of
from .zero_part import ZeroPart, zero_part

Intervals = dict[torch.Tensor, Interval]

FORMAT = 1


def _refuse(problem: str) -> BadValueError:
    return BadValueError(f"load_state_dict: {problem}")


def portable(
    entry: dict[str, Any], param: torch.Tensor, interval: Interval | None
) -> dict[str, Any]:
    """Return a parameter's state as torch's optimizers want it."""
    result = dict(entry)
    for key in filter(result.__contains__, STATE_KEYS):
        value = result[key]
        if key != STEP and value.numel() == 0:
            value = value.clone()  # torch.save refuses its address, which is the next tensor's.
        if key == STEP:
            result[key] = torch.tensor(float(value), dtype=torch.float64, device="cpu")
        elif is_dtensor(param):
            result[key] = like(param, local(value).detach())
        elif interval is None and value.shape == param.shape and value.stride() != param.stride():
            # torch's fused kernels take the state to be laid out as the weight is.
            result[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)
        elif interval is not None:
            result[key] = zero_part(value.detach(), param.shape, interval)
        else:
            result[key] = value.detach()
    if interval is not None and not is_dtensor(param):
        result["interval"] = interval
    return result


def add_counters(
    packed: dict[str, Any], skip_counts: tuple[int, int], loss_scale: float, good_steps: int | None
) -> None:
    packed["param_groups"][0].update(
        shardstep_format=FORMAT,
        skipped_steps=skip_counts[0],
        bad_steps_in_a_row=skip_counts[1],
        # Under one key, as torch.distributed.checkpoint loads only those that the target has.
        loss_scale=float(loss_scale) if good_steps is None else (loss_scale, good_steps),
    )


@dataclass
class Saved:
    """A state dict that has been checked against the parameters that it is for."""

    groups: list[dict[str, Any]]  # Completed from the present ones, and holding their parameters.
    entries: State
    skip_counts: tuple[int, int]
    loss_scale: float | None
    good_steps: int | None  # Of a dynamic scale.


def read(
    packed: Mapping[str, Any],
    groups: Sequence[dict[str, Any]],
    algorithm: str,
    intervals: Intervals,
) -> Saved:
    """Check `packed` against `groups`, whose algorithm is `algorithm` unless they name one."""
    if "state" not in packed or "param_groups" not in packed:
        raise _refuse("expected a dict with the keys 'state' and 'param_groups'")
    saved_groups = [dict(group) for group in packed["param_groups"]]
    first = saved_groups[0] if saved_groups else {}
    version = first.pop("shardstep_format", FORMAT)
    if version != FORMAT:
        raise _refuse(f"the format is {version!r}, expected {FORMAT}; upgrade shardstep")
    counts = first.pop("skipped_steps", 0), first.pop("bad_steps_in_a_row", 0)
    if not all(isinstance(count, int) and 0 <= count < 2**63 for count in counts):
        raise _refuse(f"the skip counts are {counts}, expected integers that are not negative")
    loss_scale, good_steps = _scaler_of(first.pop("loss_scale", None))
    sizes = [[len(group["params"]) for group in each] for each in (saved_groups, groups)]
    if sizes[0] != sizes[1]:
        raise _refuse(f"the groups have {sizes[0]} parameters, expected {sizes[1]}")

    result = Saved([], {}, counts, loss_scale, good_steps)
    for index, (saved, group, names) in enumerate(
        zip(saved_groups, groups, names_of(groups), strict=True)
    ):
        own = group.get("algorithm", algorithm)
        theirs = saved.get("algorithm", "muon" if "ns_steps" in saved else "adamw")
        if theirs != own:
            raise _refuse(f"group {index} was saved by {theirs!r}, expected {own!r}")
        required = list(slots_of(own, "float32", {}))
        for key, param, name in zip(saved["params"], group["params"], names, strict=True):
            if entry := packed["state"].get(key):
                result.entries[param] = _checked(
                    json.dumps(name), entry, param, required, intervals.get(param)
                )
        saved.pop("decoupled_weight_decay", None)  # torch's AdamW overrules it too.
        result.groups.append({**group, **saved, "params": group["params"]})
    return result


def _scaler_of(saved: Any) -> tuple[float | None, int | None]:
    if isinstance(saved, tuple | list) and len(saved) == 2 and fits_dynamic_scale(*saved):
        return saved[0], saved[1]
    if saved is None or (isinstance(saved, int | float) and 0 < saved < math.inf):
        return saved, None
    raise _refuse(
        f"loss_scale is {saved!r}, expected a positive number, or a dynamic scale from 1 to 2^126 "
        "with 0 to 1999 good steps"
    )


def _checked(
    name: str,
    entry: Mapping[str, Any],
    param: torch.Tensor,
    required: Sequence[str],
    wanted: Interval | None,
) -> dict[str, Any]:
    if missing := [key for key in required if key not in entry]:
        raise _refuse(f"the state of {name} lacks {missing[0]!r}")
    result = dict(entry)
    saved = result.pop("interval", None)
    if isinstance(moment := entry[required[-1]], ZeroPart):
        # torch.distributed.checkpoint fills each rank's own part, but keeps one rank's key.
        saved = moment.interval
    elif getattr(moment, "shape", None) == param.shape:
        saved = None  # It leaves the key beside a whole tensor too.
    shape = tuple(param.shape) if saved is None else (saved[1] - saved[0],)
    if wanted is None and (part := part_of(name, param)):
        wanted = result["interval"] = part[1:]
    elif saved is not None and wanted is None and not param.requires_grad:
        # A frozen parameter keeps the part that it has, for when it thaws.
        wanted = result["interval"] = saved[0], saved[1]
    for key in filter(entry.__contains__, STATE_KEYS):
        value = entry[key]
        if key == STEP:
            result[key] = torch.tensor(_step_count(name, value), device="cpu")
        elif not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
            raise _refuse(f"{key} of {name} is a {type(value).__name__}, expected a dense tensor")
        elif value.shape != shape:
            raise _refuse(f"{key} of {name} has shape {tuple(value.shape)}, expected {shape}")
        elif key in MASTER_DTYPES and value.dtype != getattr(torch, MASTER_DTYPES[key]):
            del result[key]  # torch's loader has cast it, and its bits are gone.
        elif key not in MASTER_DTYPES and not value.is_floating_point():
            raise _refuse(f"{key} of {name} has dtype {value.dtype}, expected a floating type")
        else:
            result[key] = _cut(name, value, param, saved, wanted)
    return result


def _cut(
    name: str,
    value: torch.Tensor,
    param: torch.Tensor,
    saved: Interval | None,
    wanted: Interval | None,
) -> torch.Tensor:
    """Return the elements `wanted` of a value that holds those `saved`. None means all."""
    if is_dtensor(value):
        saved = part[1:] if (part := part_of(name, value)) else None
    (start, stop), (first, last) = (each or (0, param.numel()) for each in (saved, wanted))
    if first < last and not start <= first < last <= stop:
        raise _refuse(
            f"the state of {name} has elements {start} to {stop}, expected this rank's, "
            f"{first} to {last}: it is another rank's part, or other parameters were trained"
        )
    if wanted is None:
        return local(value).reshape(param.shape)
    return local(value).flatten()[max(first - start, 0) :][: last - first]


def _step_count(name: str, value: Any) -> int:
    count = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not (isinstance(count, int | float) and 0 <= count < 2**63 and count == int(count)):
        raise _refuse(f"step of {name} is {count!r}, expected a whole number that is not negative")
    return int(count)


@torch.no_grad()
def write(
    entries: State, state: State, trained: Sequence[torch.Tensor], intervals: Intervals
) -> None:
    """Make `state` equal `entries`, copying into the memory that the trained weights' has.

    The others' entries keep their "interval", if they have one.
    """
    live = {param: {k: v for k, v in state[param].items() if k in STATE_KEYS} for param in trained}
    # Our own dict may have been rearranged, so that one copy would spoil the source of another.
    targets = {tensor.data_ptr() for entry in live.values() for tensor in entry.values()}
    for param, entry in live.items():
        given = entries.get(param, {})
        for key in entry.keys() & given.keys():
            address = given[key].data_ptr()
            if address in targets and address != entry[key].data_ptr():
                given[key] = given[key].clone()

    state.clear()
    for param, entry in entries.items():
        kept = {k: v for k, v in entry.items() if param not in live or k not in STATE_KEYS}
        state[param] = copy.deepcopy(kept)
    for param, entry in live.items():
        for key, tensor in entry.items():
            if key in entries.get(param, {}):
                tensor.copy_(entries[param][key])
            elif MASTER_DTYPES.get(key) == "float32":
                tensor.copy_(_cut("", param, param, None, intervals.get(param)))
            else:
                tensor.zero_()
        state.setdefault(param, {}).update(entry)
