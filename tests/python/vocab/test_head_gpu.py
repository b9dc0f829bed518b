"""What only a GPU shows of the head with its loss: memory, waits, graphs and large tensors."""

import math

import pytest
import torch
from torch.nn import functional as F

import shardstep.torch as sst
from support import assert_close, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "none"])


def problem(tokens, vocab, width):
    floats = torch.randn(tokens, width), torch.randn(vocab, width) / math.sqrt(width)
    return *(each.bfloat16().requires_grad_() for each in floats), torch.randint(vocab, (tokens,))


def both_ways(hidden, weight, target, **options):
    loss = sst.linear_cross_entropy(hidden, weight, target, **options).sum()
    wanted = [each for each in (hidden, weight) if each.requires_grad]
    return loss.detach(), *torch.autograd.grad(loss, wanted)


def peak_of(*arguments, **options):
    """Beyond the inputs and their gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = both_ways(*arguments, **options)
    return torch.cuda.max_memory_allocated() - before - sum(each.nbytes for each in results)


@REDUCTIONS
def test_ten_times_the_tokens_take_one_float32_gradient_more(reduction):
    few, many = (peak_of(*problem(n, 20000, 512), reduction=reduction) for n in (8192, 81920))
    per_token = 4 * 512 + (64 if reduction == "none" else 0)
    assert many - few <= per_token * (81920 - 8192)
    assert many < 81920 * 20000 * 2 / 8


@REDUCTIONS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "ignored"), [(60, 0), (64, 250)])
def test_no_result_depends_on_what_the_scratch_held(reduction, dtype, width, ignored):
    hidden, weight, target = problem(301, 5001, width)
    target[:ignored] = -100
    results, sizes = [], [1 << 26] + [1 << 19] * 16  # torch keeps small blocks apart.
    for byte in 0, 0xFF:  # All ones are NaN in every floating type.
        inputs = hidden.to(dtype), weight.to(dtype), target
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            litter = [torch.full((size,), byte, dtype=torch.uint8) for size in sizes]
            del litter
            with torch.autograd.set_multithreading_enabled(False):  # The pool is this thread's.
                results.append([each.cpu() for each in both_ways(*inputs, reduction=reduction)])
        del pool
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("choice", ["auto", "cublas"])
@pytest.mark.parametrize("labelled", [256, 1000, 1100, 2048])
def test_a_mean_is_no_larger_than_the_labelled_tokens_logits(choice, labelled, monkeypatch):
    monkeypatch.setenv("SHARDSTEP_PRODUCTS", choice)
    hidden, weight, target = problem(2048, 60_000, 512)
    target[labelled:] = -100
    assert peak_of(hidden, weight, target) <= 2 * labelled * 60_000 + (32 << 20)


def test_the_inputs_gradient_takes_the_room_of_what_was_kept_of_few_labels():
    hidden, weight, target = problem(16384, 20_000, 2048)
    target[1500:] = -100
    assert peak_of(hidden, weight, target) <= 32 << 20


def test_a_frozen_weight_takes_no_memory_for_its_gradient():
    hidden, weight, target = problem(16, 100_000, 512)
    assert peak_of(hidden, weight.detach(), target) < weight.nbytes / 3


@REDUCTIONS
def test_only_the_forward_pass_waits_for_the_device_and_all_follow_the_stream(reduction):
    (hidden, weight, target), side = problem(300, 5001, 64), torch.cuda.Stream()
    target[::3] = -100
    expected = both_ways(hidden, weight, target, reduction=reduction)
    late = torch.zeros_like(target)
    side.wait_stream(torch.cuda.default_stream())
    with torch.cuda.stream(side):
        both_ways(hidden, weight, late, reduction=reduction)
        torch.cuda.synchronize()
        torch.cuda._sleep(300_000_000)
        loss = sst.linear_cross_entropy(hidden, weight, late.copy_(target), reduction=reduction)
        torch.cuda._sleep(1_000_000_000)
        found = loss.detach().sum(), *torch.autograd.grad(loss.sum(), [hidden, weight])
        assert not side.query()
    side.synchronize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@REDUCTIONS
@pytest.mark.parametrize("tokens", [30, 300])
def test_a_cuda_graph_replays_it_under_any_mask(reduction, tokens):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        hidden, weight, target = problem(tokens, 5001, 64)
        target[1:] = -100
        both_ways(hidden, weight, target, reduction=reduction)
        with torch.cuda.graph(graph, stream=side):
            found = both_ways(hidden, weight, target, reduction=reduction)
        target.random_(5001)
        graph.replay()
        expected = both_ways(hidden, weight, target, reduction=reduction)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

        # The graph sums over the ignored tokens too, so in another order than an eager call.
        target[::2] = -100
        graph.replay()
        exact = [each.detach().double().requires_grad_() for each in (hidden, weight)]
        loss = F.cross_entropy(F.linear(*exact), target, reduction=reduction).sum()
        assert_close(found[0], loss)
        assert not found[1][::2].any()
        for each, right in zip(found[1:], torch.autograd.grad(loss, exact), strict=True):
            assert relative_error(each, right) < torch.finfo(each.dtype).eps


@REDUCTIONS
def test_a_captured_backward_pass_cannot_misread_a_compiled_forward_pass(reduction):
    """It cannot ask how many tokens that computed, and gives NaN rather than a wrong gradient."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        hidden, weight, target = problem(300, 5001, 64)
        target[20:] = -100
        both_ways(hidden, weight, target, reduction=reduction)
        compiled = torch.compile(sst.linear_cross_entropy, backend="eager", fullgraph=True)
        loss = compiled(hidden, weight, target, reduction=reduction).sum()
        with torch.cuda.graph(graph, stream=side):
            (found,) = torch.autograd.grad(loss, weight, retain_graph=True)
        graph.replay()
        assert found.isnan().all()


@REDUCTIONS
def test_more_than_2_31_logits(reduction):
    tokens, vocab = 16400, 131073
    hidden, weight = (torch.zeros(n, 8, dtype=torch.bfloat16) for n in (tokens, vocab))
    hidden[-1, 0], weight[-1, 0] = 2, 4
    target = torch.full((tokens,), vocab - 1)
    loss, by_weight = both_ways(hidden, weight.requires_grad_(), target, reduction=reduction)
    total, share = vocab - 1 + math.exp(8), 1 / tokens if reduction == "mean" else 1
    assert_close(loss, share * ((tokens - 1) * math.log(vocab) + math.log(total) - 8))
    expected = [2 * share / total, 2 * share * (math.exp(8) / total - 1)]
    assert_close(by_weight[-2:, 0], expected, rtol=2**-7, atol=0)


def test_float32_follows_torchs_choice_of_tf32():
    hidden, weight, target = torch.randn(256, 512), torch.randn(512, 512), torch.arange(256)
    exact = F.cross_entropy(hidden.double() @ weight.double().T, target, reduction="none")
    errors = []
    for precision in "high", "highest":
        torch.set_float32_matmul_precision(precision)
        losses = sst.linear_cross_entropy(hidden, weight, target, reduction="none")
        errors.append(relative_error(losses, exact))
    assert errors[1] < 1e-6 < 1e-5 < errors[0] < 1e-3


@pytest.mark.parametrize("vocab", [1025, 1028, 1087])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_logits_of_an_odd_vocabulary_are_contiguous_and_right(vocab, autocast):
    hidden, weight, _ = problem(3 * 347, vocab, 24)
    module = sst.VocabParallelEmbedding.from_full(weight.float() if autocast else weight)
    exact = [each.detach().double().requires_grad_() for each in (hidden, weight)]
    with torch.autocast("cuda", torch.bfloat16, autocast):
        logits = module.logits(hidden.view(3, 347, 24))
    expected, incoming = F.linear(*exact).view(logits.shape), torch.randn_like(logits)
    assert logits.is_contiguous()
    found = logits, *torch.autograd.grad(logits, [hidden, module.weight], incoming)
    wanted = expected, *torch.autograd.grad(expected, exact, incoming.double())
    for each, right in zip(found, wanted, strict=True):
        assert_close(each, right, rtol=2**-8, atol=1e-3)
