"""The head computes only labelled tokens, and keeps no more of few than their logits would take."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardstep.torch as sst
from heads import assert_follows_float64, ours, problem
from support import DTYPES

REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def masked(target, labelled):
    """Return the target with only so many labels, and where those are."""
    places = torch.randperm(len(target))[:labelled].sort().values
    return torch.full_like(target, -100).index_copy(0, places, target[places]), places


def both_ways(tensors, target, call=ours, **options):
    results = call(tensors, target, **options)
    results = results if isinstance(results, tuple) else (results,)
    return *results, *torch.autograd.grad(sum(each.sum() for each in results) / 3, tensors)


def saved_bytes(*arguments):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.nbytes), id):
        sst.linear_cross_entropy(*arguments)
    return sum(sizes)


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "sum"}, {"reduction": "none", "return_entropy": True}], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_ignored_tokens_are_not_read_and_change_no_bit(products, options, dtype):
    (hidden, weight, bias), whole = problem((8300,), 260, 16, dtype)
    for labelled in 0, 1, 9, 255, 256, 257, 2047, 2048, 2049, 4096, 4097, 8192, 8193, 8299, 8300:
        target, places = masked(whole, labelled)
        poisoned = hidden.detach().masked_fill(target[:, None] < 0, math.nan).requires_grad_()
        found = both_ways([poisoned, weight, bias], target, **options)
        alone = both_ways([hidden[places], weight, bias], whole[places], **options)
        for each, right in zip(found, alone, strict=True):
            if each.shape[:1] == whole.shape:
                right = torch.zeros_like(each).index_copy(0, places, right)
            torch.testing.assert_close(each, right, rtol=0, atol=0, equal_nan=not labelled)


@REDUCTIONS
@pytest.mark.parametrize("labelled", [1, 1100, 4097])
def test_a_masked_call_follows_float64(products, reduction, labelled):
    tensors, target = problem((5000,), 300, 24, torch.bfloat16)
    target = masked(target, labelled)[0]
    assert_follows_float64(tensors, target, reduction == "none", reduction=reduction)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("wide_weight", [False, True])
@pytest.mark.parametrize("vocab", [1024, 1031])
def test_few_tokens_follow_float64_on_each_side_of_the_plans_edge(
    products, dtype, wide_weight, vocab
):
    tensors, target = problem((130,), vocab, 64, torch.float32 if wide_weight else dtype)
    tensors[0] = tensors[0].detach().to(dtype).requires_grad_()
    for labelled in 3, 49, 50, 60, 61, 98, 99, 120, 121, 130:
        assert_follows_float64(tensors, masked(target, labelled)[0], softcap=9.0)


def test_few_tokens_in_several_blocks(products):
    shape = (4200, 6200, 3600) if products == "cuda" else (260, 66000, 264)
    tensors, target = problem(shape[:1], *shape[1:], torch.bfloat16)
    tensors[1].data /= math.sqrt(shape[2])
    assert saved_bytes(tensors[0].detach(), tensors[1], target) < 4 * tensors[1].numel()
    assert_follows_float64(tensors, target, label_smoothing=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "vocab", "options"),
    [
        (torch.bfloat16, 8448, {}),
        (torch.bfloat16, 9217, {"label_smoothing": 0.1, "z_loss": 1e-3}),
        (torch.float16, 9001, {"softcap": 9.0, "temperature": 0.7}),
    ],
    ids=str,
)
def test_many_short_blocks_without_our_kernel(cuda, monkeypatch, dtype, vocab, options):
    """Their logits are narrowed, a part of the columns at a time."""
    monkeypatch.setenv("SHARDSTEP_PRODUCTS", "cublas")
    tensors, target = problem((1900,), vocab, 1024, dtype)
    tensors[1].data /= 16
    if not options:
        tensors[2].data[300:900] = -math.inf
        target[(target >= 300) & (target < 900)] = vocab - 1
    assert_follows_float64(tensors, target, **options)
    tensors[1].data[-1, 0] = math.nan
    assert not any(each.isfinite().all() for each in both_ways(tensors, target, **options))


@pytest.mark.parametrize("scale", [1e-6, 1024])
def test_few_tokens_in_float16_take_any_loss_scale(products, scale):
    tensors, target = problem((12,), 2000, 32, torch.float32)
    tensors[0] = tensors[0].detach().half().requires_grad_()
    assert_follows_float64(tensors, target, scale=scale)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_reaches_the_gradient_of_few_tokens(products, value):
    tensors, target = problem((6,), 1024, 32, torch.bfloat16)
    assert not torch.autograd.grad(value * ours(tensors, target), tensors[1])[0].isfinite().any()
    tensors[0].data[2, 0] = value
    assert not torch.autograd.grad(ours(tensors, target), tensors[1])[0].isfinite().all()


def test_what_is_kept_follows_the_labelled_tokens(products):
    (hidden, weight, _), target = problem((600,), 4096, 64, torch.bfloat16)
    element = 2 if products == "cuda" else 4
    for labelled in 0, 20, 600:
        factors, sums = labelled * (4096 + 64) * element, 4 * weight.numel()
        kept = saved_bytes(hidden, weight, masked(target, labelled)[0])
        assert 0 <= kept - min(factors, sums) - 4 * 64 * labelled <= 32 * 600


def test_few_tokens_can_be_differentiated_twice_recomputed_or_kept_elsewhere(products):
    tensors, target = problem((40,), 1024, 32, torch.bfloat16)
    target = masked(target, 11)[0]
    loss = ours(tensors, target)
    expected = torch.autograd.grad(loss, tensors, retain_graph=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        copied = ours(tensors, target)
    for each in loss, copied, checkpoint(ours, tensors, target, use_reentrant=False):
        torch.testing.assert_close(torch.autograd.grad(each, tensors), expected, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_takes_a_new_mask_in_every_call(device, reduction, backend):
    torch.compiler.reset()
    tensors, target = problem((200,), 1024, 32, torch.bfloat16)
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    for call, labelled in enumerate([200, 5, 0, 150, 1]):
        given = tensors, masked(target, labelled)[0]
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            found = both_ways(*given, compiled, reduction=reduction)
        expected = both_ways(*given, reduction=reduction)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=not labelled)
