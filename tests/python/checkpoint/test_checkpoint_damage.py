"""A checkpoint that is damaged or does not fit is refused, with the optimizer untouched."""

import json
import os
import shutil
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstep as ss
from inside import Folder, blocks, describe, writer
from runs import MIXED, Run, data_files, everything, rewrite


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 64)
    monkeypatch.setattr(writer, "LANE_BYTES", 500)
    run = Run().play("sa")
    for name in "saved", "other":
        run.opt.save(tmp_path / name, {"a": [1.5, torch.arange(3)], 2: ({b"x"},)})
    return tmp_path / "saved"


def assert_refused(folder, message, specs=MIXED):
    run = Run(specs=specs, seed=1).play("xsaa")
    before = everything(run)
    with pytest.raises(ss.CheckpointError, match=message):
        run.opt.load(folder)
    assert everything(run) == before


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def replace_by_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
        (lambda path: os.truncate(path, 0), "is truncated"),
        (lambda path: os.truncate(path, path.stat().st_size + 1), "has been altered"),
        (lambda path: flip(path, -1), "has been altered: the block at byte"),
        (lambda path: flip(path, 150), "has been altered"),
        (lambda path: flip(path, 7), "has been altered"),
        (lambda path: shutil.copy(data_files(path.parent)[0], path), "is a copy of"),
        (lambda p: shutil.copy(data_files(p.parents[1] / "other")[-1], p), "is from another save"),
        (replace_by_pipe, "is not a regular file"),
    ],
)
@pytest.mark.slow_on_gpu
def test_a_damaged_file(device, saved, damage, cause):
    path = data_files(saved)[-1]
    damage(path)
    assert_refused(saved, f'{path.name}" {cause}')


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: os.truncate(path, 100), "truncated"),
        (lambda path: os.truncate(path, 1 << 40), "larger than the limit of 64 MiB"),
        (lambda path: path.write_text(path.read_text().replace('"0.1"', '"0.5"')), "checksum"),
        (lambda p: p.write_text(p.read_text().replace('"id"', '"id": 1, "id"')), "key twice"),
        (lambda p: p.write_text(p.read_text().replace('"version": 3', '"version": 4')), "newer"),
        (lambda path: path.write_text("[" * 10**6), "not valid JSON"),
        (lambda path: path.write_text("{}"), "not a shardstep manifest"),
        (replace_by_pipe, "not a regular file"),
    ],
)
def test_a_damaged_manifest(saved, damage, cause):
    damage(saved / "manifest.json")
    assert_refused(saved, f'manifest.json" .*{cause}')


def set_option(content, key, value):
    pairs = content["groups"][0]["options"]["dict"]
    pairs[:] = [pair for pair in pairs if pair[0] != key] + [[key, value]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c.update(window=None), "no window is open"),
        (lambda c: c["window"].update(micro_batches=0), "one or more micro-batches"),
        (lambda c: c["window"].update(count=-1), ">= 0.*window.count"),
        (
            lambda c: c["window"].update(loss_scale={"float": "2.0"}),
            "window, expected the guard's loss_scale",
        ),
        (lambda c: c["parameters"][-1]["arrays"].update(pending="float32"), "no pending sums"),
        (
            lambda c: c["parameters"][0]["arrays"].pop("exp_avg"),
            "expected a weight with step, exp_avg",
        ),
        (lambda c: c["files"].append(c["files"][0]), "the file .* twice"),
        (lambda c: c["parameters"].append(c["parameters"][0]), 'parameter "one".* twice'),
        (lambda c: c["files"][0].update(name="../" + c["files"][0]["name"]), "in this directory"),
        (lambda c: c["files"][0].update(name="/etc/hostname"), "in this directory"),
        (lambda c: c["parameters"][1].update(bounds=[0, 6]), "from 0 to 7"),
        (lambda c: c.update(parameters=[0] * 300_000), "length <= 262144.*parameters"),
        (lambda c: c.update(files=[0] * 70_000), "length <= 65536.*files"),
        (lambda c: set_option(c, "lr", {"float": "-1.0"}), "does not fit.*lr is -1"),
        (lambda c: set_option(c, "params", []), "options alone"),
    ],
)
@pytest.mark.slow_on_gpu
def test_a_manifest_that_contradicts_itself(device, saved, change, cause):
    rewrite(saved, change)
    assert_refused(saved, f'manifest.json" .*{cause}')


def test_a_tensor_larger_than_its_file_takes_no_memory(saved):
    rewrite(saved, lambda c: c["tensors"][0].update(shape=[1 << 50], bounds=[0, 1 << 50]))
    assert_refused(saved, "safetensors.* is not what the manifest says")


@pytest.mark.parametrize(
    ("instead", "cause"),
    [
        ([], 'a parameter "one", and the optimizer none'),
        ([("uno", (1,), torch.float32, "adamw")], 'no parameter named "uno"'),
        ([("one", (1, 1), torch.float32, "adamw")], r"shape \(1,\) there, but of shape \(1, 1\)"),
        ([("one", (1,), torch.float16, "adamw")], "float32 there, but of dtype float16"),
        ([("one", (1,), torch.float32, None)], "trained there, but frozen"),
        ([("one", (1,), torch.float32, "amsgrad")], '"one" and "thirteen" are in one group.*"lr"'),
    ],
)
@pytest.mark.slow_on_gpu
def test_another_optimizers_checkpoint(device, saved, instead, cause):
    assert_refused(saved, f'manifest.json" does not fit.*{cause}', instead + MIXED[1:])


def test_a_checkpoint_of_another_rule(device, tmp_path):
    weights = [torch.zeros(2, 2), torch.ones(2, 2)]
    ss.Optimizer([ss.Group({"w": weights[0]}, ss.Muon())]).save(tmp_path)
    with pytest.raises(ss.CheckpointError, match='"w" has the rule muon there, but adamw here'):
        ss.Optimizer([ss.Group({"w": weights[1]}, ss.AdamW())]).load(tmp_path)
    assert weights[1].eq(1).all()


def places_in(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places_in(node[key])


JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 64, 2**31, 2**52, 2**70, 0.5, "", "float32", "\x1b"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["float", "int", "dict", "set", "tensor", "numpy", "bytes"]),
            inner,
            max_size=1,
        )
    ),
    max_leaves=4,
)


def test_no_mutated_manifest_crashes_or_takes_much_memory(saved):
    original = (saved / "manifest.json").read_text()
    count = len(list(places_in(json.loads(original))))

    @settings(max_examples=400)
    @given(
        st.lists(
            st.tuples(st.randoms(use_true_random=True), st.integers(0, 2), JUNK),
            min_size=1,
            max_size=2,
        )
    )
    def attempt(mutations):
        def mutate(content):
            for pick, how, junk in mutations:
                places = list(places_in(content))
                (node, key), (other, its_key) = pick.choices(places, k=2)
                if how == 0:
                    del node[key]
                else:
                    node[key] = json.loads(json.dumps(junk if how == 1 else other[its_key]))

        (saved / "manifest.json").write_text(original)
        rewrite(saved, mutate)
        run = Run(seed=1)
        before = everything(run)
        tracemalloc.start()
        try:
            lines = list(describe.lines_of(Folder("inspect", saved).read()))
            assert all(line.isprintable() for line in lines)
            run.opt.load(saved)
        except ss.CheckpointError:
            assert everything(run) == before
        else:
            assert run.opt.step().reason in (None, "empty")
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 8 << 20

    assert count > 200
    attempt()
