"""How the problems of saved state are told."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence

from ._core import BadTypeError, BadValueError, Error


class CheckpointError(Error, OSError, ValueError):
    """A checkpoint cannot be written, is damaged, or does not fit the optimizer."""

    __module__ = "shardstep"


def quoted(name: object) -> str:
    """Return a name or path in quotes, with nothing that a terminal would obey."""
    text = str(name)
    return json.dumps(text, ensure_ascii=not text.isprintable())


def some_quoted(names: Sequence[str]) -> str:
    """Return the first few, and how many more there are."""
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(map(quoted, names[:8])) + more


@contextlib.contextmanager
def touching(path: object, doing: str) -> Iterator[None]:
    """Turn the system's errors into ours. `doing` completes "cannot ..."."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot {doing} {quoted(path)}: {error.strerror}") from error


@contextlib.contextmanager
def retold(opening: str, kind: type[Exception] | None = None) -> Iterator[None]:
    """Give a refusal by shared code the opening words, and the class, of the user's call."""
    try:
        yield
    except (BadValueError, BadTypeError) as error:
        cause = re.sub("^(Optimizer|resume|load|load_state_dict): ", "", str(error))
        raise (kind or type(error))(opening + cause) from None
