"""Trainer, Accelerate and Lightning, with accumulation, schedulers and their checkpoints."""

import accelerate
import lightning
import pytest
import torch
import transformers
from lightning.pytorch.core.optimizer import LightningOptimizer

import shardstep.torch as sst
from frameworks import (
    LIMIT,
    SAMPLES,
    STEPS,
    launched,
    loader,
    optimizer_for,
    tiny_gpt2,
    trainer_arguments,
    weights_of,
)
from lightning_module import LanguageModule
from support import assert_close


def ranks_now():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def decay(opt):
    return torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.8**step)


# Each trains the model for six steps, and saves after the third. With `resume` it takes the last
# three alone.


def with_trainer(model, kind, device, folder, resume=False, **options):
    arguments = trainer_arguments(folder, kind, device, **options)
    opt = optimizer_for(model, kind)
    trainer = transformers.Trainer(model, arguments, train_dataset=SAMPLES, optimizers=(opt, None))
    trainer.train(f"{folder}/checkpoint-3" if resume else None)
    assert trainer.accelerator.num_processes == ranks_now()
    return opt


def with_accelerate(model, kind, device, folder, resume=False):
    accelerator = accelerate.Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
    opt = optimizer_for(model, kind)
    model, opt, batches, scheduler = accelerator.prepare(model, opt, loader(), decay(opt))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel) == (ranks_now() > 1)
    if resume:
        accelerator.load_state(folder)
    for index, ids in list(enumerate(batches))[STEPS * resume : 2 * STEPS]:
        with accelerator.accumulate(model):
            accelerator.backward(model(ids, labels=ids).loss)
            if kind == "torch" and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), LIMIT)
            opt.step()
            scheduler.step()
            opt.zero_grad()
        if index == STEPS - 1:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()


class Module(LanguageModule):
    def configure_optimizers(self):
        opt = optimizer_for(self.model, self.kind)
        return [opt], [{"scheduler": decay(opt), "interval": "step"}]


def with_lightning(model, kind, device, folder, resume=False, clip=None):
    ranks = ranks_now()
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        num_nodes=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=2,
        limit_train_batches=STEPS,
        accumulate_grad_batches=2,
        gradient_clip_val=LIMIT if kind == "torch" else clip,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    path = f"{folder}/epoch=0.ckpt" if resume else None
    trainer.fit(Module(model, kind), loader(), ckpt_path=path, weights_only=True)
    assert (trainer.world_size, trainer.global_step) == (ranks, STEPS)


def trained(comm, framework, kind, device, folder, dtype=torch.float32, **options):
    with launched(comm):
        model = tiny_gpt2(dtype, seed=int("resume" in options))
        framework(model, kind, device, str(folder), **options)
        return weights_of(model)


def follows_torch(comm, framework, device, folder):
    ours, theirs = (
        trained(comm, framework, kind, device, folder / kind) for kind in ("adamw", "torch")
    )
    assert (ours - weights_of(tiny_gpt2_on_cpu())).abs().max() > 0.01
    assert_close(ours, theirs, atol=1e-5)
    return ours.tolist()


def tiny_gpt2_on_cpu():
    with torch.device("cpu"):
        return tiny_gpt2()


def resumes(comm, framework, device, folder):
    whole = trained(comm, framework, "muon", device, folder, torch.bfloat16)
    resumed = trained(comm, framework, "muon", device, folder, torch.bfloat16, resume=True)
    assert torch.equal(resumed, whole)
    return whole.tolist()


@pytest.mark.parametrize("check", [follows_torch, resumes])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("framework", [with_trainer, with_accelerate, with_lightning])
def test_a_framework(on_ranks, device, tmp_path, framework, ranks, check):
    if ranks == 1:
        check(None, framework, device, tmp_path)
    else:
        first, second = on_ranks(ranks, check, framework, device, tmp_path)
        assert first == second


def test_lightnings_wrapper_accumulates_saves_and_loads(tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    wrapper = LightningOptimizer(opt := sst.AdamW([weight], max_grad_norm=1.0))
    weight.grad = torch.ones(2)
    wrapper.accumulate(3)
    wrapper.save(tmp_path, wait=False)
    opt.max_grad_norm = None
    opt.step()
    wrapper.load(tmp_path)
    assert (opt.window.count, opt.max_grad_norm, weight.tolist()) == (3, 1.0, [1, 1])


def test_lightning_may_clip_as_well(device, tmp_path):
    ours = trained(None, with_lightning, "adamw", device, tmp_path / "ours", clip=2 * LIMIT)
    assert_close(ours, trained(None, with_lightning, "torch", device, tmp_path), atol=1e-5)


def test_a_nan_under_trainer_costs_one_step(device, tmp_path):
    with launched(None):
        model, passes = tiny_gpt2(), iter(range(100))
        model.transformer.ln_f.bias.register_hook(
            lambda g: g * torch.nan if next(passes) == 4 else g
        )
        with pytest.warns(RuntimeWarning, match="skipped a step"):
            assert with_trainer(model, "muon", device, str(tmp_path)).skipped_steps == 1
        assert weights_of(model).isfinite().all()


@pytest.mark.slow
def test_a_compiled_model_trains_as_it_does_uncompiled(device):
    results = []
    for wrap in torch.compile, lambda model: model:
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2)
        model = wrap(torch.nn.Sequential(*layers))
        opt = sst.AdamW(model.named_parameters(), lr=0.01, eps=1e-3, loss_scale="dynamic")
        for x in torch.randn(5, 4, 8):
            opt.scale(model(x).square().mean()).backward()
            opt.step()
            opt.zero_grad()
        results.append((weights_of(model), list(opt.report.grad_norms)))
    assert_close(results[0][0], results[1][0], atol=1e-5)
    assert results[0][1] == results[1][1]
