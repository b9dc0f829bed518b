"""A rank that ends must not wait for ranks that go on."""

import os
import subprocess
import sys

import pytest

from ranks import LOOPBACK

pytestmark = pytest.mark.gpu

RANK = """
import pathlib, sys, time
import shardstep as ss

rank, file, ending = int(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3]
if rank == 0:
    file.with_suffix(".new").write_bytes(ss.nccl_unique_id())
    file.with_suffix(".new").rename(file)
while not file.exists():
    time.sleep(0.01)
timeout = 15 if ending == "returns in a step" else 600
comm = ss.NcclCommunicator(file.read_bytes(), rank, 2, "cuda:0", timeout)
weight = ss.zeros(8, device="cuda:0")
opt = ss.Optimizer([ss.Group({"w": weight}, ss.AdamW())], comm=comm, zero=True)
gradients = {"w": ss.zeros(8, device="cuda:0")}
assert not opt.step(gradients).skipped
if rank == 1:
    time.sleep(600)
print("ready", flush=True)
if ending.endswith("a step"):
    opt.step(gradients)
if ending.startswith("raises"):
    raise LookupError("the data ran out")
"""


@pytest.mark.parametrize("ending", ["raises", "raises in a step", "returns", "returns in a step"])
@pytest.mark.slow_on_gpu
def test_a_rank_ends_while_another_goes_on(tmp_path, ending):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, str(rank), tmp_path / "id", ending],
            env={**os.environ, **LOOPBACK, "NCCL_HOSTID": f"rank{rank}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        assert ranks[0].stdout.readline() == "ready\n"
        _, errors = ranks[0].communicate(timeout=30)
    finally:
        for rank in ranks:
            rank.kill()
    assert ranks[0].returncode == (ending != "returns"), errors
    if ending == "returns in a step":
        assert "the last steps failed" in errors
    else:
        assert errors.endswith("" if ending == "returns" else "LookupError: the data ran out\n")
