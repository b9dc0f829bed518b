"""`shardstep export`: dtypes, numbered files, and the way from training to a model in use."""

import copy
import json
import os
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardstep.torch as sst
from frameworks import TOKENS, tiny_llama
from networks import mesh_of
from runs import MIXED, Run, listing
from support import bits, master, plain_adamw, state

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("dtype", ["stored", "bfloat16", "float16"])
def test_dtypes(shardstep, tmp_path, dtype):
    run = Run(specs=[*MIXED, ("frozen", (3,), torch.float32, None)]).play("ss")
    run.opt.save(tmp_path / "saved")
    shardstep("export", tmp_path / "saved", tmp_path / "model", "--dtype", dtype)
    found = load_file(tmp_path / "model")
    for name, weight in run.weights.items():
        wanted = getattr(torch, dtype, weight.dtype) if name != "codes" else torch.int8
        if wanted != weight.dtype:
            weight = master(weight, state(run.opt, name)).to(wanted)
        assert (found[name].dtype, found[name].shape) == (wanted, weight.shape)
        assert bits(found[name]) == bits(weight)


def test_numbered_files_replace_the_last_export_and_nothing_else(shardstep, tmp_path):
    weights = {
        name: torch.randn(size) for name, size in zip("abcd", [300, 100, 150, 10], strict=True)
    }
    plain_adamw(weights).save(tmp_path / "saved")
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    for size, expected in ("1KB", ["a", "bc", "d"]), ("1.5 GiB", ["abcd"]):
        shardstep("export", tmp_path / "saved", folder, "--max-shard-size", size)
        files = [
            f"model-{i + 1:05}-of-{len(expected):05}.safetensors" for i in range(len(expected))
        ]
        assert listing(folder) == ["config.json", *files, INDEX]
        places = {name: file for file, names in zip(files, expected, strict=True) for name in names}
        index = json.loads((folder / INDEX).read_text())
        assert index == {"metadata": {"total_size": 2240}, "weight_map": places}
        assert all(torch.equal(load_file(folder / places[n])[n], w) for n, w in weights.items())

    before = {name: (folder / name).read_bytes() for name in listing(folder)}
    with (
        mock.patch.object(os, "fsync", side_effect=[None, OSError(28, "No space left")]),
        pytest.raises(SystemExit, match=r'00002-of-00003.safetensors": No space left'),
    ):
        shardstep("export", tmp_path / "saved", folder, "--max-shard-size", "1000")
    assert {name: (folder / name).read_bytes() for name in listing(folder)} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new", "--dtype", "float16"], '"w" has values that are too large for float16'),
        (["new", "--dtype", "int8"], "invalid choice"),
        (["new", "--max-shard-size", "big"], '"big" is no size'),
        (["new", "--max-shard-size", "0GB"], "is no size"),
        (["model.safetensors", "--max-shard-size", "1GB"], "is a file"),
        ([".", "--max-shard-size", "1GB"], 'would read "model.safetensors" in place'),
    ],
)
def test_what_is_refused(shardstep, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    plain_adamw({"w": torch.full((1,), 1e5)}).save("saved")
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(SystemExit) as caught:
        shardstep("export", "saved", *arguments)
    assert message in f"{caught.value} {capsys.readouterr().err}"
    assert listing(".") == ["model.safetensors", "saved"]


def test_what_the_optimizer_was_not_given_is_told(shardstep, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model[0].requires_grad_(False)
    model.register_buffer("cache", torch.ones(1), persistent=False)
    export = "export", tmp_path / "saved", tmp_path / "model"
    sst.AdamW([("w", torch.ones(1))]).save(export[1])
    assert "the optimizer's weights alone" in shardstep(*export)

    sst.AdamW(each for each in model.named_parameters() if each[1].requires_grad).save(export[1])
    assert 'warning: the model also has "0.weight", which' in shardstep(*export, errors=True)
    assert 'but not saved: "0.weight"' in shardstep("inspect", export[1])

    sst.AdamW(model.parameters()).save(export[1])
    assert shardstep(*export, errors=True) == ""
    torch.testing.assert_close(load_file(export[2]), dict(model.state_dict()))


def trains_sharded(comm, name, path):
    device = torch.ones(1).device
    with torch.device("cpu"):
        auto = transformers.AutoModelForCausalLM
        model = (
            auto.from_pretrained(name, dtype=torch.bfloat16) if name else tiny_llama(torch.bfloat16)
        )
        if name is None:  # `to` has rounded its rotary frequencies, which are not saved.
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    model, ids = sst.fuse_head(model.to(device)), TOKENS.to(device)
    blocks = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    untrained = copy.deepcopy(model).eval()(ids[:2]).logits
    for module in *blocks, model:
        fully_shard(module, mesh=mesh_of(comm.world_size))
    opt = sst.Muon.for_model(model, lr=0.01)
    for step in range(2):
        model.train()(batch := ids[2 * step + comm.rank][None], labels=batch).loss.backward()
        opt.step()
        opt.zero_grad()
    saving = opt.save(path / "saved", wait=False)
    if comm.rank == 0:
        model.config.save_pretrained(path / "model")
    with torch.no_grad():
        logits = model.eval()(ids[:2]).logits
    assert not torch.equal(logits, untrained)
    saving.result()
    return bits(logits)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("cpu", None),
        pytest.param("cuda", None, marks=pytest.mark.gpu),
        pytest.param("cpu", "distilbert/distilgpt2", marks=pytest.mark.slow),
    ],
    indirect=["device"],
)
def test_from_sharded_training_to_from_pretrained(shardstep, on_ranks, device, tmp_path, name):
    expected = on_ranks(2, trains_sharded, name, tmp_path)[0]
    flags = "--dtype", "stored", "--max-shard-size", "50MB" if name else "10KB"
    assert not shardstep("export", tmp_path / "saved", tmp_path / "model", *flags, errors=True)
    assert len(listing(tmp_path / "model")) > 3
    with torch.device("cpu"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "model",
            output_loading_info=True,
            attn_implementation=None if name else "eager",
        )
    assert not any(report.values())
    assert bits(model.to(device)(TOKENS[:2].to(device)).logits) == expected
