"""Problems for the head with its loss, and their check against torch in float64."""

import math

import torch

import reference
import shardstep.torch as sst
from support import bits


def problem(shape, vocab, width, dtype=torch.float32):
    """An input, a weight and a bias that want gradients, and a target."""
    floats = torch.randn(*shape, width), torch.randn(vocab, width) / 4, torch.randn(vocab)
    return [each.to(dtype).requires_grad_() for each in floats], torch.randint(vocab, shape)


def ours(tensors, target, **options):
    return sst.linear_cross_entropy(*tensors[:2], target, linear_bias=tensors[2], **options)


def assert_follows_float64(tensors, target, entropy=False, scale=1, **options):
    """Return the bits of the results and the gradients."""
    exact = [each.detach().to(tensors[0].dtype).double() for each in tensors[:2]]
    # torch's entropy has no gradient at minus infinity.
    exact = [each.requires_grad_() for each in (*exact, tensors[2].detach().double().clamp(-1e4))]
    expected = reference.head(*exact[:2], target, exact[2], **options)[: 1 + entropy]
    results = ours(tensors, target, return_entropy=entropy, **options)
    results = results if entropy else (results,)
    generator = torch.Generator(target.device).manual_seed(0)
    incoming = [scale * torch.randn(each.shape, generator=generator) for each in expected]
    for found, wanted in zip(results, expected, strict=True):
        assert found.dtype == torch.float32
        slack = 2e-5 * (target.numel() if options.get("reduction") == "sum" else 1)
        torch.testing.assert_close(found.double(), wanted, rtol=1e-5, atol=slack, equal_nan=True)
    gradients = torch.autograd.grad(results, tensors, incoming)
    wanted = torch.autograd.grad(expected, exact, [each.double() for each in incoming])
    # The gradient is rounded once. On a GPU, so is the logits' gradient on its way there.
    for found, right, of in zip(gradients, wanted, tensors, strict=True):
        assert (found.dtype, found.shape) == (of.dtype, of.shape)
        limits = torch.finfo(tensors[0].dtype if of.is_cuda else of.dtype)
        bound = (limits.eps * (1 if of.is_cuda else 0.5) + 1e-5) * right.nan_to_num().norm()
        floor = (limits.tiny * limits.eps + 2e-6 * scale) * math.sqrt(right.numel())
        assert (found.double() - right.nan_to_num()).norm() <= bound + floor
    return [bits(each.flatten()) for each in (*results, *gradients)]
