"""Muon.for_model on real architectures."""

import re

import peft
import pytest
import torch
import transformers

import shardstep.torch as sst
from frameworks import TOKENS, tiny_gpt2

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=3))


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return transformers.ResNetForImageClassification(config)


def lora(base, **options):
    return lambda: peft.get_peft_model(base(), peft.LoraConfig(r=2, **options))


def route_of(group):
    if group["algorithm"] == "adamw":
        return "adamw" if group["weight_decay"] else "no decay"
    return "transposed" if group["transposed"] else group["matrices"] or "muon"


# Each parameter takes the route of the first pattern that it matches.
@pytest.mark.parametrize(
    ("make", "routes"),
    [
        (tiny_gpt2, {"ln_|bias": "no decay", "wte|wpe": "adamw", "c_(attn|proj|fc)": "transposed"}),
        (llama, {"norm": "no decay", "embed_tokens|lm_head": "adamw", "_proj": "muon"}),
        (
            mixtral,
            {
                "norm": "no decay",
                "embed_tokens|lm_head": "adamw",
                "experts": "batch",
                r"self_attn|\.gate\.": "muon",
            },
        ),
        (
            resnet,
            {
                "normalization|bias": "no decay",
                "classifier": "adamw",
                "convolution": "flatten",
            },
        ),
        (
            lora(llama, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"]),
            {"lora_embedding|lm_head": "adamw", "lora_[AB]": "muon"},
        ),
        (lora(tiny_gpt2, fan_in_fan_out=True), {"lora_[AB]": "muon"}),
    ],
    ids=["gpt2", "llama", "mixtral", "resnet", "lora on llama", "lora on gpt2"],
)
def test_each_parameter_has_its_route_and_is_stepped(make, routes):
    model = make()
    opt = sst.Muon.for_model(model, routing="basic")
    found = {name: route_of(group) for group in opt.param_groups for name in group["param_names"]}
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    assert found == {
        name: next(route for pattern, route in routes.items() if re.search(pattern, name))
        for name in trained
    }
    assert set(found.values()) == set(routes.values())

    model(torch.randn(2, 3, 16, 16) if make is resnet else TOKENS).logits.square().sum().backward()
    before = {name: param.clone() for name, param in trained.items() if param.grad.any()}
    opt.step()
    assert not [name for name, old in before.items() if torch.equal(trained[name], old)]
