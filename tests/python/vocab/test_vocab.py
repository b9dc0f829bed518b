"""The embedding and its loss in one process, against torch in float64."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import shardstep as ss
import shardstep.torch as sst
from support import DTYPES, assert_close, bits, laid_out, plain_adamw

Embedding = sst.VocabParallelEmbedding
WIDTHS = st.sampled_from([0, 1, 3, 8, 24, 257, 2056, 8200])
LAYOUTS = st.sampled_from(["plain", "offset", "reversed", "padded"])


def assert_rounded(actual, exact, slack):
    """Within half a unit in the last place of its dtype, and float32's `slack` on the way."""
    limits = torch.finfo(actual.dtype)
    assert_close(actual, exact, limits.eps / 2, slack + limits.tiny * limits.eps)


@given(
    shape=st.lists(st.sampled_from([0, 1, 2, 7, 13]), max_size=3),
    vocab=st.sampled_from([1, 2, 5, 300]),
    width=WIDTHS,
    dtype=st.sampled_from(DTYPES),
    index=st.sampled_from([torch.int32, torch.int64]),
    padding=st.sampled_from([None, 0, -1]),
    layout=LAYOUTS,
)
def test_the_lookup_and_its_gradient_are_torchs(
    device, shape, vocab, width, dtype, index, padding, layout
):
    table, ids = torch.randn(vocab, width, dtype=dtype), torch.randint(vocab, shape, dtype=index)
    incoming = torch.randn(*shape, width, dtype=dtype)
    exact = table.double().requires_grad_()
    expected = exact[ids.long()]
    expected.backward(incoming.double())
    if padding is not None:
        exact.grad[padding] = 0
    gradients = []
    for how in "plain", layout:
        module = Embedding.from_full(table, padding)
        module.weight.data = laid_out(table, how)
        out = module(laid_out(ids, how))
        assert out.dtype == dtype
        assert torch.equal(out.double(), expected)
        out.backward(laid_out(incoming, how))
        assert_rounded(module.weight.grad, exact.grad, 1e-6 * math.sqrt(ids.numel()) * 4)
        gradients.append(bits(module.weight.grad.flatten()))
    assert gradients[0] == gradients[1]


@pytest.mark.parametrize("width", [5, 264])
@pytest.mark.parametrize(
    "dtypes", [(a, b) for a in DTYPES for b in DTYPES if b in (a, torch.float32)], ids=str
)
def test_into_adds_and_touches_only_the_rows_used(device, dtypes, width):
    # Runs on both sides of each length at which they are cut.
    ids = torch.arange(0, 16, 2).repeat_interleave(torch.tensor([1, 2, 31, 32, 33, 64, 65, 1000]))
    ids = ids[torch.randperm(len(ids))]
    incoming = torch.randint(-2, 3, (len(ids), width)).to(dtypes[0])
    into = (
        torch.ones(width, 16, dtype=dtypes[1]).T
        if width == 5
        else torch.ones(16, width, dtype=dtypes[1])
    )
    into[1::2] = -0.0
    expected = into.double().index_add(0, ids, incoming.double()).to(into.dtype)
    embedding = ss.VocabEmbedding(torch.zeros(16, width, dtype=dtypes[0]), 16, 0)
    assert embedding.backward(ids, incoming, into=into) is into
    assert bits(into) == bits(expected)


def test_backward_gives_the_same_bits_20_times(device):
    ids = (torch.rand(20000) ** 6 * 500).long()
    embedding, incoming = ss.VocabEmbedding.from_full(torch.zeros(500, 72)), torch.randn(20000, 72)
    module, logits = Embedding(4099, 1), torch.randn(50, 4099, requires_grad=True)
    results = set()
    for _ in range(20):
        loss = module.cross_entropy(logits, ids[:50], label_smoothing=0.1)
        gradients = (
            torch.from_dlpack(embedding.backward(ids, incoming)),
            *torch.autograd.grad(loss, logits),
        )
        results.add((bits(loss), *map(bits, gradients)))
    assert len(results) == 1


@given(
    shape=st.lists(st.sampled_from([0, 1, 3, 9]), max_size=2),
    vocab=st.sampled_from([1, 2, 7, 8, 15, 600, 8192, 8207, 20001]),
    dtype=st.sampled_from(DTYPES),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    ignored=st.sampled_from([-100, 0]),
    shift=st.sampled_from([0, -3000]),
    layout=LAYOUTS,
)
def test_the_loss_and_its_gradient_are_torchs(
    device, shape, vocab, dtype, reduction, smoothing, ignored, shift, layout
):
    logits, target = (4 * torch.randn(*shape, vocab) + shift).to(dtype), torch.randint(vocab, shape)
    target.view(-1)[1::3] = ignored
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
    exact = logits.double().requires_grad_()
    expected = F.cross_entropy(exact.view(-1, vocab), target.view(-1), **options)
    expected = expected.view(shape if reduction == "none" else ())
    incoming = torch.rand(expected.shape)
    expected.backward(incoming.double())
    results = []
    for how in "plain", layout:
        ours = laid_out(logits, how).requires_grad_()
        loss = Embedding(vocab, 1).cross_entropy(ours, laid_out(target.int(), how), **options)
        loss.backward(laid_out(incoming, how))
        assert loss.dtype == torch.float32
        # The mean of the logits is a float32.
        slack = 1e-6 + 2e-7 * smoothing * -shift * (target.numel() if reduction == "sum" else 1)
        torch.testing.assert_close(loss.double(), expected, rtol=1e-6, atol=slack, equal_nan=True)
        assert_rounded(ours.grad, exact.grad.nan_to_num(), 1e-6)
        results.append((bits(loss.flatten()), bits(ours.grad.flatten())))
    assert results[0] == results[1]


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_extreme_logits_give_what_torch_gives(device, smoothing):
    logits = torch.zeros(6, 40)
    logits[0, 1:], logits[1], logits[2, 20], logits[3, 39] = (
        -math.inf,
        -math.inf,
        math.inf,
        math.nan,
    )
    logits[4, 0], logits[5, 7] = 1e30, -1e30
    target, options = torch.zeros(6).long(), {"reduction": "none", "label_smoothing": smoothing}
    results = []
    for loss_of, each in (
        (Embedding(40, 1).cross_entropy, logits),
        (F.cross_entropy, logits.double()),
    ):
        loss = loss_of(each.requires_grad_(), target, **options)
        results.append([loss.float(), torch.autograd.grad(loss.sum(), each)[0].float()])
    torch.testing.assert_close(*results, equal_nan=True)


def test_an_ignored_token_is_not_read(device):
    logits = torch.tensor([[math.nan] * 20, [0.0] * 20], requires_grad=True)
    loss = Embedding(20, 1).cross_entropy(logits, torch.tensor([-100, 3]))
    loss.backward()
    assert_close(loss, math.log(20))
    assert not logits.grad[0].any()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tied_model_under_autocast_follows_torch(device, compiled):
    ours, middle, ids = Embedding(50, 16), nn.Linear(16, 16), torch.randint(50, (4, 9))
    table = ours.weight.detach().clone().requires_grad_()

    def our_loss(ids):
        return ours.cross_entropy(ours.logits(middle(ours(ids)).tanh())[:, :-1], ids[:, 1:])

    def their_loss(ids):
        logits = F.linear(middle(F.embedding(ids, table)).tanh(), table)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())

    results = []
    for loss_of, weight in (our_loss, ours.weight), (their_loss, table):
        with torch.autocast(device, torch.bfloat16):
            loss = (torch.compile(loss_of, backend="aot_eager") if compiled else loss_of)(ids)
        results.append([loss, *torch.autograd.grad(loss, [weight, middle.weight])])
    torch.testing.assert_close(*results, rtol=0.01, atol=1e-3)


def test_a_frozen_table_still_passes_gradients_on(device):
    module, hidden = Embedding(5, 3).requires_grad_(False), torch.randn(2, 3, requires_grad=True)
    ids = torch.tensor([1, 4])
    assert not module(ids).requires_grad
    ours = torch.autograd.grad(module.cross_entropy(module.logits(hidden), ids), hidden)
    theirs = torch.autograd.grad(F.cross_entropy(hidden @ module.weight.T, ids), hidden)
    torch.testing.assert_close(ours, theirs)


def test_the_result_may_be_changed_in_place_and_the_ids_may_not(device):
    module, ids = Embedding(3, 2), torch.tensor([2, 2])
    module(ids).mul_(3).sum().backward()
    assert module.weight.grad.tolist() == [[0, 0], [0, 0], [6, 6]]
    out = module(ids)
    ids.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_a_new_table_is_normal_and_can_be_copied(device):
    module = Embedding(3000, 700, padding_idx=-1)
    assert (module.padding_idx, module.weight[-1].any().item()) == (2999, False)
    assert_close(torch.stack([module.weight.mean(), module.weight.std()]), [0, 1], atol=0.005)
    assert module.weight[:, 0].unique().numel() > 2990
    expected = module(ids := torch.tensor([7]))
    torch.save(module, file := io.BytesIO())
    for twin in copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert torch.equal(twin.half()(ids), expected.half())


def test_a_new_table_is_a_plain_parameter_that_follows_torchs_seed(device):
    first, second = (Embedding(5, 3).weight for _ in range(2))
    assert (type(first), torch.equal(first, second)) == (nn.Parameter, False)
    torch.manual_seed(0)
    assert torch.equal(Embedding(5, 3).weight, first)


def test_numpy_trains_it_without_torch():
    table, ids = np.ones((4, 2), "f"), np.array([[3], [1]], "i")
    embedding = ss.VocabEmbedding.from_full(table)
    opt = plain_adamw({"table": embedding.weight})
    opt.step({"table": embedding.backward(ids, embedding.forward(ids))})
    out = np.empty((4, 2), "f")
    assert embedding.forward(np.arange(4)[::-1], out=out) is out
    assert out[:, 0].tolist() == pytest.approx([0.9, 1, 0.9, 1])
    assert (table == 1).all()


def core():
    return ss.VocabEmbedding(torch.ones(4, 2), 4, 0)


def ids():
    return torch.tensor([0, 1, 2])


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ss.VocabEmbedding(torch.ones(4), 4, 0), ValueError, "two axes"),
        (lambda: ss.VocabEmbedding.from_full(torch.ones(4, 1, 1)), ValueError, "two axes"),
        (lambda: ss.VocabEmbedding(torch.ones(2, 4).T, 4, 0), ValueError, "contiguous"),
        (lambda: ss.VocabEmbedding(torch.ones(4, 2), 8, 0), ValueError, "gap.*expected a comm"),
        (lambda: ss.VocabEmbedding(torch.ones(4, 2), 4, 1), ValueError, "within the vocabulary"),
        (
            lambda: ss.VocabEmbedding(torch.ones(4, 2), 4, 0, None, 4),
            ValueError,
            "padding_idx is 4",
        ),
        (lambda: ss.VocabEmbedding(torch.ones(4, 2).double(), 4, 0), TypeError, "float64"),
        (lambda: core().forward(torch.ones(3)), TypeError, "ids has dtype float32, expected int64"),
        (lambda: core().forward(ids(), out=torch.ones(3, 2).half()), TypeError, "expected float32"),
        (lambda: core().backward(ids(), torch.ones(3, 3)), ValueError, r"expected \(3, 2\)"),
        (
            lambda: core().backward(ids(), torch.ones(3, 2), torch.ones(3, 2)),
            ValueError,
            "into has",
        ),
        (lambda: core().backward(ids(), (g := torch.ones(4, 2))[:3], g), ValueError, "overlaps"),
        (lambda: Embedding(0, 2), ValueError, "num_embeddings is 0"),
        (lambda: Embedding(4, 2)([1]), TypeError, "is a list"),
        (lambda: Embedding(4, 2, device="meta")(ids()), ValueError, "in memory"),
        (lambda: Embedding.from_full(torch.ones(4)), ValueError, "two axes"),
        (lambda: Embedding.from_shard(torch.ones(4, 2), 5), ValueError, "has 4 rows"),
        (lambda: Embedding(4, 2).logits(torch.ones(3)), ValueError, "last axis of 2"),
        (lambda: Embedding(4, 2).cross_entropy(torch.ones(3, 5), ids()), ValueError, r"\(3, 4\)"),
        (
            lambda: Embedding(4, 2).cross_entropy(torch.ones(3, 4), ids().float()),
            TypeError,
            "target",
        ),
        (
            lambda: Embedding(4, 2).cross_entropy(torch.ones(3, 4), ids(), 0, "max"),
            ValueError,
            "max",
        ),
        (
            lambda: Embedding(4, 2).cross_entropy(torch.ones(3, 4), ids(), 0, "sum", 2),
            ValueError,
            "is 2",
        ),
    ],
)
def test_bad_arguments(device, call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, ss.Error)


def test_a_bad_id_in_backward_is_told_too(device):
    embedding = core()
    with pytest.raises(IndexError, match="backward: an id is 4, expected 0 to 3"):  # noqa: PT012
        embedding.backward(torch.tensor([1, 4]), torch.ones(2, 2))
        embedding.check()


def test_what_would_be_silently_wrong_is_refused():
    module, logits = Embedding(4, 2), torch.ones(3, 4, requires_grad=True)
    with pytest.raises(ValueError, match="no second derivative"):
        torch.autograd.grad(module.cross_entropy(logits, ids()), logits, create_graph=True)
    with pytest.raises(ValueError, match="a trace cannot"):
        make_fx(module)(ids())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        torch.func.functional_call(
            module, {"weight": forward_ad.make_dual(*torch.ones(2, 4, 2))}, ids()
        )


def test_logits_follow_narrower_hidden_states(device):
    module = Embedding.from_full(torch.ones(4, 2))
    module.logits(torch.ones(2, dtype=torch.bfloat16)).sum().backward()
    assert torch.equal(module.weight.grad, torch.ones(4, 2))
