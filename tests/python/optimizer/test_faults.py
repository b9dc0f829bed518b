"""Host memory running out, and calls that Ctrl-C cuts short."""

import copy
import warnings
from unittest import mock

import pytest
import torch

import inside
import shardstep as ss
import shardstep.torch as sst
from inside import process_groups, snapshot
from support import run_python

SHORT_OF_MEMORY = """
import contextlib, resource, sys, numpy as np, shardstep as ss

@contextlib.contextmanager
def short_of_memory():
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (8 << 20), before[1]))
    try:
        yield
    except (MemoryError, ss.CheckpointError) as error:
        print(isinstance(error, ss.Error), error)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)

def make(weight, **options):
    return ss.Optimizer([ss.Group({"w": weight}, ss.AdamW(lr=0.1, weight_decay=0, **options))])

weight, gradient = np.ones((2, 1 << 25), np.float32)
opt = make(weight)
make(gradient.copy(), amsgrad=True).save(sys.argv[1])
with short_of_memory():
    exec(sys.argv[2])
opt.groups[0].rule.amsgrad = False
assert not opt.step({"w": gradient}).skipped and opt.skipped_steps == 0
assert np.allclose(weight, 0.9)
"""


@pytest.mark.parametrize(
    "call",
    [
        "make(weight)",
        "opt.groups[0].rule.amsgrad = True; opt.step({'w': gradient})",
        "opt.accumulate({'w': gradient})",
        "opt.load(sys.argv[1])",
    ],
    ids=["constructor", "step", "accumulate", "load"],
)
def test_running_out_of_host_memory_leaves_the_optimizer_usable(tmp_path, call):
    printed = run_python("-c", SHORT_OF_MEMORY, tmp_path, call).stdout
    assert printed.startswith("True")
    assert "allocate" in printed or "memory" in printed


def trained(comm, folder):
    weight = torch.nn.Parameter(torch.ones(8))
    opt, weight.grad = sst.AdamW([weight], zero=bool(comm), comm=comm), torch.ones(8)
    opt.save(folder)
    opt.step()
    return opt, weight


def assert_undefined_until_loaded(opt, weight, folder):
    for call in opt.step, opt.accumulate, opt.state_dict, lambda: opt.save(folder):
        with warnings.catch_warnings(), pytest.raises(ss.Error, match=r"cut short.* undefined"):  # noqa: PT012
            warnings.simplefilter("ignore")
            call()
    opt.load(folder)
    assert weight.tolist() == [1] * 8
    opt.step()
    assert opt.state[weight]["step"] == 1


def interrupted_step(_, folder):
    opt, weight = trained(sst.communicator(native=False), folder)

    def interrupt(collective, spared=0):
        effects = [*[mock.DEFAULT] * spared, KeyboardInterrupt]
        real = getattr(
            process_groups._Callbacks(torch.distributed.group.WORLD, weight.device), collective
        )
        with (
            mock.patch.object(
                process_groups._Callbacks, collective, wraps=real, side_effect=effects
            ),
            pytest.raises(KeyboardInterrupt),
        ):
            opt.step()

    interrupt("reduce_scatter")  # Nothing has been written by then.
    opt.step()
    assert opt.state[weight]["step"] == 2
    # The first gather checks that the ranks are in the same call.
    interrupt("all_gather", spared=1)
    assert_undefined_until_loaded(opt, weight, folder)


def test_half_a_step_is_neither_trained_on_nor_saved(on_ranks, tmp_path):
    on_ranks(2, interrupted_step, tmp_path)


def test_half_a_load_is_neither_trained_on_nor_saved(device, tmp_path):
    opt, weight = trained(None, tmp_path)
    with (
        mock.patch.object(snapshot.CheckpointSnapshot, "copy", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        opt.load(tmp_path)
    assert_undefined_until_loaded(opt, weight, tmp_path)


def test_half_a_state_dict_is_not_trained_on(device, tmp_path):
    opt, _ = trained(None, tmp_path)
    saved = copy.deepcopy(opt.state_dict())
    with (
        mock.patch.object(inside.core, "fill_state", side_effect=[None, KeyboardInterrupt]),
        pytest.raises(KeyboardInterrupt),
    ):
        opt.load_state_dict(saved)
    with pytest.raises(ss.Error, match="undefined"):
        opt.step()
    opt.load_state_dict(saved)
    opt.step()
    assert not opt.report.skipped
