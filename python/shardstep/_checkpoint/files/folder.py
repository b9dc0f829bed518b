"""A checkpoint's directory: which files are ours, and how a save replaces the one before.

`flock` excludes nobody across NFS clients, so safety rests on the draft of the manifest. A save
makes it first, and commits by renaming it. Whoever removes a save's files first removes its draft,
after which that save either has committed or never will.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._errors import CheckpointError, quoted, touching
from ..format import schema
from ..format.manifest import MOST_BYTES, Manifest, text_of
from .modes import ANY_MODE, widest_mode
from .paths import local_path

MANIFEST = "manifest.json"

_DRAFT = re.compile(r"shardstep-([0-9a-f]{32})\.draft")
NOTE = re.compile(r"shardstep-([0-9a-f]{32})-([0-9]{1,9})\.(writing|written|failed)")

_locked = set[int]()  # The descriptors of the directories that this process has claimed.


def _let_go_in_child() -> None:
    """A forked child would hold its parent's locks for as long as it lives."""
    while _locked:
        os.close(_locked.pop())


os.register_at_fork(after_in_child=_let_go_in_child)


def save_of(name: str) -> str | None:
    """Return the id of the save that made a file, if one did."""
    found = schema.DATA_FILE.fullmatch(name) or _DRAFT.fullmatch(name) or NOTE.fullmatch(name)
    return found[1] if found else None


def data_name(save_id: str, rank: int, lane: int) -> str:
    return f"shardstep-{save_id}-{rank}-{lane}.safetensors"


def note_name(save_id: str, rank: int, state: str) -> str:
    return f"shardstep-{save_id}-{rank}.{state}"


def open_regular(path: Path) -> int:
    """Open a file to read it. Anything else, such as a pipe, could block for ever."""
    with touching(path, "read"):
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            raise CheckpointError(f"{quoted(path)} is missing") from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise CheckpointError(f"{quoted(path)} is not a regular file")
        return descriptor


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no need.
            raise
    finally:
        os.close(descriptor)


class Folder:
    def __init__(self, call: str, path: object, mode: int = ANY_MODE) -> None:
        self.path, self.mode = Path(local_path(call, path)), mode  # `mode` is that of new files.
        self.manifest = self.path / MANIFEST
        self._committed: str | None = None

    def absolute(self) -> "Folder":
        """Return the same one, whatever the working directory becomes."""
        with touching(self.path, "find"):
            return Folder("save", self.path.absolute(), self.mode)

    def widest_mode(self, moves: bool = False) -> int:
        """Return the mode that keeps the present checkpoint's content as private as it is."""
        return widest_mode([self.manifest, *self.path.glob("shardstep-*.safetensors")], moves)

    def read(self) -> Manifest:
        if os.path.isfile(self.path):
            raise CheckpointError(
                f"{quoted(self.path)} is a file, expected a checkpoint's directory"
            )
        if os.path.exists(self.path / "trainer_state.json") and not os.path.exists(self.manifest):
            raise CheckpointError(
                f"{quoted(self.path)} is a checkpoint of Hugging Face's Trainer, expected one of "
                "save's; give it to from_pretrained, or to train(resume_from_checkpoint=...)"
            )
        try:
            return schema.parse(self._text())
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"{quoted(self.manifest)} is refused: {error}") from None

    @contextlib.contextmanager
    def claim(self, save_id: str) -> Iterator[None]:
        """Around a save, on the rank that commits it. Without a commit, its files go again."""
        self.create()
        with touching(self.path, "write to"):
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        claimant = os.getpid()
        _locked.add(descriptor)
        try:
            self._lock(descriptor)
            self._make_room()
            with touching(self.path, "write to"):
                self.mode &= self.widest_mode()
                self._draft(save_id).touch(self.mode, exist_ok=False)
            yield
        finally:
            if os.getpid() == claimant:
                try:
                    self.withdraw(save_id)
                finally:
                    _locked.remove(descriptor)
                    with contextlib.suppress(OSError):  # A child that C forked shares the lock.
                        fcntl.flock(descriptor, fcntl.LOCK_UN)
                    os.close(descriptor)

    def join(self, save_id: str) -> None:
        """Check that this is the directory which another rank has claimed."""
        self.create()  # Also clears what NFS remembers of its absence.
        with touching(self.path, "write to"):
            try:
                self.mode &= self._draft(save_id).stat().st_mode | 0o600
            except FileNotFoundError:
                raise CheckpointError(
                    f"{quoted(self.path)} is not the directory that rank 0 saves to, "
                    "expected one that all ranks share; or another save has taken it over"
                ) from None

    def create(self) -> None:
        with touching(self.path, "make the directory"):
            whole = self.path.absolute()
            absent = [each for each in (whole, *whole.parents) if not each.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            for each in absent:
                sync_directory(each.parent)

    def commit(self, manifest: Manifest) -> None:
        """Make `manifest`, whose files have been synced, the directory's checkpoint."""
        text, draft = text_of(manifest), self._draft(manifest.id)
        check_loadable(text)
        with touching(self.manifest, "write"):
            try:
                with draft.open("r+b") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
                sync_directory(self.path)
                draft.replace(self.manifest)
            except FileNotFoundError:
                raise CheckpointError(
                    f"another save has taken over {quoted(self.path)}, or it was removed; "
                    "give each job a directory of its own"
                ) from None
            sync_directory(self.path)
        self._committed = manifest.id
        self._sweep(lambda save_id: save_id != manifest.id)

    def settle(self, save_id: str) -> bool:
        """See that a save either has committed or never will, and return whether it has."""
        with touching(self.path, "write to"):
            if self._revoke(save_id):
                return False
        with contextlib.suppress(ValueError):
            return schema.id_of(self._text()) == save_id
        return False

    def withdraw(self, save_id: str, keep_notes: bool = False) -> None:
        """Remove a save's own files, unless it has committed."""
        if save_id != self._committed:
            with contextlib.suppress(OSError):
                unused = self._revoke(save_id)
                self._sweep(save_id.__eq__, not unused, keep_notes)

    def _sweep(
        self, chosen: Callable[[str], bool], spare_current: bool = True, keep_notes: bool = False
    ) -> None:
        """Stop the chosen saves and remove their files, as far as that can be done."""
        with contextlib.suppress(OSError, ValueError):
            names = os.listdir(self.path)
            saves = {n: save_of(n) for n in names if not (keep_notes and NOTE.fullmatch(n))}
            stopped = set()
            for save_id in filter(chosen, set(filter(None, saves.values()))):
                with contextlib.suppress(OSError):
                    self._revoke(save_id)
                    stopped.add(save_id)
            if stopped and spare_current and os.path.lexists(self.manifest):
                stopped.discard(schema.id_of(self._text()))
            for name in (name for name, save_id in saves.items() if save_id in stopped):
                with contextlib.suppress(OSError):
                    (self.path / name).unlink()

    def _revoke(self, save_id: str) -> bool:
        """Remove a save's draft, and return whether it was there."""
        try:
            self._draft(save_id).unlink()
        except FileNotFoundError:
            return False
        return True

    def _draft(self, save_id: str) -> Path:
        return self.path / f"shardstep-{save_id}.draft"

    def _text(self) -> bytes:
        with touching(self.manifest, "read"), open(open_regular(self.manifest), "rb") as file:
            if os.fstat(file.fileno()).st_size > MOST_BYTES:
                raise CheckpointError(
                    f"{quoted(self.manifest)} is larger than the limit of {MOST_BYTES >> 20} MiB"
                )
            return file.read()

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another save to {quoted(self.path)} is under way") from None
        except OSError:
            pass  # Not every shared file system can lock a directory.

    def _make_room(self) -> None:
        """Refuse to replace another program's manifest, and remove what killed saves left."""
        if os.path.lexists(self.manifest):
            text = self._text()
            try:
                ours = schema.is_ours(schema.load_json(text))
            except ValueError:
                ours = any(map(save_of, os.listdir(self.path)))
            if not ours:
                raise CheckpointError(
                    f"{quoted(self.manifest)} is not a shardstep manifest, and would be lost"
                )
        self._sweep(lambda _: True)


def check_loadable(text: bytes) -> None:
    try:
        schema.parse(text)
    except ValueError as error:
        raise CheckpointError(f"the manifest would be refused on loading: {error}") from None
