"""A tiny language model, and a rank's environment as a launcher would set it."""

import contextlib
import os
from unittest import mock

import torch
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState

import shardstep.torch as sst

# eps is large enough for the clip factor to show in the weights.
ADAMW = {"lr": 0.01, "eps": 1e-3}
LIMIT = 0.5
TOKENS = torch.randint(50, (48, 9), generator=torch.Generator().manual_seed(0), device="cpu")
SAMPLES = [{"input_ids": ids, "labels": ids} for ids in TOKENS]
STEPS = 6

# Under DDP on the CPU, transformers 5.17 loads an optimizer to "cpu:0", which torch refuses.
torch.serialization.register_package(
    11, lambda _: None, lambda storage, location: storage if location == "cpu:0" else None
)


def tiny_gpt2(dtype=torch.float32, seed=0, vocabulary=50):
    torch.manual_seed(seed)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": vocabulary}
    rest = dict.fromkeys(
        ["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0
    )
    config = transformers.GPT2Config(**sizes, **rest, attn_implementation="eager")
    return transformers.GPT2LMHeadModel(config).to(dtype)


def tiny_llama(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 47, "vocab_size": 50, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, tie_word_embeddings=True, attn_implementation="eager"
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


@contextlib.contextmanager
def fsdp_anywhere(device):
    """Accelerate chooses FSDP only on a GPU, though all else that it does works on the CPU too."""
    start = AcceleratorState.__init__

    def with_fsdp(self, *arguments, fsdp_plugin=None, **options):
        start(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    with mock.patch.object(AcceleratorState, "__init__", with_fsdp if device == "cpu" else start):
        yield


def optimizer_for(model, kind):
    """Only torch's leaves clipping to the framework."""
    if kind == "torch":
        return torch.optim.AdamW(model.parameters(), **ADAMW)
    if kind == "adamw":
        return sst.AdamW(model.named_parameters(), max_grad_norm=LIMIT, **ADAMW)
    return sst.Muon.for_model(model, lr=0.02, adamw=ADAMW, max_grad_norm=LIMIT)


def loader():
    return torch.utils.data.DataLoader(TOKENS, batch_size=2)


def trainer_arguments(folder, kind, device, **options):
    return transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        warmup_steps=2,
        max_grad_norm=LIMIT if kind == "torch" else 0,
        save_steps=3,
        use_cpu=device == "cpu",
        disable_tqdm=True,
        **options,
    )


def weights_of(model):
    return torch.cat([param.detach().flatten().cpu().float() for param in model.parameters()])


@contextlib.contextmanager
def launched(comm):
    """Each rank is a node of its own, so that all may use the first card."""
    env = {}
    if comm is not None:
        env.update(RANK=str(comm.rank), GROUP_RANK=str(comm.rank), WORLD_SIZE=str(comm.world_size))
        env.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", TORCHELASTIC_RUN_ID="test")
        env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    try:
        with mock.patch.dict(os.environ, env), torch.device("cpu"):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        if comm is not None:
            torch.distributed.barrier()
