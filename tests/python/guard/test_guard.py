import copy
import gc
import math
import pickle
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
import shardstep as ss
from support import DTYPES, all_bits, assert_close, bits, plain_adamw, state


def mixed(**guard):
    adamw = ss.Group({"b": torch.randn(9, dtype=torch.bfloat16)}, ss.AdamW(lr=0.1))
    return ss.Optimizer([ss.Group({"w": torch.randn(8, 9)}, ss.Muon(lr=0.1)), adamw], **guard)


def good():
    return {"w": torch.randn(8, 9), "b": torch.randn(9)}


@pytest.mark.parametrize(
    ("values", "dtype", "loss_scale", "norm", "first"),
    [
        ([60000, 60000], torch.float16, 1, 60000 * 2**0.5, [0.1 * 0.5**0.5] * 2),
        ([3e19, 4e19], torch.float32, 1, 5e19, [0.06, 0.08]),
        ([2.4e38, 3.2e38], torch.float32, 1, 4e38, [0.06, 0.08]),
        ([3072, 4096], torch.float32, 1024, 5, [0.06, 0.08]),
    ],
)
def test_gradients_are_unscaled_and_clipped(device, values, dtype, loss_scale, norm, first):
    opt = plain_adamw({"w": torch.ones(2)}, max_grad_norm=1, loss_scale=loss_scale)
    gradient = torch.tensor(values, dtype=dtype)
    report = opt.step({"w": gradient})
    assert (report.skipped, report.reason, report.nonfinite_names) == (False, None, [])
    assert report.grad_norm == pytest.approx(norm, rel=1e-6)
    assert report.clip == pytest.approx(1 / (norm + 1e-6), rel=1e-6, abs=0)
    assert_close(state(opt, "w")["exp_avg"], first)
    assert torch.equal(gradient, torch.tensor(values, dtype=dtype))


@pytest.mark.parametrize(("limit", "clip"), [(None, 1), (1, 1), (1e-6, 0.5), (0, 1)])
def test_the_clip_factor_adds_a_millionth_to_the_norm_and_never_exceeds_1(device, limit, clip):
    opt = plain_adamw({"w": torch.ones(1)}, max_grad_norm=limit)
    assert opt.step({"w": torch.tensor([1e-6])}).clip == pytest.approx(clip, rel=1e-6)
    assert_close(state(opt, "w")["exp_avg"], 1e-7 * clip, atol=0)


@pytest.mark.parametrize("window", [False, True])
def test_gradients_are_only_read_under_either_rule(device, window):
    opt, gradients = mixed(max_grad_norm=0.1, loss_scale=4), good()
    opt.groups[1].rule.maximize = True
    before = list(map(bits, gradients.values()))
    for _ in range(2 * window):
        opt.accumulate(gradients)
    assert opt.step(None if window else gradients).clip < 1
    assert list(map(bits, gradients.values())) == before


@given(
    sizes=st.lists(st.sampled_from([1, 3, 1024, 8191, 8193, 50_000]), min_size=1, max_size=4),
    exponent=st.integers(-140, 120),
    dtype=st.sampled_from(DTYPES[:2]),
)
def test_the_norm_is_right_over_the_whole_range(device, sizes, exponent, dtype):
    gradients = [(torch.randn(size).double() * 2.0**exponent).to(dtype) for size in sizes]
    stats = ss.gradient_stats({str(i): gradient for i, gradient in enumerate(gradients)})
    assert stats.norm == pytest.approx(reference.guard(gradients)[1], rel=1e-6, abs=0)
    assert stats.max_abs == max(float(gradient.double().abs().max()) for gradient in gradients)
    assert (stats.elements, stats.tensors, stats.nonfinite_names) == (sum(sizes), len(sizes), [])


def test_a_long_sum_of_equal_values_does_not_drift(device):
    gradient = torch.full((20_000_000,), 0.1)
    assert ss.gradient_stats({"g": gradient}).norm == pytest.approx(
        float(gradient[0]) * 20e6**0.5, rel=1e-6
    )


def test_statistics_unscale_and_name_offenders(device):
    assert ss.gradient_stats({"a": torch.tensor([6.0, -8]), "b": None}, loss_scale=2).norm == 5
    stats = ss.gradient_stats({"a": torch.ones(2), "b": torch.tensor([1, torch.nan])})
    assert (stats.norm, stats.max_abs, stats.nonfinite_names) == (math.inf, math.inf, ["b"])
    assert ss.gradient_stats({}).norm == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["w", "b"])
def test_one_bad_value_changes_no_bit_in_any_group(device, name, value, dtype):
    opt = mixed(max_grad_norm=1)
    opt.step(good())
    before = all_bits(opt)
    gradients = good()
    gradients[name] = gradients[name].to(dtype)
    gradients[name].view(-1)[-1] = value
    with pytest.warns(RuntimeWarning, match=f'"{name}"'):
        report, skipped = opt.step(gradients), opt.skipped_steps
    assert (report.reason, report.grad_norm, report.clip, skipped) == ("nonfinite", math.inf, 1, 1)
    assert (report.nonfinite_names, report.grad_norms[name]) == ([name], math.inf)
    assert all_bits(opt) == before


@pytest.mark.parametrize(
    ("values", "loss_scale", "reason"),
    [([3e19, 4e19], 1, "overflow"), ([3e38, 0], 0.5, "nonfinite")],
)
def test_finite_gradients_that_cannot_be_held_are_skipped(device, values, loss_scale, reason):
    opt = plain_adamw({"w": torch.ones(2)}, loss_scale=loss_scale)
    before = all_bits(opt)
    with pytest.warns(RuntimeWarning, match='"w"'):
        report, skipped = opt.step({"w": torch.tensor(values)}), opt.skipped_steps
    assert (report.reason, skipped, all_bits(opt)) == (reason, 1, before)


@pytest.mark.filterwarnings("ignore:shardstep skipped")
def test_a_nan_comes_before_an_overflow_and_every_offender_is_named(device):
    def step(*values):
        return opt.step({name: torch.tensor([x]) for name, x in zip("abcd", values, strict=True)})

    opt = plain_adamw({name: torch.ones(1) for name in "abcd"}, max_grad_norm=1e20)
    report = step(math.nan, 1e30, -math.inf, 2.0)
    assert (report.reason, report.nonfinite_names) == ("nonfinite", ["a", "c"])
    assert list(report.grad_norms.values()) == pytest.approx([math.inf, 1e30, math.inf, 2])
    report = step(1.0, 3e30, 1.0, 4e30)
    assert (report.reason, report.nonfinite_names, report.clip) == ("overflow", ["b", "d"], 1)
    assert (report.grad_norm, opt.skipped_steps) == (pytest.approx(5e30), 2)


def test_gradients_without_elements_make_an_empty_step(device):
    weights = {"w": torch.ones(0, 4), "b": torch.ones(0)}
    rules = {"w": ss.Muon(), "b": ss.AdamW()}
    opt = ss.Optimizer([ss.Group({name: weights[name]}, rule) for name, rule in rules.items()])
    assert opt.step({name: each.clone() for name, each in weights.items()}).reason == "empty"
    assert (state(opt, "b")["step"], opt.skipped_steps) == (0, 1)


def test_requested_and_empty_skips_are_quiet_and_come_first(device):
    opt = mixed(nonfinite="error")
    before = all_bits(opt)
    reports = [
        opt.step({"b": torch.full((9,), torch.nan)}, skip=True),
        opt.step({}, skip=True),
        opt.step({"w": None}),
    ]
    assert [(r.reason, r.grad_norm, r.clip) for r in reports] == [
        ("requested", None, 1),
        ("requested", None, 1),
        ("empty", None, 1),
    ]
    assert (opt.skipped_steps, all_bits(opt)) == (3, before)


@pytest.mark.parametrize("absent", ["w", "b"])
def test_a_weight_without_a_gradient_is_left_alone(device, absent):
    opt = mixed()
    opt.step(good())
    before = all_bits(opt)
    assert opt.step({**good(), absent: None}).grad_norms[absent] == 0
    assert [name for name, now in all_bits(opt).items() if now == before[name]] == [absent]


def test_a_skip_is_not_a_step(device):
    weight = torch.ones(1)
    opt = plain_adamw({"w": weight}, nonfinite="error")
    with pytest.raises(ss.NonFiniteError, match='"w"'):
        opt.step({"w": torch.tensor([math.inf])})
    opt.step({"w": torch.ones(1)})
    assert (state(opt, "w")["step"], opt.skipped_steps) == (1, 1)
    assert_close(weight, 0.9)


def test_the_first_tenth_and_hundredth_bad_step_in_a_row_warn(device):
    opt = mixed()
    bad = {**good(), "b": torch.full((9,), torch.nan)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        reports = [opt.step(bad) for _ in range(100)]
        assert len(caught) >= 2
        assert (opt.skipped_steps, len(caught)) == (100, 3)
        for gradients in (good(), bad, good(), bad):
            opt.step(gradients)
        assert (opt.skipped_steps, len(caught)) == (102, 5)
    assert all(report.nonfinite_names == ["b"] for report in reports)
    assert all('"b"' in str(w.message) and w.filename == __file__ for w in caught)


@pytest.mark.slow_on_gpu
def test_no_other_bad_step_warns(device):
    opt, warned = plain_adamw({"w": torch.ones(1)}), []
    for turn in range(1, 1002):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            opt.step({"w": torch.tensor([math.nan])})
            assert opt.skipped_steps == turn
        warned += [turn] * len(caught)
    assert warned == [1, 10, 100, 1000]


def test_a_last_bad_step_is_told_when_the_optimizer_goes(device):
    def train():
        plain_adamw({"w": torch.ones(1)}).step({"w": torch.tensor([math.nan])})
        gc.collect()

    with pytest.warns(RuntimeWarning, match='"w"'):
        train()


def test_reports_stay_right_after_later_steps(device):
    opt = plain_adamw({"w": torch.ones(1)})
    reports = [opt.step({"w": torch.full((1,), float(i))}) for i in range(50)]
    del opt
    assert [report.grad_norm for report in reports] == list(range(50))


def test_the_guard_may_change_between_steps(device):
    opt = plain_adamw({"w": torch.ones(1)})
    opt.loss_scale, opt.max_grad_norm = 4, 1
    report = opt.step({"w": torch.tensor([8.0])})
    assert (report.grad_norm, report.clip) == (2, pytest.approx(0.5))


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_reports_and_stats_can_be_pickled(device, protocol):
    opt, spoiled = mixed(max_grad_norm=1), {**good(), "b": torch.full((9,), math.nan)}
    with warnings.catch_warnings(action="ignore"):
        given = [opt.step(good()), opt.step(skip=True), opt.step(), opt.step(spoiled)]
        assert opt.skipped_steps == 3
    for each in [*given, ss.gradient_stats(good()), ss.gradient_stats(spoiled)]:
        for other in pickle.loads(pickle.dumps(each, protocol)), copy.deepcopy(each):
            assert (type(other), repr(other)) == (type(each), repr(each))
            assert getattr(other, "grad_norms", 0) == getattr(each, "grad_norms", 0)
