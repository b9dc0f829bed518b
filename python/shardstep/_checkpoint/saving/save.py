"""The order of work in a save."""

import contextlib
import uuid
from concurrent.futures import Future

import msgspec
import numpy as np

from ... import _core, _warnings
from ..._errors import CheckpointError, quoted, retold
from ..._state.catalog import Catalog
from ..._state.guard import guard_of
from ..._state.rank_group import RankGroup
from ..._state.record import LiveParam
from ..._state.slots import SLOTS, STEP
from ..._state.view import OptimizerView
from ..files.blocks import IoPool, block_size
from ..files.folder import Folder
from ..format import dtypes
from ..format.manifest import Group, Manifest, SavedBy, stage_of
from . import background, listing, shares
from .extra import SavedValues
from .notes import Notes
from .plan import SavePlan


def save(view: OptimizerView, path: object, extra: object, wait: object) -> "Future[None] | None":
    ranks = view.ranks
    saver = background.settled(view, path)
    with ranks.together():
        folder = Folder("save", path, saver.widest_mode)
        if not isinstance(wait, bool):
            raise _core.BadTypeError(f"save: wait is {wait!r}, expected True or False")
    ranks.agree([("wait", str(wait))])
    plan = _planned(view, folder, extra)
    if wait or not saver.host_copy.make_room(plan, ranks):
        _write(plan, ranks)
        return None if wait else background.finished()

    with contextlib.ExitStack() as claim:
        with ranks.together():
            plan = saver.host_copy.take(plan)
            notes = Notes(plan, ranks.size, ranks.timeout)
        _claim(plan, ranks, claim)
        with ranks.together(claim.close):
            notes.open()
        return saver.start(notes, claim.pop_all())


def _claim(plan: SavePlan, ranks: RankGroup, claim: contextlib.ExitStack) -> None:
    with ranks.together():
        if ranks.rank == 0:
            claim.enter_context(plan.folder.claim(plan.manifest.id))
    with ranks.together(claim.close):
        plan.folder.join(plan.manifest.id)


def _write(plan: SavePlan, ranks: RankGroup) -> None:
    with contextlib.ExitStack() as claim:
        _claim(plan, ranks, claim)
        with ranks.together(claim.close):
            own = plan.write()
        written = ranks.gather(own, wanted=ranks.rank == 0)
        with ranks.together(), claim:
            warnings = plan.commit(written) if ranks.rank == 0 else []
    for warning in ranks.gather(warnings)[0]:
        _warnings.warn(f"save: {warning}")


def _planned(view: OptimizerView, folder: Folder, extra: object) -> SavePlan:
    """Check and compare all that will be saved, and decide which rank writes what."""
    ranks = view.ranks
    with ranks.together():
        values, groups = SavedValues(view, extra), view.groups()
        comparable = [
            (rule, values.comparable(it, f"group {i}")) for i, (rule, it) in enumerate(groups)
        ]
    view.refresh_together([])
    with ranks.together():
        view.core.check_options()
        params, guard = view.params(), guard_of(view.owner)
        attachments = view.attachments()
    values.add_of_stage(stage_of(params), attachments)
    ranks.agree([(key, str(value)) for key, value in msgspec.structs.asdict(guard).items()])
    pending = set().union(*ranks.gather(view.core.pending_names()))
    with ranks.together():
        for live in params:
            _describe_state(view, live, pending)
    save_id, first_groups = ranks.gather([uuid.uuid4().hex, len(groups)])[0]

    with retold("save: ", CheckpointError):
        own = [(live.record(), (live.state_region, live.weight_region)) for live in params]
        catalog = Catalog(ranks, own, comparable)
        records, sources = listing.merge(catalog, first_groups)
        own_shares = shares.shares_of(catalog, params, ranks.rank)
        if not records:
            raise _core.BadValueError(
                "the optimizer has no parameters, so there is nothing to save"
            )
    with ranks.together():
        for place, (rank, at) in enumerate(sources):
            if rank == ranks.rank:
                values.add("groups", str(place), list(groups[at]), f"group {at}")
        for live in (it for it in params if catalog.mentions[it.name][0].ranks[0] == ranks.rank):
            for key in live.tensors:
                values.add(key, live.name, live.state[key], f"{key} of {live.name}")
    sections, tensors, own_tensors = values.joined()
    for record in records:
        record.tensors = {key: sections[key][record.name]["tensor"] for key in record.tensors}
    left_out, in_job = ranks.gather(view.left_out()), view.place_in_job()
    manifest = Manifest(
        id=save_id,
        world_size=ranks.size,
        saved_by=SavedBy(*in_job) if in_job else None,
        left_out=None
        if None in left_out
        else sorted(set().union(*left_out) - catalog.mentions.keys()),
        block_bytes=block_size(sum(it.size * dtypes.total_width(it.arrays) for it in records)),
        guard=guard,
        groups=[Group(*sections["groups"][str(place)]) for place in range(len(sources))],
        parameters=records,
        tensors=tensors,
        extra=sections["extra"][""],
        stages=sections["stages"],
        attached=sections["attached"],
    )
    pieces = shares.pieces_of(own_shares, records, ranks.rank)
    origins = {share.position: _origins(share) for share in own_shares}
    for at, tensor in own_tensors.items():
        pieces.append((len(records) + at, 0, tensors[at].size))
        origins[len(records) + at] = {"tensor": (tensor, 0)}
    shares.compare_replicas(own_shares, ranks)
    watched = {live.name for live in params if not live.may_hold_nan}
    pool = IoPool(view.device)
    return SavePlan(folder, manifest, ranks.rank, pieces, origins, pool, view.comm_given, watched)


def _describe_state(view: OptimizerView, live: LiveParam, pending: set[str]) -> None:
    """Leave it with its state as a file stores it, and say in its record what that is."""
    if not dtypes.width(live.weight.dtype):
        raise _core.BadTypeError(
            f"save: weight {quoted(live.name)} has dtype {live.weight.dtype}, "
            "expected elements of 1, 2, 4, 8 or 16 bytes"
        )
    view.read_state(live)
    live.state = view.arrays(live, sorted(live.state))
    if live.group is not None and live.core_name in pending:
        live.state["pending"] = view.elements(live.name, view.core.pending(live.core_name))
    for key, tensor in live.state.items():
        if key == STEP:
            live.step = int(np.asarray(tensor.to("cpu")))
        elif key in SLOTS and SLOTS[key].extent == "lines":
            live.tensors[key] = 0  # Its position is known once all ranks have told their tensors.
        else:
            live.arrays[key] = tensor.dtype


def _origins(share: shares.Share) -> dict[str, tuple[_core.Tensor, int]]:
    live = share.live
    # Under ZeRO the weight begins before its state.
    ahead = live.state_region.interval[0] - live.weight_region.interval[0]
    state = {key: (each, share.start) for key, each in live.state.items() if key in live.arrays}
    return {"weight": (live.weight, share.start - ahead), **state}
