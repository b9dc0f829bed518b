"""The thread of a save that training does not wait for, and how its outcome reaches the user."""

import contextlib
import multiprocessing.util
import os
import sys
import threading
import weakref
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field

from ... import _core, _warnings
from ..._errors import CheckpointError, quoted
from ..._state.rank_group import cause_of
from ..._state.view import OptimizerView
from ..files.blocks import IoPool
from ..files.modes import ANY_MODE
from ..files.paths import text_of_path
from .host_copy import HostCopy
from .notes import Notes


@dataclass(eq=False)
class _Outcome:
    path: str
    failure: str | None = None
    warnings: list[str] = field(default_factory=list)
    read: bool = False
    ended: bool = False
    process: int = field(default_factory=os.getpid)

    def warn(self) -> None:
        while self.warnings:
            _warnings.warn(f"save: {self.warnings.pop(0)}")

    def unread(self) -> str | None:
        told = f"the background save to {quoted(self.path)} failed: {self.failure}"
        return None if self.read or self.failure is None else told

    def tell_last(self) -> None:
        """Once nobody can read it any more."""
        if self.process != os.getpid():
            return
        if not self.ended:
            self.failure = "the program did not wait for its end"
        if told := self.unread():
            self.read = True
            _warnings.fail_at_exit(f"save: {told}")
        self.warn()


class _Saving(Future[None]):
    def __init__(self, outcome: _Outcome) -> None:
        super().__init__()
        self.outcome = outcome
        self.set_running_or_notify_cancel()
        weakref.finalize(self, outcome.tell_last)
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, _end_child, (outcome,), exitpriority=-sys.maxsize)
        _running.add(self)
        self.add_done_callback(lambda done: _running.difference_update([done]))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.outcome.read = True
        self.outcome.warn()
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


def _end_child(outcome: _Outcome) -> None:
    """A child that multiprocessing has forked ends without running anything at exit."""
    futures.wait([each for each in _running.copy() if each.outcome is outcome])
    if outcome.unread():
        outcome.tell_last()
        sys.exit(1)


class Saver:
    """One optimizer's snapshot, and its last background save."""

    def __init__(self) -> None:
        self.host_copy = HostCopy()
        self.last: _Saving | None = None
        self.widest_mode = ANY_MODE  # That of the checkpoints which it has loaded.

    def start(self, notes: Notes, claim: contextlib.ExitStack) -> Future[None]:
        """Finish the save, and then release `claim`."""
        self.last = saving = _Saving(_Outcome(os.path.realpath(notes.plan.folder.path)))
        # Python waits for such a thread at exit, unless it is exiting already.
        thread = threading.Thread(
            target=self._run, args=(saving, notes, claim), name="shardstep save", daemon=False
        )
        with contextlib.suppress(RuntimeError):
            if threading.main_thread().is_alive():
                thread.start()
                return saving
        thread.run()
        return saving

    def _run(self, saving: _Saving, notes: Notes, claim: contextlib.ExitStack) -> None:
        outcome, failure = saving.outcome, None

        def finish() -> None:
            with claim:
                outcome.warnings = notes.finish()

        try:
            IoPool().each([finish, self.host_copy.pin], lambda task, _: task())
        except BaseException as error:
            kind = CheckpointError if isinstance(error, CheckpointError) else type(error)
            outcome.failure = cause_of(kind.__name__, str(error))
            failure = CheckpointError(f"save: {outcome.failure}")
            failure.__cause__ = error
        outcome.ended = True
        saving.set_exception(failure) if failure else saving.set_result(None)


_savers = weakref.WeakKeyDictionary[object, Saver]()
_running: set[_Saving] = set()


def _forget_in_child() -> None:
    """A child has none of the threads, and its copy of a snapshot is empty."""
    _running.clear()
    _inherited.extend(_savers.values())
    _savers.clear()


_inherited: list[Saver] = []  # They are never freed, which would call CUDA.
os.register_at_fork(after_in_child=_forget_in_child)


def settled(view: OptimizerView, path: object) -> Saver:
    """Collective. Wait for the optimizer's background save, and raise a failure that no rank read.

    Another optimizer's save is waited for too, if it goes to this path.
    """
    ranks, saver = view.ranks, _savers.setdefault(view.owner, Saver())
    with ranks.together():
        place = os.path.realpath(os.path.expanduser(text_of_path(view.call, path)))
        awaited = [
            each for each in _running.copy() if each is saver.last or each.outcome.path == place
        ]
        while futures.wait(awaited, timeout=0.05).not_done:
            _core.HeldInterrupt.deliver()
        outcome = saver.last.outcome if saver.last else _Outcome(place)
        outcome.warn()
    gathered = ranks.gather([outcome.read, outcome.unread()])
    outcome.read, saver.last = True, None
    if not any(read for read, _ in gathered):
        for told in filter(None, (told for _, told in gathered)):
            raise CheckpointError(f"{view.call}: {told}")
    return saver


def finished() -> Future[None]:
    """Return the future of a save that is over."""
    done = Future[None]()
    done.set_result(None)
    return done
