"""Offloaded state on several ranks."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import shardstep.torch as sst
from inside import host_gradients
from twins import BF16, assert_same, everything, report_of


def wrapped(layout):
    torch.manual_seed(0)
    kind = torch.empty(0).device.type
    model = nn.Sequential(nn.Linear(30, 640), nn.Linear(640, 256), nn.Linear(256, 7)).to(BF16)
    with torch.device("cpu"):
        mesh = init_device_mesh(kind, (2,)) if layout in ("fsdp", "tensor") else None
    if layout == "fsdp":
        fully_shard(model, mesh=mesh)
    if layout == "tensor":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return DistributedDataParallel(model) if layout == "ddp" else model


def train(comm, model, opt, layout, seeds):
    reports = []
    for seed in seeds:
        for micro in range(1 + seed % 2):
            torch.manual_seed(100 * seed + 10 * micro + comm.rank * (layout != "tensor"))
            model(torch.randn(4, 30, dtype=BF16)).float().square().mean().backward()
            if seed % 2:
                opt.accumulate(4)
        opt.step(skip=seed == 2 and comm.rank == 1)
        reports.append(report_of(opt))
        opt.zero_grad()
    return reports


def twins(comm, layout, folder):
    for make in sst.AdamW, sst.Muon:
        results = []
        for offload in "state", None:
            options = {"zero": layout == "zero", "max_grad_norm": 0.1, "master_bits": 24}
            model = wrapped(layout)
            opt = make.for_model(model, offload=offload, **options)
            reports = train(comm, model, opt, layout, range(4))
            opt.save(folder / make.__name__)
            model = wrapped(layout)
            opt = make.for_model(model, offload=offload, **options)
            opt.load(folder / make.__name__)
            if layout == "zero":  # The state moves between the ranks.
                model[0].weight.requires_grad_(False)
            if layout == "fsdp":
                whole = StateDictOptions(full_state_dict=True)
                saved = get_optimizer_state_dict(model, opt, options=whole)
                set_optimizer_state_dict(model, opt, saved, options=whole)
            results.append([reports, train(comm, model, opt, layout, [4, 5]), everything(opt)])
            held = [each for entry in opt.state.values() for each in entry.values()]
            assert all(each.is_cpu for each in held) or not offload
        assert_same(*results)


@pytest.mark.parametrize("layout", ["zero", "fsdp", "ddp", "tensor"])
def test_ranks_get_the_bits_of_resident_state(on_ranks, tmp_path, layout):
    on_ranks(2, twins, layout, tmp_path)


@patch.object(host_gradients, "DEVICE_TYPES", {"cpu", "cuda"})
def refusals(comm):
    cure = "offload='all' is for a model that one GPU holds.*use offload='state'"
    for layout, options in ("zero", {"zero": True}), ("fsdp", {}), ("stage", {"comm": comm}):
        with pytest.raises(ValueError, match=cure):
            sst.AdamW(wrapped(layout).parameters(), offload="all", **options)
    model = wrapped("ddp")
    opt = sst.AdamW(model.parameters(), offload="all")
    with pytest.raises(ValueError, match=cure):
        model(torch.ones(1, 30, dtype=BF16)).sum().backward()
    with pytest.raises(ValueError, match=cure):
        opt.step()


def test_offloading_gradients_is_refused(on_ranks):
    on_ranks(2, refusals)


@patch.object(host_gradients, "DEVICE_TYPES", {"cpu", "cuda"})
def wrapped_alone(comm):
    results = []
    for offload in "all", None:
        model = wrapped("ddp")
        opt = sst.AdamW(model.parameters(), max_grad_norm=0.1, offload=offload)
        results.append([train(comm, model, opt, "ddp", [0, 2, 4]), everything(opt)])
    assert_same(*results)


def test_ddp_over_one_rank_works_with_offloaded_gradients(on_ranks):
    on_ranks(1, wrapped_alone)
