import importlib
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from ranks import LOOPBACK
from support import run_example

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "train.py")
TEXT = "Съешь же ещё этих мягких французских булок, да выпей чаю.\n" * 20


@pytest.fixture(scope="module")
def read_text():
    with mock.patch.object(sys, "path", [os.path.dirname(EXAMPLE), *sys.path]):
        return importlib.import_module("corpus").read_text


def test_training_goes_on_past_a_nan():
    printed = run_example(EXAMPLE, "--steps", "25", "--inject-nan", "3", "--normuon")
    assert "skipped: nonfinite in blocks.1.up.weight" in printed
    assert "skipped steps: 1" in printed
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < 0.7 * losses[0]
    assert re.search(r"shardstep [\d.]+ ms, torch [\d.]+ ms", printed)


@pytest.mark.slow
def test_a_poisoned_batch_is_skipped_and_does_no_harm():
    clean = run_example(EXAMPLE, "--steps", "150")
    poisoned = run_example(EXAMPLE, "--steps", "150", "--poison", "140", "--spike-sigmas", "6")
    assert re.search(r"step +140/150 .* skipped: a spike", poisoned)
    assert "skipped steps: 1" in poisoned
    last = [float(re.findall(r"loss (\S+)", each)[-1]) for each in (clean, poisoned)]
    assert abs(last[0] - last[1]) < 0.02


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1251"]
)
def test_text_is_read_in_any_encoding(read_text, tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "0 characters"),
        (bytes(range(256)) * 9, "not text"),
        (TEXT.encode()[:-3], "try --encoding"),
        (None, "cannot read"),
    ],
    ids=["empty", "binary", "cut short", "missing"],
)
def test_what_is_not_text_is_refused(read_text, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_text(tmp_path / "text")


@pytest.mark.parametrize(
    ("content", "given", "meant"),
    [
        ("We shipped it today 🎉 and the party is at eight 🚀. ".encode() * 9, None, "utf-8"),
        ("😀🎉🚀✨ ".encode() * 100, "utf-8", "utf-8"),
        (TEXT.encode()[:-3], "utf-8", "utf-8"),
        ("Die Straße führt an einem Garten vorbei. ".encode("latin-1") * 9, None, "latin-1"),
        ("Ten dům stojí na konci ulice, hned vedle nás. ".encode("cp1250") * 9, "cp1250", "cp1250"),
    ],
    ids=["emoji", "emoji alone", "cut short", "western", "named"],
)
def test_doubtful_encodings(read_text, tmp_path, content, given, meant):
    (tmp_path / "text").write_bytes(content)
    assert read_text(tmp_path / "text", given) == content.decode(meant, "replace")


def under_torchrun(script, device, ranks, *flags):
    # Each rank gets a host id of its own, so that NCCL lets them share a card.
    rank = [
        "--no-python",
        "sh",
        "-c",
        'NCCL_HOSTID=rank$RANK exec "$@"',
        "sh",
        sys.executable,
        script,
    ]
    launch = [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *rank,
    ]
    env = {**os.environ, **LOOPBACK, **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})}
    return run_example(*launch, *flags, env=env)


def launched(device, ranks, *flags):
    printed = under_torchrun(EXAMPLE, device, ranks, "--steps", "12", "--inject-nan", "9", *flags)
    assert f"on {device}" in printed
    return printed


def losses_of(device, ranks, *flags):
    printed = launched(device, ranks, *flags)
    assert "skipped: nonfinite in blocks.1.up.weight" in printed
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


@pytest.mark.slow
def test_the_loss_is_the_same_on_any_number_of_ranks_and_after_a_resume(device, tmp_path):
    runs = [(1,), (2,), (3, "--fsdp"), (3, "--checkpoint", tmp_path, "--stop-after", "10")]
    with ThreadPoolExecutor(len(runs) if os.cpu_count() > 8 else 1) as pool:
        alone, *others, stopped = pool.map(lambda run: losses_of(device, *run), runs)
    for losses in others:
        assert losses == pytest.approx(alone, abs=0.005)
    assert stopped[:2] == pytest.approx(alone[:2], abs=0.005)
    printed = launched(device, 2, "--fsdp", "--checkpoint", tmp_path)
    assert "resumed after step 10" in printed
    assert "skipped steps: 1" in printed
    assert float(re.search(r"loss (\S+)", printed)[1]) == pytest.approx(alone[-1], abs=0.005)


@pytest.mark.slow
def test_a_sharded_vocabulary_resumes_on_other_ranks(device, tmp_path):
    flags = "--vocab-parallel", "--checkpoint", tmp_path
    runs = [(1, "--vocab-parallel"), (3, *flags, "--stop-after", "10")]
    with ThreadPoolExecutor(len(runs) if os.cpu_count() > 8 else 1) as pool:
        alone, stopped = pool.map(lambda run: losses_of(device, *run), runs)
    assert alone[-1] < 0.8 * alone[0]
    assert stopped[:2] == pytest.approx(alone[:2], abs=0.005)
    printed = launched(device, 2, *flags)
    assert float(re.search(r"loss (\S+)", printed)[1]) == pytest.approx(alone[-1], abs=0.005)


@pytest.mark.slow
def test_the_mixture_of_experts_resumes_in_another_layout(device, tmp_path):
    def curve(ranks, *flags):
        script = EXAMPLE.replace("train.py", "moe.py")
        printed = under_torchrun(script, device, ranks, "--steps=20", "--log-every=5", *flags)
        return [float(each) for each in re.findall(r"(?:loss|norm) (\S+)", printed)]

    runs = [(1,), (4, "--tp=2", "--ep=2", "--checkpoint", tmp_path, "--stop-after=10")]
    with ThreadPoolExecutor(len(runs) if os.cpu_count() > 8 else 1) as pool:
        alone, stopped = pool.map(lambda run: curve(*run), runs)
    resumed = curve(2, "--ep=2", "--checkpoint", tmp_path)
    assert alone[-2] < 0.8 * alone[0]
    assert stopped + resumed == pytest.approx(alone, abs=0.005)
