"""Narrow moments and masters: what they hold, how they round, and what they refuse."""

import itertools

import pytest
import torch

import shardstep as ss
from support import DTYPES, all_bits, assert_close, bits, master, moments, relative_error, state

NARROW = pytest.mark.parametrize("kind", ["bfloat16", "packed"])
FORMATS = list(itertools.product(["float32", "bfloat16", "packed"], [32, 24, 16]))


def adamw(weight, name="w", max_grad_norm=None, **options):
    rule = ss.AdamW(**{"lr": 0.1, "weight_decay": 0, **options})
    return ss.Optimizer([ss.Group({name: weight}, rule)], max_grad_norm)


def run(opt, gradient, steps=1, name="w"):
    for _ in range(steps):
        opt.step({name: gradient})
    return state(opt, name)


@pytest.mark.parametrize(
    ("rule", "dtype", "expected"),
    [
        (
            ss.AdamW(moments="bfloat16", master_bits=24),
            torch.bfloat16,
            {
                "step": "float64",
                "exp_avg": "bfloat16",
                "exp_avg_sq": "bfloat16",
                "master_remainder8": "int8",
            },
        ),
        (
            ss.AdamW(moments="packed", master_bits=16),
            torch.bfloat16,
            {"step": "float64", "packed_moments": "uint8"},
        ),
        (
            ss.AdamW(moments="packed", master_bits=16),
            torch.float16,
            {"step": "float64", "packed_moments": "uint8", "master": "float32"},
        ),
        (
            ss.Muon(moments="bfloat16"),
            torch.float32,
            {"step": "float64", "momentum_buffer": "bfloat16"},
        ),
        (
            ss.Muon(master_bits=16),
            torch.bfloat16,
            {"step": "float64", "momentum_buffer": "float32"},
        ),
        (ss.Muon(master_bits=16), torch.float32, {"momentum_buffer": "float32"}),
    ],
)
def test_the_state_of_each_format(device, rule, dtype, expected):
    held = ss.Optimizer([ss.Group({"w": torch.ones(3, 5, dtype=dtype)}, rule)]).state("w")
    assert {key: each.dtype for key, each in held.items()} == expected
    for key, each in held.items():
        assert each.shape == {"step": (), "packed_moments": (3, 5, 2)}.get(key, (3, 5))


@pytest.mark.parametrize(("kind", "master_bits"), FORMATS)
def test_each_step_is_adamws_from_the_stored_state_in_any_layout(device, kind, master_bits):
    for dtype, of_gradient in zip(DTYPES * 2, DTYPES + DTYPES[1:] + DTYPES[:1], strict=True):
        start, options = (
            torch.randn(68, 130).to(dtype),
            {"moments": kind, "master_bits": master_bits},
        )
        weight, strided = start.clone(), start.T.contiguous().T
        opt, twin = (
            adamw(each, weight_decay=0.1, maximize=True, **options) for each in (weight, strided)
        )
        for step in range(1, 4):
            gradient = torch.randn(68, 130).to(of_gradient)
            (m, v), old = moments(state(opt, "w")), master(weight, state(opt, "w")).double()
            m, v = 0.9 * m - 0.1 * gradient.double(), 0.999 * v + 0.001 * gradient.double() ** 2
            update = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
            after = run(opt, gradient)
            places = master_bits - 9 if dtype == torch.bfloat16 and master_bits < 32 else 21
            assert_close(master(weight, after), 0.99 * old - 0.1 * update, 2**-places, 1e-6)
            stored, step_of = moments(after), {"float32": 1e-6, "bfloat16": 2**-7, "packed": 1 / 5}
            assert_close(stored[1], v, step_of[kind], 1e-28)
            room = stored[1].sqrt() / 47 if kind == "packed" else 1e-7
            assert ((stored[0] - m).abs() <= step_of[kind] * m.abs() + room).all()
            run(twin, gradient)
            assert all_bits(twin) == all_bits(opt)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "packed"])
def test_updates_far_below_a_weights_last_place_add_up(device, kind):
    weight = torch.ones(10**5, dtype=torch.bfloat16)
    run(adamw(weight, lr=1e-4, moments=kind, master_bits=16), torch.ones(10**5), 1000)
    assert_close(weight.double().mean(), 0.9, 0, 0.002)


@NARROW
def test_the_second_moment_decays(device, kind):
    opt = adamw(torch.ones(20000), moments=kind)
    run(opt, torch.ones(20000), 1000)
    assert_close(moments(run(opt, torch.zeros(20000), 1000))[1].mean(), 0.2325, 0.02)


@NARROW
@pytest.mark.parametrize(("master_bits", "eps"), [(24, 1e-8), (16, 0)])
def test_rows_without_gradients_rest(device, kind, master_bits, eps):
    weight, gradient = torch.randn(2, 500).bfloat16(), torch.zeros(2, 500)
    opt, untouched = adamw(weight, eps=eps, moments=kind, master_bits=master_bits), bits(weight[0])
    gradient[1] = torch.randn(500)
    run(opt, gradient)
    before = bits(master(weight, run(opt, gradient.zero_(), 1000)))
    assert bits(master(weight, run(opt, gradient, 20))) == before
    assert bits(weight[0]) == untouched


@NARROW
@pytest.mark.parametrize("steps", [1, 100])
def test_the_gradients_scale_does_not_matter(device, kind, steps):
    def mean_update(scale):
        torch.manual_seed(0)
        opt = adamw(weight := torch.zeros(5000), eps=1e-8 * scale, moments=kind)
        for _ in range(steps):
            assert not opt.step({"w": scale * (0.5 + torch.rand(5000))}).skipped
        return weight.mean()

    assert_close(torch.stack([mean_update(1e-12), mean_update(1e4)]), mean_update(1), 0.01)


@pytest.mark.filterwarnings("ignore:shardstep skipped")
@pytest.mark.parametrize(("kind", "limit"), [("bfloat16", 1.8e19), ("packed", 1e5)])
def test_a_gradient_beyond_the_format_is_an_overflow_unless_clipped(device, kind, limit):
    opt = adamw(torch.ones(4000), betas=(0.5, 0.5), moments=kind)
    assert_close(
        moments(run(opt, torch.full((4000,), 0.999 * limit), 30))[1].mean(), limit**2, 0.01
    )
    before, report = all_bits(opt), opt.step({"w": torch.full((4000,), 1.001 * limit)})
    assert (report.reason, report.nonfinite_names) == ("overflow", ["w"])
    assert all_bits(opt) == before
    opt.max_grad_norm = 1
    assert not opt.step({"w": torch.full((4000,), 1e30)}).skipped


def test_packed_moments_hold_the_largest_ratio_of_the_default_betas(device):
    opt, m, v = adamw(torch.zeros(20000), moments="packed"), 0, 0
    for step in range(100):  # The gradients that make m / sqrt(v) largest.
        gradient = (0.9 / 0.999) ** (100 - step)
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        held = run(opt, torch.full((20000,), gradient))
    assert m / v**0.5 > 7.2
    assert_close(moments(held)[0].mean(), m, 0.01)


def rounding_errors(kind, name, step, size):
    """Of the weight and both moments, for equal elements in one step from fresh state."""
    weight = torch.ones(size, dtype=torch.bfloat16)
    opt = adamw(weight, name, lr=0.002, moments=kind, master_bits=16)
    state(opt, name)["step"].fill_(10**6 + step)
    m, v = moments(run(opt, torch.full((size,), 1.3), name=name))
    errors = torch.stack([weight.double() - (1 - 0.002 * 0.1 / 0.001**0.5), m - 0.13, v - 0.00169])
    return errors / errors.std(1, keepdim=True)


@NARROW
def test_rounding_has_no_bias_and_no_correlation(device, kind):
    size, cases = 1 << 16, [("w", 0), ("w", 1), ("w", 2), ("v", 0), ("w2", 0)]
    errors = [rounding_errors(kind, name, step, size + 4096) for name, step in cases]
    shifted = [errors[0].roll(lag, 1) for lag in (1, 2, 3, 4, 5, 8, 16, 256, 4096)]
    series, noise = torch.cat(errors + shifted), 4.5 / size**0.5
    assert series.mean(1).abs().max() < noise
    assert (series.corrcoef() - torch.eye(len(series))).abs().max() < noise
    # The four elements that share a hash, each by itself.
    lanes = errors[0].unflatten(1, (-1, 4)).transpose(1, 2).flatten(0, 1)
    assert (lanes.corrcoef() - torch.eye(12)).abs().max() < 2 * noise


@pytest.mark.parametrize("master_bits", [32, 24, 16])
def test_muon_with_a_narrow_momentum_and_master_follows_float32(device, master_bits):
    def trained(weight, **options):
        torch.manual_seed(1)
        opt = ss.Optimizer([ss.Group({"w": weight}, ss.Muon(0.02, split=[24, 40], **options))])
        for _ in range(10):
            held = run(opt, torch.randn(64, 96))
        return master(weight, held).double(), held["momentum_buffer"].double()

    start = (0.02 * torch.randn(64, 96)).bfloat16()
    expected, momentum = trained(start.float())
    options = {"moments": "bfloat16", "master_bits": master_bits}
    found, narrow = trained(start.clone(), **options)
    assert relative_error(narrow, momentum) < 2**-6
    assert relative_error(found - start, expected - start) < (0.03 if master_bits == 16 else 0.01)
    assert bits(trained(start.T.contiguous().T, **options)[0]) == bits(found)


def test_muons_momentum_decays_by_less_than_its_last_place(device):
    opt = ss.Optimizer(
        [
            ss.Group(
                {"w": torch.ones(64, 64)}, ss.Muon(momentum=0.999, ns_steps=0, moments="bfloat16")
            )
        ]
    )
    state(opt, "w")["momentum_buffer"].fill_(1)
    held = run(opt, torch.full((64, 64), 1e-9), 200)
    assert_close(held["momentum_buffer"].double().mean(), 0.999**200, 0.002)
    assert held["step"] == 200


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "master_bits"), FORMATS)
def test_the_gpu_draws_the_cpus_noise_and_reads_all_its_codes(kind, master_bits):
    start, gradient = torch.randn(2, 1 << 16).bfloat16()
    codes, results = torch.arange(1 << 16).short().view(torch.uint8).view(-1, 2), []
    for device in "cpu", "cuda":
        opt = adamw(weight := start.to(device, copy=True), moments=kind, master_bits=master_bits)
        if kind == "packed":
            state(opt, "w")["packed_moments"].copy_(codes)
        held = {key: each.cpu() for key, each in run(opt, gradient.to(device)).items()}
        results.append((master(weight.cpu(), held), torch.stack(moments(held))))
    # With narrow moments a GPU's arithmetic is not exact, which now and then rounds another way.
    narrow, places = kind != "float32", master_bits - 9 if master_bits < 32 else 20
    assert (results[0][1] != results[1][1]).double().mean() <= 0.001 * narrow
    assert_close(results[1][0], results[0][0], 2**-places * narrow, 1e-5 * narrow)


@pytest.mark.gpu
@pytest.mark.parametrize("master_bits", [32, 24, 16])
@pytest.mark.parametrize("options", [{}, {"maximize": True, "max_grad_norm": 1e6}], ids=str)
def test_every_code_steps_alike_in_whole_chunks_and_in_strides(cuda, master_bits, options):
    codes = torch.arange(1 << 16).short().view(torch.uint8).view(256, 256, 2)
    start, twins = torch.randn(256, 256).bfloat16(), []
    gradient = (2 * torch.rand(256, 256) - 1) * 9.9 * 10.0 ** torch.randint(-20, 5, (256, 256))
    for weight in start.clone(), start.T.contiguous().T:
        twins.append(opt := adamw(weight, moments="packed", master_bits=master_bits, **options))
        state(opt, "w")["packed_moments"].copy_(codes)
        assert run(opt, gradient.bfloat16(), 2)["step"] == 2
    assert all_bits(twins[0]) == all_bits(twins[1])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (ss.AdamW(moments="int8"), "moments is 'int8', expected 'float32', 'bfloat16' or 'packed'"),
        (ss.AdamW(moments=torch.bfloat16), "moments is torch.bfloat16, expected 'float32'"),
        (ss.AdamW(master_bits=8), "master_bits is 8, expected 32, 24 or 16"),
        (ss.Muon(master_bits=2**32 + 24), "master_bits is 4294967320"),
        (ss.Muon(master_bits=torch.tensor(24, device="cpu")), "expected a whole number"),
        (ss.Muon(master_bits="24"), "master_bits is '24'"),
        (ss.AdamW(amsgrad=True, moments="bfloat16"), 'amsgrad needs moments="float32"'),
        (ss.AdamW(amsgrad=True, moments="packed"), 'amsgrad needs moments="float32"'),
        (ss.Muon(moments="packed"), 'Muon takes "float32" or "bfloat16"'),
        (ss.AdamW(betas=(0.9, 0.9999), moments="packed"), "can reach 23"),
        (ss.AdamW(betas=(0.95, 0.9), moments="packed"), "can reach inf"),
    ],
)
def test_a_wrong_format_is_refused(rule, message):
    with pytest.raises(ss.Error, match=message):
        ss.Optimizer([ss.Group({"w": torch.ones(2, 2)}, rule)])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("moments", "bfloat16", 'moments has changed from "packed" to "bfloat16"'),
        ("master_bits", 16, "master_bits has changed from 32 to 16"),
        ("betas", (0, 0.999), "can reach 32"),
        ("amsgrad", True, "amsgrad needs"),
    ],
)
def test_a_change_between_steps_is_refused_and_can_be_undone(device, key, value, message):
    opt = adamw(torch.ones(5).bfloat16(), moments="packed")
    run(opt, torch.ones(5))
    before, old = all_bits(opt), getattr(opt.groups[0].rule, key)
    setattr(opt.groups[0].rule, key, value)
    with pytest.raises(ValueError, match=message):
        run(opt, torch.ones(5))
    setattr(opt.groups[0].rule, key, old)
    assert all_bits(opt) == before
    assert run(opt, torch.ones(5))["step"] == 2
