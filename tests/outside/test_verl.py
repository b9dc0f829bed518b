"""The manual's recipes in verl's FSDP2 engine, on two CPU ranks, without Ray or a rollout."""

import functools
import re
import sys
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

import shardstep.torch as sst
from ranks import run_on_ranks, stop_ranks
from recipes import block, section, weights_of

STEPS, STOP = 6, 3
OPTIONS = {"lr": 0.01, "weight_decay": 0.05, "betas": (0.8, 0.9)}


@functools.cache
def move_to_the_cpu():
    from verl.plugin.platform import platform_cuda, set_platform

    class Cpu(platform_cuda.PlatformCUDA):
        device_name = "cpu"
        device_module = mock.Mock(**{"mem_get_info.return_value": (0, 0)})
        device_module.memory_allocated = device_module.memory_reserved = lambda: 0
        device_module.get_device_name.return_value = "CPU"

        def current_device(self):
            return "cpu"

    set_platform(Cpu())


def engine_for(folder, rule):
    move_to_the_cpu()
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

    sys.path.append(str(folder))
    override = dict(re.findall(r"`actor_rollout_ref\.actor\.optim\.(\w+)=(.*?)`", section("verl")))
    engine = FSDPEngineWithLMHead(
        HFModelConfig(
            path=str(folder / "model"),
            external_lib="muon_recipe" if rule == "muon" else None,
            override_config={"attn_implementation": "sdpa"},
            use_remove_padding=False,
        ),
        FSDPEngineConfig(strategy="fsdp2", optimizer_offload=True, use_torch_compile=False),
        FSDPOptimizerConfig(
            **OPTIONS,
            **(override if rule == "adamw" else {}),
            lr_scheduler_type="cosine",
            total_training_steps=STEPS,
        ),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def train(engine, rank, steps):
    from verl.utils.tensordict_utils import get_tensordict
    from verl.workers.utils.losses import sft_loss

    positions = torch.nested.as_nested_tensor([torch.arange(12)] * 2, layout=torch.jagged)
    settings = {"use_remove_padding": False, "use_dynamic_bsz": False, "temperature": 1.0}
    settings |= {"micro_batch_size_per_gpu": 1, "pad_token_id": 0}
    losses = []
    for step in steps:
        tensors = {"input_ids": positions + step % 2 + 2 * rank, "position_ids": positions}
        batch = get_tensordict(tensors | {"loss_mask": positions >= 1}, settings)
        with engine.train_mode():
            losses.append(sum(engine.train_batch(batch, functools.partial(sft_loss, None))["loss"]))
        engine.lr_scheduler_step()
    return losses


def whole_and_resumed(comm, folder, rule):
    whole, stopped, resumed = (engine_for(folder, rule) for _ in range(3))
    assert type(whole.optimizer) is {"adamw": sst.AdamW, "muon": sst.Muon}[rule]
    for group in whole.optimizer.param_groups:
        assert group["lr"] == OPTIONS["lr"]
        assert group["weight_decay"] in (0, OPTIONS["weight_decay"])
        assert tuple(group.get("betas", OPTIONS["betas"])) == OPTIONS["betas"]
    losses = train(whole, comm.rank, range(STEPS))
    assert losses[-1] < losses[0] - 0.5

    assert train(stopped, comm.rank, range(STOP)) == losses[:STOP]
    stopped.save_checkpoint(str(folder / "checkpoint"))
    resumed.load_checkpoint(str(folder / "checkpoint"))
    assert train(resumed, comm.rank, range(STOP, STEPS)) == losses[STOP:]
    assert weights_of(stopped.module) != weights_of(resumed.module) == weights_of(whole.module)


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_the_recipe_learns_and_resumes_to_the_same_bits(tmp_path, rule):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="end")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "muon_recipe.py").write_text(block("verl"))
    stop_ranks()  # The Muon recipe changes verl for good.
    run_on_ranks("cpu", 2, whole_and_resumed, tmp_path, rule)
