"""Set-up calls compare every field, and all ranks name the one that differs."""

import pytest
import torch

import shardstep as ss
from ranks import run_on_ranks
from support import plain_adamw

ADAMW = {"eps": 0.5, "weight_decay": 0.5, "betas": (0.9, 0.5), "amsgrad": True, "maximize": True}
MUON = {
    "lr": 0.5,
    "momentum": 0.5,
    "nesterov": False,
    "ns_coefficients": "polar_express",
    "adjust_lr_fn": "match_rms_adamw",
    "transposed": True,
    "matrices": "batch",
    "split": [1, 3],
}
GUARD = {"max_grad_norm": 2, "nonfinite": "error", "loss_scale": 2}


def options(comm):
    weights = {"w": torch.ones(4, 4)}
    for rule, changes in (ss.AdamW, ADAMW), (ss.Muon, MUON):
        for key, value in changes.items():
            own = {key: value} if comm.rank else {}
            with pytest.raises(ValueError, match=f"group 0's {key} is .* on rank 1"):
                ss.Optimizer([ss.Group(weights, rule(**own))], comm=comm)
    for key, value in GUARD.items():
        with pytest.raises(ValueError, match=f"{key} is .* on rank 1"):
            plain_adamw(weights, comm=comm, **({key: value} if comm.rank else {}))


def test_a_constructor_compares_every_option(on_ranks):
    on_ranks(2, options)


def names_and_dtypes(comm):
    tensor = torch.full((3,), comm.rank, dtype=torch.float16)
    with pytest.raises(ValueError, match=r'rank 1.*"[ab]"|"[ab]".*rank 1'):
        comm.broadcast({"ab"[comm.rank]: tensor})
    with pytest.raises(ValueError, match=r"bfloat16.* on rank 1 but float16"):
        comm.broadcast(tensor.view(torch.bfloat16) if comm.rank else tensor)
    assert tensor.tolist() == [comm.rank] * 3


def test_a_broadcast_compares_names_and_dtypes(on_ranks):
    on_ranks(2, names_and_dtypes)


def drifts(comm, path):
    def refused(field):
        with pytest.raises(ss.CheckpointError, match=f"{field} is .* on rank 1"):
            opt.save(path)
        opt.load(path)

    opt = plain_adamw({"w": torch.ones(2)}, comm=comm)
    opt.save(path)
    for key, value in GUARD.items():
        default = getattr(opt, key)
        setattr(opt, key, value if comm.rank else default)
        refused(key)
        setattr(opt, key, default)
    opt.accumulate({"w": torch.ones(2)}, count=1 + comm.rank)
    refused("window")
    torch.from_dlpack(opt.state("w")["step"]).fill_(comm.rank)
    refused('"w"')


def test_a_save_compares_the_guard_the_window_and_the_step_counts(on_ranks, tmp_path):
    on_ranks(2, drifts, tmp_path)


def one_changes_its_rule(comm):
    opt = ss.Optimizer([ss.Group({"w": torch.ones(2, 2)}, rule := ss.Muon())], comm=comm)
    rule.ns_steps += comm.rank
    with pytest.raises(ValueError, match="their rules is made on rank 1 but not made on rank 0"):
        opt.step({"w": torch.ones(2, 2)})


def test_a_rule_that_changes_on_one_rank_is_refused():
    run_on_ranks("cpu", 2, one_changes_its_rule)
