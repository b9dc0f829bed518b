"""The manual's recipe in torchtitan's trainer, with FSDP on two CPU ranks."""

import contextlib
import functools
import json
import os
from unittest import mock

import pytest
import tokenizers
import torch
import torch.distributed.pipelining

import shardstep.torch as sst
from ranks import run_on_ranks
from recipes import block, weights_of

STEPS, STOP = 6, 3


def attention(_, q, k, v, *, attention_metadata, scale, out_transform, enable_gqa=False):
    """Causal within each document. torchtitan's kernel for that needs a GPU."""
    document = torch.repeat_interleave(attention_metadata.cu_seq_q.diff())
    mask = (document[:, None] == document).tril()
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, scale=scale, enable_gqa=enable_gqa
    ).transpose(0, 1)


@functools.cache
def move_to_the_cpu():
    from torchtitan.tools import utils

    device = mock.Mock(**{"device_count.return_value": 1, "current_device.return_value": 0})
    device.get_device_name.return_value = "cpu"
    device.get_device_properties.return_value.total_memory = 1
    device.memory_stats.return_value = {}
    utils.device_type, utils.device_module = "cpu", device

    from torchtitan.models.common.attention.attention import VarlenInnerAttention

    VarlenInnerAttention._forward_varlen = attention


@functools.cache
def fill_in_for_torch_nightly():
    """torchtitan is written for torch's nightly builds. This run uses none of these features."""
    pipelining = torch.distributed.pipelining
    pipelining.PipelineStageInfo = pipelining.analyze_pipeline_activation_liveness = None
    torch.distributed.set_timeout = lambda timeout, group: None
    torch.optim.preserve_state_dtype_on_load = contextlib.nullcontext

    from torchtitan.distributed import fsdp

    policy = fsdp.MixedPrecisionPolicy
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **rest: policy(**rest)
    fsdp.DataParallelMeshDims = lambda shard, replicate: None


def config_for(rule, name):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    config = llama3_debugmodel(seq_len=16)
    config.dump_folder, config.debug.seed, config.training.steps = name, 0, STEPS
    config.precision.param_dtype = "float32"  # Few CPUs are quick in bfloat16.
    config.model.local_compile.regions = []  # Nor is compiling quick.
    # The loss in chunks and recomputed activations need a nightly torch.
    config.loss, config.activation_remat = config.loss.loss_fn, None
    config.checkpointer = CheckpointManager.Config(interval=STOP)
    exec(block("torchtitan"), {"sst": sst, "config": config})
    if rule == "adamw":
        del config.optim.optimizer.optimizers[0]
    return config


def train(_, folder, rule, name, stop=STEPS):
    """Goes on from the last checkpoint in `name`, if there is one."""
    os.environ.update(LOCAL_RANK="0", HF_HOME=str(folder / "cache"))
    move_to_the_cpu()
    fill_in_for_torch_nightly()
    config, resumes = config_for(rule, name), any(folder.glob(f"**/{name}/**/step-*"))
    with contextlib.chdir(folder), contextlib.closing(config.build()) as trainer:
        engine, metrics = trainer.engine, trainer.metrics_processor
        for module in engine.model_parts[0].modules():
            if isinstance(module, torch.distributed.fsdp.FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum.
        for opt in () if resumes else engine.optim.optimizers:
            opt.step(skip=True)
        trainer.should_continue_training = lambda: engine.num_completed_steps < stop
        with mock.patch.object(metrics, "log_async", wraps=metrics.log_async) as log:
            trainer.train()
    return {
        "losses": [float(call.args[1]) for call in log.mock_calls],
        "weights": weights_of(*engine.model_parts),
        "skips": {opt.skipped_steps for opt in engine.optim.optimizers},
        "optimizers": [(type(opt), len(opt.state)) for opt in engine.optim.optimizers],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The text and the tokenizer that the debug model reads, which the wheel lacks."""
    root = tmp_path_factory.mktemp("torchtitan")
    assets, words = root / "tests/assets", [f"w{i}" for i in range(20)]
    for name in "c4_test", "tokenizer":
        (assets / name).mkdir(parents=True)
    texts = [{"text": " ".join(words[i % 7 : 20 - i % 5])} for i in range(200)]
    (assets / "c4_test/data.json").write_text("\n".join(map(json.dumps, texts)))
    vocabulary = {word: i for i, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(assets / "tokenizer/tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (assets / "tokenizer/tokenizer_config.json").write_text(json.dumps(special))
    return root


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_the_recipe_learns_and_resumes_to_the_same_bits(folder, rule):
    def run(*arguments):
        return run_on_ranks("cpu", 2, train, folder, rule, *arguments)[0]

    whole = run(f"{rule}-whole")
    # Six layers of four matrices and two norms, the embedding, the last norm and the head.
    expected = {"adamw": [(sst.AdamW, 39)], "muon": [(sst.Muon, 24), (sst.AdamW, 15)]}
    assert whole["optimizers"] == expected[rule]
    assert whole["losses"][-1] < whole["losses"][0] - 0.5

    stopped, resumed = run(rule, STOP), run(rule)
    assert stopped["losses"] + resumed["losses"] == whole["losses"]
    assert stopped["weights"] != resumed["weights"] == whole["weights"]
    assert resumed["skips"] == {1}
