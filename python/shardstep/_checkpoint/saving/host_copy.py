"""The host's copy of what one rank writes, which lets training go on meanwhile."""

import contextlib
import dataclasses
import socket
from collections import Counter

from ... import _core, _warnings
from ..._errors import quoted
from ..._state.rank_group import RankGroup
from ..files.blocks import ByteRange, IoPool
from ..format import dtypes
from .plan import SavePlan, Sources

# The unit of copying and of pinning. The driver holds up other threads while it pins one.
SLAB = 32 << 20
# Of a host's free memory, so that snapshots leave room for the rest of the job.
_MOST_TAKEN = 0.9


class HostCopy:
    """Its memory is kept from save to save. The first copy is slow, as it is not yet pinned."""

    def __init__(self) -> None:
        self._memory = _core.HostBuffer.unpinned(0)
        self._pinned: list[_core.HostBuffer] = []
        self._device = "cpu"

    def make_room(self, plan: SavePlan, ranks: RankGroup) -> bool:
        """Collective. Unless every rank has room for its snapshot, all warn and return False."""
        with ranks.together():
            needed = _placed(plan)[1]
            grows = needed > len(memoryview(self._memory))
            if grows:
                self._release()
            # A little more, so that an `extra` that grows does not cost a new one each time.
            wanted = needed + needed // 64 if grows else 0
            own = socket.gethostname(), wanted, _core.free_host_bytes() if grows else 0
        hosts, sums = ranks.gather(own), Counter[str]()
        for name, size, _ in hosts:
            sums[name] += size
        full = [name for name, size, free in hosts if size and sums[name] > _MOST_TAKEN * free]
        refused = False
        if grows and not full:
            try:
                self._memory = _core.HostBuffer.unpinned(wanted)
            except MemoryError:
                refused = True
        full += [each[0] for each, no in zip(hosts, ranks.gather(refused), strict=True) if no]
        if full:
            if grows:
                self._release()
            _warnings.warn(
                f"save: the host {quoted(full[0])} has no room for a snapshot of "
                f"{_core.size_text(sums[full[0]])}, so training waits for this save"
            )
        return not full

    def take(self, plan: SavePlan) -> SavePlan:
        """Copy all that is to be written, and return a writing that needs no tensor of the run."""
        placed, view = _placed(plan)[0], memoryview(self._memory)
        sources: Sources = {position: {} for position, _, _ in plan.pieces}
        slabs: dict[int, list[ByteRange[_core.Tensor]]] = {}
        for (position, key, start), first, size, at in placed:
            elements, width = plan.sources[position][key][0], _width(plan, position, key)
            sources[position][key] = _core.elements_in(view[at : at + size], width), start
            for slab in range(at - at % SLAB, at + size, SLAB):
                low, high = max(at, slab), min(at + size, slab + SLAB)
                slabs.setdefault(slab, []).append(
                    (elements, first + low - at, high - low, low - slab)
                )
        self._device = plan.pool.device
        plan.pool.each(list(slabs.items()), lambda task, _: self._slab(task[0]).fetch(task[1]))
        folder = plan.folder.absolute()
        return dataclasses.replace(plan, folder=folder, sources=sources, pool=IoPool())

    def pin(self) -> None:
        """Make later copies fast. Where the system refuses, they stay as they are."""
        with contextlib.suppress(_core.Error):
            for at in range(len(self._pinned) * SLAB, len(memoryview(self._memory)), SLAB):
                (slab := self._slab(at)).pin(self._device)
                self._pinned.append(slab)

    def _slab(self, at: int) -> _core.HostBuffer:
        return self._memory.part(at, min(SLAB, len(memoryview(self._memory)) - at))

    def _release(self) -> None:
        self._memory, self._pinned = _core.HostBuffer.unpinned(0), []


def _width(plan: SavePlan, position: int, key: str) -> int:
    return dtypes.width(plan.sources[position][key][0].dtype)


def _placed(plan: SavePlan) -> tuple[list[ByteRange[tuple[int, str, int]]], int]:
    """Lay the pieces' arrays end to end. Each source is a record's position, a key and a start."""
    placed, end = [], 0
    for position, start, stop in plan.pieces:
        for key, (_, origin) in plan.sources[position].items():
            width = _width(plan, position, key)
            size = (stop - start) * width
            placed.append(((position, key, start), (start - origin) * width, size, end))
            end += size + -size % dtypes.WIDEST
    return placed, end
