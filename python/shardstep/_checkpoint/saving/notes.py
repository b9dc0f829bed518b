"""How the ranks of a background save agree without their communicator, which training is using.

Each rank has one note in the directory, and renames it from "writing" to "written" or "failed".
Rank 0 waits for the others' notes, commits, and gives the outcome in its own. The others remove
theirs once they have read that. A rank that waits too long revokes the save's draft, after which
the manifest alone says whether the save has committed.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._errors import CheckpointError, quoted, touching
from ..._state.rank_group import cause_of
from ..files.folder import NOTE, note_name, sync_directory
from .plan import SavePlan

_WRITING, _WRITTEN, _FAILED = "writing", "written", "failed"
# Seconds. The outcome is settled by then, and only the tidying up waits.
_PATIENCE_TO_TIDY = 10.0

States = dict[int, str]


class Notes:
    def __init__(self, plan: SavePlan, size: int, timeout: float) -> None:
        self.plan, self._size, self._timeout = plan, size, timeout
        self._folder, self._id, self._rank = plan.folder, plan.manifest.id, plan.rank
        self._deadline: float | None = None  # From when this rank begins to wait.

    def open(self) -> None:
        """Every rank calls this before any calls `finish`."""
        if self._size > 1:
            with touching(self._folder.path, "write to"):
                self._path(self._rank, _WRITING).touch(self._folder.mode, exist_ok=False)

    def finish(self) -> list[str]:
        """Write and commit, or raise on every rank. Return what to warn of."""
        if self._size == 1:
            return self.plan.commit([self.plan.write()])
        try:
            warnings = self._lead() if self._rank == 0 else self._follow()
        except BaseException as error:
            self._tell_failure(error)
            raise
        finally:
            self._tidy()
        return warnings

    def _lead(self) -> list[str]:
        own, others = self.plan.write(), range(1, self._size)
        # A listing may miss a note that is being renamed, so only our own shows a clearing.
        states = self._wait(
            lambda now: 0 not in now or all(now.get(rank, _WRITING) != _WRITING for rank in others)
        )
        if any(states.get(rank) != _WRITTEN for rank in others):
            raise self._failure(states)
        warnings = self.plan.commit([own, *(self._read(rank, _WRITTEN) for rank in others)])
        with contextlib.suppress(CheckpointError):  # Without this note, they read the manifest.
            self._leave(_WRITING, _WRITTEN, warnings)
        return warnings

    def _follow(self) -> list[str]:
        self._leave(_WRITING, _WRITTEN, self.plan.write())
        states = self._wait(lambda now: now.get(0) != _WRITING)
        if states.get(0) == _WRITTEN:
            with contextlib.suppress(CheckpointError):
                return list(self._read(0, _WRITTEN))
        if states.get(0) == _FAILED:
            raise self._failure(states)
        if not self._folder.settle(self._id):
            raise self._failure(self._listed_states())
        with touching(self._folder.path, "write to"):
            sync_directory(self._folder.path)
        return []

    def _failure(self, states: States) -> CheckpointError:
        for rank in sorted(rank for rank, state in states.items() if state == _FAILED):
            cause = f"rank {rank} failed, and could not write why; the disk may be full"
            with contextlib.suppress(CheckpointError):
                cause = str(self._read(rank, _FAILED))
            return _Relayed(cause)
        late = [rank for rank, state in states.items() if state == _WRITING and rank != self._rank]
        if late:
            rank = min([each for each in late if each > 0] or late)
            return _Relayed(
                f"rank {rank} has not finished writing within the communicator's timeout of "
                f"{self._timeout:g} s, so it may be lost"
            )
        return _Relayed(
            f"another save has taken over {quoted(self._folder.path)}, it was removed, "
            "or the other ranks have given up waiting"
        )

    def _tell_failure(self, error: BaseException) -> None:
        own = f"rank {self._rank} failed: {cause_of(type(error).__name__, str(error))}"
        # The files go first, which on a full disk makes room for the note.
        self._folder.withdraw(self._id, keep_notes=True)
        for state in _WRITING, _WRITTEN:
            with contextlib.suppress(CheckpointError):
                self._leave(state, _FAILED, str(error) if isinstance(error, _Relayed) else own)

    def _tidy(self) -> None:
        """As in a blocking save, no rank ends before all have, unless one is lost."""
        patience = min(self._timeout, _PATIENCE_TO_TIDY)
        with contextlib.suppress(CheckpointError):
            if self._rank == 0:
                self._wait(lambda now: all(now[rank] != _WRITING for rank in now if rank))
                self._wait(lambda now: all(now[rank] == _WRITING for rank in now if rank), patience)
                for rank, state in sorted(self._states().items(), reverse=True):
                    self._remove(rank, state)
                return
            self._wait(lambda now: now.get(0) != _WRITING)
            for state in _WRITING, _WRITTEN, _FAILED:
                self._remove(self._rank, state)
            self._wait(lambda now: now.get(0, _WRITING) == _WRITING, patience)

    def _wait(self, ready: Callable[[States], bool], seconds: float | None = None) -> States:
        start = time.monotonic()
        self._deadline = self._deadline or start + self._timeout
        end = self._deadline if seconds is None else start + seconds
        while not ready(states := self._states()) and (now := time.monotonic()) < end:
            time.sleep(min(0.002 + (now - start) / 20, 1))
        return states

    def _states(self) -> States:
        """Only rank 0 lists the directory, or the work would grow with the square of the ranks."""
        if self._rank == 0:
            return self._listed_states()
        # In the order in which a note is renamed, so that none is missed.
        states = (each for each in (_WRITING, _WRITTEN, _FAILED) if self._has(0, each))
        return dict(zip([0], states, strict=False))

    def _has(self, rank: int, state: str) -> bool:
        """Opening a file makes an NFS client ask the server, where `stat` may be from its cache."""
        with touching(self._folder.path, "read"), contextlib.suppress(FileNotFoundError):
            self._path(rank, state).open("rb").close()
            return True
        return False

    def _listed_states(self) -> States:
        with touching(self._folder.path, "read"):
            found = map(NOTE.fullmatch, os.listdir(self._folder.path))
        return {int(each[2]): each[3] for each in found if each and each[1] == self._id}

    def _leave(self, old: str, new: str, content: Any) -> None:
        path = self._path(self._rank, old)
        with touching(path, "write"):
            try:
                with path.open("r+") as file:
                    json.dump(content, file)
                    file.truncate()
            except OSError:
                if new != _FAILED:  # That is worth telling even without its cause.
                    raise
            path.rename(self._path(self._rank, new))

    def _read(self, rank: int, state: str) -> Any:
        with touching(path := self._path(rank, state), "read"):
            text = path.read_bytes()
        try:
            return json.loads(text)
        except ValueError:
            raise CheckpointError(f"{quoted(path)} is truncated or altered") from None

    def _remove(self, rank: int, state: str) -> None:
        with contextlib.suppress(OSError):
            self._path(rank, state).unlink()

    def _path(self, rank: int, state: str) -> Path:
        return self._folder.path / note_name(self._id, rank, state)


class _Relayed(CheckpointError):
    """A failure that is not this rank's own."""
