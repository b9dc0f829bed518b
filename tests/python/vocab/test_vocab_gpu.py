"""What only a GPU shows of the embedding: streams, waits, graphs and very large tensors."""

import math

import pytest
import torch

import shardstep as ss
import shardstep.torch as sst
from support import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

Embedding = sst.VocabParallelEmbedding


def step(module, ids):
    loss = module.cross_entropy(module.logits(module(ids)), ids)
    return loss.detach(), *torch.autograd.grad(loss, module.weight)


def test_ids_on_another_device_are_refused():
    with pytest.raises(ValueError, match="ids is on device cpu, expected cuda:0"):
        Embedding(4, 2)(torch.zeros(1, dtype=torch.int64, device="cpu"))


def test_a_table_of_more_than_2_31_elements():
    rows, width = (1 << 19) + 3, 4096
    module = Embedding.from_shard(torch.zeros(rows, width, dtype=torch.bfloat16), rows)
    module.weight.data[-1] = 5
    ids = torch.full((rows,), rows - 1)
    ids[-1] = rows - 2
    out = module(ids)
    assert (out[:-1].min().item(), out[-1].max().item()) == (5, 0)
    incoming = out.detach().zero_()
    incoming[-3:] = torch.tensor([[1], [2], [4]])
    module(ids).backward(incoming)
    assert module.weight.grad[-2:].unique(dim=1).tolist() == [[4], [3]]
    assert not module.weight.grad[:-2].any()


def test_logits_of_more_than_2_31_elements_take_only_their_gradient():
    tokens, vocab = 16400, 131073
    logits, target = (
        torch.zeros(tokens, vocab, dtype=torch.bfloat16),
        torch.full((tokens,), vocab - 1),
    )
    logits[-1, -1] = 8
    module = Embedding(vocab, 1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    losses = module.cross_entropy(logits.requires_grad_(), target, reduction="none")
    losses.sum().backward()
    assert torch.cuda.max_memory_allocated() - before <= logits.nbytes + (4 << 20)
    total = vocab - 1 + math.exp(8)
    assert_close(losses[-2:], [math.log(vocab), math.log(total) - 8])
    assert_close(logits.grad[-1, -2:], [1 / total, math.exp(8) / total - 1], rtol=2**-8)


def test_no_call_waits_for_the_device_and_all_follow_the_stream():
    module, ids, side = Embedding(1 << 18, 64), torch.randint(100, (300,)), torch.cuda.Stream()
    expected, late = step(module, ids), torch.zeros_like(ids)
    side.wait_stream(torch.cuda.default_stream())
    with torch.cuda.stream(side):
        step(module, late)
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        found = step(module, late.copy_(ids))
        assert not side.query()
    side.synchronize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_result_on_a_given_stream_is_ready_for_its_consumer():
    import cupy

    embedding, side = (
        ss.VocabEmbedding(cupy.arange(8, dtype="f").reshape(4, 2), 4, 0),
        torch.cuda.Stream(),
    )
    ids, into = cupy.array([3, 3]), cupy.zeros((4, 2), "f")
    embedding.backward(ids, embedding.forward(ids))
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
    out = embedding.forward(ids, stream=side)
    assert cupy.from_dlpack(out).tolist() == [[6, 7], [6, 7]]
    assert embedding.backward(ids, out, into)[3].tolist() == [12, 14]


@pytest.mark.parametrize("rows", [100, 1 << 18], ids=["small", "with the sort on its own stream"])
def test_a_cuda_graph_replays_it(rows):
    module, ids = Embedding(rows, 64), torch.zeros(300, dtype=torch.int64)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step(module, ids)
        with torch.cuda.graph(graph, stream=side):
            found = step(module, ids)
        ids.random_(100)
        graph.replay()
        torch.testing.assert_close(found, step(module, ids), rtol=0, atol=0)
        ids[5] = -7
        graph.replay()
    side.synchronize()
    with pytest.raises(IndexError, match="is -7"):
        module.check()
