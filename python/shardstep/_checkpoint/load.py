"""`load`: opens a checkpoint on every rank, gives it to the loader, and tells what was found."""

import contextlib
from typing import Any

from .. import _core, _warnings
from .._state.matching import sentence_on
from .._state.restore import restore
from .._state.snapshot import Parts
from .._state.view import OptimizerView
from .files import nonfinite
from .files.folder import Folder
from .files.reader import Reader
from .saving import background
from .snapshot import CheckpointSnapshot


def load(view: OptimizerView, path: object, named: object, strict: object) -> Any:
    ranks, saver = view.ranks, background.settled(view, path)
    with contextlib.ExitStack() as stack:
        with ranks.together():
            parts = Parts.named(named)
            if not isinstance(strict, bool):
                raise _core.BadTypeError(f"load: strict is {strict!r}, expected True or False")
            if not (parts.weights and parts.state):
                view.core.pending_names()  # It raises if an earlier load was cut short.
            reader = stack.enter_context(contextlib.closing(Reader(Folder("load", path))))
            saved = CheckpointSnapshot(reader, view, parts)
        asked = [("parts", str(parts)), ("strict", str(strict))]
        ranks.agree([("the id of the checkpoint", reader.manifest.id), *asked])
        left = restore(view, saved, parts, strict)
    saver.widest_mode &= reader.folder.widest_mode()
    told = ranks.gather([list(saved.not_finite), saved.stage in reader.manifest.stages])
    if reader.manifest.stages and not all(known for _, known in told):
        _warnings.warn(
            "load: the stages that saved it each gave another extra, and these stages are not "
            "those, so they get rank 0's"
        )
    found = {(name, key) for arrays, _ in told for name, key in arrays}
    for warning in nonfinite.warnings_of(found, reader.folder.path):
        _warnings.warn(f"load: {warning}")
    if left:
        _warnings.warn(f"load: {sentence_on(left)}")
    return saved.extra
