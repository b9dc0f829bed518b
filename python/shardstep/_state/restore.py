"""The loader. Every rank checks all that it will copy, and only then changes anything."""

from typing import Any

from .. import _core
from .._errors import quoted
from . import matching
from .guard import guard_of, options_after_load
from .matching import LeftAlone
from .slots import SlotTable
from .snapshot import Pairs, Parts, Snapshot
from .view import OptimizerView


def restore(view: OptimizerView, saved: Snapshot, parts: Parts, strict: bool) -> LeftAlone:
    """Collective over the view's ranks. Return what any of them has left alone."""
    ranks, owner = view.ranks, view.owner
    view.refresh_together(saved.records if parts.state else [])
    with ranks.together(view.undo_refresh):
        params = view.params(saved.records if parts.weights else [])
    held = {id(names): names for names in ranks.gather([live.name for live in params])}

    with ranks.together(view.undo_refresh), saved.refusing():
        pairs, left = matching.paired(saved, params, parts, strict)
        names, has_model = set[str]().union(*held.values()), view.left_out() is not None
        absent = matching.unclaimed(saved, names, parts, strict, has_model)
        alike, unlike = matching.of_one_rule(saved, view, pairs, parts)
        new = {live.listed_in for live in params if live.name in left}
        options = [dict[str, Any]() for _ in view.groups()]
        if parts.options:
            options = matching.options_for(saved, [rule for rule, _ in view.groups()], alike, new)
        rules = view.rules(options)
        fits = view.core.fits(view.call, rules)
        table = SlotTable(view.call, [(rule, own) for rule, own in rules if rule])
        saved.check(params, pairs, table)
        if parts.state:
            _prepare_state(view, saved, pairs, parts, table)
        elif parts.options and view.core.window_open():
            raise _core.BadValueError(
                "a window is open here, and the options cannot change until its step"
            )
        counters = saved.guard if parts.state else guard_of(owner)
        guard = options_after_load(owner, saved.guard) if parts.options else owner._guard()

    if not all(ranks.gather(fits)) and ranks.size > 1:
        view.core.expect_change()
    with ranks.together(view.undo_refresh), saved.refusing():
        if parts.state or parts.options:
            pending = [live.core_name for live, saved_as in pairs if "pending" in saved_as.arrays]
            view.prepare(table)
            view.core.resume(rules, guard, counters, pending if parts.state else [], view.stream)
            owner._take_guard(guard)
        view.core.set_defined(False)
        view.adopt(options)
    with ranks.together():
        for live, _ in pairs:  # The rules decide the state's entries, and under ZeRO its intervals.
            view.read_state(live)
        saved.copy(pairs)
    view.core.set_defined(True)
    told = ranks.gather(left | unlike)
    return {name: why for each in told for name, why in each.items()} | absent


def _prepare_state(
    view: OptimizerView, saved: Snapshot, pairs: Pairs, parts: Parts, table: SlotTable
) -> None:
    """Take the memory that the saved state needs, and refuse state that is for other lines."""
    for live, record in pairs:
        if "pending" in record.arrays:
            view.core.pending(live.core_name)
        if live.group is None and not live.buffer:
            slots = {key: slot for key, slot in saved.slots(record).items() if parts.restore(key)}
            view.make_room(live, slots, saved.interval(record))
        elif live.group is not None and record.tensors:
            slots = saved.slots(record)
            own = table.of(live.group, live.arrays["weight"], live.shape, live.name)
            for key in (key for key in record.tensors if key in own):
                if slots[key].axes != own[key].axes:
                    raise _core.BadValueError(
                        f"{key} of {quoted(live.name)} has shape {slots[key].axes} there, but "
                        f"{own[key].axes} here; load the options too"
                    )
