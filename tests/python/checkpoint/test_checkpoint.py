"""What a checkpoint carries, in one process."""

import json
import math
import os
import shutil
from collections import Counter, OrderedDict, defaultdict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import shardstep as ss
from inside import blocks, writer
from runs import FORMAT_1, Run, data_files, everything, listing, noise
from support import all_bits, bits, plain_adamw, run_python


@pytest.mark.parametrize("before", ["", "sxs", "saa"], ids=["start", "between", "mid-window"])
def test_a_resumed_run_equals_the_uninterrupted_one(device, tmp_path, before):
    run = Run(max_grad_norm=0.5, loss_scale=4.0, nonfinite="error").play(before)
    saved = everything(run)
    run.opt.save(tmp_path)
    assert everything(run) == saved
    resumed = Run(seed=1, loss_scale=4.0).play("sa")
    assert resumed.opt.load(tmp_path) is None
    assert everything(resumed) == saved
    assert everything(resumed.play("ass", 5)) == everything(run.play("ass", 5))


def test_blocks_runs_and_lanes_may_cut_anywhere(device, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 64)
    monkeypatch.setattr(blocks, "RUN", 192)
    monkeypatch.setattr(writer, "LANE_BYTES", 500)
    specs = [("a", (33, 5, 3), torch.bfloat16, "adamw"), ("b", (9, 7), torch.complex128, None)]
    run, resumed = Run(specs=specs).play("sa"), Run(specs=specs, seed=1)
    run.opt.save(tmp_path)
    assert len(data_files(tmp_path)) == 8
    resumed.opt.load(tmp_path)
    assert everything(resumed) == everything(run)


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_it_loads_on_another_device(tmp_path, devices):
    with torch.device(devices[0]):
        run = Run().play("sa")
        run.opt.save(tmp_path, torch.arange(3))
    with torch.device(devices[1]):
        resumed = Run(seed=1)
        assert resumed.opt.load(tmp_path).device == "cpu"
        assert everything(resumed) == everything(run)
        assert not resumed.opt.step().skipped


@pytest.mark.gpu
def test_it_waits_for_the_callers_stream(cuda, tmp_path):
    weight, side = torch.zeros(1 << 20), torch.cuda.Stream()
    opt = plain_adamw({"w": weight})
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for call, value in (opt.save, 1), (opt.load, 2):
            torch.cuda._sleep(200_000_000)
            weight.fill_(value)
            call(tmp_path)
        assert weight.eq(1).all()


@pytest.mark.gpu
def test_a_negative_count_from_the_device_still_spoils_the_window(cuda, tmp_path):
    run, resumed = Run(), Run()
    run.opt.accumulate(run.gradients(0), count=torch.tensor(-1))
    run.opt.save(tmp_path)
    resumed.opt.load(tmp_path)
    assert resumed.play("a").opt.step().reason == "empty"


def test_options_that_change_the_state_are_restored(device, tmp_path):
    weights = [
        {"v": noise((4,), torch.float32, 0), "m": noise((4, 6), torch.float32, 1)} for _ in "ab"
    ]
    opts = [
        ss.Optimizer([ss.Group({"v": w["v"]}, ss.AdamW()), ss.Group({"m": w["m"]}, ss.Muon())])
        for w in weights
    ]
    gradients = {name: each.clone() for name, each in weights[0].items()}
    opts[0].step(gradients)
    adamw, muon = (group.rule for group in opts[0].groups)
    adamw.amsgrad, adamw.lr = True, torch.tensor(0.25)
    muon.split, muon.ns_coefficients = [1, 3], "polar_express"
    opts[0].save(tmp_path)
    held = opts[1].groups[0].rule
    opts[1].accumulate(gradients)
    opts[1].load(tmp_path)
    assert (held, opts[1].groups[1].rule, opts[1].window) == (adamw, muon, None)
    for opt in opts:
        opt.step(gradients)
    assert all_bits(opts[0]) == all_bits(opts[1])


def test_groups_that_share_a_rule_get_their_own_options(tmp_path):
    def make(*rules):
        return ss.Optimizer([ss.Group({str(i): torch.ones(1)}, r) for i, r in enumerate(rules)])

    make(ss.AdamW(lr=1), ss.AdamW(lr=2), ss.AdamW(lr=1)).save(tmp_path)
    opt = make(*[ss.AdamW()] * 3)
    opt.load(tmp_path)
    assert [group.rule.lr for group in opt.groups] == [1, 2, 1]


@pytest.mark.parametrize("rule", [ss.AdamW(), None])
def test_a_tensor_listed_twice_is_saved_once(device, tmp_path, rule):
    def make(a, b):
        return ss.Optimizer([ss.Group({"a": a, "b": b}, rule)])

    tied, other = torch.ones(3), torch.zeros(3)
    make(tied, tied).save(tmp_path)
    make(other, other).load(tmp_path)
    assert other.tolist() == [1, 1, 1]
    with pytest.raises(ss.CheckpointError, match='no parameter named "b"'):
        make(other, tied).load(tmp_path)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float64, torch.uint16]
)
def test_frozen_weights_of_any_dtype_keep_their_bits(device, tmp_path, dtype):
    saved = torch.randint(2, (4, 16), dtype=torch.uint8).view(dtype)
    memory = torch.zeros(4, 32, dtype=torch.uint8)
    gapped = memory.view(dtype)[:, ::2]
    ss.Optimizer([ss.Group({"w": saved})]).save(tmp_path)
    ss.Optimizer([ss.Group({"w": gapped})]).load(tmp_path)
    elements = memory.view(4, -1, 2, dtype.itemsize)
    assert bits(elements[:, :, 0]) == bits(saved.view(torch.uint8))
    assert not elements[:, :, 1].any()


def test_a_read_only_weight_is_compared(tmp_path):
    def make(value):
        return ss.Optimizer([ss.Group({"w": np.broadcast_to(np.float32(value), (3,))})])

    make(1).save(tmp_path, "same")
    assert make(1).load(tmp_path) == "same"
    with pytest.raises(ss.CheckpointError, match='"w" is read-only, and differs'):
        make(2).load(tmp_path)


def test_extra_comes_back_exactly(tmp_path):
    extra = {
        "floats": [math.inf, -math.inf, math.nan, -0.0, 1.0, 5e-324],
        "long": [
            [math.inf, math.nan, -0.0, 0.1] * 50,
            [0.5] * 99 + [1],
            [0.5] * 99 + [np.float64(2)],
        ],
        7: (True, None, 1, -(2**200), b"\0\xff", "é\n\x1b\ud800", [], (), {}),
        (1, "a"): Counter({30: 1, 10: 2}),
        "float": OrderedDict(z={"int": "3"}, a={1, 2}, m=frozenset("a")),
        "numpy": [np.float32(0.1), np.float64(0.1), np.uint64(2**64 - 1), np.True_],
        "arrays": [np.arange(6, dtype="u4").reshape(2, 3).T, np.array(1.5), np.zeros((0, 2))],
    }
    opt = plain_adamw({"w": torch.ones(1)})
    opt.save(tmp_path, extra)
    assert repr(opt.load(tmp_path)) == repr(extra)


def test_tensors_in_extra_come_back_as_ours(device, tmp_path):
    tensor = noise((3, 4), torch.bfloat16, 0)
    lazy = torch.tensor([1 + 2j]).conj()
    opt = plain_adamw({"w": torch.ones(1)})
    opt.save(tmp_path, [tensor, tensor, lazy, lazy.imag])
    first, second, *views = opt.load(tmp_path)
    assert (first is second, first.shape, first.device[:3]) == (True, (3, 4), device[:3])
    assert bits(torch.from_dlpack(first)) == bits(tensor)
    assert [torch.from_dlpack(each).item() for each in views] == [1 - 2j, -2]


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: print, r"extra\['a'\]\[0\] is a builtin"),
        (lambda: defaultdict(list), "defaultdict"),
        (lambda: namedtuple("tuple", "x")(1), "would not come back"),
        (lambda: np.ma.array([1.0]), "MaskedArray"),
        (lambda: np.array(["text"]), "DLPack"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: chr(0xD83D) + chr(0xDE00), "surrogates"),
        (cycle, "contains itself"),
        (lambda: bytes(30 << 20), "more than 32 MiB"),
    ],
)
def test_extra_that_would_not_come_back_is_refused(tmp_path, value, message):
    with pytest.raises(ss.Error, match=message):
        plain_adamw({"w": torch.ones(1)}).save(tmp_path, {"a": [value()]})
    assert listing(tmp_path) == []


def test_options_that_could_not_be_loaded_are_not_saved(tmp_path):
    run = Run()
    run.opt.save(tmp_path)
    run.opt.groups[0].rule.lr = math.nan
    with pytest.raises(ValueError, match="lr is nan"):
        run.opt.save(tmp_path)
    run.opt.load(tmp_path)
    assert everything(run) == everything(Run())


@pytest.mark.parametrize(
    ("encoding", "newline", "style"),
    [
        ("utf-8-sig", "\r\n", {"indent": "\t", "sort_keys": True, "ensure_ascii": False}),
        ("utf-16", "\r", {"indent": 4}),
    ],
)
def test_a_manifest_that_an_editor_saved_loads(tmp_path, encoding, newline, style):
    specs = [("zé\t重", (2,), torch.float32, "adamw")]
    run, resumed, extra = (
        Run(specs=specs).play("sa"),
        Run(specs=specs, seed=1),
        {"z": 1.0, "a": 2**60},
    )
    run.opt.save(tmp_path, extra)
    path = tmp_path / "manifest.json"
    # JavaScript's tools read every number as a double.
    content = json.loads(path.read_text(), parse_int=lambda text: int(float(text)))
    path.write_text(json.dumps(content, **style), encoding, newline=newline)
    assert repr(resumed.opt.load(tmp_path)) == repr(extra)
    assert everything(resumed) == everything(run)


def test_a_moved_and_read_only_directory_loads(tmp_path):
    run, resumed = Run().play("s"), Run(seed=1)
    run.opt.save(str(tmp_path / "new parent" / "café 重"))
    moved = Path(shutil.move(tmp_path / "new parent" / "café 重", tmp_path / "où ça"))
    for path in [*moved.iterdir(), moved]:
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in [*moved.iterdir(), moved]}
    resumed.opt.load(moved)
    assert everything(resumed) == everything(run)
    assert {path: path.stat().st_mtime_ns for path in [*moved.iterdir(), moved]} == before


def test_the_safetensors_library_reads_the_files(tmp_path):
    run = Run().play("sa")
    run.opt.save(tmp_path)
    with safe_open(*data_files(tmp_path), "pt") as file:
        found = {tuple(key.split(":")[::-1]): bits(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
    assert found == {
        key: data for key, data in everything(run)[0].items() if data and key[1] != "step"
    }


def test_a_save_works_as_the_interpreter_exits(tmp_path):
    code = f"""
import atexit, numpy, shardstep as ss
opt = ss.Optimizer([ss.Group({{"w": numpy.ones(3 << 20, "f")}}, ss.AdamW())])
atexit.register(opt.save, {os.fspath(tmp_path)!r}, "last")
"""
    assert run_python("-c", code).stderr == ""
    assert plain_adamw({"w": torch.ones(3 << 20)}).load(tmp_path) == "last"


def test_format_1_still_opens(device):
    run = Run(seed=1, loss_scale=4.0)
    extra = run.opt.load(FORMAT_1)
    arrays, (_, counters) = everything(run)
    assert arrays == extra["arrays"]
    assert counters == (ss.Window(18, 2), 1, (4.0, None), 0.5, "skip")
    assert (run.opt.groups[0].rule.lr, np.asarray(extra["tensor"]).tolist()) == (0.1, [0, 1, 2])
