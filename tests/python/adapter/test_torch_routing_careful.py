"""`routing="careful"`, on real architectures and on plain modules."""

import re

import pytest
import torch
import transformers
from torch import nn

import shardstep as ss
import shardstep.torch as sst

LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = LAYERS | {"vocab_size": 50, "pad_token_id": 0}
WIDE = TEXT | {"intermediate_size": 24}
GROUPED = WIDE | {"num_key_value_heads": 2, "head_dim": 8}
IMAGE = LAYERS | {"intermediate_size": 24, "image_size": 8, "patch_size": 4}
EXPERTS = GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 1}
THIRDS = "split 16 16 16"
WHISPER = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim")}

# A weight of two or more axes takes the route of the first pattern that it matches. Any other goes
# to AdamW if it is an `nn.Embedding`'s or a bias, and else to plain Muon.
MODELS = {
    "GptOssForCausalLM": (EXPERTS, {"experts.*proj$": "batch transposed", "lm_head": "adamw"}),
    "Llama4ForCausalLM": (EXPERTS, {r"\.experts": "batch transposed", "lm_head": "adamw"}),
    "MixtralForCausalLM": (EXPERTS, {"experts": "batch", "lm_head": "adamw"}),
    "GraniteMoeForCausalLM": (EXPERTS, {"experts|put_linear": "batch", "lm_head": "adamw"}),
    "LlamaForCausalLM": (GROUPED, {"lm_head": "adamw"}),
    "Phi3ForCausalLM": (GROUPED, {"qkv_proj": "split 32 16 16", "lm_head": "adamw"}),
    "GPT2LMHeadModel": (
        TEXT | {"add_cross_attention": True},
        {
            "crossattention.c_attn.w": "transposed split 16 16",
            "c_attn.w": f"transposed {THIRDS}",
            "(q_attn|c_proj|c_fc).w": "transposed",
        },
    ),
    "GPTBigCodeForCausalLM": (TEXT, {"c_attn.w": "split 16 4 4"}),
    "MptForCausalLM": (TEXT, {"Wqkv": THIRDS}),
    "GPTNeoXForCausalLM": (WIDE, {"embed_out|lm_head": "adamw"}),
    "BloomForCausalLM": (TEXT, {}),
    "CodeGenForCausalLM": (TEXT | {"rotary_dim": 2}, {"lm_head": "adamw"}),
    "MambaForCausalLM": (TEXT | {"time_step_rank": 2}, {"conv1d|A_log": "adamw"}),
    "XLNetLMHeadModel": (
        {"vocab_size": 50, "d_model": 16, "n_layer": 2, "n_head": 4, "d_head": 4, "d_inner": 24},
        {"rel_attn|mask_emb": "adamw"},
    ),
    "T5ForConditionalGeneration": (TEXT | {"d_ff": 24, "d_kv": 4}, {}),
    "BertForPreTraining": (WIDE, {"pooler|cls": "adamw"}),
    "ModernBertForMaskedLM": (WIDE, {"Wqkv": THIRDS, "head": "adamw"}),
    "ViTForImageClassification": (IMAGE, {"embeddings|classifier": "adamw"}),
    "Dinov2WithRegistersModel": (IMAGE, {"embeddings": "adamw"}),
    "YolosModel": (IMAGE | {"image_size": [8, 8]}, {"embeddings|pooler": "adamw"}),
    "CLIPModel": (
        {"text_config": WIDE, "vision_config": IMAGE, "projection_dim": 16},
        {"patch_embedding|_projection": "adamw"},
    ),
    "SiglipModel": (
        {"text_config": WIDE, "vision_config": IMAGE},
        {"in_proj_weight": THIRDS, r"patch_embedding|\.head\.": "adamw"},
    ),
    "ResNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [1, 1]},
        {"embedder|classifier": "adamw", "convolution": "flatten"},
    ),
    "ConvNextForImageClassification": (
        {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
        {"embeddings|dwconv|classifier": "adamw", "downsampling": "flatten"},
    ),
    "WhisperForConditionalGeneration": (
        WHISPER | {"vocab_size": 50, "pad_token_id": 0, "d_model": 12},
        {"conv1": "adamw", "conv2": "flatten"},
    ),
}


def routes_of(opt):
    def route(group):
        if group["algorithm"] == "adamw":
            return "adamw"
        words = [group["matrices"], group["transposed"] and "transposed"]
        words += ["split", *map(str, group["split"])] if group["split"] else []
        return " ".join(filter(None, words)) or "muon"

    return {name: route(group) for group in opt.param_groups for name in group["param_names"]}


@pytest.mark.parametrize("name", MODELS)
def test_each_weight_has_its_route_and_is_stepped(name):
    sizes, routes = MODELS[name]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**sizes))
    opt = sst.Muon.for_model(model, routing="careful")
    found = routes_of(opt)
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}

    def expected(name, param):
        table = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
        if table or param.ndim < 2 or name.endswith("bias"):
            return "adamw"
        return next((to for pattern, to in routes.items() if re.search(pattern, name)), "muon")

    assert found == {name: expected(name, param) for name, param in model.named_parameters()}
    assert set(found.values()) >= set(routes.values())

    before = {name: param.clone() for name, param in trained.items()}
    for param in trained.values():
        param.grad = torch.randn_like(param)
    opt.step()
    assert not [name for name, old in before.items() if torch.equal(trained[name], old)]


def test_a_plain_stack_keeps_its_hidden_layers():
    layers = nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(8, 8), nn.Linear(8, 2)
    found = routes_of(sst.Muon.for_model(nn.Sequential(*layers), routing="careful"))
    assert [found[f"{at}.weight"] for at in range(4)] == ["adamw", "flatten", "muon", "adamw"]


def test_bare_matrices_are_tables_only_outside_the_blocks():
    model, block = nn.Module(), nn.Module()
    block.up, block.memory_tokens, model.slots = (nn.Parameter(torch.ones(4, 8)) for _ in range(3))
    block.mix = nn.Linear(8, 8, bias=False)
    model.blocks = nn.ModuleList([block])
    model.heads = nn.ModuleList(nn.Sequential(nn.Linear(8, 2, bias=False)) for _ in range(2))
    found = routes_of(sst.Muon.for_model(model, routing="careful"))
    assert [name for name in found if found[name] == "muon"] == [
        "blocks.0.up",
        "blocks.0.mix.weight",
    ]


def test_an_override_that_gives_muon_an_input_convolution_keeps_it_flattened():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Linear(8, 2))
    opt = sst.Muon.for_model(
        model, routing="careful", overrides={"0.weight": {"algorithm": "muon"}}
    )
    assert routes_of(opt)["0.weight"] == "flatten"


@pytest.mark.parametrize("routing", ["Careful", None, []])
def test_another_routing_is_refused(routing):
    with pytest.raises(ss.Error, match=r"routing is .*, expected 'basic' or 'careful'"):
        sst.Muon.for_model(nn.Linear(2, 2), routing=routing)
