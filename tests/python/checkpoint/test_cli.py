"""The commands that work on checkpoints."""

import os
import pty
import subprocess
import sys
import termios

import pytest
import torch
from safetensors.torch import load_file

from inside import Folder, blocks
from runs import MIXED, Run, data_files, everything, joined, listing
from support import bits, master, run_python, state


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 64)
    monkeypatch.setattr(blocks, "RUN", 128)
    made = Run().play("sxsa")
    made.opt.save(tmp_path / "saved", {"epoch": 3, "random": torch.arange(5)})
    return made


def test_inspect_shows_what_is_there(shardstep, run, tmp_path):
    text = " ".join(shardstep("inspect", tmp_path / "saved").split())
    for part in [
        "format version 3, world size 1",
        "skipped_steps=1",
        "window: count=4, micro_batches=1",
        "group 2: muon(lr=0.3,",
        "extra: {'epoch': 3, 'random': <int64 (5,)>}",
        "seven bfloat16 (7,) group 0, step 2 exp_avg, exp_avg_sq, master_remainder, pending",
        "codes int8 (3, 3) frozen",
    ]:
        assert part in text


def test_names_are_printed_as_text(shardstep, tmp_path):
    name = "a\x1b[2J\x9b\n\u202e"
    Run(specs=[(name, (1,), torch.float32, "adamw")]).opt.save(tmp_path / name, {name: name})
    text = shardstep("inspect", tmp_path / name) + shardstep("verify", tmp_path / name)
    assert r"a\u001b[2J\u009b\n\u202e" in text
    assert text.replace("\n", "").isprintable()


def loads_flat(comm, path):
    resumed = Run(comm, "flat", seed=1)
    assert resumed.opt.load(path)["epoch"] == 3
    return resumed.holdings()


def test_reshard_keeps_every_bit(shardstep, run, on_ranks, tmp_path):
    shardstep("reshard", tmp_path / "saved", tmp_path / "new", "--world-size", 50)
    shardstep("reshard", tmp_path / "new", tmp_path / "new", "--world-size", 3)
    manifest = Folder("load", tmp_path / "new").read()
    assert (manifest.world_size, manifest.parameters[1].bounds) == (3, [0, 3, 6, 7])
    assert len(listing(tmp_path / "new")) == 4
    assert joined(on_ranks(3, loads_flat, tmp_path / "new")) == everything(run)


def test_reshard_keeps_a_dynamic_scale_and_the_tensors_in_extra(shardstep, tmp_path):
    run, resumed = Run(loss_scale="dynamic").play("ssa"), Run(seed=1, loss_scale="dynamic")
    run.opt.save(tmp_path, torch.arange(5))
    shardstep("reshard", tmp_path, tmp_path, "--world-size", 3)
    assert torch.from_dlpack(resumed.opt.load(tmp_path)).tolist() == [0, 1, 2, 3, 4]
    assert everything(resumed) == everything(run)


def test_export_writes_masters_and_frozen_weights(shardstep, run, tmp_path):
    shardstep("reshard", tmp_path / "saved", tmp_path / "saved", "--world-size", 4)
    shardstep("export", tmp_path / "saved", tmp_path / "model.safetensors")
    exported = load_file(tmp_path / "model.safetensors")
    assert len(exported) == len(MIXED)
    for name, shape, dtype, rule in MIXED:
        expected = master(run.weights[name], state(run.opt, name))
        assert (exported[name].shape, exported[name].dtype) == (
            shape,
            torch.float32 if rule else dtype,
        )
        assert bits(exported[name]) == bits(expected)
    assert not torch.equal(exported["seven"], run.weights["seven"].float())


def test_export_honours_a_weight_that_was_overwritten(shardstep, run, tmp_path):
    run.weights["thirteen"].fill_(9)
    run.opt.save(tmp_path / "saved")
    shardstep("export", tmp_path / "saved", tmp_path / "model")
    assert load_file(tmp_path / "model")["thirteen"].eq(9).all()


def test_export_of_weights_that_were_zeroed_is_zero(shardstep, run, tmp_path):
    run.weights["matrix"].zero_()
    run.opt.save(tmp_path / "saved")
    shardstep("export", tmp_path / "saved", tmp_path / "model")
    assert not load_file(tmp_path / "model")["matrix"].view(torch.int32).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent"], '"absent/manifest.json" is missing'),
        (["verify", "saved"], "has been altered"),
        (["reshard", "saved", "new", "--world-size", "2"], "has been altered"),
        (["reshard", "saved", "new", "--world-size", "0"], "world size is 0"),
        (["export", "saved", "new"], "has been altered"),
        (["export", "saved", "saved/manifest.json"], "is a checkpoint's file"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(
    shardstep, run, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (path,) = data_files("saved")
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(SystemExit, match=f"^shardstep {arguments[0]}: .*{message}.*$"):
        shardstep(*arguments)
    assert listing(".") == ["saved"]


@pytest.mark.parametrize("command", [[], ["inspect"], ["verify"], ["reshard"], ["export"]])
def test_help_has_an_example(shardstep, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        shardstep(*command, "--help")
    assert f"  shardstep {(command or ['export'])[0]} runs/latest" in capsys.readouterr().out


def test_no_command_needs_torch_or_a_gpu(run, tmp_path):
    code = f"""
import os, sys
sys.modules["torch"] = sys.modules["safetensors"] = None
from shardstep._cli import main
os.chdir({str(tmp_path)!r})
for line in "inspect saved", "reshard saved new --world-size 2", "verify new", "export new file":
    sys.argv[1:] = line.split()
    main()
"""
    done = run_python("-c", code, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert (done.stdout.splitlines()[-1], done.stderr) == ('wrote "file" with 7 weights', "")


def test_a_terminal_gets_a_progress_bar(run, tmp_path):
    code = "from shardstep import _cli; _cli._PATIENCE = 0; _cli.main()"
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run(
        [sys.executable, "-c", code, "verify", tmp_path / "saved"], stderr=terminal, check=True
    )
    os.close(terminal)
    assert os.read(screen, 1000).startswith(b"\rchecking:")
    os.close(screen)


def test_a_trainers_checkpoint_is_named_as_that(shardstep, tmp_path):
    (tmp_path / "trainer_state.json").write_text("{}")
    with pytest.raises(SystemExit, match=r"Hugging Face's Trainer.*from_pretrained"):
        shardstep("inspect", tmp_path)
