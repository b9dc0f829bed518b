"""The tied head with its loss over a sharded vocabulary, and ranks whose batches differ."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor

import inside
import reference
import shardstep.torch as sst
from networks import mesh_of, whole
from support import assert_close, bits, relative_error

Embedding = sst.VocabParallelEmbedding
ALL = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01, "temperature": 0.8}


def follows_float64(comm):
    results = []
    for vocab, tokens, dtype, options in [
        (2, 5, torch.float32, {}),
        (2, 5, torch.bfloat16, {"reduction": "none"}),
        (1003, 0, torch.float32, {"reduction": "sum"}),
        (70, 4100, torch.bfloat16, ALL),
        (1003, 40, torch.float16, {"reduction": "none", "return_entropy": True, **ALL}),
        (1003, 40, torch.float32, {"return_entropy": True}),
        (1003, 9, torch.bfloat16, ALL),
        (513, 18, torch.float32, {}),  # Of two ranks, one keeps factors and the other sums.
    ]:
        given = [torch.randn(tokens, 24), torch.randn(vocab, 24) / 4, torch.randn(vocab)]
        hidden, table, bias = (each.to(dtype).requires_grad_() for each in given)
        exact = [each.detach().double().requires_grad_() for each in (hidden, table, bias)]
        target = torch.randint(vocab, (tokens,))
        target[1:14:4] = -1
        module = Embedding.from_full(table)
        own = slice(module.vocab_start, module.vocab_end)
        before = inside.bytes_sent(module)
        found = module.linear_cross_entropy(
            hidden, target, linear_bias=bias[own], ignore_index=-1, **options
        )
        entropy = options.pop("return_entropy", False)
        found = found if entropy else (found,)
        expected = reference.head(*exact[:2], target, exact[2], ignore_index=-1, **options)
        expected = expected[: len(found)]
        incoming = [torch.rand(each.shape) for each in found]
        torch.autograd.backward(found, incoming)
        torch.autograd.backward(expected, [each.double() for each in incoming])
        sent = inside.bytes_sent(module) - before
        labelled = int((target >= 0).sum())
        assert sent <= labelled * (20 * (comm.world_size - 1) + 2 * 4 * 24) + 32
        for each, right in zip(found, expected, strict=True):
            assert_close(each, right, atol=1e-5)
        gradients = hidden.grad, whole(module.weight.grad), bias.grad[own]
        wanted = exact[0].grad, exact[1].grad, exact[2].grad[own]
        for each, right in zip(gradients, wanted, strict=True):
            assert (each - right).norm() <= (torch.finfo(dtype).eps + 1e-5) * right.norm()
        results += [*map(bits, found), bits(hidden.grad)]
    return results


@pytest.mark.parametrize("world", [2, 3])
def test_the_sharded_head_follows_float64_and_is_alike_on_all_ranks(on_ranks, world):
    first, *others = on_ranks(world, follows_float64)
    assert all(each == first for each in others)


def gathers(comm):
    for vocab in 2, 7, 9:
        table = torch.randn(vocab, 4, requires_grad=True)
        hidden, incoming = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 3, vocab)
        module = Embedding.from_full(table)
        logits, expected = module.logits(hidden, gather=True), hidden @ table.T
        found = torch.autograd.grad(logits, [hidden, module.weight], incoming)
        wanted = torch.autograd.grad(expected, [hidden, table], incoming)
        torch.testing.assert_close([logits, *map(whole, found)], [expected, *wanted])


@pytest.mark.parametrize("world", [1, 3])
def test_gathered_logits_have_all_the_columns(on_ranks, world):
    on_ranks(world, gathers)


def different_batches(comm):
    module, same, hidden = Embedding(5, 8), torch.tensor([1, 4, -100]), torch.randn(3, 8)
    opt = sst.AdamW(module.parameters())
    calls = {
        "forward": lambda ids: module(ids.clamp(0)).sum(),
        "cross_entropy": lambda ids: module.cross_entropy(module.logits(hidden), ids),
        "linear_cross_entropy": lambda ids: module.linear_cross_entropy(hidden, ids),
    }
    for name, call in calls.items():
        for other in [4, 1, -100], [1, 4, 2], [1, 9, -100]:
            with pytest.raises(IndexError, match=f"^{name}: the ranks were given diff"):  # noqa: PT012
                result = call(torch.tensor(other) if comm.rank == 1 else same)
                assert result.isnan()
                result.square().backward()
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "shardstep", RuntimeWarning)
                    opt.step()
                    assert (opt.report.reason, opt.skipped_steps > 0) == ("nonfinite", True)
                opt.zero_grad()
                module.check()
        assert call(same.int() if comm.rank else same).isfinite()
    module.check()


def test_different_batches_are_an_error_on_every_rank(on_ranks):
    on_ranks(3, different_batches)


class Tied(nn.Module):
    def __init__(self, comm):
        super().__init__()
        self.tokens = Embedding.from_full(torch.randn(11, 8) / 2, comm=comm)

    def forward(self, ids):
        return self.tokens.linear_cross_entropy(self.tokens(ids).tanh(), ids.roll(1, -1))


def with_fsdp(comm):
    mesh = init_device_mesh(torch.ones(1).device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    model, ids = Tied(mesh["tp"]), torch.randint(11, (2, 6))
    exact = whole(model.tokens.weight).double().requires_grad_()
    fully_shard(model, mesh=mesh["dp"])
    with pytest.raises(ValueError, match="only gathered inside the forward pass"):
        model.tokens.linear_cross_entropy(torch.ones(6, 8), ids[0])
    model(ids[mesh["dp"].get_local_rank()]).backward()
    reference.head(exact[ids].tanh(), exact, ids.roll(1, -1))[0].backward()
    assert relative_error(whole(model.tokens.weight.grad), exact.grad) < 1e-6


def test_it_works_on_one_axis_with_fsdp2_on_another(on_ranks):
    on_ranks(4, with_fsdp)


def dtensor_weights(comm):
    head, hidden, target = nn.Linear(4, 6), torch.ones(3, 4), torch.arange(3)
    expected = sst.linear_cross_entropy(hidden, head.weight, target)
    replicated = distribute_tensor(head.weight, mesh_of(2), [Replicate()])
    assert sst.linear_cross_entropy(hidden, replicated, target) == expected
    for weight in fully_shard(head, mesh=mesh_of(2)).weight, Embedding(6, 4).weight:
        with pytest.raises(TypeError, match=r"emb\.linear_cross_entropy.*fuse_head"):
            sst.linear_cross_entropy(hidden, weight, target)


def test_a_sharded_dtensor_is_refused_by_the_function(on_ranks):
    on_ranks(2, dtensor_weights)
