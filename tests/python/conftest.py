import functools
import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

import shardstep as ss
from inside import cli
from ranks import run_on_ranks, stop_ranks

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

RANK_POOLS = {"adapter": "adapter", "manual": "adapter", "checkpoint": "saved", "vocab": "saved"}
RANK_POOLS |= dict.fromkeys(
    ["test_torch_meshes", "test_torch_weights", "test_torch_compact"], "meshes"
)
RANK_POOLS |= dict.fromkeys(["test_frameworks_fsdp", "test_torch_late"], "late")
HAS_GPU = torch.cuda.is_available() and bool(ss.build_info()["devices"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks what is slow on a GPU, and keeps the tests that reuse ranks on a few workers."""
    seen = set()
    for item in items:
        # Ranks take turns on one card, so only a test's first case on several ranks is quick there.
        if item.get_closest_marker("gpu"):
            again = "on_ranks" in item.fixturenames and (item.path, item.originalname) in seen
            seen.add((item.path, item.originalname))
            if again or item.get_closest_marker("slow_on_gpu"):
                item.add_marker(pytest.mark.slow)
        if "on_ranks" in item.fixturenames and item.path.name != "test_lost_ranks.py":
            pool = RANK_POOLS.get(item.path.stem) or RANK_POOLS.get(item.path.parent.name, "core")
            item.add_marker(pytest.mark.xdist_group(pool))


def pytest_collection_finish():
    gc.freeze()  # Each optimizer's first step searches the heap, and need not search the imports.


def pytest_runtest_teardown(item, nextitem):
    # A worker runs a pool's tests in a row. After them, its idle ranks would only hold memory.
    pools = [each and each.get_closest_marker("xdist_group") for each in (item, nextitem)]
    if "PYTEST_XDIST_WORKER" in os.environ and pools[0] != pools[1]:
        stop_ranks()
    if HAS_GPU and torch.cuda.memory_reserved() > 1 << 30:  # Other workers share the card.
        torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        if os.environ.get("SHARDSTEP_REQUIRE_GPU"):
            pytest.fail("SHARDSTEP_REQUIRE_GPU is set, and there is no GPU")
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


def pytest_report_header():
    return f"GPU: {torch.cuda.get_device_name() if HAS_GPU else 'none'}; torch {torch.__version__}"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each back end, with torch making its tensors there."""
    with torch.device(request.param):
        yield request.param


@pytest.fixture(
    params=["cpu", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("auto", "cublas"))]
)
def products(request, monkeypatch):
    """As `device`, and on a GPU also without our own matrix kernels."""
    if request.param != "cpu":
        monkeypatch.setenv("SHARDSTEP_PRODUCTS", request.param)
    with torch.device("cpu" if request.param == "cpu" else "cuda") as device:
        yield device.type


@pytest.fixture
def cuda():
    with torch.device("cuda"):
        yield


@pytest.fixture
def on_ranks(device):
    return functools.partial(run_on_ranks, device)


@pytest.fixture
def shardstep(monkeypatch, capsys):
    """Runs the command, and returns its standard output, or with `errors` its standard error."""

    def call(*arguments, errors=False):
        monkeypatch.setattr(sys, "argv", ["shardstep", *map(str, arguments)])
        cli.main()
        return capsys.readouterr()[errors]

    return call
