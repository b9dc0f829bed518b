"""What an optimizer from `for_model` knows of its model, for checkpoints."""

import weakref

import torch

from .._compat import persistent_buffers
from .._names import unwrapped


class KnownModel:
    def __init__(self, model: torch.nn.Module) -> None:
        self._buffers: dict[str, tuple[weakref.ref[torch.nn.Module], str]] = {}
        for name in persistent_buffers(model):
            path, _, leaf = name.rpartition(".")
            self._buffers[unwrapped(name)] = weakref.ref(model.get_submodule(path)), leaf
        self.names = [*(unwrapped(name) for name, _ in model.named_parameters()), *self._buffers]

    def buffers(self) -> dict[str, torch.Tensor]:
        """Return those that it has now. A cast, a move or an assignment replaces a buffer."""
        found = {name: getattr(held(), leaf, None) for name, (held, leaf) in self._buffers.items()}
        return {name: each for name, each in found.items() if isinstance(each, torch.Tensor)}
