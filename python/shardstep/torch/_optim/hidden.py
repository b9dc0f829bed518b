"""Notes in a state dict that `torch.distributed.checkpoint` does not see.

It refuses to load into a dict that has a key which the checkpoint lacks, so a new key would shut
out every earlier checkpoint. An empty dict adds no key, and is passed on as it is.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any


class Hidden(dict[str, Any]):
    """Looks empty. A copy or a pickle is a plain mapping with what `read` gives."""

    def __init__(self, read: Callable[[], dict[str, Any]] = dict) -> None:
        self.read = read

    def __reduce_ex__(self, protocol: object) -> Any:
        return OrderedDict, (), None, None, iter(self.read().items())


def revealed(notes: Mapping[str, Any]) -> Mapping[str, Any]:
    return notes.read() if isinstance(notes, Hidden) else notes
