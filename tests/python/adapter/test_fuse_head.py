"""fuse_head against the unchanged model."""

import copy
import functools
import inspect
import io
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn import functional as F

import shardstep as ss
import shardstep.torch as sst
from frameworks import (
    ADAMW,
    TOKENS,
    fsdp_anywhere,
    launched,
    tiny_gpt2,
    tiny_llama,
    trainer_arguments,
)
from networks import mesh_of, whole
from support import assert_close, bits, relative_error

SIZES = {"hidden_size": 32, "intermediate_size": 40, "vocab_size": 50, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
SIZES |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ARCHITECTURES = {
    "llama": {},
    "qwen3_moe": {**EXPERTS, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 16},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 0.5},
    "gpt2": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0),
    "phi": {},  # Its head has a bias.
}
# Rows have different numbers of labels, so that it matters what their losses are divided by.
LABELS = TOKENS.masked_fill(TOKENS < 15, -100)
SAMPLES = [{"input_ids": ids, "labels": labels} for ids, labels in zip(TOKENS, LABELS, strict=True)]


def tiny(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | ARCHITECTURES[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def batch(rows=slice(4)):
    device = torch.ones(1).device
    return {"input_ids": TOKENS[rows].to(device), "labels": LABELS[rows].to(device)}


def results_of(model, **inputs):
    """The loss and all gradients in one vector, and the logits."""
    model.zero_grad()
    output = model(**inputs or batch())
    output.loss.backward()
    gradients = [whole(each.grad).flatten() for each in model.parameters() if each.requires_grad]
    return torch.cat([output.loss.detach()[None].float(), *gradients]), output.logits


def assert_same_training(fused, plain, tolerance=1e-5, **inputs):
    (found, logits), (expected, _) = results_of(fused, **inputs), results_of(plain, **inputs)
    assert logits is None
    assert_close(found[0], expected[0], rtol=tolerance)
    assert relative_error(found[1:], expected[1:].double()) < tolerance


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_loss_and_gradients_are_the_models_own(device, kind):
    fused, plain = sst.fuse_head(tiny(kind)), tiny(kind)
    assert_same_training(fused, plain)
    assert_same_training(fused, plain, **batch(), num_items_in_batch=torch.tensor(7))
    assert_same_training(fused, plain, **batch(), shift_labels=batch()["labels"].flip(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_follows_autocast_and_narrow_weights(device, dtype):
    with torch.autocast(device, torch.bfloat16, dtype == torch.float32):
        assert_same_training(sst.fuse_head(tiny_llama(dtype)), tiny_llama(dtype), 2**-6)


def test_all_else_is_unchanged(device, tmp_path):
    fused, plain, inputs = tiny("gemma2"), tiny("gemma2"), batch()
    random = torch.get_rng_state()
    assert sst.fuse_head(sst.fuse_head(fused)) is fused
    assert torch.equal(random, torch.get_rng_state())
    loss, logits, *_ = fused(**inputs, return_dict=False)
    assert (loss.requires_grad, logits) == (True, None)
    assert torch.equal(fused(inputs["input_ids"]).logits, plain(inputs["input_ids"]).logits)
    with torch.no_grad():
        assert torch.equal(fused(**inputs).logits, plain(**inputs).logits)
    assert torch.equal(fused.eval()(**inputs).logits, plain.eval()(**inputs).logits)
    generated = [each.generate(inputs["input_ids"], max_new_tokens=2) for each in (fused, plain)]
    assert torch.equal(*generated)
    for name, model in ("fused", fused), ("plain", plain):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes()


def test_copies_and_a_new_head_stay_fused():
    model = sst.fuse_head(tiny("llama"))
    results_of(model)
    torch.save(model, file := io.BytesIO())
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.lm_head, plain = nn.Linear(32, 50), tiny("llama")
    for twin in twins:
        assert_same_training(twin, plain)
    plain.lm_head = copy.deepcopy(model.lm_head)
    assert_same_training(model, plain)


def test_a_copy_after_accelerates_mixed_precision_has_its_own_weights():
    with launched(None):
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare(sst.fuse_head(tiny("llama")))
        twin, expected = copy.deepcopy(sst.fuse_head(model)), results_of(model)
        nn.init.zeros_(model.lm_head.weight)
        assert torch.equal(results_of(twin)[0], expected[0])
        assert expected[1] is None


def test_a_forward_that_was_replaced_keeps_its_signature():
    model, plain = tiny("llama"), tiny("llama")
    model.forward = functools.partial(type(model).forward, model)
    for each in model, tiny("llama"):
        assert inspect.signature(sst.fuse_head(each).forward) == inspect.signature(plain.forward)
        assert_same_training(each, plain)


def test_a_fused_model_is_freed_with_its_last_reference():
    model = weakref.ref(sst.fuse_head(tiny("llama")))
    assert model() is None


def test_the_trial_leaves_a_model_that_adapts_to_its_input_as_it_was():
    sizes = {"block_size": 2, "num_random_blocks": 1, "max_position_embeddings": 64}
    model = transformers.BigBirdForCausalLM(transformers.BigBirdConfig(**SIZES, **sizes))
    before = list(model.modules())
    assert list(sst.fuse_head(model).modules()) == before
    assert (model.bert.attention_type, model.training) == ("block_sparse", True)


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
@pytest.mark.parametrize("first", [True, False], ids=["before PEFT", "after"])
def test_lora(device, saved, first):
    def adapted(model):
        torch.manual_seed(1)
        options = {"init_lora_weights": False, "modules_to_save": saved, "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))

    model = tiny("llama")
    fused = adapted(sst.fuse_head(model)) if first else sst.fuse_head(adapted(model))
    assert_same_training(fused, adapted(tiny("llama")))


def test_a_compiled_model_is_fused_in_training_alone():
    torch.compiler.reset()
    plain = tiny("granite")
    compiled = torch.compile(sst.fuse_head(tiny("granite")), backend="eager")
    for _ in range(2):
        assert_same_training(compiled, plain)
        torch.testing.assert_close(*(m(batch()["input_ids"]).logits for m in (compiled, plain)))


class Custom(transformers.LlamaPreTrainedModel):
    """Its head has another name, and its loss is whatever it is given."""

    def __init__(self, loss_of):
        torch.manual_seed(0)
        super().__init__(transformers.LlamaConfig(**SIZES))
        self.tokens, self.out, self.loss_of = nn.Embedding(50, 8), nn.Linear(8, 50), loss_of

    def forward(self, input_ids, labels=None):
        logits = self.out(self.tokens(input_ids))
        loss = self.loss_of(logits, labels)
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda z, y: nn.CrossEntropyLoss(label_smoothing=0.1)(
            z[..., :-1, :].contiguous().view(-1, z.size(-1)), y[..., 1:].reshape(-1)
        ),
        lambda z, y: flat(3 * (z.to(torch.float32) * 0.4).tanh() / 2, y, reduction="none").sum(),
        lambda z, y: F.cross_entropy((z / 2 + torch.arange(50.0)[None] / 9)[y > 3], y[y > 3]),
        lambda z, y: flat(z[:, 1:, :49], y[:, 1:].clamp(max=48)) + flat(torch.div(z[:2], 2), y[:2]),
    ],
)
def test_any_model_that_scales_or_caps_a_linear_head_is_taken(loss_of):
    assert_same_training(sst.fuse_head(Custom(loss_of)), Custom(loss_of))


@pytest.mark.parametrize(
    ("loss_of", "message"),
    [
        (lambda z, y: flat(z, y) + z.logsumexp(-1).square().mean(), "`logsumexp` to its logits"),
        (lambda z, y: flat(z - 1, y), "an operator other than a scale"),
        (lambda z, y: flat(z.tanh() + torch.ones(50), y), "other than a bias"),
        (lambda z, y: flat(torch.clamp(z, max=1e4), y), "`clamp`"),
        (lambda z, y: flat(z * torch.ones(50), y), "no positive number"),
        (lambda z, y: flat(torch.ones(50) * z, y), "`mul`"),
        (lambda z, y: flat(z.tanh().tanh(), y), "a second cap"),
        (lambda z, y: flat(z, y, weight=torch.ones(50)), "class weights"),
        (lambda z, y: F.cross_entropy(z.transpose(1, 2), y), "`transpose`"),
        (lambda z, y: F.cross_entropy(z.view(-1, 25), y.flatten().repeat(2) % 25), "a new shape"),
        (lambda z, y: flat(z, y) * (1 + isinstance(z, torch.Tensor)), "on a few tokens is"),
    ],
)
def test_any_other_loss_is_refused_and_the_model_left_alone(loss_of, message):
    model = Custom(loss_of)
    with pytest.raises(ValueError, match=message) as caught:
        sst.fuse_head(model)
    assert isinstance(caught.value, ss.Error)
    assert results_of(model)[1] is not None


def test_what_changes_later_is_refused_by_the_training_call():
    adapted = peft.get_peft_model(
        sst.fuse_head(tiny("llama")), peft.LoraConfig(target_modules=["lm_head"])
    )
    with torch.device("meta"):
        late = sst.fuse_head(Custom(lambda z, y: flat(z.sin(), y)))
    watched = sst.fuse_head(tiny("llama"))
    watched.lm_head.register_full_backward_hook(lambda *_: None)
    for model in adapted, watched, late.to_empty(device="cpu"):
        with pytest.raises(ValueError, match=r"fuse_head: the (model applies|head has a backward)"):
            model(**batch())
        assert model.eval()(**batch()).logits is not None


def test_a_hook_on_the_head_gets_real_logits():
    def halve(module, inputs, output):
        return output / 2 if isinstance(output, torch.Tensor) else output

    fused, plain = sst.fuse_head(tiny("llama")), tiny("llama")
    hook, _ = (each.lm_head.register_forward_hook(halve) for each in (fused, plain))
    assert torch.equal(fused(**batch()).loss, plain(**batch()).loss)
    hook.remove()
    assert fused(**batch()).logits is None


class Merging(nn.Linear):
    """As loralib's layers."""

    def train(self, mode=True):
        self.weight.data += -1 if mode else 1
        return super().train(mode)


def with_layer(layer):
    model = tiny("llama")
    model.model.norm = nn.Sequential(model.model.norm, layer(model.config.hidden_size))
    return model


def rwkv():
    sizes = {"hidden_size": 8, "num_hidden_layers": 7, "vocab_size": 50, "rescale_every": 2}
    return transformers.RwkvForCausalLM(transformers.RwkvConfig(**sizes))


@pytest.mark.parametrize(
    "make",
    [
        rwkv,
        lambda: rwkv().eval(),
        lambda: with_layer(lambda width: Merging(width, width)),
        lambda: with_layer(lambda _: torch.ao.quantization.FakeQuantize()),
        lambda: with_layer(lambda _: torch.ao.quantization.FusedMovingAvgObsFakeQuantize()),
    ],
    ids=["rwkv", "rwkv in eval", "merges", "calibrates", "calibrates in a kernel"],
)
def test_the_trial_leaves_the_model_exactly_as_it_was(device, make):
    def seen():
        tensors = model.state_dict(keep_vars=True)
        modes = [(each.training, vars(each).get("layers_are_rescaled")) for each in model.modules()]
        return modes, {k: (id(v), v.data_ptr(), v.shape, bits(v)) for k, v in tensors.items()}

    model = make()
    before = seen()
    sst.fuse_head(model)
    assert seen() == before


def test_a_head_that_trl_has_fused_is_named_as_the_cause():
    with pytest.raises(ValueError, match="TRL has fused"):
        sst.fuse_head(tiny("llama"))(**batch(), fused_lm_head=True)


def with_a_tensor_parallel_head(comm):
    model = tiny("llama")
    parallelize_module(model.lm_head, mesh_of(2), ColwiseParallel(output_layouts=Replicate()))
    with pytest.raises(ValueError, match="the head is tensor-parallel"):
        sst.fuse_head(model)


def test_a_tensor_parallel_head_is_named_as_the_cause(on_ranks):
    on_ranks(2, with_a_tensor_parallel_head)


def test_what_is_no_language_model_is_refused():
    with pytest.raises(TypeError, match="got a Linear"):
        sst.fuse_head(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="takes no labels"):
        sst.fuse_head(tiny_gpt2().transformer)
    with pytest.raises(ValueError, match="no head over its vocabulary"):
        sst.fuse_head(transformers.LlamaForTokenClassification(tiny_llama().config))


def spread(model, how):
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    body, head, tied = model.model, model.lm_head, model.config.tie_word_embeddings
    units = {"root": [], "mixed": [[body.norm, head]], "head": [head]}[how]
    units = [[body.embed_tokens, body.norm, head]] if tied and units else units
    policy = MixedPrecisionPolicy(torch.bfloat16 if how == "mixed" else None)
    for module in *body.layers, *units, model:
        fully_shard(module, mesh=mesh_of(2), reshard_after_forward=True, mp_policy=policy)
    return model


def on_several_ranks(comm, how):
    for tied in False, True:
        plain, early, late = (tiny("granite", tie_word_embeddings=tied) for _ in range(3))
        plain = spread(plain, how)
        for fused in spread(sst.fuse_head(early), how), sst.fuse_head(spread(late, how)):
            for step in range(2):
                inputs = batch(slice(2 * step + comm.rank, 16, 4))
                assert_same_training(fused, plain, 2**-5 if how == "mixed" else 1e-5, **inputs)


@pytest.mark.parametrize("how", ["ddp", "root", "head", "mixed"])
def test_ddp_and_fsdp2_before_it_or_after(on_ranks, how):
    on_ranks(2, on_several_ranks, how)


def under_trainer(comm, kind, device, folder):
    results = []
    for fuses in True, False:
        with launched(comm), fsdp_anywhere(device):
            model, logits = tiny(kind), []
            model.register_forward_hook(lambda *given, to=logits: to.append(given[-1].logits))
            options = {"fsdp": True} if comm else {}
            trainer = transformers.Trainer(
                sst.fuse_head(model) if fuses else model,
                trainer_arguments(str(folder), "adamw", device, save_strategy="no", **options),
                train_dataset=SAMPLES,
                optimizer_cls_and_kwargs=(sst.AdamW, ADAMW),
            )
            loss = trainer.train().training_loss
            assert {each is None for each in logits} == {fuses}
            results.append([loss, *(whole(each).cpu() for each in model.parameters())])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gemma2", "cohere", "gpt2"])
@pytest.mark.slow_on_gpu
def test_trainer_with_accumulation_trains_alike(device, tmp_path, kind):
    under_trainer(None, kind, device, tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gemma2"], ids=["untied", "tied"])
def test_trainer_with_fsdp2_trains_alike(on_ranks, device, tmp_path, kind):
    on_ranks(2, under_trainer, kind, device, tmp_path)
