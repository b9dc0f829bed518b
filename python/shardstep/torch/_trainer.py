"""`attach`, and all that we know of the inside of Hugging Face's Trainer."""

import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import torch
from torch import nn

from .._arguments import flag
from .._core import BadTypeError, BadValueError
from ._adamw import AdamW
from ._muon import Muon
from ._optim.printout import sides_of
from ._optim.ranks import refuse_offloading_all
from ._vocab.fuse import Fusion

Trainer = TypeVar("Trainer")

_OPTIMIZERS: dict[str, type[AdamW] | type[Muon]] = {"adamw": AdamW, "muon": Muon}

# Trainer has no hook for its clipping, its norm, or where it loads the state to.
_PRIVATE = "_clip_grad_norm", "_get_grad_norm", "_load_optimizer_and_scheduler"
_CALLBACKS = "transformers.trainer_callback"  # Where those that do nothing are defined.


def attach(
    trainer: Trainer,
    algorithm: Literal["adamw", "muon"] = "adamw",
    *,
    fuse_head: bool = True,
    **options: Any,
) -> Trainer:
    """Make Hugging Face's Trainer, or one of TRL's, train with our optimizer. Returns the trainer.

    The rate, betas, `eps`, decay and `max_grad_norm` come from `trainer.args`. `options` go to
    `for_model`, and win. With `fuse_head`, a loss that needs no logits is computed without them.

    The trainer's own clipping runs only if a callback has `on_pre_optimizer_step`, which expects
    clipped gradients.
    """
    _check_options(algorithm, options)
    _check_trainer(trainer, options)
    _Attachment(trainer, algorithm, flag("attach: fuse_head", fuse_head), options)
    return trainer


def _refuse(fault: str, cure: str) -> NoReturn:
    raise BadValueError(f"attach: {fault}; {cure}")


def _check_options(algorithm: str, options: dict[str, Any]) -> None:
    if algorithm not in list(_OPTIMIZERS):
        raise BadValueError(f"attach: algorithm is {algorithm!r}, expected 'adamw' or 'muon'")
    if options.get("zero"):
        _refuse("Trainer would save one rank's part of the state under zero=True", "use fsdp=True")
    if "loss_scale" in options:
        _refuse("Trainer scales the loss itself", "leave loss_scale out, and use fp16=True")
    model = nn.Sequential(*(nn.Linear(8, 8, device="meta") for _ in range(3)))
    general = {key: options[key] for key in options.keys() - {"overrides", "decayed", "split"}}
    general["comm"] = False
    _OPTIMIZERS[algorithm].for_model(model, **general)


def _check_trainer(trainer: Any, options: dict[str, Any]) -> None:
    if "transformers.trainer" not in (each.__module__ for each in type(trainer).__mro__):
        raise BadTypeError(f"attach: got a {type(trainer).__name__}, expected a Trainer")
    for name in (name for name in _PRIVATE if not hasattr(trainer, name)):
        _refuse(f"this version of Trainer has no {name}", "use transformers 5, from 5.17 on")
    factory = (trainer.optimizer_cls_and_kwargs or [None])[0]
    if isinstance(getattr(factory, "__self__", None), _Attachment):
        _refuse("this trainer is attached already", "attach once, with all the options")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        _refuse(
            "the trainer already has an optimizer",
            "attach before train(), and leave out optimizers= and optimizer_cls_and_kwargs=",
        )
    if trainer.is_deepspeed_enabled:
        _refuse(
            "DeepSpeed makes its own optimizer", "leave deepspeed out, and use offload or FSDP2"
        )
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        _refuse("FSDP1 flattens the parameters", 'use FSDP2, with fsdp_config={"version": 2}')
    _check_optim(trainer.args)
    if options.get("offload") == "all" and (trainer.args.world_size > 1 or trainer.is_fsdp_enabled):
        refuse_offloading_all("attach", "FSDP2" if trainer.is_fsdp_enabled else "DDP")


def _check_optim(args: Any) -> None:
    if (optim := args.optim) not in ("adamw_torch", "adamw_torch_fused"):
        _refuse(
            f"args.optim is {getattr(optim, 'value', optim)!r}, which would be ignored",
            'leave it out; moments="packed" and offload save memory here',
        )


class _Attachment:
    """Each method that takes `own` stands in for the trainer's method, which it is given."""

    def __init__(self, trainer: Any, algorithm: str, fuses: bool, options: dict[str, Any]) -> None:
        self._trainer, self._algorithm, self._options = trainer, algorithm, options
        self._made: AdamW | Muon | None = None
        self._fusion: Fusion | None = None
        self._fuses, self._has_told = fuses, False
        self._only_loss = False  # Whether this is an evaluation that keeps nothing else.
        self._own_loss = not self._is_stock("compute_loss")
        if options.get("offload") and self._is_stock("_load_optimizer_and_scheduler"):
            self._wrap("_load_optimizer_and_scheduler", self._load)
        if self._is_stock("prediction_step"):
            self._wrap("prediction_step", self._prediction_step)
        trainer.optimizer_cls_and_kwargs = self._factory, {}
        self._wrap("_clip_grad_norm", self._before_step)
        self._wrap("_get_grad_norm", self._before_step)
        self._wrap("compute_loss", self._compute_loss)
        self._wrap("log", self._log)

    def _wrap(self, name: str, method: Callable[..., Any]) -> None:
        own = getattr(self._trainer, name)
        setattr(self._trainer, name, functools.wraps(own)(functools.partial(method, own)))

    def _is_stock(self, name: str) -> bool:
        function = getattr(getattr(self._trainer, name), "__func__", None)
        return function is not None and function.__module__.startswith("transformers.")

    def _factory(self) -> Callable[[nn.Module], AdamW | Muon]:
        return self._make

    def _make(self, model: nn.Module) -> AdamW | Muon:
        args, names = self._trainer.args, set(self._trainer.get_decay_parameter_names(model))
        _check_optim(args)
        adamw = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        rates = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
        given: dict[str, Any] = {
            **rates,
            "max_grad_norm": self._limit(),
            "decayed": [param for name, param in model.named_parameters() if name in names],
        }
        if self._algorithm == "adamw":
            given |= adamw | self._options
        else:
            given |= {"adjust_lr_fn": "match_rms_adamw"} | self._options
            adamw |= {} if given["adjust_lr_fn"] == "match_rms_adamw" else rates
            given["adamw"] = adamw | dict(given.get("adamw") or {})
        self._made = _OPTIMIZERS[self._algorithm].for_model(model, **given)
        return self._made

    def _optimizer(self) -> AdamW | Muon:
        used = getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)
        if self._made is None or used is not self._made:
            _refuse(
                f"the trainer has made an optimizer of its own, a {type(used).__name__}",
                "let its create_optimizer call Trainer's, or leave attach out",
            )
        return self._made

    def _limit(self) -> float | None:
        limit: float = self._trainer.args.max_grad_norm or 0
        return limit if limit > 0 else None

    def _before_step(self, own: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """The step clips and measures, unless a callback expects that to have been done."""
        optimizer, callbacks = self._optimizer(), self._trainer.callback_handler.callbacks
        hooks = (getattr(each, "on_pre_optimizer_step", None) for each in callbacks)
        watched = any(getattr(it, "__module__", _CALLBACKS) != _CALLBACKS for it in hooks)
        if "max_grad_norm" not in self._options:
            optimizer.max_grad_norm = None if watched else self._limit()
        if not self._has_told and self._trainer.is_world_process_zero():
            self._has_told, obstacle = True, self._obstacle()
            logging.getLogger("transformers.trainer").warning(
                "shardstep: %s, %s; the head is %s",
                type(optimizer).__name__,
                sides_of(optimizer),
                f"not fused: {obstacle}" if obstacle else "fused",
            )
        return own(*args, **kwargs) if watched and "max_grad_norm" not in self._options else None

    def _log(self, own: Callable[..., None], logs: dict[str, Any], *args: Any, **kw: Any) -> None:
        """The trainer has just waited for the loss."""
        if "loss" in logs and (optimizer := self._made):
            withheld = self._trainer.accelerator.optimizer_step_was_skipped  # By GradScaler.
            report = None if withheld else optimizer.report
            logs.setdefault("grad_norm", report.grad_norm if report else float("nan"))
            if optimizer.skipped_steps:
                logs["skipped_steps"] = optimizer.skipped_steps
        own(logs, *args, **kw)

    def _load(self, own: Callable[..., None], checkpoint: str | None) -> None:
        """Trainer would read all the state into memory, and under DDP into the GPU's."""
        files = [Path(checkpoint or "", name) for name in ("optimizer.pt", "scheduler.pt")]
        if not checkpoint or self._trainer.is_fsdp_enabled or not all(map(Path.is_file, files)):
            return own(checkpoint)
        state, schedule = (torch.load(it, "cpu", weights_only=True, mmap=True) for it in files)
        self._trainer.optimizer.load_state_dict(state)
        self._trainer.lr_scheduler.load_state_dict(schedule)
        return None

    def _prediction_step(
        self, own: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._only_loss = bool(args[0] if args else kwargs.get("prediction_loss_only"))
        try:
            return own(model, inputs, *args, **kwargs)
        finally:
            self._only_loss = False

    def _compute_loss(
        self, own: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        keeps = (args[0] if args else kwargs.get("return_outputs")) and not self._only_loss
        fusion = None if keeps or self._obstacle() else self._fusion
        with fusion.active() if fusion else contextlib.nullcontext():
            return own(model, inputs, *args, **kwargs)

    def _obstacle(self) -> str:
        """Why the head is not fused, if it is not."""
        trainer = self._trainer
        if not self._fuses:
            return "fuse_head is False"
        if self._own_loss or trainer.compute_loss_func or trainer.label_smoother:
            return "the trainer computes its own loss"
        if trainer.args.use_liger_kernel:
            return "Liger has a fused head of its own"
        if trainer.args.n_gpu > 1:
            return "DataParallel copies the model"
        if not self._fusion or self._fusion.model is not trainer.model:
            model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
            if not any(
                hasattr(type(model), it) for it in ("get_output_embeddings", "get_base_model")
            ):
                return "the model is not one of Hugging Face's"
            self._fusion = Fusion(trainer.model)
        return self._fusion.obstacle()
