"""Muon.for_model."""

import pytest
import torch
from torch import nn

import shardstep.torch as sst


class Conv1D(nn.Module):
    """Named and stored as Hugging Face's."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 12))


class Model(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.ones(1, 5, 4))
        self.tokens = nn.Embedding(9, 4)
        self.lm_head = nn.Linear(4, 9, bias=False)
        self.stem = nn.Conv2d(3, 4, 3)
        block = nn.Module()
        block.experts = nn.Parameter(torch.ones(2, 4, 8))
        block.norm = nn.LayerNorm((2, 4), bias=False)
        block.qkv = nn.Linear(4, 12, bias=False)
        block.old = Conv1D()
        block.frozen = nn.Linear(4, 4).requires_grad_(False)
        block.output = nn.Linear(4, 4, bias=False)
        self.blocks = nn.ModuleList([block])
        if tied:
            self.lm_head.weight = self.tokens.weight


def routing(opt):
    return [(group["algorithm"], group["param_names"]) for group in opt.param_groups]


def test_each_kind_of_parameter_has_its_group(device):
    model = Model()
    opt = sst.Muon.for_model(
        model, lr=0.02, adamw={"lr": 3e-4, "weight_decay": 0.2}, max_grad_norm=1, routing="basic"
    )
    assert routing(opt) == [
        ("muon", ["blocks.0.qkv.weight", "blocks.0.frozen.weight", "blocks.0.output.weight"]),
        ("muon", ["blocks.0.old.weight"]),
        ("muon", ["stem.weight"]),
        ("muon", ["blocks.0.experts"]),
        ("adamw", ["pos_embed", "tokens.weight", "lm_head.weight"]),
        ("adamw", ["stem.bias", "blocks.0.norm.weight", "blocks.0.frozen.bias"]),
    ]
    assert [(g["transposed"], g["matrices"]) for g in opt.param_groups[:4]] == [
        (False, None),
        (True, None),
        (False, "flatten"),
        (False, "batch"),
    ]
    assert [(g["lr"], g["weight_decay"]) for g in opt.param_groups[3:]] == [
        (0.02, 0.1),
        (3e-4, 0.2),
        (3e-4, 0),
    ]
    sum(param.sum() for param in model.parameters()).backward()
    opt.step()
    assert opt.report.clip < 1


def test_a_tied_head_is_listed_once():
    assert routing(sst.Muon.for_model(Model(tied=True), routing="basic"))[-2] == (
        "adamw",
        ["pos_embed", "tokens.weight"],
    )


@pytest.mark.parametrize("order", [("tokens", "hidden"), ("hidden", "tokens")])
def test_a_table_that_a_hidden_layer_shares_stays_with_adamw(order):
    layers = {"tokens": nn.Embedding(4, 12), "hidden": Conv1D()}
    layers["hidden"].weight = layers["tokens"].weight
    model = nn.ModuleDict({name: layers[name] for name in order})
    assert routing(sst.Muon.for_model(model)) == [("adamw", [f"{order[0]}.weight"])]


def test_a_declared_head_wins_over_the_last_layer():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    assert routing(sst.Muon.for_model(model)) == [("muon", ["0.weight"]), ("adamw", ["1.weight"])]
    model.get_output_embeddings = lambda: model[0]
    assert routing(sst.Muon.for_model(model)) == [("muon", ["1.weight"]), ("adamw", ["0.weight"])]


def test_a_stack_of_blocks_has_no_head():
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16), 2, enable_nested_tensor=False
    )
    groups = routing(sst.Muon.for_model(model))
    assert sum(len(names) for algorithm, names in groups if algorithm == "muon") == 8


def test_overrides_make_groups_of_their_own_and_see_through_wrappers():
    overrides = {"blocks.*.qkv.weight": {"split": [4] * 3}, "stem.weight": {"algorithm": "adamw"}}
    opt = sst.Muon.for_model(
        nn.ModuleDict({"module": Model()}), adamw={"lr": 0.5}, overrides=overrides
    )
    groups = {tuple(group["param_names"]): group for group in opt.param_groups}
    assert groups["module.blocks.0.qkv.weight",]["split"] == [4, 4, 4]
    assert groups["module.stem.weight",]["lr"] == 0.5
    assert (
        "muon(lr=0.001, weight_decay=0.1, split=[4, 4, 4]), 48 elements\n    blocks.0.qkv.weight"
        in repr(opt)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"*.kqv.weight": {"lr": 1}}}, "matches no parameter"),
        ({"overrides": {"*.qkv.weight": {"splits": [12]}}}, "'splits'"),
        ({"overrides": {"*.bias": {"algorithm": "muon"}}}, "stem.bias"),
        ({"adamw": {"momentum": 0.9}}, "'momentum'"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sst.Muon.for_model(Model(), **options)


def test_a_head_may_be_a_container_and_a_table_a_bare_parameter():
    model = nn.Module()
    model.membrane = nn.Parameter(torch.ones(4, 4))
    model.position_bias_table = nn.Parameter(torch.ones(9, 4))
    model.lora_embedding_A = nn.ParameterDict({"default": torch.ones(2, 9)})
    model.head = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 9, bias=False))
    model.aux = nn.Linear(4, 4, bias=False)
    assert routing(sst.Muon.for_model(model)) == [
        ("muon", ["membrane", "head.0.weight", "aux.weight"]),
        ("adamw", ["position_bias_table", "lora_embedding_A.default", "head.1.weight"]),
    ]
    model.get_output_embeddings = lambda: model.head
    assert routing(sst.Muon.for_model(model))[0] == ("muon", ["membrane", "aux.weight"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model_is_routed_like_its_source():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Conv1d(4, 4, 3), nn.Linear(4, 4), nn.Linear(4, 9))
    scripted = torch.jit._script.script(model)  # torch 2.16 has no public name for it.
    assert repr(sst.Muon.for_model(scripted)) == repr(sst.Muon.for_model(model))


def test_routing_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)))
    before = [buffer.clone() for buffer in model.buffers()]
    sst.Muon.for_model(model)
    assert all(map(torch.equal, model.buffers(), before))
