"""Our optimizers inside DeepSpeed's engine, on two CPU ranks."""

import os
from unittest import mock

import pytest
import torch

import shardstep.torch as sst
from networks import network
from ranks import run_on_ranks
from recipes import block

STAGES = [1, 2, 3]


def launched(comm):
    place = {"RANK": comm.rank, "LOCAL_RANK": comm.rank, "WORLD_SIZE": 2, "LOCAL_SIZE": 2}
    settings = {key: str(value) for key, value in place.items()}
    return mock.patch.dict(os.environ, settings, DS_ACCELERATOR="cpu")


def engine_for(model, opt, stage):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(model=model, optimizer=opt, config=config)[0]


def train(engine, rank, steps):
    for step in steps:
        engine.backward(engine(batch(rank, step)).square().mean())
        engine.step()


def batch(rank, step):
    return torch.randn(2, 64, generator=torch.Generator().manual_seed(2 * step + rank))


def outputs(model):
    with torch.no_grad():
        return model(batch(0, 99))


def follows_torch_and_resumes(comm, stage, folder):
    def from_the_manual():
        import deepspeed

        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
        names = {"deepspeed": deepspeed, "sst": sst, "model": network(), "config": config}
        exec(block("DeepSpeed"), names)
        return names["engine"]

    with launched(comm):
        plain, engine = network(), from_the_manual()
        opt = torch.optim.AdamW(
            [{"params": p, "weight_decay": 0.01 * (p.ndim > 1)} for p in plain.parameters()], 3e-4
        )
        for step in range(4):
            (sum(plain(batch(rank, step)).square().mean() for rank in (0, 1)) / 2).backward()
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
            opt.step()
            opt.zero_grad()
        train(engine, comm.rank, range(2))
        engine.save_checkpoint(folder)
        train(engine, comm.rank, range(2, 4))
        assert (outputs(engine) - outputs(network())).abs().max() > 1e-3
        torch.testing.assert_close(outputs(engine), outputs(plain), rtol=0, atol=1e-5)

        resumed = from_the_manual()
        resumed.load_checkpoint(folder)
        train(resumed, comm.rank, range(2, 4))
        assert torch.equal(outputs(resumed), outputs(engine))


@pytest.mark.parametrize("stage", STAGES)
def test_plain_adamw_follows_torchs_and_resumes(stage, tmp_path):
    run_on_ranks("cpu", 2, follows_torch_and_resumes, stage, tmp_path)


def is_refused(comm, stage, folder):
    makers = {
        "max_grad_norm.*gradient_clipping": lambda m: sst.AdamW(m.parameters(), max_grad_norm=1),
        "spike_sigmas": lambda m: sst.AdamW(m.parameters(), spike_sigmas=6),
        "track_norms": lambda m: sst.AdamW(m.parameters(), track_norms=True),
        "dynamic loss_scale": lambda m: sst.AdamW(m.parameters(), loss_scale="dynamic"),
        "Muon": sst.Muon.for_model,
    }
    with launched(comm):
        for cause, make in makers.items():
            engine = engine_for(model := network(), make(model), stage)
            with pytest.raises(ValueError, match=f"DeepSpeed hands.*{cause}"):
                train(engine, comm.rank, range(1))
        opt = sst.AdamW.for_model(model := network())
        engine = engine_for(model, opt, stage)
        for steps in 0, 1:
            train(engine, comm.rank, range(steps))
            for call in opt.save, opt.load:
                with pytest.raises(ValueError, match="save_checkpoint"):
                    call(folder)


@pytest.mark.parametrize("stage", STAGES)
def test_what_needs_the_whole_model_is_refused(stage, tmp_path):
    run_on_ranks("cpu", 2, is_refused, stage, tmp_path)
    assert not list(tmp_path.iterdir())
