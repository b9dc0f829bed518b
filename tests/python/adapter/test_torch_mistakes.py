"""Set-ups on several ranks that would train wrongly, or leave a rank waiting."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

import shardstep as ss
import shardstep.torch as sst
from networks import network, train, wrapped
from support import assert_close, bits, plain_adamw


def under_fsdp1(strategy, use_orig_params):
    return FullyShardedDataParallel(
        network(),
        sharding_strategy=strategy,
        device_id=torch.ones(1).device,
        use_orig_params=use_orig_params,
    )


def uses_fsdp1(comm, use_orig_params):
    model = under_fsdp1(ShardingStrategy.FULL_SHARD, use_orig_params)
    for make in [
        lambda: sst.AdamW(model.parameters(), max_grad_norm=1),
        lambda: sst.AdamW(model.parameters(), zero=True),
        lambda: sst.Muon(model.parameters()),
        lambda: sst.Muon.for_model(model),
    ]:
        with pytest.raises(ValueError, match="fully_shard"):
            make()
    with pytest.warns(RuntimeWarning, match="each rank decides alone") as caught:
        opt = sst.AdamW(model.named_parameters())
    assert len(caught) == 1
    assert not train(model, opt, torch.ones(2, 64)).skipped
    opt.max_grad_norm = 1
    with pytest.raises(ValueError, match="fully_shard"):
        train(model, opt, torch.ones(2, 64))

    whole = under_fsdp1(ShardingStrategy.NO_SHARD, use_orig_params)
    assert not train(whole, sst.AdamW(whole.parameters(), max_grad_norm=1), torch.ones(64)).skipped


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_refused_where_it_would_be_wrong(on_ranks, use_orig_params):
    on_ranks(2, uses_fsdp1, use_orig_params)


def follows_a_forward_pass(comm):
    model = wrapped(network(), "fsdp", comm.world_size)
    with torch.no_grad():
        model(torch.ones(2, 64))
    with pytest.raises(ValueError, match=r"FSDP2 has gathered.*reshard\(\)"):
        sst.AdamW(model.named_parameters())
    model.reshard()
    assert not train(model, sst.AdamW(model.named_parameters()), torch.ones(2, 64)).skipped


def test_an_optimizer_that_is_made_after_an_fsdp2_forward_pass_is_refused(on_ranks):
    on_ranks(2, follows_a_forward_pass)


def starts_too_early(comm):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    with mock.patch("torch.distributed.is_initialized", return_value=False):
        opt = sst.AdamW([weight], zero=True)
        opt.step()
    before = bits(weight)
    if comm.world_size == 1:
        return opt.step()
    with pytest.raises(ValueError, match="before init_process_group"):
        opt.step()
    assert bits(weight) == before


def test_zero_that_was_asked_for_before_there_were_ranks_is_refused(on_ranks):
    on_ranks(1, starts_too_early)
    on_ranks(2, starts_too_early)


@pytest.mark.parametrize("zero", [3, "false"])
def test_zero_is_not_a_stage_or_a_string(zero):
    with pytest.raises(TypeError, match=f"zero is {zero!r}, expected True or False"):
        sst.AdamW([nn.Parameter(torch.ones(1))], zero=zero)
    with pytest.raises(TypeError, match=f"zero is {zero!r}, expected True or False"):
        plain_adamw({"w": torch.ones(1)}, zero=zero)
    for flag in 0, 1, None:
        plain_adamw({"w": torch.ones(1)}, zero=flag)


def one_rank_errs(comm):
    def group():
        return {"params": [nn.Parameter(torch.ones(4))]}

    for fault, message in [
        ({"lr": -1}, "lr is -1"),
        ({"lr": "fast"}, "expected a number"),
        ({"max_grad_norm": 1}, "the whole optimizer's"),
        ({"params": [nn.Parameter(torch.ones(4)) * 2]}, "non-leaf"),
        ({"params": [nn.Parameter(torch.ones(4).double())]}, "float64"),
        ({"algorithm": "sgd"}, "algorithm is"),
    ]:
        opt = sst.AdamW([group()], lr=0.1, weight_decay=0, zero=True)
        for ranks in [1], [0, 1]:
            bad = group() | (fault if comm.rank in ranks else {})
            with pytest.raises((ValueError, TypeError), match=message):
                opt.add_param_group(dict(bad))
            with pytest.raises((ValueError, TypeError), match=message):
                sst.AdamW([bad], zero=True)
        opt.add_param_group(group())
        (weight,) = opt.param_groups[1]["params"]
        weight.grad = torch.ones(4)
        opt.step()
        assert_close(weight, 0.9)


def test_a_group_that_one_rank_refuses_is_refused_by_all(on_ranks):
    on_ranks(2, one_rank_errs)


def calls_differ(comm):
    weight = torch.ones(4)
    opt = plain_adamw({"w": weight}, comm=sst.communicator(native=False), zero=True)
    with pytest.raises(ss.Error, match="the call is accumulate on rank 1 but step on rank 0"):
        (opt.accumulate if comm.rank else opt.step)({"w": torch.ones(4)})
    opt.step({"w": torch.ones(4)})
    assert_close(weight, 0.9)


def test_accumulate_against_step_is_an_error_on_both(on_ranks):
    on_ranks(2, calls_differ)


def broadcasts_through_wrappers(comm):
    for wrap in torch.compile, lambda model: nn.ModuleDict({"module": model}):
        source = network()
        model = copy.deepcopy(source)
        if comm.rank:
            nn.init.zeros_(model[0].weight)
        sst.broadcast_module(model if comm.rank else wrap(model))
        assert list(map(bits, model.parameters())) == list(map(bits, source.parameters()))
    both = nn.Linear(2, 2)
    both.module = nn.Linear(2, 2)
    nn.utils.vector_to_parameters(torch.full((12,), 1.0 + comm.rank), both.parameters())
    sst.broadcast_module(both)
    assert_close(nn.utils.parameters_to_vector(both.parameters()), 1)


def test_a_wrapped_model_is_broadcast_to_a_plain_one(on_ranks):
    on_ranks(2, broadcasts_through_wrappers)
