"""Runs of a trainer with `attach`, which stop and resume, and the stock runs that they follow."""

import peft
import torch

import shardstep.torch as sst
from frameworks import ADAMW, trainer_arguments
from networks import whole

SETTINGS = {
    "learning_rate": ADAMW["lr"],
    "adam_epsilon": ADAMW["eps"],
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    "weight_decay": 0.3,
    "logging_steps": 1,
}


def arguments(folder, device, **options):
    return trainer_arguments(str(folder), "torch", device, **SETTINGS | options)


def lora():
    return peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)


def trained(trainer, options, resume=False):
    """Returns the weights, and the losses and norms in the log. `options` is None for stock."""
    if options is not None:
        assert sst.attach(trainer, **options) is trainer
    trainer.train(f"{trainer.args.output_dir}/checkpoint-3" if resume else None)
    assert isinstance(trainer.optimizer.optimizer, sst.AdamW | sst.Muon) == (options is not None)
    logged = [[it["loss"], it["grad_norm"]] for it in trainer.state.log_history if "loss" in it]
    weights = [whole(param).flatten().float().cpu() for param in trainer.model.parameters()]
    return torch.cat(weights), torch.tensor(logged)


def assert_follows_stock(make, **options):
    """`make(name)` returns a trainer whose folder has that name."""
    ours, theirs = trained(make("ours"), options), trained(make("stock"), None)
    assert ours[1][:, 1].max() > 0
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)


def assert_resumes(make, **options):
    """Returns the weights."""
    first, again = (trained(make("run"), options, resume) for resume in (False, True))
    assert first[0].isfinite().all()
    torch.testing.assert_close(again, first, rtol=0, atol=0, equal_nan=True)
    return first[0]
