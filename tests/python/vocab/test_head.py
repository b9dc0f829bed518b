"""The head with its loss in one process, against torch in float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.nn import functional as F

import inside
import reference
import shardstep as ss
import shardstep.torch as sst
from heads import assert_follows_float64, ours, problem
from support import DTYPES, assert_close, laid_out, relative_error

REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "none"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.440190),
        ({"z_loss": 0.1}, 1.623680),
        ({"softcap": 2}, 0.844284),
        ({"temperature": 2}, 0.787339),
        ({"return_entropy": True}, 0.947537),
    ],
)
def test_four_logits_give_the_known_answers(products, dtype, options, expected):
    weight = torch.arange(4, dtype=dtype)[:, None]
    result = sst.linear_cross_entropy(
        torch.ones(1, dtype=dtype), weight, torch.tensor(3), **options
    )
    assert_close(result[1] if "return_entropy" in options else result, expected, atol=1e-6)


@settings(max_examples=80)
@given(
    shape=st.sampled_from([(), (0,), (1,), (5,), (3, 9), (2, 0, 3), (300,)]),
    vocab=st.sampled_from([1, 2, 13, 256, 600, 1031, 4099]),
    width=st.sampled_from([0, 1, 8, 21, 72]),
    dtype=st.sampled_from(DTYPES),
    wide_weight=st.booleans(),
    entropy=st.booleans(),
    options=st.fixed_dictionaries(
        {"reduction": st.sampled_from(["mean", "sum", "none"])},
        optional={
            "ignore_index": st.just(0),
            "label_smoothing": st.sampled_from([0.1, 1.0]),
            "softcap": st.sampled_from([3.0, 1e4]),
            "z_loss": st.sampled_from([1e-4, 0.1]),
            "temperature": st.sampled_from([0.7, 2.0]),
        },
    ),
    layout=st.sampled_from(["offset", "reversed", "padded"]),
)
def test_every_option_follows_float64_in_any_layout(
    products, shape, vocab, width, dtype, wide_weight, entropy, options, layout
):
    tensors, target = problem(shape, vocab, width, torch.float32 if wide_weight else dtype)
    tensors[0] = tensors[0].detach().to(dtype).requires_grad_()
    target.view(-1)[1::3] = options.get("ignore_index", -100)
    first = assert_follows_float64(tensors, target, entropy, **options)
    moved = [laid_out(each.detach(), layout).requires_grad_() for each in tensors]
    second = assert_follows_float64(moved, laid_out(target.int(), layout), entropy, **options)
    # cuBLAS may choose by a matrix's pitch.
    assert first == second or (products == "cuda" and layout == "padded")


@pytest.mark.parametrize("more", [-1, 0, 1])
@pytest.mark.parametrize(
    ("reduction", "tokens", "vocab"),
    [("mean", 4096, 70), ("none", 8192, 9), ("none", 3, 4096), ("none", 3, 16384)],
)
def test_sizes_at_the_edge_of_a_block(products, reduction, tokens, vocab, more):
    tensors, target = problem((tokens + more,), vocab + more, 16, torch.bfloat16)
    target[-2:] = vocab + more - 1
    assert_follows_float64(tensors, target, reduction=reduction)


@REDUCTIONS
def test_many_blocks_each_way(products, reduction):
    shape = (8300, 4200, 520) if products == "cuda" else (600, 4200, 8)
    tensors, target = problem(shape[:1], *shape[1:], torch.bfloat16)
    options = {"reduction": reduction, "entropy": reduction == "none", "label_smoothing": 0.1}
    first = assert_follows_float64(tensors, target, **options)
    assert products == "cpu" or first == assert_follows_float64(tensors, target, **options)


def test_each_token_has_its_own_incoming_gradient(products):
    tensors, target = problem((3,), 7, 8)
    incoming = torch.tensor([1.0, 0, -2])
    found = torch.autograd.grad(ours(tensors, target, reduction="none"), tensors, incoming)
    expected = F.cross_entropy(F.linear(*tensors), target, reduction="none")
    torch.testing.assert_close(found, torch.autograd.grad(expected, tensors, incoming))
    assert not found[0][1].any()


@REDUCTIONS
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_float16_keeps_small_probabilities_under_a_loss_scale(products, reduction, dtype):
    (hidden, weight, _), target = problem((200,), 20000, 16, torch.float16)
    weight, target = weight.detach().to(dtype).requires_grad_(), target % 100
    exact = weight.detach().double().requires_grad_()
    scale = 1024 if dtype == torch.float16 else 1e-9
    loss = sst.linear_cross_entropy(hidden, weight, target, reduction=reduction).mean()
    (found,) = torch.autograd.grad(scale * loss, weight)
    expected = reference.head(hidden.double(), exact, target)[0]
    (wanted,) = torch.autograd.grad(scale * expected, exact)
    assert relative_error(found, wanted) < 2**-11
    assert relative_error(found[100:], wanted[100:]) < 2**-10


@REDUCTIONS
def test_a_second_backward_pass_gives_the_same(products, reduction):
    tensors, target = problem((9,), 30, 8)
    loss = ours(tensors, target, reduction=reduction).sum()
    first = torch.autograd.grad(loss, tensors, retain_graph=True)
    second = torch.autograd.grad(-2 * loss, tensors)
    torch.testing.assert_close([-2 * each for each in first], list(second), rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("tokens", "count"), [(0, 1), (4, 1), (4, 0)])
def test_nothing_to_count_gives_what_torch_gives(products, reduction, tokens, count):
    tensors, _ = problem((tokens,), 5, 8, torch.bfloat16)
    target, results = torch.full((tokens,), -100), []
    for loss in (
        ours(tensors, target, reduction=reduction),
        F.cross_entropy(F.linear(*tensors).float(), target, reduction=reduction),
    ):
        results.append([loss, *torch.autograd.grad(loss.sum() / count, tensors)])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@REDUCTIONS
def test_65536_equal_tokens_round_the_weights_gradient_once(products, reduction):
    (hidden, weight, _), target = problem((1,), 40, 16, torch.bfloat16)
    many = hidden.detach().expand(65536, -1), weight, target.expand(65536)
    (found,) = torch.autograd.grad(
        sst.linear_cross_entropy(*many, reduction=reduction).mean(), weight
    )
    exact = weight.detach().double().requires_grad_()
    (wanted,) = torch.autograd.grad(reference.head(hidden.double(), exact, target)[0], exact)
    assert relative_error(found, wanted) <= 2**-8
    if products == "cpu":
        assert_close(found, wanted, rtol=2**-8 + 1e-4, atol=0)


@REDUCTIONS
def test_large_logits_are_not_rounded_to_the_inputs_dtype(products, reduction):
    tensors, target = problem((50,), 700, 64, torch.bfloat16)
    tensors[2] = (tensors[2].detach().float() + 40).requires_grad_()
    assert_follows_float64(tensors, target, reduction=reduction, temperature=0.5)


@pytest.mark.parametrize("entropy", [False, True])
def test_a_bias_of_minus_infinity_masks_its_ids(products, entropy):
    tensors, target = problem((6,), 900, 8, torch.bfloat16)
    tensors[2].data[300:] = -math.inf
    assert_follows_float64(tensors, target % 300, entropy)


@REDUCTIONS
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_reaches_the_gradients(products, reduction, value):
    tensors, target = problem((6,), 300, 8, torch.bfloat16)
    loss = ours(tensors, target, reduction=reduction).sum()
    assert not any(g.isfinite().all() for g in torch.autograd.grad(value * loss, tensors))
    tensors[1].data[7, 0] = value
    loss = ours(tensors, target, reduction=reduction).sum()
    assert not any(g.isfinite().all() for g in (loss, *torch.autograd.grad(loss, tensors)))


@pytest.mark.parametrize("call", ["function", "module"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_tied_table_gets_both_gradients_under_autocast(device, call, dtype):
    module, ids = sst.VocabParallelEmbedding(50, 16), torch.randint(50, (4, 9))
    module.weight.data = (module.weight / 4).to(dtype).float().detach()
    exact = module.weight.detach().double().requires_grad_()
    with torch.autocast(device, dtype):
        hidden, target = module(ids)[:, :-1], ids[:, 1:]
        if call == "module":
            loss = module.linear_cross_entropy(hidden, target, z_loss=0.01)
        else:
            loss = sst.linear_cross_entropy(hidden, module.weight, target, z_loss=0.01)
    loss.backward()
    expected = reference.head(exact[ids[:, :-1]], exact, target, z_loss=0.01)[0]
    expected.backward()
    assert_close(loss, expected)
    assert 1e-6 < relative_error(module.weight.grad, exact.grad) < torch.finfo(dtype).eps / 2


@REDUCTIONS
@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_one_gradient_alone_is_the_same(products, reduction, wanted):
    tensors, target = problem((9,), 30, 8, torch.bfloat16)
    expected = torch.autograd.grad(ours(tensors, target, reduction=reduction).sum(), tensors)
    tensors = [each if index == wanted else each.detach() for index, each in enumerate(tensors)]
    loss = ours(tensors, target, reduction=reduction).sum()
    assert torch.equal(torch.autograd.grad(loss, tensors[wanted])[0], expected[wanted])


def test_a_frozen_weight_and_no_grad_get_no_sums(device, monkeypatch):
    sums, forward = [], inside.core.head_forward

    def spy(*arguments):
        sums.append(arguments[-1])
        return forward(*arguments)

    monkeypatch.setattr(inside.core, "head_forward", spy)
    tensors, target = problem((9,), 30, 8)
    ours([tensors[0], tensors[1].detach(), None], target)
    with torch.no_grad():
        ours(tensors, target)
    with torch.inference_mode():
        ours(tensors, target)
    assert sums == [[True, False, False], [False] * 3, [False] * 3]


@REDUCTIONS
def test_a_bad_target_is_an_index_error(products, reduction):
    tensors, good = problem((2,), 11, 8, torch.bfloat16)
    with pytest.raises(IndexError, match="entropy: a target is 11, expected 0 to 10"):  # noqa: PT012
        loss = ours(tensors, torch.tensor([3, 11]), reduction=reduction).sum()
        assert all(g.isnan().any() for g in (loss, *torch.autograd.grad(loss, tensors)))
        ours(tensors, good)
        ours(tensors, good)
    assert ours(tensors, good).isfinite()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"input": (3, 5)}, ValueError, r"input has shape \(3, 5\), expected a last axis of 2"),
        ({"input": ()}, ValueError, "a last axis of 2"),
        ({"input": (1, 3, 2)}, ValueError, r"target has shape \(3,\), expected \(1, 3\)"),
        ({"input": torch.float64}, TypeError, "input has dtype float64"),
        ({"input": None}, TypeError, "input is a NoneType"),
        ({"input": "meta"}, ValueError, "input is on device meta"),
        ({"linear_weight": (4,)}, ValueError, "two axes"),
        ({"linear_weight": (0, 2)}, ValueError, "a vocabulary of 1 to"),
        ({"linear_weight": torch.bfloat16}, TypeError, "bfloat16, expected float32 or the input's"),
        ({"target": torch.float32}, TypeError, "target has dtype float32"),
        ({"linear_bias": (5,)}, ValueError, r"bias has shape \(5,\), expected \(4,\)"),
        ({"linear_bias": torch.int64}, TypeError, "bias has dtype int64"),
        ({"reduction": "max"}, ValueError, "reduction is 'max'"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index is 0.5"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing is 2"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"z_loss": -1}, ValueError, "z_loss is -1"),
        ({"temperature": math.nan}, ValueError, "temperature is nan"),
        ({"temperature": torch.ones((), requires_grad=True)}, TypeError, "would get none"),
        ({"temperature": "hot"}, TypeError, "temperature is 'hot'"),
    ],
)
def test_bad_arguments(device, change, kind, message):
    arguments = {"input": torch.ones(3, 2), "linear_weight": torch.ones(4, 2)}
    arguments |= {"target": torch.tensor([0, 1, 2]), "linear_bias": torch.ones(4)}
    ((name, value),) = change.items()
    if name in arguments and value is not None:
        value = torch.ones(value) if isinstance(value, tuple) else arguments[name].to(value)
    with pytest.raises(kind, match=message) as caught:
        sst.linear_cross_entropy(**arguments | {name: value})
    assert isinstance(caught.value, ss.Error)


@REDUCTIONS
def test_other_derivatives_are_refused(reduction):
    tensors, target = problem((3,), 4, 2)
    loss = ours(tensors, target, reduction=reduction).sum()
    with pytest.raises(ValueError, match="no second derivative"):
        torch.autograd.grad(loss, tensors, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ours([forward_ad.make_dual(*torch.ones(2, 3, 2)), *tensors[1:]], target)
