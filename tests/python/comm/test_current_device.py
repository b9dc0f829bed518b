"""A program may never call `torch.cuda.set_device`, so its current GPU says nothing."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardstep as ss
import shardstep.torch as sst
from inside import process_groups
from ranks import run_on_ranks
from support import assert_close

GPU_3 = torch.device("cuda:3")


def asks_for_gpu_3(_):
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        assert process_groups.resolve(None, GPU_3, native=False).device == "cuda:3"
        with mock.patch.object(process_groups, "_over_torch", side_effect=LookupError) as made:
            for call in (
                lambda: process_groups.resolve(None, GPU_3),
                lambda: sst.VocabParallelEmbedding(4, 4, device="cuda:3"),
            ):
                with pytest.raises(LookupError):
                    call()
                assert made.call_args.args[1] == GPU_3


def test_handshakes_over_nccl_alone_use_the_weights_gpu():
    run_on_ranks("cpu", 2, asks_for_gpu_3)


def test_without_weights_the_groups_own_gpu_is_used():
    group = SimpleNamespace(bound_device_id=GPU_3)
    assert process_groups._gpu_for(group, torch.device("meta")) == GPU_3


def test_frozen_weights_do_not_choose_the_device():
    trained = torch.ones(1, device="meta", requires_grad=True)
    assert process_groups.device_of([torch.ones(1), trained]).type == "meta"


def trains_over_nccl_alone(comm, layout, folder):
    current_device = torch.cuda.current_device

    def for_torch_only():
        assert not sys._getframe(1).f_globals["__name__"].startswith("shardstep")
        return current_device()

    with mock.patch.object(torch.cuda, "current_device", for_torch_only):
        model = nn.Linear(4, 4, bias=False)
        nn.init.constant_(model.weight, 1 + comm.rank)
        sst.broadcast_module(model)
        inputs = torch.ones(1, 4)
        if layout == "fsdp":
            fully_shard(model)
        if layout == "vocab":
            model, inputs = sst.VocabParallelEmbedding.from_full(model.weight), torch.arange(4)
        opt = sst.AdamW(model.parameters(), lr=0.1, weight_decay=0, zero=layout == "zero")
        for first in True, False:
            model(inputs).sum().backward()
            opt.step()
            opt.zero_grad()
            if first:
                opt.save(folder)
        opt.load(folder)
        weight = model.weight
        assert_close(weight.full_tensor() if layout in ("fsdp", "vocab") else weight, 0.9)
        if layout == "zero":
            with pytest.raises(ss.Error, match=r"lr is 0\.2 on rank 1"):
                sst.AdamW(model.parameters(), lr=0.1 + 0.1 * comm.rank, zero=True)


@pytest.mark.gpu
@pytest.mark.xdist_group("nccl alone")
@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp", "vocab"])
def test_a_group_without_gloo_trains_and_resumes(tmp_path, layout):
    run_on_ranks("cuda", 2, trains_over_nccl_alone, layout, tmp_path, backend="nccl")
