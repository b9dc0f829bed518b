"""The frameworks' FSDP2 modes train a Llama, save by their own means, and resume."""

from unittest import mock

import accelerate
import lightning
import pytest
import torch
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardstep.torch as sst
from frameworks import (
    ADAMW,
    LIMIT,
    SAMPLES,
    STEPS,
    fsdp_anywhere,
    launched,
    loader,
    optimizer_for,
    tiny_llama,
    trainer_arguments,
)
from lightning_module import LanguageModule
from networks import whole
from support import assert_close

# Each trains for six steps, and saves after the third. With `resume` it takes the last three alone.


def with_trainer(model, kind, device, folder, full, resume):
    config = {"state_dict_type": "FULL_STATE_DICT" if full else "SHARDED_STATE_DICT"}
    arguments = trainer_arguments(folder, kind, device, fsdp=True, fsdp_config=config)
    chosen = {
        "torch": (torch.optim.AdamW, ADAMW),
        "adamw": (sst.AdamW, {**ADAMW, "max_grad_norm": LIMIT}),
        "muon": (lambda: sst.Muon.for_model, {"lr": 0.02, "adamw": ADAMW, "max_grad_norm": LIMIT}),
    }[kind]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=SAMPLES, optimizer_cls_and_kwargs=chosen
    )
    trainer.train(f"{folder}/checkpoint-3" if resume else None)


def with_accelerate(model, kind, device, folder, full, resume):
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="FULL_STATE_DICT" if full else "SHARDED_STATE_DICT",
    )
    accelerator = accelerate.Accelerator(cpu=device == "cpu", fsdp_plugin=plugin)
    opt = optimizer_for(model, kind)
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.9**step)
    model, opt, batches, scheduler = accelerator.prepare(model, opt, loader(), scheduler)
    if resume:
        accelerator.load_state(folder)
    for index, ids in list(enumerate(batches))[3 * resume : STEPS]:
        accelerator.backward(model(ids, labels=ids).loss)
        if kind == "torch":
            accelerator.clip_grad_norm_(model.parameters(), LIMIT)
        opt.step()
        scheduler.step()
        opt.zero_grad()
        if index == 2:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()


class Module(LanguageModule):
    def configure_model(self):
        for module in *self.model.model.layers, self.model:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def on_before_optimizer_step(self, _):
        if self.kind == "torch":
            torch.nn.utils.clip_grad_norm_(self.parameters(), LIMIT)

    def configure_optimizers(self):
        return optimizer_for(self.model, self.kind)


def lightning_trainer(device, strategy, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(
        accelerator=device, devices=1, num_nodes=2, strategy=strategy, **quiet, **options
    )


def with_lightning(model, kind, device, folder, full, resume):
    trainer = lightning_trainer(
        device,
        ModelParallelStrategy(2, 1, save_distributed_checkpoint=not full),
        max_epochs=2,
        limit_train_batches=3,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
    )
    path = f"{folder}/epoch=0.ckpt" if resume else None
    # Lightning would end by moving the shards off their mesh's device.
    with mock.patch.object(Module, "cpu"):
        trainer.fit(Module(model, kind), loader(), ckpt_path=path, weights_only=True)


def trained(comm, framework, kind, device, folder, dtype=torch.float32, full=False, resume=False):
    with launched(comm), fsdp_anywhere(device):
        model = tiny_llama(dtype, seed=int(resume))
        framework(model, kind, device, str(folder), full, resume)
        assert all(isinstance(param, DTensor) for param in model.parameters())
        return torch.cat([whole(param).flatten().float().cpu() for param in model.parameters()])


FRAMEWORKS = pytest.mark.parametrize("framework", [with_trainer, with_accelerate, with_lightning])


def follows_torch(comm, framework, device, folder):
    ours, theirs = (
        trained(comm, framework, kind, device, folder / kind) for kind in ("adamw", "torch")
    )
    with torch.device("cpu"):
        start = torch.nn.utils.parameters_to_vector(tiny_llama().parameters())
    assert (ours - start).abs().max() > 0.01
    assert_close(ours, theirs, atol=1e-5)


@pytest.mark.slow
@FRAMEWORKS
def test_adamw_follows_torchs(on_ranks, device, tmp_path, framework):
    on_ranks(2, follows_torch, framework, device, tmp_path)


def resumes(comm, *arguments):
    assert torch.equal(trained(comm, *arguments), trained(comm, *arguments, resume=True))


@FRAMEWORKS
@pytest.mark.parametrize(
    ("kind", "dtype", "full"),
    [
        ("adamw", torch.float32, False),
        pytest.param("muon", torch.bfloat16, False, marks=pytest.mark.slow),
        ("muon", torch.bfloat16, True),
    ],
    ids=["adamw", "muon", "gathered"],
)
def test_a_run_resumes_to_the_same_bits(on_ranks, device, tmp_path, framework, kind, dtype, full):
    on_ranks(2, resumes, framework, kind, device, tmp_path, dtype, full)


def with_zero(comm, framework, device, folder):
    class Sharded(lightning.LightningModule):
        training_step = Module.training_step

        def configure_optimizers(self):
            return sst.AdamW(self.model.parameters(), zero=True)

    with launched(comm), pytest.raises(ValueError, match=f"{framework} saves rank 0's"):  # noqa: PT012
        model = tiny_llama().to(device)
        if framework == "save_state":
            accelerator = accelerate.Accelerator(cpu=device == "cpu")
            accelerator.prepare(sst.AdamW(model.parameters(), zero=True)).step()
            accelerator.save_state(folder)
        elif framework == "Lightning":
            module = Sharded()
            module.model = model
            lightning_trainer(device, "ddp", max_steps=1, enable_checkpointing=False).fit(
                module, loader()
            )
        else:
            arguments = transformers.TrainingArguments(
                folder, max_steps=1, save_strategy="no", use_cpu=device == "cpu"
            )
            opt = sst.AdamW(model.parameters(), zero=True)
            transformers.Trainer(
                model, arguments, train_dataset=SAMPLES, optimizers=(opt, None)
            ).train()


@pytest.mark.parametrize("framework", ["Trainer", "Lightning", "save_state"])
def test_zero_is_refused_where_it_could_not_resume(on_ranks, device, tmp_path, framework):
    on_ranks(2, with_zero, framework, device, tmp_path)
