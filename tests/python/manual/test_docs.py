"""Every Python block of the README and the manual. tests/install runs the shell blocks."""

import contextlib
import copy
import inspect
import math
import os
import re
import signal
import warnings
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import shardstep as ss
import shardstep.torch as sst
from frameworks import TOKENS, fsdp_anywhere, launched, tiny_gpt2, tiny_llama
from meshes import Block, Model, stage_of
from networks import make, mesh_of, network, train, whole, wrapped
from ranks import run_on_ranks
from reference import POLAR_EXPRESS
from runs import FORMAT_1, Run
from stored import SAMPLES, Net, set_up
from support import assert_close

ROOT = Path(__file__).parents[3]
PAGES = {path.stem: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def run(page, index=0, **names):
    """Runs a block with the names that its page takes for granted, and returns all names."""
    exec(blocks_of(page)[index], names := {"ss": ss, "sst": sst, "torch": torch, **names})
    return names


def test_every_block_is_run():
    source = Path(__file__).read_text()
    calls = {
        (page, int(i or 0)) for page, i in re.findall(r'run\(\s*"([\w-]+)"(?:,\s+(\d))?', source)
    }
    # A test in tests/outside asks for its block by the heading above it.
    for path in ROOT.glob("tests/outside/test_*.py"):
        for title in re.findall(r'\bblock\("(.+?)"\)', path.read_text()):
            above, _ = PAGES["frameworks"].read_text().split(f"\n## {title}\n")
            calls.add(("frameworks", above.count("```python")))
    assert calls == {(page, i) for page in PAGES for i in range(len(blocks_of(page)))}
    for path in PAGES.values():
        assert set(re.findall(r"^ *```(.*)", path.read_text(), re.M)[::2]) <= {"python", "sh"}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles),
        ]


def parameters_of(function):
    """Its signature as text, without `self` and annotations."""
    found = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
    return str(inspect.Signature(bare))


def parameters_in(text):
    exec(f"from __future__ import annotations\ndef function{text}: ...", names := {})
    return parameters_of(names["function"])


def signature_of(value):
    """Empty for a property, and for a class that users do not construct."""
    if isinstance(value, property) or value is ss.Communicator:
        return ""
    if inspect.isclass(value):
        return parameters_of(value) if inspect.isfunction(value.__init__) else ""
    if inspect.isfunction(value) or inspect.ismethod(value):
        return parameters_of(value)
    # pybind11 starts the docstring with the signature.
    return parameters_in(value.__doc__.splitlines()[0].removeprefix(value.__name__))


def api_in_the_code():
    modules = {"ss": ss, "sst": sst}
    public = {f"{key}.{name}": getattr(m, name) for key, m in modules.items() for name in m.__all__}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    for name, owner in classes.items():
        for base in owner.__mro__:
            listed_apart = base is not owner and base in classes.values()
            if listed_apart or not base.__module__.startswith("shardstep"):
                continue
            for key in vars(base).keys() - {"extra_repr", "profile_hook_step"}:  # torch's hooks.
                member = None if key.startswith("_") else getattr(owner, key)
                if callable(member) or isinstance(member, property):
                    public[f"{name}.{key}"] = member
    return {name + signature_of(value) for name, value in public.items()}


def api_on_the_page():
    """Reads the tables' first column. A member belongs to the names before it, or in the header."""
    listed, owners = set(), []
    rows = re.findall(r"^\| (`.*?) \|.*\n(\|---)?", PAGES["api"].read_text(), re.M)
    for cell, is_header in rows:
        entries = re.findall(r"`([\w.]+)(.*?)`", cell)
        owners = [name for name, _ in entries if not name.startswith(".")] or owners
        for name, text in () if is_header else entries:
            names = [owner + name for owner in owners] if name.startswith(".") else [name]
            listed |= {each + (text and parameters_in(text)) for each in names}
    return listed


def test_the_api_page_has_every_public_name_with_its_signature():
    assert api_on_the_page() == api_in_the_code()


def stepped(opt):
    return opt.report.grad_norm > 0 and opt.skipped_steps == 0


def test_the_readme_trains_saves_and_resumes(device, tmp_path):
    with contextlib.chdir(tmp_path), warnings.catch_warnings(action="error"):
        first = run("README", 1)
        assert stepped(first["opt"])
        model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False)).bfloat16()
        opt = sst.AdamW.for_model(model, moments="bfloat16", master_bits=24)
        opt.load("runs/latest")
        for each, its in (model, opt), (first["model"], first["opt"]):
            each(first["ids"]).float().square().mean().backward()
            its.step()
    torch.testing.assert_close(model.state_dict(), first["model"].state_dict(), rtol=0, atol=0)


def test_the_first_examples():
    assert stepped(run("head", 3)["opt"])
    assert run("core")["report"].grad_norm == 6


@pytest.mark.parametrize("version", [1, 2])
def test_the_format_pages_reader(version):
    saved, path = Run(), FORMAT_1.with_name(f"checkpoint_{version}")
    saved.opt.load(path)
    read = run("formats")["read"]
    assert torch.equal(read(path, "matrix", "weight"), saved.weights["matrix"])


def test_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opt = sst.AdamW(nn.Linear(2, 2).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 3)
    assert run("checkpoints", opt=opt, scheduler=scheduler, step=7)["extra"]["step"] == 7
    assert run("checkpoints", 2, opt=opt, step=8)["saving"].done()
    assert run("checkpoints", 1, opt=opt, step=9, position=5, rank=0)["position"] == 5


def blocks_for_long_runs(comm, folder):
    model = wrapped(network(), "fsdp", 2)
    opt, calls = make(model, "muon"), []

    def train_one_step():
        calls.append(train(model, opt, torch.ones(2, 64)))
        if len(calls) == 10 and comm.rank == 1:
            signal.raise_signal(signal.SIGTERM)

    names = {"opt": opt, "model": model, "train_one_step": train_one_step, "steps": 8}
    names |= {"rank": comm.rank, "device": torch.ones(1).device}
    with contextlib.chdir(folder):
        assert run("checkpoints", 4, **names)["step"] == 8
        assert sorted(os.listdir("runs/all")) == [f"step-{step:08}" for step in (4, 6, 8)]
        assert run("checkpoints", 5, **names)["step"] == 2
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        assert opt.load("runs/latest") == {"step": 2}

        mean = run("checkpoints", 6, **names)["average"]["average.0.weight"]
        expected, weight = whole(mean).clone(), whole(model[0].weight)
        assert 0 < (expected - weight).abs().max() < 0.1
        mean.zero_()
        opt.load("runs/latest")
        assert torch.equal(whole(mean), expected)

        tuned = network()[:4].bfloat16()
        with pytest.warns(RuntimeWarning, match="only in the checkpoint"):
            run("checkpoints", 3, model=tuned)
        assert_close(tuned[0].weight, weight, rtol=2**-8)

        model = tiny_llama()
        model.model.norm.requires_grad_(False)
        fully_shard(model, mesh=mesh_of(2))
        run("checkpoints", 7, model=model, train_one_step=lambda: None, rank=comm.rank)


def test_the_recipes_for_long_runs(on_ranks, shardstep, tmp_path):
    on_ranks(2, blocks_for_long_runs, tmp_path)
    flags = "--dtype", "stored", "--max-shard-size", "5GB"
    assert not shardstep(
        "export", tmp_path / "runs/demo", tmp_path / "runs/model", *flags, errors=True
    )
    auto = transformers.AutoModelForCausalLM
    with torch.device("cpu"):
        assert not any(
            auto.from_pretrained(tmp_path / "runs/model", output_loading_info=True)[1].values()
        )


def test_checkpoints_with_a_nan_do_not_push_the_good_ones_out(tmp_path):
    opt = sst.AdamW([("w", weight := nn.Parameter(torch.ones(2)))])
    values = iter([1, 2, 3, 4] + [math.nan] * 8)
    names = {"opt": opt, "rank": 0, "steps": 12}
    with contextlib.chdir(tmp_path), pytest.raises(ss.CheckpointError, match="not finite"):
        run("checkpoints", 4, **names, train_one_step=lambda: weight.data.fill_(next(values)))
    opt.load(tmp_path / "runs/all/step-00000004")
    assert weight.tolist() == [4, 4]


def test_the_head_page():
    names = run("head")
    assert names["hidden"].grad.any()
    names["hidden"].grad = None
    run("head", 2, **names, old_log_probs=-11, advantages=torch.randn(4, 32))
    assert names["hidden"].grad.any()
    assert run("head", 1, model=tiny_gpt2(), ids=TOKENS)["output"].logits is None


def test_the_guard_page():
    model = nn.Linear(1, 1, bias=False)
    assert run("guard", model=model, loss=3 * model.weight.sum())["opt"].report.grad_norm == 3
    model.zero_grad()
    assert run("guard", 2, model=model, loss=3 * model.weight.sum())["opt"].report.grad_norm == 3
    run("guard", 1, model=model, batches=torch.ones(3, 1), writer=(writer := mock.Mock()))
    logged = [(call.args[0], call.args[2]) for call in writer.add_scalar.mock_calls]
    assert logged == [(f"{kind}_norms/weight", i) for i in (0, 1) for kind in ("update", "weight")]


def test_muon_and_its_recipes():
    assert run("optimizers", 3, model=tiny_llama())["opt"].param_groups[0]["algorithm"] == "muon"
    groups = run("optimizers", 4, model=tiny_llama())["opt"].param_groups
    assert all(("normuon_beta" in group) == (group["algorithm"] == "muon") for group in groups)
    weight = nn.Parameter(torch.zeros(4, 9))
    weight.grad = torch.eye(4, 9)
    run("optimizers", 5, matrices=[weight], polar_express_coeffs=POLAR_EXPRESS)["opt"].step()
    assert_close(weight, -0.02 * weight.grad, rtol=0.2)


def test_the_optimizers_and_their_groups():
    block = nn.ModuleDict({"qkv": nn.Linear(4, 3 * 768)})
    model = nn.ModuleDict({"block": block, "head": nn.Linear(4, 2)})
    opt = run("optimizers", model=model, matrices=[block.qkv.weight], rest=[block.qkv.bias])["opt"]
    assert [group["algorithm"] for group in opt.param_groups] == ["muon", "adamw"]
    assert run("optimizers", 1, model=model)["opt"].param_groups[0]["lr"] == 0.01
    llama = tiny_llama()
    groups = run("optimizers", 2, model=llama)["opt"].param_groups
    (by_head,) = (group for group in groups if group.get("split"))
    assert len(by_head["split"]) == llama.config.num_attention_heads


def test_the_memory_page():
    opt = run("memory", model=(model := nn.Linear(4, 4)))["opt"]
    model(torch.ones(4).bfloat16()).sum().backward()
    opt.step()
    run("memory", 2, opt=opt)
    opt.step()
    for param, entry in opt.state.items():
        assert sum(each.nbytes for each in entry.values()) == 5 * param.numel() + 8
        assert entry["step"] == 2
    assert "offload='all'" in repr(run("memory", 1, model=model)["opt"])


def test_warnings_can_be_made_errors():
    opt = sst.AdamW(nn.Linear(1, 1).parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run("troubleshooting")
        with pytest.raises(RuntimeWarning, match="10 steps in a row"):
            [opt.step() for _ in range(10)]


def test_a_window_weights_tokens_as_one_batch_does():
    model, ids, labels = tiny_llama(), TOKENS[:4], TOKENS[:4].clone()
    labels[0, 3:] = -100
    whole = torch.autograd.grad(model(ids, labels=labels).loss, [*model.parameters()])
    batches = [{"input_ids": ids[at], "labels": labels[at]} for at in (slice(1), slice(1, 4))]
    opt = sst.AdamW.for_model(sst.fuse_head(model.train()))
    run("guard", 3, model=model, opt=opt, micro_batches=batches)
    assert_close(nn.utils.get_total_norm(whole), opt.report.grad_norm)


def blocks_for_ranks(comm):
    assert not run("ranks", 4)["tensors"]["w"].any()
    torch.manual_seed(comm.rank)
    model = nn.Linear(3, 3)
    run("ranks", model=model)

    gradient = torch.ones(8)
    opt = run("core", 2, full=torch.ones(4, 4), comm=comm, gradient=gradient)["opt"]
    assert_close(torch.from_dlpack(opt.state("w")["momentum_buffer"]), 0.05)

    opt = run("core", 3, local=torch.ones(8, 3), comm=comm, gradient=torch.ones(8, 3))["opt"]
    assert_close(torch.from_dlpack(opt.state("w")["momentum_buffer"]), 0.05)

    table, ids = torch.full((2, 3), float(comm.rank)), torch.tensor([0, 3])
    names = {"weight_shard": table, "vocab_size": 4, "vocab_start": 2 * comm.rank, "comm": comm}
    out = run("core", 4, **names, ids=ids, grad_out=torch.ones(2, 3))["out"]
    assert torch.from_dlpack(out).tolist() == [[0] * 3, [1] * 3]

    line = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    opt, x = sst.AdamW(line.parameters()), torch.full((1 + 2 * comm.rank, 1), 1.0 + 4 * comm.rank)
    run("guard", 4, opt=opt, loss=line(x).sum(), world_size=2, tokens=torch.tensor(len(x)))
    opt.step()
    assert opt.report.grad_norm == 4
    return model.weight.tolist()


def test_the_blocks_for_several_ranks(on_ranks):
    first, second = on_ranks(2, blocks_for_ranks)
    assert first == second


def blocks_for_meshes(comm):
    names = {"dist": torch.distributed, "device": torch.ones(1).device.type, **vars(parallel)}
    names |= {"init_device_mesh": init_device_mesh, "fully_shard": fully_shard}
    opt = run("ranks", 1, model=(model := Block()), **names)["opt"]
    model(torch.ones(2, 16)).sum().backward()
    opt.step()
    assert stepped(opt)

    model = stage_of(Model(), comm.rank // 2)
    opt = run("ranks", 2, stage_model=model, **names)["opt"]
    opt.step(skip=True)
    assert opt.report.grad_norms.keys() == dict(Model().named_parameters()).keys()
    weights = run("ranks", 3, model=model, trains=comm.rank < 3, weights={})["weights"]
    assert len(weights) == 15 * (comm.rank == 3)

    opt = run("head", 4, model=(model := nn.Sequential()), **names)["opt"]
    model(torch.arange(1000)).sum().backward()
    opt.step()
    assert_close(opt.report.grad_norm, 64000**0.5)


@pytest.mark.slow_on_gpu
def test_the_blocks_for_meshes(on_ranks):
    on_ranks(4, blocks_for_meshes)


def trainer_block_for_fsdp(comm, device, folder):
    dataset = [{"input_ids": ids, "labels": ids} for ids in TOKENS]
    with (
        launched(comm),
        fsdp_anywhere(device),
        contextlib.chdir(folder),
        mock.patch.dict(os.environ, ACCELERATE_USE_CPU=str(device == "cpu")),
    ):
        names = {"transformers": transformers, "model": tiny_llama(), "dataset": dataset}
        trainer = run("trainer", 3, **names)["trainer"]
        assert trainer.is_fsdp_enabled
        assert stepped(trainer.optimizer.optimizer)


def test_trainer_with_fsdp(on_ranks, device, tmp_path):
    on_ranks(2, trainer_block_for_fsdp, device, tmp_path)


def nccl_block(_):
    comm = run("core", 1, rank=0, world_size=1)["comm"]
    assert comm.device == "cuda:0"
    comm.close()


@pytest.mark.gpu
@pytest.mark.slow_on_gpu
def test_nccl_without_torch():
    run_on_ranks("cuda", 2, nccl_block)


@pytest.mark.gpu
def test_a_graph(cuda):
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    names = run("optimizers", 6, model=model, x=x, batches=torch.randn(5, 3, 4))
    assert stepped(names["opt"])
    assert names["opt"].state[model.weight]["step"] == 6


@pytest.mark.parametrize(
    "framework", ["readme", "attach", "offload", "trainer", "accelerate", "lightning"]
)
def test_the_frameworks(tmp_path, monkeypatch, framework):
    monkeypatch.chdir(tmp_path)
    model, dataset = tiny_gpt2(), [{"input_ids": ids, "labels": ids} for ids in TOKENS]
    before, loader = copy.deepcopy(model), torch.utils.data.DataLoader(dataset, batch_size=4)
    names = {"model": model, "dataset": dataset, "loader": loader}
    with launched(None):
        if framework == "readme":
            args = transformers.TrainingArguments("runs", max_steps=10, learning_rate=1e-3)
            trainer = transformers.Trainer(model, args, train_dataset=dataset)
            run("README", trainer=trainer)
            trainer.train()
            opt = trainer.optimizer.optimizer
        elif framework == "attach":
            trainer = run("trainer", transformers=transformers, **names)["trainer"]
            opt = trainer.optimizer.optimizer
        elif framework == "offload":
            trainer = run("trainer", 1, transformers=transformers, **names)["trainer"]
            opt = trainer.optimizer.optimizer
        elif framework == "trainer":
            opt = run("trainer", 2, transformers=transformers, **names)["opt"]
        elif framework == "accelerate":
            opt = run("frameworks", accelerate=accelerate, **names)["opt"].optimizer
        else:
            opt = run("frameworks", 1, lightning=lightning, **names)["trainer"].optimizers[0]
    assert stepped(opt)
    assert model.cpu()(TOKENS, labels=TOKENS).loss < before(TOKENS, labels=TOKENS).loss


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["torch_by_position", "torch_flattened"])
def test_the_changelogs_way_to_resume_what_torch_would_refuse(way):
    opt, _ = set_up(model := Net())
    run("CHANGELOG", opt=opt)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    flat = way == "torch_flattened"
    packed = get_optimizer_state_dict(model, opt, options=options) if flat else opt.state_dict()
    dcp.load(loaded := {"optimizer": packed}, checkpoint_id=SAMPLES / "careful" / way)
    if flat:
        set_optimizer_state_dict(model, opt, loaded["optimizer"], options=options)
    else:
        opt.load_state_dict(loaded["optimizer"])
    found, saved = opt.state_dict(), torch.load(SAMPLES / "careful/dicts.pt")["optimizer"]
    torch.testing.assert_close(found["state"], saved["state"])
    assert found["param_groups"] == saved["param_groups"]
