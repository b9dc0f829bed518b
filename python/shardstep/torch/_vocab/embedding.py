"""The vocabulary-parallel embedding, with its tied head and loss."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..._arguments import integer
from ..._communicator import refusing
from ..._core import BadValueError
from ..._vocab import padding_of
from .._communicator import Comm
from .._compat import is_tracing, local, metadata_of
from .._dtensor import is_dtensor, part_of
from . import handles
from .arguments import number, operands, plain, reduction_number
from .cross_entropy import cross_entropy
from .head import LossOptions, autocast_dtype, head_loss
from .logits import GatherColumns, SumGradient, product
from .lookup import Lookup, lookup, rows_of
from .ranks import VocabRanks

Self = TypeVar("Self", bound="VocabParallelEmbedding")
Method = TypeVar("Method", bound=Callable[..., Tensor])

_NAME = "VocabParallelEmbedding"
_DRAWN_AT_ONCE = 1 << 20


def _collective(method: Method) -> Method:
    """A compiler may reorder collectives, and differently on ranks whose shards differ in size."""

    @functools.wraps(method)
    def call(self: "VocabParallelEmbedding", *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            if is_tracing():
                raise BadValueError(f"{_NAME}: a trace cannot record it; use torch.compile")
        elif self._ranks.several:
            return torch.compiler.disable(method)(self, *args, **kwargs)  # type: ignore[no-untyped-call]
        return method(self, *args, **kwargs)

    return cast(Method, call)


class VocabParallelEmbedding(nn.Module):
    """`nn.Embedding` whose rows are spread over the ranks of `comm`, by default the whole job.

    Every rank gives the same ids, hidden states and targets, and all calls are collective. On
    several ranks `weight` is a DTensor. With the same seed it is the same at every world size.

    To scale the table, call `weight.mul_` under `no_grad`. As on any DTensor, `nn.init` may give
    all ranks the same rows, and a write to `weight[i]` is lost: index `weight.to_local()`. On the
    meta device, call `to_empty` and then `reset_parameters`. `load_state_dict` takes this rank's
    rows or a whole table.

    If FSDP2 or DDP spans the same ranks, have it ignore `weight`. If DDP has another axis of the
    mesh, make the optimizer before the first forward pass, do not run that pass under `no_grad`,
    and checkpoint with `opt.save`: DDP hides the table from the model's state dict.

    The vocabulary, and the ids of a call, number under 2**31. If their number differs between the
    ranks, GPUs may wait until the timeout. The lookup's backward pass needs about 1/8 of a 16-bit
    gradient as scratch. There is no `max_norm`, sparse gradient, `torch.jit.trace` or `make_fx`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        comm: Comm = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        def empty(ranks: VocabRanks) -> Tensor:
            ranks.cut(num_embeddings)
            if (width := integer(f"{_NAME}: embedding_dim", embedding_dim)) < 0:
                raise BadValueError(f"{_NAME}: embedding_dim is {width}, expected a size")
            return torch.empty(ranks.stop - ranks.start, width, device=device, dtype=dtype)

        self._set_up(empty, padding_idx, comm, _destination(device))
        self.reset_parameters()

    @classmethod
    def from_full(
        cls: type[Self],
        weight: Tensor,
        padding_idx: int | None = None,
        comm: Comm = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Copy this rank's rows of a whole table, to `device` and `dtype` if they are given."""

        def own_rows(ranks: VocabRanks) -> Tensor:
            ranks.cut(len(_matrix(weight)))
            rows = weight.detach()[ranks.start : ranks.stop]
            return rows.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

        module = cls.__new__(cls)
        module._set_up(own_rows, padding_idx, comm, _destination(device, weight))
        return module

    @classmethod
    def from_shard(
        cls: type[Self],
        weight: Tensor,
        num_embeddings: int,
        padding_idx: int | None = None,
        comm: Comm = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Take this rank's `ceil(num_embeddings / world_size)` rows, without a copy if it can."""

        def checked(ranks: VocabRanks) -> Tensor:
            ranks.cut(num_embeddings)
            if len(_matrix(weight)) != ranks.stop - ranks.start:
                raise BadValueError(
                    f"{_NAME}: the shard has {len(weight)} rows, expected this rank's "
                    f"{ranks.stop - ranks.start}, from {ranks.start}, so that the shards tile the "
                    "vocabulary with no gap or overlap"
                )
            return weight.detach().to(device, dtype).contiguous()

        module = cls.__new__(cls)
        module._set_up(checked, padding_idx, comm, _destination(device, weight))
        return module

    @property
    def vocab_start(self) -> int:
        """This rank's first id."""
        return self._ranks.start

    @property
    def vocab_end(self) -> int:
        """One past this rank's last id."""
        return self._ranks.stop

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the table from N(0, 1), with one number from torch's generator as the seed."""
        rows = local(self.weight)
        if rows.is_meta:
            return
        # FSDP2 may have cut this rank's rows again.
        part = part_of("weight", self.weight)
        start, column = part[3][0] if part and part[3] else (0, 0)
        stop, columns = start + len(rows), slice(column, column + rows.shape[1])
        seed, generator = int(torch.randint(2**62, (), device="cpu")), torch.Generator(rows.device)
        # A block of rows has its own seed, so that a rank need draw only those it has a part of.
        height = min(max(_DRAWN_AT_ONCE // max(self.embedding_dim, 1), 1), self.num_embeddings)
        block = rows.new_empty(height, self.embedding_dim, dtype=torch.float32)
        for first in range(start - start % height, stop, height):
            block.normal_(generator=generator.manual_seed(seed + first))
            low, high = max(first, start), min(first + height, stop)
            rows[low - start : high - start] = block[low - first : high - first, columns]
        if self.padding_idx is not None and start <= self.padding_idx < stop:
            rows[self.padding_idx - start] = 0

    @_collective
    def forward(self, ids: Tensor) -> Tensor:
        """Return the rows of int32 or int64 ids of any shape, whole on every rank."""
        rows, ids = local(self.weight), plain("forward: ids", ids)
        if self._compiles():
            self._ranks.check_rows(rows)
            out: Tensor = lookup(self._tracked_rows(), ids, self.padding_idx)
            return out
        handle = self._ranks.handle(rows, self.padding_idx)
        out = rows_of(handle, rows, ids)
        if torch.is_grad_enabled():
            out = Lookup.apply(self._tracked_rows(), ids, (handle, out))  # type: ignore[no-untyped-call]
        return out

    @_collective
    def logits(self, hidden: Tensor, gather: bool = False) -> Tensor:
        """Return the tied output head's columns: this rank's, or with `gather` all of them."""
        if plain("logits: hidden", hidden).shape[-1:] != (self.embedding_dim,):
            raise BadValueError(
                f"logits: hidden has shape {tuple(hidden.shape)}, "
                f"expected a last axis of {self.embedding_dim}"
            )
        ranks, rows = self._ranks, self._tracked_rows()
        ranks.check_rows(rows)
        if ranks.several:
            hidden = SumGradient.apply(hidden, ranks.comm)  # type: ignore[no-untyped-call]
        own = product(hidden, rows)
        if ranks.several and gather:
            own = GatherColumns.apply(own, ranks.comm, self.num_embeddings)  # type: ignore[no-untyped-call]
        return own

    @_collective
    def cross_entropy(
        self,
        logits: Tensor,
        target: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """Return `F.cross_entropy` over the whole vocabulary, in float32 and alike on every rank.

        `logits` has this rank's columns in its last axis, and `target` has its other axes.
        Label smoothing averages the raw logits, so an offset of 1e4 costs the loss about 1e-4.
        """
        options = (
            integer("cross_entropy: ignore_index", ignore_index, 63),
            reduction_number("cross_entropy", reduction),
            number("cross_entropy: label_smoothing", label_smoothing),
        )
        operands("cross_entropy", {"logits": logits, "target": target})
        rows, count = local(self.weight), self.vocab_end - self.vocab_start
        if logits.shape[-1:] != (count,):
            raise BadValueError(
                f"cross_entropy: logits has shape {tuple(logits.shape)}, "
                f"expected {(*target.shape, count)}"
            )
        if is_dtensor(self.weight) and self.weight.device_mesh.ndim > 1:
            # FSDP2 has cut the rows again, and only their number counts here.
            rows = rows.new_empty((), device=logits.device).expand(count, self.embedding_dim)
        loss: Tensor = cross_entropy(logits, target, self._key(rows), *options)[0]
        return loss

    @_collective
    def linear_cross_entropy(
        self,
        hidden: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        temperature: float = 1.0,
        return_entropy: bool = False,
    ) -> Any:
        """Return `shardstep.torch.linear_cross_entropy` of the tied head, alike on every rank.

        `linear_bias` is this rank's part, from `vocab_start` to `vocab_end`.
        """
        rows = self._tracked_rows()
        key = self._key(rows)
        dtype = autocast_dtype(plain("linear_cross_entropy: hidden", hidden))
        if rows.dtype != torch.float32 and dtype.is_floating_point:
            rows = rows.to(dtype)
        options = LossOptions(
            reduction, ignore_index, label_smoothing, softcap, z_loss, temperature, return_entropy
        )
        return head_loss(hidden, rows, target, linear_bias, key, options)

    def check(self) -> None:
        """Wait for the calls so far, and raise an `IndexError` if a GPU met a bad id."""
        self._ranks.check()

    def extra_repr(self) -> str:
        """Describe the table, for the module's printout."""
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        rows = f", rows {self.vocab_start} to {self.vocab_end}" if self._ranks.several else ""
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}{rows}"

    def _set_up(
        self,
        make_rows: Callable[[VocabRanks], Tensor],
        padding_idx: int | None,
        comm: Comm,
        device: torch.device,
    ) -> None:
        super().__init__()
        self._ranks = VocabRanks(comm, device)
        with refusing(self._ranks.comm):
            rows, padding = make_rows(self._ranks), padding_of(padding_idx)
        self._ranks.agree(rows, padding)
        self.num_embeddings, self.embedding_dim = self._ranks.size, rows.shape[1]
        self.padding_idx = None if padding is None else padding % self.num_embeddings
        self.weight = nn.Parameter(self._ranks.placed(rows))

    def _compiles(self) -> bool:
        return torch.compiler.is_compiling() and not self._ranks.several

    def _key(self, rows: Tensor) -> int:
        if self._compiles():
            self._ranks.check_rows(rows)
            return handles.SHARED
        return handles.key_of(self._ranks.handle(rows, self.padding_idx))

    def _tracked_rows(self) -> Tensor:
        weight: Tensor = self.weight
        return weight.to_local() if is_dtensor(weight) else weight

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        # torch moves a DTensor to another kind of device, but leaves its mesh behind.
        weight: Tensor = self.weight
        kind = weight.device.type
        if is_dtensor(weight) and kind not in ("meta", weight.device_mesh.device_type):
            moved = nn.Parameter(self._ranks.placed(local(weight).detach()), weight.requires_grad)
            if weight.grad is not None:
                moved.grad = self._ranks.placed(local(weight.grad))
            torch.utils.swap_tensors(weight, moved)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """Also take a whole table, such as `nn.Embedding`'s."""
        given: Any = state_dict.get(prefix + "weight")
        whole = isinstance(given, Tensor) and not is_dtensor(given)
        start = metadata.get("vocab_start", self.vocab_start)
        if self._ranks.several and whole and given.shape == self.weight.shape:
            device = None if self.weight.is_meta else self.weight.device
            rows = given.detach()[self.vocab_start : self.vocab_end].to(device, copy=True)
            state_dict[prefix + "weight"] = self._ranks.placed(rows.contiguous())
        elif is_dtensor(given) and start != self.vocab_start:
            raise BadValueError(
                f"{_NAME}: the state dict has another rank's rows, from {start}, expected those "
                f"from {self.vocab_start}; gather it whole, or use a checkpoint"
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A pickled DTensor does not say whose rows it has.
        if self._ranks.several and (metadata := metadata_of(destination)) is not None:
            metadata[prefix[:-1]]["vocab_start"] = self.vocab_start


def _destination(device: torch.device | str | int | None, weight: object = None) -> torch.device:
    """Where the table will be. A bad `device` is left to fail when all ranks can hear of it."""
    if device is not None:
        with contextlib.suppress(RuntimeError, TypeError):
            return torch.device(device)
    return weight.device if isinstance(weight, Tensor) else torch.get_default_device()


def _matrix(weight: Tensor) -> Tensor:
    if plain(f"{_NAME}: the weight", weight).ndim != 2:
        raise BadValueError(
            f"{_NAME}: the weight has shape {tuple(weight.shape)}, expected two axes"
        )
    return weight
