"""Loads state dicts in torch's layout. docs/torch.md describes the format."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._core import Region
from ..._rules import (
    FORMAT_OPTIONS,
    MASTER_DTYPES,
    PACKED,
    STATE_KEYS,
    STEP,
    VARIANCE,
    slots_of,
    tail_of,
)
from ..._shard import flat_region
from .._compat import local
from .._dtensor import is_dtensor, region_of, shape_of
from .._names import names_of
from .._routing.groups import Routing
from . import formats
from .counters import Counters, refusal, take_counters
from .lazy_zeros import LazyZeros
from .matching import Match, matched
from .members import Interval, Rules, State, flat, lines_for, slots_for
from .zero_part import ZeroPart

Intervals = dict[torch.Tensor, Interval]

# torch's AdamW overrules the third too.
_NOT_TAKEN = "params", "param_names", "decoupled_weight_decay", formats.STORED, *FORMAT_OPTIONS
# What a master may come as, with all its bits. See `gatherable`.
_EXACT = {"float32": [torch.float32], "int16": [torch.int16, torch.int32], "int8": [torch.int8]}


@dataclass
class Saved:
    """A state dict that has been checked against the parameters that it is for."""

    groups: list[dict[str, Any]]  # Completed from the present ones, and holding their parameters.
    entries: State
    counters: Counters


def keyed(packed: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return it under the keys that its groups list, which `dcp_to_torch_save` makes text of."""
    if "state" not in packed or "param_groups" not in packed:
        raise refusal("expected a dict with the keys 'state' and 'param_groups'")
    keys = {str(key): key for group in packed["param_groups"] for key in group["params"]}
    return {**packed, "state": {keys.get(key, key): it for key, it in packed["state"].items()}}


def read(
    packed: Mapping[str, Any],
    rules: Rules,
    routing: Routing,
    intervals: Intervals | None,
) -> Saved:
    """Check `packed` against the groups of `rules`.

    The trained parameters' state is cut to their `intervals`. Without them, parts stay as saved.
    """
    saved_groups = [dict(group) for group in packed["param_groups"]]
    result = Saved([], {}, take_counters(saved_groups))
    groups, state = [group for _, group in rules], packed["state"]
    matches = matched(saved_groups, state, groups, routing.frozen_at_first)
    _check_algorithms(matches, state, rules, routing)
    for index, (match, (own, group), names) in enumerate(
        zip(matches, rules, names_of(groups), strict=True)
    ):
        saved = match.options or {}
        result.groups.append(
            taken := group | {k: v for k, v in saved.items() if k not in _NOT_TAKEN}
        )
        formats.refuse_lost_options(index, saved)
        for source, param, name in zip(match.sources, group["params"], names, strict=True):
            if source is None or _algorithm_of(source.group, own) != own:
                continue
            entry = state.get(source.key) or {}
            stated = formats.stated_in(source.group, result.counters.version)
            packs = PACKED in entry and own == "adamw"
            required = list(slots_of(own, "float32", {"moments": "packed"} if packs else {}))
            if entry and not _is_untouched(entry, required):
                checked = _checked(json.dumps(name), entry, param, required, intervals)
                slots = slots_for(param, own, taken).keys()
                if VARIANCE in entry and VARIANCE in slots:
                    lines = lines_for(name, param, (own, taken), "load_state_dict")
                    _check_shape(f"{VARIANCE} of {json.dumps(name)}", entry[VARIANCE], lines)
                was = None if stated is None else slots_for(param, own, {**taken, **stated}).keys()
                formats.refuse_mixture(name, entry.keys(), slots, was)
                result.entries[param] = formats.converted(name, checked, slots)
    return result


def _algorithm_of(saved: Mapping[str, Any], own: str) -> str:
    if saved.keys() == {"params"}:  # torch.distributed.checkpoint found no options for it.
        return own
    return str(saved.get("algorithm", "muon" if "ns_steps" in saved else "adamw"))


def _check_algorithms(
    matches: Sequence[Match], state: Mapping[Any, Any], rules: Rules, routing: Routing
) -> None:
    saved, problems = {}, []
    for index, (match, (own, _), names) in enumerate(
        zip(matches, rules, names_of([group for _, group in rules]), strict=True)
    ):
        for name, source in zip(names, match.sources, strict=True):
            if source and not (name in routing.frozen_at_first and not state.get(source.key)):
                saved[name] = _algorithm_of(source.group, own), source.group
        others = [(name, saved[name][0]) for name in names if saved.get(name, (own,))[0] != own]
        if match.options and (theirs := _algorithm_of(match.options, own)) != own and not others:
            problems.append(f"group {index} was saved by {theirs!r}, expected {own!r}")
        problems += [
            f"{json.dumps(name)} of group {index} was saved by {theirs!r}, expected {own!r}"
            for name, theirs in others
        ]
    if problems:
        raise refusal(problems[0] + routing.cure(saved))


def _is_untouched(entry: Mapping[str, Any], required: Sequence[str]) -> bool:
    """Whether it comes from an optimizer that had allocated nothing, so is as good as no entry."""
    arrays = [entry[key] for key in entry if key != STEP]
    blank = all(isinstance(each, LazyZeros) for each in arrays) and entry.keys() >= set(required)
    return blank and float(entry.get(STEP, 0)) == 0


def _checked(
    name: str,
    entry: Mapping[str, Any],
    param: torch.Tensor,
    required: Sequence[str],
    intervals: Intervals | None,
) -> dict[str, Any]:
    if missing := [key for key in required if key not in entry]:
        raise refusal(f"the state of {name} lacks {missing[0]!r}")
    result = dict(entry)
    saved, whole = result.pop("interval", None), shape_of(param) + tail_of(required[-1])
    if isinstance(moment := entry[required[-1]], ZeroPart):
        # torch.distributed.checkpoint fills each rank's own part, but keeps one rank's key.
        saved = moment.interval
    elif getattr(moment, "shape", None) == whole and not _is_all_of(param, saved):
        saved = None  # It leaves the key beside a whole tensor too.
    shape = shape_of(param) if saved is None else (saved[1] - saved[0],)
    wanted = (intervals or {}).get(param)
    shard, keeps = region_of(name, param), intervals is None or not param.requires_grad
    if saved is not None and wanted is None and shard is None and keeps:
        # A frozen parameter keeps the part that it has, for when it thaws.
        wanted = result["interval"] = saved[0], saved[1]
    held = _flat(name, param, saved)
    region = shard or _flat(name, param, wanted)
    for key in filter(entry.__contains__, STATE_KEYS):
        value = entry[key]
        if key == STEP:
            result[key] = torch.tensor(_step_count(name, value), device="cpu")
        elif not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
            raise refusal(f"{key} of {name} is a {type(value).__name__}, expected a dense tensor")
        elif key != VARIANCE and value.shape != (expected := shape + tail_of(key)):
            raise refusal(f"{key} of {name} has shape {tuple(value.shape)}, expected {expected}")
        elif key == PACKED and value.dtype != torch.uint8:
            raise refusal(f"{key} of {name} has dtype {value.dtype}, expected torch.uint8")
        elif key in MASTER_DTYPES and value.dtype not in _EXACT[MASTER_DTYPES[key]]:
            del result[key]  # torch's loader has cast it, and its bits are gone.
        elif key not in (PACKED, *MASTER_DTYPES) and not value.is_floating_point():
            raise refusal(f"{key} of {name} has dtype {value.dtype}, expected a floating type")
        elif key == VARIANCE:
            result[key] = local(value)
        else:
            own = cut(name, key, value, param, held, region)
            result[key] = own.short() if own.dtype == torch.int32 else own
    return result


def _check_shape(label: str, value: torch.Tensor, expected: tuple[int, ...] | None) -> None:
    if local(value).shape != expected:
        raise refusal(f"{label} has shape {tuple(local(value).shape)}, expected {expected}")


def _is_all_of(param: torch.Tensor, interval: Sequence[int] | None) -> bool:
    """Whether a part with this interval has the parameter's own shape."""
    return interval is not None and tuple(interval) == (0, *param.shape)


def _flat(name: str, param: torch.Tensor, interval: Sequence[int] | None) -> Region | None:
    if interval is None:
        return None
    return Region(
        (shape_of(param), interval[0], interval[1], None), "load_state_dict", f"the state of {name}"
    )


def cut(
    name: str,
    key: str,
    value: torch.Tensor,
    param: torch.Tensor,
    saved: Region | None,
    wanted: Region | None,
) -> torch.Tensor:
    """Return the elements `wanted` of a value that holds those `saved`. None means all."""
    shape, tail = shape_of(param), tail_of(key)
    held, needed = (_with_tail(each or flat_region(shape), tail) for each in (saved, wanted))
    if is_dtensor(value):
        held = region_of(name, value) or flat_region(shape + tail)
    values, (start, stop) = local(value), held.hull(needed)
    if held.part(start, stop - start) == needed:
        values = values.flatten()[start:stop]
    elif (within := _slices_within(held, needed)) is not None:
        values = values.reshape(held.boxes()[0][1])[within].flatten()
    else:
        raise refusal(
            f"the state of {name} has {_text_of(held)}, expected this rank's, {_text_of(needed)}: "
            "it is another rank's part, or other parameters were trained"
        )
    return values.reshape(shape + tail) if wanted is None else flat(key, values)


def _with_tail(region: Region, tail: tuple[int, ...]) -> Region:
    shape, start, stop, box = region.spec
    longer = box and (box[0] + (0,) * len(tail), box[1] + tail)
    return Region((shape + tail, start * math.prod(tail), stop * math.prod(tail), longer))


def _slices_within(outer: Region, inner: Region) -> tuple[slice, ...] | None:
    if len(outer.boxes()) != 1 or len(inner.boxes()) != 1:
        return None
    (origin, room), (offset, size) = outer.boxes()[0], inner.boxes()[0]
    slices = tuple(slice(a - b, a - b + n) for a, b, n in zip(offset, origin, size, strict=True))
    return (
        slices
        if all(s.start >= 0 and s.stop <= n for s, n in zip(slices, room, strict=True))
        else None
    )


def _text_of(region: Region) -> str:
    _, start, stop, box = region.spec
    return f"the box of shape {box[1]} at {box[0]}" if box else f"elements {start} to {stop}"


def _step_count(name: str, value: Any) -> int:
    count = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not (isinstance(count, int | float) and 0 <= count < 2**63 and count == int(count)):
        raise refusal(f"step of {name} is {count!r}, expected a whole number that is not negative")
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
                region = region_of("", param)
                tensor.copy_(
                    cut(
                        "",
                        key,
                        param,
                        param,
                        region,
                        region or _flat("", param, intervals.get(param)),
                    )
                )
            else:
                tensor.zero_()
        state.setdefault(param, {}).update(entry)
