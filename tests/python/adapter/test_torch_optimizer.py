"""The torch optimizers behave as torch's do."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import inside
import shardstep as ss
import shardstep.torch as sst
from support import assert_close, bits, relative_error


def parameter(*shape, **options):
    param = nn.Parameter(torch.ones(shape, **options))
    param.grad = torch.ones_like(param)
    return param


def plain(params, **options):
    return sst.AdamW(params, lr=0.1, weight_decay=0, **options)


def network():
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64))


@pytest.mark.parametrize(
    ("ours", "theirs"), [(sst.AdamW, torch.optim.AdamW), (sst.Muon, torch.optim.Muon)]
)
def test_arguments_and_defaults_are_torchs(ours, theirs):
    def described(cls):
        return [(p.name, p.default, p.kind) for p in inspect.signature(cls).parameters.values()]

    assert described(ours)[: len(described(theirs))] == described(theirs)
    assert issubclass(ours, torch.optim.Optimizer)


@pytest.mark.parametrize(
    ("rule", "theirs"), [(ss.AdamW, torch.optim.AdamW), (ss.Muon, torch.optim.Muon)]
)
def test_the_core_rules_have_torchs_defaults_too(rule, theirs):
    _, *options = inspect.signature(theirs).parameters.values()
    assert [getattr(rule(), each.name) for each in options] == [each.default for each in options]


SHARED = {"lr": 0.3, "weight_decay": 0.2, "eps": 1e3}
ADAMW = {"betas": (0.5, 0.1), "amsgrad": True, "maximize": True}
MUON = {"momentum": 0.5, "nesterov": False, "ns_coefficients": (2, -1.5, 0.5), "ns_steps": 3}
PIECES = {"adjust_lr_fn": "spectral_unclamped", "transposed": True, "matrices": "batch"}


@pytest.mark.parametrize(
    ("make", "rule", "options"),
    [
        (sst.AdamW, ss.AdamW, {**SHARED, **ADAMW}),
        (sst.Muon, ss.Muon, {**SHARED, **MUON, **PIECES, "split": [3, 9]}),
    ],
    ids=["adamw", "muon"],
)
def test_every_argument_reaches_the_step(device, make, rule, options):
    param, weight = parameter(2, 5, 12), torch.ones(2, 5, 12)
    opt, core = make([param], **options), ss.Optimizer([ss.Group({"w": weight}, rule(**options))])
    for size in 100, 10:
        param.grad = size * torch.randn_like(param)
        opt.step()
        core.step({"w": param.grad})
    assert bits(param) == bits(weight)


def test_adamw_with_groups_a_scheduler_and_clipping_follows_torch(device):
    models = [network()]
    models.append(copy.deepcopy(models[0]))
    groups = [
        [{"params": m[0].parameters()}, {"params": m[2].parameters(), "weight_decay": 0.5}]
        for m in models
    ]
    opts = [sst.AdamW(groups[0], max_grad_norm=0.1), torch.optim.AdamW(groups[1])]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, total_steps=12) for opt in opts]
    for x in torch.randn(10, 32, 64):
        for model in models:
            model.zero_grad()
            model(x).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(models[1].parameters(), 0.1)
        for each in opts + schedulers:
            each.step()
        assert opts[0].report.grad_norm == pytest.approx(norm.item(), rel=1e-4)
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert relative_error(ours, theirs.detach()) < 1e-5


def test_muon_follows_torch_to_the_precision_of_bfloat16(device):
    ours, theirs = (nn.Parameter(torch.zeros(192, 64)) for _ in range(2))
    opts = [sst.Muon([ours], lr=0.02), torch.optim.Muon([theirs], lr=0.02)]
    for gradient in torch.randn(5, 192, 64):
        ours.grad, theirs.grad = gradient, gradient.clone()
        for opt in opts:
            opt.step()
    assert relative_error(ours, theirs.detach()) < 0.02
    assert_close(opts[0].state[ours]["momentum_buffer"], opts[1].state[theirs]["momentum_buffer"])


def test_an_adamw_group_in_muon_has_adamws_defaults_and_ignores_momentum(device):
    matrix, vector = parameter(4, 4), parameter(4)
    opt = sst.Muon(
        [{"params": [matrix]}, {"params": [vector], "algorithm": "adamw"}], lr=0.5, eps=0.5
    )
    assert "ns_steps" not in opt.param_groups[1]
    opt.param_groups[1]["momentum"] = 5
    opt.step()
    assert_close(vector, 1 - 1e-3 * 1e-2 - 1e-3)


def test_a_closure_runs_with_autograd_and_its_loss_comes_back(device):
    weight = parameter(1)
    opt = plain([weight], loss_scale=128)

    def closure():
        opt.zero_grad()
        loss = 3 * weight.sum()
        opt.scale(loss).backward()
        return loss

    assert opt.report is None
    with torch.no_grad():
        assert opt.step(closure) == 3
    assert (weight.grad, opt.report.grad_norm) == (384, 3)
    opt.step(skip=True)
    assert (opt.report.reason, opt.skipped_steps) == ("requested", 1)


def test_a_tensor_learning_rate_is_followed(device):
    weight, lr = parameter(1), torch.tensor(0.5)
    opt = sst.AdamW([weight], lr=lr, weight_decay=0)
    lr.fill_(0.25)
    opt.step()
    assert_close(weight, 0.75)


def test_autograd_notices_the_step(device):
    weights = [parameter(2), parameter(2)]
    losses = [(weight * weight).sum() for weight in weights]
    plain(weights).step()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("call", ["step", "accumulate"])
def test_a_gradient_is_not_kept(device, call):
    weight = parameter(2)
    opt, alive = plain([weight]), weakref.ref(weight.grad)
    getattr(opt, call)()
    opt.zero_grad()
    assert alive() is None


def test_a_skip_warns_within_eight_steps_though_nothing_is_read(device):
    def train():
        for value in [torch.nan] + [1] * 8:
            weight.grad.fill_(value)
            opt.step()

    weight = parameter(1)
    opt = plain([("w", weight)])
    with pytest.warns(RuntimeWarning, match='"w"'):
        train()


def test_names_drop_wrappers_and_stay_distinct(device):
    names = ["module._orig_mod.a.weight", "b._checkpoint_wrapped_module.w", "x", "x"]
    opt = plain([(name, parameter(1)) for name in names])
    opt.add_param_group({"params": parameter(1)})
    opt.step()
    assert list(opt.report.grad_norms) == [
        "a.weight",
        "b.w",
        "x",
        "x (group0.param3)",
        "group1.param0",
    ]


def test_a_group_added_later_starts_fresh_and_a_bad_one_is_not_added(device):
    first, second = parameter(1), parameter(1)
    opt = plain([first])
    opt.step()
    opt.step(skip=True)
    with pytest.raises(TypeError, match="float64"):
        opt.add_param_group({"params": [parameter(1, dtype=torch.float64)]})
    opt.add_param_group({"params": [first, second], "lr": 0.5})
    opt.step()
    assert_close(torch.cat([first, second]), [0.8, 0.5])
    assert (len(opt.param_groups), opt.skipped_steps) == (2, 1)


def test_a_parameter_listed_twice_is_stepped_once(device):
    weight = parameter(2)
    weight.grad = torch.tensor([3.0, 4])
    opt = plain([{"params": [("a", weight), ("b", weight)]}, {"params": [("c", weight)]}])
    opt.step()
    assert opt.report.grad_norms == {"a": 5}
    assert_close(weight, 0.9)


def test_two_parameters_over_one_memory_are_refused(device):
    first, second = parameter(2), parameter(2)
    opt = plain([first, second])
    second.data = first.data
    with pytest.raises(ValueError, match="share memory"):
        opt.step()


def test_freezing_and_thawing(device):
    weight, late = parameter(1), nn.Parameter(torch.ones(1), requires_grad=False)
    codes = nn.Parameter(torch.ones(1, dtype=torch.int8), requires_grad=False)
    opt = plain([weight, late, codes])
    opt.step()
    assert list(opt.state) == [weight]
    weight.requires_grad_(False)
    late.requires_grad_().grad = torch.ones(1)
    with pytest.warns(RuntimeWarning, match="requires_grad is False"):
        opt.step()
    opt.step()
    weight.requires_grad_()
    opt.step()
    assert_close(torch.cat([weight, late]), [0.8, 0.7])
    assert opt.state[weight]["step"] == 2


def test_a_plain_tensor_with_a_gradient_is_stepped(device):
    weight = torch.ones(1)
    opt = plain([weight])
    weight.grad = torch.ones(1)
    opt.step()
    assert_close(weight, 0.9)


def test_a_weight_is_followed_to_new_memory_and_a_new_dtype(device):
    weight = parameter(3, 2)
    opt = plain([weight])
    opt.step()
    old = weight.data
    weight.data = old.t().contiguous().t()
    opt.step()
    assert_close(old, 0.9)
    assert_close(weight, 0.8)
    weight.data = weight.data.half()
    opt.step()
    assert_close(opt.state[weight]["master"], 0.7, atol=1e-3)
    assert opt.state[weight]["step"] == 3


@pytest.mark.gpu
def test_state_follows_a_model_to_the_gpu():
    model = nn.Linear(1, 1, bias=False)
    model.weight = parameter(1, 1)
    opt = plain(model.parameters())
    opt.step()
    model.cuda()
    opt.step()
    assert_close(model.weight, 0.8)
    assert_close(opt.state[model.weight]["exp_avg"], 0.19)
    assert opt.state[model.weight]["exp_avg"].is_cuda


def test_parameters_swapped_into_a_group_are_the_ones_stepped(device):
    old, new = parameter(1), parameter(2)
    opt = plain([old])
    opt.param_groups[0]["params"] = [new]
    opt.step()
    assert_close(torch.cat([old, new]), [1, 0.9, 0.9])
    assert len(opt.state_dict()["state"]) == 1


@pytest.mark.parametrize(
    "reset",
    [
        lambda opt, weight: opt.state.clear(),
        lambda opt, weight: setattr(opt.state[weight]["exp_avg"], "data", torch.zeros(1)),
        lambda opt, weight: opt.state[weight]["exp_avg"].set_(torch.zeros(1)),
        lambda opt, weight: opt.state[weight]["exp_avg"].zero_(),
        lambda opt, weight: opt.state[weight].update(exp_avg=torch.zeros(1, device="cpu"), step=0),
    ],
)
def test_changes_to_the_state_are_honoured(device, reset):
    weight = parameter(1)
    opt = plain([weight])
    opt.step()
    reset(opt, weight)
    opt.step()
    assert_close(opt.state[weight]["exp_avg"], 0.1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(device, duplicate):
    weight = parameter(3, dtype=torch.bfloat16)
    opt = plain([weight], max_grad_norm=0.5)
    opt.step()
    opt.step(skip=True)
    twin, other = duplicate((weight, opt))
    twin.grad = weight.grad
    opt.step()
    other.step()
    assert (bits(twin), other.skipped_steps, other.state[twin]["step"]) == (bits(weight), 1, 2)
    assert bits(other.state[twin]["exp_avg"]) == bits(opt.state[weight]["exp_avg"])


def test_an_unknown_algorithm_is_refused():
    with pytest.raises(ValueError, match="algorithm is 'sgd', expected 'muon' or 'adamw'"):
        sst.Muon([{"params": [parameter(2, 2)], "algorithm": "sgd"}])


def test_a_lazily_negated_gradient_keeps_its_sign(device):
    weight = parameter(3)
    opt = plain([weight])
    for _ in range(20):
        weight.grad = torch._neg_view(torch.ones(3))
        opt.step()
    assert_close(weight, 3)
    assert (opt.state[weight]["step"], opt.skipped_steps) == (20, 0)


def test_an_error_is_raised_once_and_counted_once(device):
    weight = parameter(1)
    opt = plain([("w", weight)], nonfinite="error")
    weight.grad.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match='"w"'):
        opt.step()
    opt.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr is -1"):
        opt.step()
    assert (opt.skipped_steps, opt.report.reason, weight.item()) == (1, "nonfinite", 1)


@pytest.mark.parametrize("call", ["step", "accumulate"])
def test_a_bad_last_gradient_is_named_before_anything_is_written(device, call):
    first, last = parameter(2), parameter(2)
    opt = plain([("first", first), ("last", last)])
    opt.step()
    last.grad = last.grad.to_sparse()
    with pytest.raises(TypeError, match=f'{call}: gradient of "last" is sparse'):
        getattr(opt, call)()
    assert_close(first, 0.9)
    assert (opt.state[first]["step"], opt.window, first.grad.tolist()) == (1, None, [1, 1])


@pytest.mark.parametrize(
    "register",
    [
        lambda opt, hook: opt.register_step_pre_hook(hook),
        lambda opt, hook: opt.register_step_post_hook(hook),
        lambda opt, hook: register_optimizer_step_pre_hook(hook),
        lambda opt, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_step_hooks_run_once(register):
    opt, calls = plain([parameter(1)]), []
    with register(opt, lambda *arguments: calls.append(arguments[0])):
        opt.step()
    opt.step()
    assert calls == [opt]


def test_a_profiler_sees_the_step():
    opt = plain([parameter(1)])
    with torch.autograd.profiler.profile() as profile:
        opt.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.function_events]


@pytest.mark.parametrize(
    "move", [lambda v: setattr(v, "data", v.data.to("cpu", copy=True)), lambda v: v.share_memory_()]
)
def test_state_that_is_moved_in_place_loses_no_step(device, move):
    weight = parameter(2)
    opt = plain([weight])
    for _ in range(3):
        opt.step()
        for value in opt.state[weight].values():
            move(value)
    saved = opt.state_dict()["state"][0]
    assert (saved["step"], type(saved["exp_avg"])) == (3, torch.Tensor)
    assert_close(saved["exp_avg"], 0.271)


def test_a_parameter_may_get_its_shape_before_its_first_step(device):
    lazy, resized = nn.LazyLinear(1, bias=False), parameter(1)
    opt = plain([lazy.weight, resized])
    resized.data = torch.ones(3)
    resized.grad = None
    (lazy(torch.ones(2)) + resized.sum()).backward()
    opt.step()
    assert_close(opt.state[lazy.weight]["exp_avg"], [[0.1, 0.1]])
    assert_close(resized, 0.9)
    resized.data = torch.ones(4)
    with pytest.raises(ValueError, match=r"exp_avg .* has shape \(3,\), expected \(4,\)"):
        opt.step()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_compiled_step_is_the_same_step():
    weight = parameter(1)
    step = torch.compile(plain([weight]).step, backend="eager")
    step()
    step()
    assert_close(weight, 0.8)


@pytest.mark.parametrize("key", ["maximize", "max_grad_norm"])
def test_an_option_that_would_do_nothing_is_refused(key):
    with pytest.raises(ValueError, match=key):
        sst.Muon([{"params": [parameter(2, 2)], key: True}])


def test_a_frozen_parameter_may_be_any_kind_of_tensor(device):
    weight = parameter(1)
    odd = torch.ones(2, device="meta"), torch.ones(2).to_sparse(), torch.ones(2, device="cpu")
    frozen = [nn.Parameter(each, requires_grad=False) for each in (*odd, weight.data)]
    opt = plain([*frozen, weight])
    opt.step()
    weight.data = weight.data.clone()
    opt.step()
    assert_close(weight, 0.8)


def test_others_entries_in_the_state_cause_no_rebuild(device, monkeypatch):
    weight = parameter(1)
    opt = plain([weight])
    monkeypatch.setattr(inside.sync_of(opt), "rebuild", pytest.fail)
    for _ in range(2):
        opt.state[weight]["average"] = weight.detach().clone()
        opt.step()
    assert_close(weight, 0.8)


def test_state_that_changes_places_is_honoured(device):
    first, second = parameter(1), parameter(1)
    opt = plain([first, second])
    second.grad.zero_()
    opt.step()
    opt.state[first], opt.state[second] = opt.state[second], opt.state[first]
    opt.step()
    assert_close(torch.cat([opt.state[each]["exp_avg"] for each in (first, second)]), [0.1, 0.09])
