"""A run that looks healthy and learns nothing gets a warning."""

import warnings

import pytest
import torch
from torch import nn

import shardstep as ss
import shardstep.torch as sst
from support import plain_adamw


def warnings_by_step(opt, step, count):
    """Call `step(turn)` with turns from 1, and return {turn: the warning that it gave}."""
    found = {}
    for turn in range(1, count + 1):
        with warnings.catch_warnings(record=True, action="always") as caught:
            step(turn)
            assert opt.skipped_steps >= 0  # Waits for the step.
        if caught:
            (only,) = caught
            assert (only.category, only.filename) == (RuntimeWarning, __file__)
            found[turn] = str(only.message)
    return found


@pytest.mark.parametrize("nonfinite", ["skip", "error"])
def test_parameters_that_were_replaced_are_suspected(device, nonfinite):
    model = nn.Linear(2, 2)
    opt = sst.AdamW(model.named_parameters(), nonfinite=nonfinite)
    model.load_state_dict(nn.Linear(2, 2).state_dict(), assign=True)

    def step(_):
        model(torch.ones(2)).sum().backward()
        opt.step()

    found = warnings_by_step(opt, step, 120)
    assert list(found) == [10, 100]
    assert "10 steps in a row" in found[10]
    assert "assign=True" in found[100]


def test_an_applied_step_ends_a_run_of_empty_ones_and_a_requested_skip_does_not(device):
    opt = plain_adamw({"w": torch.ones(2)})

    def step(turn):
        opt.step({"w": torch.ones(2)} if turn == 10 else {}, skip=turn == 15)

    assert list(warnings_by_step(opt, step, 30)) == [21]


def test_a_parameter_that_never_has_a_gradient_is_named_once(device):
    weights = {name: torch.ones(2) for name in ["body", "head", "rare", "still"]}
    opt = plain_adamw({**weights, "empty": torch.ones(0)})

    def step(turn):
        gradients = {"body": torch.ones(2), "still": torch.zeros(2)}
        opt.step(gradients | ({"rare": torch.ones(2)} if turn == 7 else {}), skip=turn <= 5)
        opt.groups[0].rule.amsgrad = turn >= 50  # This takes a new plan, which must not forget.

    found = warnings_by_step(opt, step, 250)
    assert list(found) == [105]
    assert 'shardstep has not trained "head": ' in found[105]


def test_a_parameter_that_joins_later_has_its_own_hundred_steps(device):
    first, later, frozen = (nn.Parameter(torch.ones(2)) for _ in range(3))
    opt = sst.AdamW([("first", first), ("frozen", frozen.requires_grad_(False))])
    first.grad = torch.ones(2)

    def step(turn):
        opt.step()
        if turn == 30:
            opt.add_param_group({"params": [("later", later)]})

    found = warnings_by_step(opt, step, 140)
    assert list(found) == [130]
    assert 'trained "later": ' in found[130]


@pytest.mark.parametrize(
    ("lr", "limit", "value", "cause"),
    [(0, None, 1, "lr is 0"), (0.1, None, 0, "been zero")],
)
def test_steps_that_cannot_learn_are_told(device, lr, limit, value, cause):
    groups = [ss.Group({"w": torch.ones(2)}, ss.AdamW(lr=lr)), ss.Group({}, ss.AdamW())]
    opt = ss.Optimizer(groups, max_grad_norm=limit)
    found = warnings_by_step(opt, lambda _: opt.step({"w": value * torch.ones(2)}), 150)
    assert list(found) == [100]
    assert cause in found[100]


def test_one_idle_group_and_a_loss_that_has_reached_zero_are_fine(device):
    groups = [ss.Group({name: torch.ones(2)}, ss.AdamW(lr=lr)) for name, lr in [("a", 0), ("b", 1)]]
    opt = ss.Optimizer(groups)

    def step(turn):
        opt.step(dict.fromkeys("ab", torch.ones(2) * (turn == 1)))

    assert warnings_by_step(opt, step, 120) == {}


def only_rank_0_has_a_gradient(comm):
    opt = plain_adamw({name: torch.ones(8) for name in "abc"}, comm=comm, zero=True)
    gradients = {"a": torch.ones(8), "b": torch.zeros(8)} if comm.rank == 0 else {}
    return warnings_by_step(opt, lambda _: opt.step(gradients), 101)


def test_a_gradient_on_any_rank_counts(on_ranks):
    for found in on_ranks(2, only_rank_0_has_a_gradient):
        assert list(found) == [100]
        assert 'trained "c": ' in found[100]
