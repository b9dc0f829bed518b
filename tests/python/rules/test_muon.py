import pytest
import torch

import reference
import shardstep as ss
import shardstep.torch as sst
from support import DTYPES, all_bits, assert_close, bits, master, relative_error, state


def orthogonalize(x, *args, **kwargs):
    return torch.from_dlpack(ss.orthogonalize(x, *args, **kwargs))


def floor_of(shape):
    return 0.005 if min(shape[-2:]) >= 64 else 0.03


def allowed_error(x, schedule=reference.DEFAULT):
    """The accuracy rule: the larger of a fixed floor and torch's error on this input."""
    in_bfloat16 = reference.orthogonalize(x, schedule, dtype=torch.bfloat16)
    return max(floor_of(x.shape), relative_error(in_bfloat16, reference.orthogonalize(x, schedule)))


def update_from(gradient, **options):
    """Minus what one step with a rate of 1 adds to a weight."""
    weight = torch.zeros(gradient.shape)
    ss.Optimizer([ss.Group({"w": weight}, ss.Muon(lr=1, **options))]).step({"w": gradient})
    return -weight


SPECTRA = {
    "flat": torch.ones_like,
    "rank 1": lambda i: (i <= 1).double(),
    "rank 8": lambda i: (i <= 8).double(),
    "1/i": lambda i: 1 / i,
    "six decades": lambda i: 10 ** (-6 * (i - 1) / len(i)),
}


def with_spectrum(shape, spectrum):
    side = min(shape)
    left, right = (
        torch.linalg.qr(torch.randn(size, side, dtype=torch.float64)).Q for size in shape
    )
    return (left * SPECTRA[spectrum](torch.arange(1.0, side + 1).double()) @ right.T).float()


def test_known_values(device):
    assert_close(orthogonalize(torch.ones(1, 1)), 0.696436, rtol=0.03)
    assert_close(orthogonalize(torch.eye(2)), 1.108111 * torch.eye(2), rtol=0.03)


def check_accuracy(shape, spectrum):
    x = with_spectrum(shape, spectrum)
    result = orthogonalize(x)
    assert relative_error(result, reference.orthogonalize(x)) <= allowed_error(x)
    short = result.double() if shape[0] < shape[1] else result.double().T
    assert torch.linalg.eigvalsh(short @ short.T)[-1] <= 1.25**2


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(
    "shape", [(16, 200), (64, 64), (64, 512), (128, 512), (700, 130), (300, 300)], ids=str
)
def test_the_iteration_is_as_accurate_as_torchs(device, shape, spectrum):
    check_accuracy(shape, spectrum)


@pytest.fixture(params=["cublas", "hopper"])
def products(request, cuda, monkeypatch):
    monkeypatch.setenv("SHARDSTEP_PRODUCTS", request.param)


@pytest.mark.gpu
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(
    "shape", [(2048, 8192), (4096, 4096), (4096, 14336), (14336, 4096)], ids=str
)
def test_large_matrices_are_as_accurate(cuda, shape, spectrum):
    check_accuracy(shape, spectrum)


@pytest.mark.gpu
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(16, 200), (700, 130), (301, 301), (1031, 4099)], ids=str)
def test_either_kind_of_product_is_as_accurate(products, shape, spectrum):
    check_accuracy(shape, spectrum)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(40, 768, 768), (24, 2048, 768), (2, 2048, 8192)], ids=str)
def test_either_kind_of_product_repeats_its_bits(products, shape):
    x = torch.randn(shape)
    first = orthogonalize(x)
    assert all(torch.equal(orthogonalize(x), first) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("graphed", [False, True])
def test_products_that_share_the_card_keep_their_order(products, graphed):
    """Two waves take turns, and one has three stacks, whose products differ much in length."""
    shapes = [(5, 520, 520), (1, 520, 9000), (30, 1040, 520), (2, 520, 800)]
    weights = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    opt = sst.Muon(weights, lr=1, weight_decay=0, momentum=0, matrices="batch")
    opt.step()
    first = [weight.detach().clone() for weight in weights]
    for weight in weights:
        rows, cols = weight.shape[1:]
        expected = torch.stack([reference.orthogonalize(each) for each in weight.grad])
        assert relative_error(-weight.detach() / max(1, rows / cols) ** 0.5, expected) < 0.005
    if graphed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            opt.step()
    for _ in range(20):
        for weight in weights:
            weight.detach().zero_()
        graph.replay() if graphed else opt.step()
        assert all(map(torch.equal, weights, first))


@pytest.mark.gpu
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(200, 200), (768, 768), (700, 130)], ids=str)
def test_a_step_is_as_accurate_as_the_iteration_alone(products, shape, spectrum):
    x = with_spectrum(shape, spectrum)
    found = update_from(x, momentum=0, transposed=shape[0] > shape[1])
    assert relative_error(found, reference.orthogonalize(x)) <= allowed_error(x)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(130, 130), (136, 600), (301, 131)], ids=str)
def test_a_momentum_of_any_size_beside_its_gradient(products, shape):
    """The scale at which the momentum is packed is guessed from the whole stack's gradient."""
    sizes = torch.tensor([1, 1e-2, 1e-3, 1e-6, 0, 1e2, 1e4, 1e8]).view(-1, 1, 1)
    momenta = torch.randn(len(sizes), *shape) * sizes
    gradient = torch.randn_like(momenta) * sizes.clamp(max=1)
    weight, rule = torch.zeros_like(momenta), ss.Muon(lr=1, matrices="batch")
    opt = ss.Optimizer([ss.Group({"w": weight}, rule)])
    state(opt, "w")["momentum_buffer"].copy_(momenta)
    opt.step({"w": gradient})
    assert not weight[4].any()
    for index in sizes.flatten().nonzero().flatten().tolist():
        expected = reference.Muon(torch.zeros(shape), lr=1)
        expected.buffer = momenta[index].double()
        expected.step(gradient[index])
        assert relative_error(weight[index], expected.weight) < 0.005, index


@pytest.mark.gpu
@pytest.mark.parametrize(("setting", "ours"), [("", True), ("hopper", True), ("cublas", False)])
def test_the_setting_chooses_who_multiplies(cuda, monkeypatch, setting, ours):
    monkeypatch.setenv("SHARDSTEP_PRODUCTS", setting)
    x = torch.randn(8, 1024, 1024)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        orthogonalize(x)
        torch.cuda.synchronize()
    used = any("hopper" in event.name and "product" in event.name for event in profile.events())
    built = "90a" in ss.build_info()["cuda_architectures"]
    assert used == (ours and built and torch.cuda.get_device_capability() == (9, 0))


@pytest.mark.gpu
def test_an_unknown_kind_of_product_is_refused(cuda, monkeypatch):
    monkeypatch.setenv("SHARDSTEP_PRODUCTS", "fast")
    with pytest.raises(ValueError, match='SHARDSTEP_PRODUCTS is "fast", expected auto'):
        orthogonalize(torch.ones(8, 8))


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(96, 96), (256, 1024)], ids=str)
@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        ({"ns_coefficients": "polar_express"}, reference.POLAR_EXPRESS),
        ({"ns_coefficients": reference.POLAR_EXPRESS[1:4]}, reference.POLAR_EXPRESS[1:4]),
        ({"ns_coefficients": (2, -1.5, 0.5), "ns_steps": 12}, [(2, -1.5, 0.5)] * 12),
        ({"ns_steps": 1}, reference.DEFAULT[:1]),
        ({"ns_steps": 0}, []),
    ],
    ids=["polar express", "a triple a step", "twelve steps", "one step", "no step"],
)
def test_other_schedules_are_as_accurate(device, options, schedule, shape, spectrum):
    x = with_spectrum(shape, spectrum)
    error = relative_error(orthogonalize(x, **options), reference.orthogonalize(x, schedule))
    assert error <= allowed_error(x, schedule)


def test_polar_express_is_its_table_to_the_last_digit(device):
    x = torch.randn(96, 96)
    table = orthogonalize(x, reference.POLAR_EXPRESS, ns_steps=2)
    assert bits(orthogonalize(x, "polar_express")) == bits(table)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_stack_is_orthogonalised_matrix_by_matrix(device, dtype):
    x = (torch.randn(2, 3, 70, 90) * torch.logspace(-2, 2, 3)[:, None, None]).to(dtype)
    result = orthogonalize(x)
    assert (result.shape, result.dtype) == (x.shape, dtype)
    for got, matrix in zip(result.flatten(0, 1), x.flatten(0, 1), strict=True):
        assert relative_error(got, reference.orthogonalize(matrix)) <= allowed_error(matrix)
    assert orthogonalize(torch.ones(0, 3, 4)).shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("factor", "eps"), [(1e5, 1e-7), (1e15, 1e-7), (1e30, 1e-7), (2**-40, 1e-30)]
)
def test_the_update_ignores_the_gradients_size(device, factor, eps):
    gradient = torch.randn(128, 256)
    error = relative_error(
        update_from(gradient * factor, eps=eps), reference.orthogonalize(gradient)
    )
    assert error <= allowed_error(gradient)


@pytest.mark.parametrize("eps", [1e-7, 0])
def test_a_zero_gradient_gives_no_update(device, eps):
    assert not update_from(torch.zeros(128, 256), eps=eps).any()


def test_a_direction_shorter_than_eps_is_not_stretched(device):
    x = torch.randn(64, 64) * 1e-11
    assert relative_error(orthogonalize(x), reference.orthogonalize(x)) <= allowed_error(x)


def test_momentum_is_float32_beside_bfloat16(device):
    opt = ss.Optimizer(
        [ss.Group({"w": torch.ones(8, 5, dtype=torch.bfloat16)}, ss.Muon(nesterov=False))]
    )
    opt.step({"w": torch.ones(8, 5, dtype=torch.bfloat16)})
    assert_close(state(opt, "w")["momentum_buffer"], 0.05)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("value", [0.0, -0.0, 3.0])
def test_an_overwritten_weight_is_honoured(device, dtype, value):
    narrow, gradient = torch.randn(16, 32, dtype=dtype), torch.randn(16, 32)
    wide = narrow.float()
    opts = [ss.Optimizer([ss.Group({"w": weight}, ss.Muon(lr=0.1))]) for weight in (narrow, wide)]
    for opt, weight in zip(opts, (narrow, wide), strict=True):
        opt.step({"w": gradient})
        weight.fill_(value)
        opt.step({"w": gradient})
    allowed = value * torch.finfo(dtype).eps / 2 + 1e-7
    assert_close(master(narrow, state(opts[0], "w")), wide, atol=allowed)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5},
        {"adjust_lr_fn": "match_rms_adamw"},
        {"adjust_lr_fn": "spectral_unclamped"},
        {"transposed": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("offset", [0, 3])
def test_many_shapes_in_one_step_follow_float64(device, offset, options):
    shapes = [
        (1, 9),
        (9, 1),
        (4, 4),
        (257, 263),
        (128, 512),
        (512, 128),
        (128, 384),
        (128, 128),
        (132, 500),
    ] * 2
    weights, memories = {}, []
    for index, shape in enumerate(shapes):
        memories.append(torch.zeros(shape[0] * shape[1] + 8, dtype=DTYPES[index % 3]))
        weights[str(index)] = memories[-1][offset : offset - 8].view(shape).normal_(std=0.01)
    expected = {name: reference.Muon(weight, lr=0.1, **options) for name, weight in weights.items()}
    start = {name: weight.double() * 0.99**3 for name, weight in weights.items()}
    opt = ss.Optimizer(
        [ss.Group(weights, ss.Muon(lr=0.1, **options))], max_grad_norm=1, loss_scale=4
    )
    for size in (1, 5, 0.001):
        gradients = {name: size * torch.randn(weight.shape) for name, weight in weights.items()}
        opt.step(gradients)
        for each, gradient in zip(
            expected.values(), reference.guard(gradients.values(), 1, 4)[0], strict=True
        ):
            each.step(gradient)
    for name, weight in weights.items():
        entry = state(opt, name)
        assert relative_error(entry["momentum_buffer"], expected[name].buffer) < 1e-6
        moved = master(weight, entry) - start[name]
        assert relative_error(moved, expected[name].weight - start[name]) <= floor_of(
            weight.shape
        ), name
    assert not any(memory[:offset].any() or memory[offset - 8 :].any() for memory in memories)


@pytest.mark.parametrize(
    ("shape", "options", "pieces"),
    [
        ((70, 8, 3, 3), {"matrices": "flatten"}, lambda x: [x.flatten(1)]),
        ((2, 3, 96, 64), {"matrices": "batch"}, lambda x: x.flatten(0, 1)),
        (
            (134, 8, 3, 3),
            {"matrices": "flatten", "split": [70, 64]},
            lambda x: x.flatten(1).split([70, 64]),
        ),
        ((260, 72), {"split": [128, 66, 66]}, lambda x: x.split([128, 66, 66])),
        (
            (72, 260),
            {"split": [128, 66, 66], "transposed": True},
            lambda x: x.split([128, 66, 66], 1),
        ),
        (
            (2, 64, 192),
            {"split": [128, 64], "transposed": True, "matrices": "batch"},
            lambda x: [block for matrix in x for block in matrix.split([128, 64], 1)],
        ),
    ],
    ids=["flatten", "batch", "flatten and split", "split", "split transposed", "all three"],
)
def test_each_piece_is_a_matrix_of_its_own(device, shape, options, pieces):
    gradient = torch.randn(shape)
    for got, piece in zip(pieces(update_from(gradient, **options)), pieces(gradient), strict=True):
        expected = reference.Muon(torch.zeros_like(piece), lr=1, transposed="transposed" in options)
        expected.step(piece)
        assert relative_error(got, -expected.weight) <= allowed_error(piece)


def test_a_limit_that_is_not_reached_changes_no_bit(device):
    gradient = torch.randn(16, 16)
    gradient *= 0.5 / gradient.norm()
    opts = [
        ss.Optimizer([ss.Group({"w": torch.ones(16, 16)}, ss.Muon())], max_grad_norm=limit)
        for limit in (1, None)
    ]
    for opt in opts:
        opt.step({"w": gradient})
    assert all_bits(opts[0]) == all_bits(opts[1])


def test_a_matrix_does_not_depend_on_its_neighbours_gradients(device):
    gradient, results = torch.randn(100, 300), []
    for other in (None, torch.randn(100, 300) * 1e20):
        weights = {"other": torch.zeros(100, 300), "w": torch.zeros(100, 300)}
        ss.Optimizer([ss.Group(weights, ss.Muon())]).step({"other": other, "w": gradient})
        results.append(bits(weights["w"]))
    assert results[0] == results[1]


def test_the_schedule_may_change_between_steps(device):
    weight, gradient = torch.zeros(64, 80), torch.randn(64, 80)
    opt = ss.Optimizer([ss.Group({"w": weight}, ss.Muon(lr=0))])
    opt.step({"w": gradient})
    opt.groups[0].rule.lr, opt.groups[0].rule.ns_steps = 1, 2
    opt.step({"w": gradient})
    assert (
        relative_error(-weight, reference.orthogonalize(gradient, reference.DEFAULT[:2])) <= 0.005
    )
    assert_close(state(opt, "w")["momentum_buffer"], gradient * (1 - 0.95**2))
