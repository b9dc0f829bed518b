"""Keeps new files as private as those that they replace, or are made from."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

ANY_MODE = 0o666  # The umask narrows it, as it does every mode.


def widest_mode(files: Iterable[Path], moves: bool = False) -> int:
    """Return the mode that lets in nobody whom one of the files keeps out.

    If their content `moves` to another directory, their own no longer shields it.
    """
    mode = ANY_MODE
    for file in files:
        with contextlib.suppress(OSError):
            own, folder = os.stat(file), os.stat(file.parent)
            group, others = own.st_mode >> 3 & 0o6, own.st_mode & 0o6
            if moves:
                group *= bool(folder.st_mode & stat.S_IXGRP)
                others *= bool(folder.st_mode & stat.S_IXOTH)
            inherits = folder.st_mode & stat.S_ISGID and folder.st_gid == own.st_gid and not moves
            if own.st_gid != os.getegid() and not inherits:  # The new file's group is another.
                group &= others
            mode &= 0o600 | group << 3 | others
    return mode
