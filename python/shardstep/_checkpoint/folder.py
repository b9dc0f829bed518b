"""A checkpoint's directory: which files are ours, and how a save replaces the one before."""

import contextlib
import errno
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from .._core import BadTypeError, BadValueError
from . import schema
from .errors import CheckpointError, quoted, touching
from .manifest import MOST_BYTES, Manifest, text_of

MANIFEST = "manifest.json"

_DRAFT = re.compile(r"shardstep-[0-9a-f]{32}\.draft")


def is_own(name: str) -> bool:
    return bool(schema.DATA_FILE.fullmatch(name) or _DRAFT.fullmatch(name))


def data_name(save_id: str, rank: int, lane: int) -> str:
    return f"shardstep-{save_id}-{rank}-{lane}.safetensors"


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
    def __init__(self, call: str, path: object) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            raise BadTypeError(f"{call}: path is a {type(path).__name__}, expected a str or Path")
        if not (text := os.fsdecode(path)) or "\0" in text:
            raise BadValueError(f"{call}: path is {quoted(text)}, expected a directory's")
        self.path = Path(text)
        self.manifest = self.path / MANIFEST
        self._renaming = False  # Whether `commit` may have made the draft the manifest.

    def read(self) -> Manifest:
        if os.path.isfile(self.path):
            raise CheckpointError(
                f"{quoted(self.path)} is a file, expected a checkpoint's directory"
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
        try:
            self._lock(descriptor)
            self._make_room()
            with touching(self.path, "write to"):
                self._draft(save_id).touch(exist_ok=False)
            yield
        finally:
            try:
                if not self._renaming or os.path.exists(self._draft(save_id)):
                    self._sweep(set(), f"shardstep-{save_id}")
            finally:
                with contextlib.suppress(OSError):  # A child forked meanwhile shares the lock.
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.close(descriptor)

    def join(self, save_id: str) -> None:
        """Check that this is the directory which another rank has claimed."""
        self.create()  # Also clears what NFS remembers of its absence.
        with touching(self.path, "write to"):
            if not self._draft(save_id).exists():
                raise CheckpointError(
                    f"{quoted(self.path)} is not the directory that rank 0 saves to, "
                    "expected one that all ranks share"
                )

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
            with draft.open("wb") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            sync_directory(self.path)
            self._renaming = True
            draft.replace(self.manifest)
            sync_directory(self.path)
        self._sweep({each.name for each in manifest.files})

    def _sweep(self, keep: set[str], prefix: str = "") -> None:
        """Remove our own files, as far as that can be done."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self.path):
                if is_own(name) and name.startswith(prefix) and name not in keep:
                    with contextlib.suppress(OSError):
                        (self.path / name).unlink()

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
        if not os.path.lexists(self.manifest):
            return self._sweep(set())
        text = self._text()
        with contextlib.suppress(ValueError):
            return self._sweep({each.name for each in schema.parse(text).files})
        try:
            ours = schema.is_ours(schema.load_json(text))
        except ValueError:
            ours = any(map(is_own, os.listdir(self.path)))
        if not ours:
            raise CheckpointError(
                f"{quoted(self.manifest)} is not a shardstep manifest, and would be lost"
            )


def check_loadable(text: bytes) -> None:
    try:
        schema.parse(text)
    except ValueError as error:
        raise CheckpointError(f"the manifest would be refused on loading: {error}") from None
