"""The vocabulary's calls under torch.compile, and their operators under torch's own checks."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import inside
import shardstep.torch as sst


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


def losses_of(module, ids, bias):
    hidden, target = module(ids).tanh()[:, :-1], ids[:, 1:]
    each, entropy = sst.linear_cross_entropy(
        hidden, module.weight, target, reduction="none", softcap=9.0, return_entropy=True
    )
    return (
        module.cross_entropy(module.logits(hidden, gather=True), target, label_smoothing=0.1),
        module.linear_cross_entropy(hidden, target, linear_bias=bias, z_loss=0.01),
        (each * entropy).mean(),
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_all_calls_compile_into_one_graph_at_any_size(device, backend):
    module, bias = sst.VocabParallelEmbedding(50, 16, 3), torch.randn(50, requires_grad=True)
    compiled = torch.compile(losses_of, backend=backend, fullgraph=True, dynamic=True)
    for shape, stance in ((4, 9), "default"), ((3, 21), "fail_on_recompile"):
        ids, results = torch.randint(50, shape), []
        for call in compiled, losses_of:
            with torch.compiler.set_stance(stance):
                losses = call(module, ids, bias)
            results.append([*losses, *torch.autograd.grad(sum(losses), [module.weight, bias])])
        torch.testing.assert_close(*results)


def test_the_compiler_does_not_go_through_the_modules_that_are_imported(monkeypatch):
    """It would fail if one were imported meanwhile."""

    class Importing(str):
        def __hash__(self):
            if sys._getframe(1).f_globals["__name__"].startswith("torch._dynamo"):
                looks.append(self)
            return super().__hash__()

    looks, module = [], sst.VocabParallelEmbedding(50, 16)
    monkeypatch.setitem(sys.modules, Importing("a_late_import"), sys)
    given = module, torch.randint(50, (4, 9)), torch.randn(50)
    found = torch.compile(losses_of, backend="eager", fullgraph=True)(*given)
    torch.testing.assert_close(found, losses_of(*given))
    assert not looks


@pytest.mark.gpu
def test_inductor_may_put_the_head_in_a_cuda_graph(cuda):
    hidden, weight = (torch.randn(n, 64, requires_grad=True) for n in (300, 1000))

    def loss_of(hidden, weight, target):
        with torch.autocast("cuda", torch.bfloat16):
            return sst.linear_cross_entropy(hidden, weight, target)

    compiled = torch.compile(loss_of, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        target, results = torch.randint(1000, (300,)), []
        for call in compiled, loss_of:
            loss = call(hidden, weight, target)
            found = loss.detach(), *torch.autograd.grad(loss, [hidden, weight])
            results.append([each.clone() for each in found])
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_bad_id_in_compiled_code_is_told_too(device):
    module = sst.VocabParallelEmbedding(5, 3)
    with pytest.raises(IndexError, match="an id is 7"):  # noqa: PT012
        torch.compile(module, backend="eager", fullgraph=True)(torch.tensor([7]))
        module.check()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "shardstep":
            self.calls.append((operator, arguments))
        return operator(*arguments, **(options or {}))


def test_every_operator_passes_opcheck(device, monkeypatch):
    monkeypatch.setattr(inside.head_operators, "needs_dispatcher", lambda *_: True)
    weight, bias = torch.randn(11, 8, requires_grad=True), torch.randn(11, requires_grad=True)
    ids, ops = torch.randint(11, (2, 3)), torch.ops.shardstep
    with Recorder() as recorder:
        hidden = ops.lookup(weight, ids, 3)
        loss = ops.cross_entropy(hidden @ weight.T, ids, 0, -100, 0, 0.1)[0].sum()
        loss += sst.linear_cross_entropy(hidden, weight, ids, linear_bias=bias)
        loss += sum(sst.linear_cross_entropy(hidden, weight, ids, return_entropy=True)).sum()
        loss.backward()
    assert {operator.name() for operator, _ in recorder.calls} == {f"shardstep::{n}" for n in ops}
    for operator, arguments in recorder.calls:
        forward = not operator.name().endswith(("backward", "scale"))
        leaves = [
            each.detach().requires_grad_(forward and each.is_floating_point())
            if isinstance(each, torch.Tensor)
            else each
            for each in arguments
        ]
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}
