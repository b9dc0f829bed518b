"""Under `offload="all"` no program gets another result."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardstep.torch as sst
from inside import host_gradients
from twins import BF16, Run, assert_same, assert_twins, everything, report_of


def same_as_resident(program, **options):
    assert_twins("all", program, **{"max_grad_norm": 1.0} | options)


def gradients(run):
    return [None if it.grad is None else it.grad.clone() for it in run.params]


def test_a_gradient_is_a_tensor_on_the_weights_device(device):
    def program(run):
        run.backward(0)
        for param in run.params:
            assert (param.grad.device, param.grad.dtype) == (param.device, param.dtype)
            assert type(param.grad) is torch.Tensor
        torch.save(run.params[0].grad, file := io.BytesIO())
        seen = gradients(run), run.params[1].grad.cpu().clone(), repr(run.params[1].grad)
        run.step()
        return seen, torch.load(io.BytesIO(file.getvalue()))

    same_as_resident(program)


def test_small_gradients_stay_beside_those_that_leave(device, monkeypatch):
    def program(run):
        run.backward(0)
        run.backward(1)
        assert [type(it.grad) is torch.Tensor for it in run.params] == [1, not run.offload, 1]
        run.step()

    monkeypatch.undo()
    monkeypatch.setattr(host_gradients, "DEVICE_TYPES", {"cpu", "cuda"})
    same_as_resident(program, specs=[((size,), BF16) for size in (100, 32768, 32767)])


def test_backward_passes_of_two_threads_all_count(device, monkeypatch):
    monkeypatch.undo()
    (param,) = (run := Run("all", [((1 << 16,), torch.float32)])).params
    for _ in range(8):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: param.sum().backward(), range(60)))
        assert param.grad.unique().tolist() == [60]
        run.opt.zero_grad()


def test_ctrl_c_in_a_backward_pass_loses_no_earlier_gradient(device, monkeypatch):
    """It comes in the hook that runs last before torch adds, if Python could raise it there."""

    def interrupt(_):
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    if device == "cpu":
        monkeypatch.undo()
    for threads in True, False:
        (param,) = (run := Run("all", [((1 << 16,), torch.float32)])).params
        param.sum().backward()
        loss, node = param.sum(), torch.autograd.graph.get_gradient_edge(param).node
        param.register_hook(lambda _, node=node: node.register_prehook(interrupt) and None)
        with torch.autograd.set_multithreading_enabled(threads), suppress(KeyboardInterrupt):
            loss.backward()
        assert param.grad.unique().tolist() == [1 + (threads and device != "cpu")]
        del run


def test_clearing_a_parameters_hooks_loses_no_gradient(device):
    def program(run):
        run.backward(0)
        (run.params[0]._post_accumulate_grad_hooks or {}).clear()
        run.backward(1)
        run.backward(2)
        run.step()

    same_as_resident(program)


def test_an_unused_gradient_is_measured_only_on_its_way(device):
    run = Run("all", [((9000,), torch.float32)])
    for _ in range(2):
        run.params[0].sum().backward()
    with torch._C.DisableTorchFunctionSubclass():
        run.params[0].grad.data.mul_(10)
    run.opt.step()
    assert run.opt.report.grad_norm == pytest.approx(2 * 9000**0.5)


@pytest.mark.parametrize("between", ["nothing", "model", "optimizer", "zeros", "look"])
def test_several_backward_passes(device, between):
    def program(run):
        for step in range(2):
            for seed in range(3):
                if between == "model":
                    nn.ParameterList(run.params).zero_grad()
                elif between in ("optimizer", "zeros"):
                    run.opt.zero_grad(set_to_none=between != "zeros")
                elif between == "look" and seed == 1:
                    gradients(run)
                run.backward(3 * step + seed, [[0, 1], None, [1, 2, 3]][seed])
            run.step()

    same_as_resident(program)


def replace(params):
    params[0].grad = torch.full_like(params[0], 3)


def remove(params):
    params[3].grad = None


def move_to_another(params):
    params[4].grad, params[3].grad = params[3].grad, None


def share(params):
    params[4].grad = params[3].grad


def through_dlpack(params):
    torch.from_dlpack(params[1].grad).mul_(3)


def unseen_by_python(params):
    with torch._C.DisableTorchFunctionSubclass():
        params[1].grad.mul_(5)


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda params: nn.utils.clip_grad_norm_(params, 0.5),
        lambda params: params[0].grad.data.mul_(2),
        lambda params: torch._foreach_mul_([each.grad for each in params], 0.25),
        lambda params: torch.add(params[1].detach(), 1, out=params[1].grad),
        replace,
        remove,
        move_to_another,
        share,
        through_dlpack,
        unseen_by_python,
    ],
)
def test_whatever_is_done_before_the_step_counts(device, change, again):
    def program(run):
        results = []
        for seed in range(2):
            run.backward(seed)
            results.append(change(run.params))
            if again:
                run.backward(seed + 2)
            results = copy.deepcopy(results)
            run.step()
        return results

    specs = [((33, 20), BF16), ((20,), torch.float32), ((7,), BF16), *[((9000,), BF16)] * 2]
    same_as_resident(program, specs=specs)


def test_a_grad_scaler_unscales_and_skips(device):
    def program(run):
        scaler = torch.amp.GradScaler(device, init_scale=64.0)
        for seed in range(3):
            scaler.scale(run.loss(seed) * (torch.inf if seed == 1 else 1)).backward()
            scaler.unscale_(run.opt)
            scaler.step(run.opt)
            scaler.update()
            run.seen.append(report_of(run.opt))
            run.opt.zero_grad()
        return scaler.get_scale()

    same_as_resident(program, specs=[((33, 20), torch.float32), ((9000,), torch.float32)])


def test_a_change_after_a_refused_step_or_between_two_steps_counts(device):
    def program(run):
        run.backward(0)
        run.opt.param_groups[0]["lr"] = -1
        with pytest.raises(ValueError, match="lr"):
            run.opt.step()
        run.opt.param_groups[0]["lr"] = 0.1
        for _ in range(2):
            run.params[0].grad.data.mul_(2)
            run.opt.step()
            run.seen.append(report_of(run.opt))

    same_as_resident(program)


def test_a_loss_scale_that_changes_after_the_backward_pass_counts(device):
    def program(run):
        run.backward(0)
        run.opt.loss_scale = 4.0
        run.step()
        run.opt.loss_scale = "dynamic"
        saved = run.opt.state_dict()
        saved["param_groups"][0]["loss_scale"] = 8.0, 0
        run.opt.scale(run.loss(1, [0, 1])).backward()
        run.opt.load_state_dict(saved)
        run.step()

    same_as_resident(program)


def test_a_gradient_that_is_kept_stays_as_it_was(device):
    def program(run):
        kept = []
        for seed in range(3):
            run.backward(seed)
            kept += [run.params[0].grad, run.params[3].grad[10:].data]
            run.step()
        return kept

    same_as_resident(program)


def test_gradients_that_the_program_has_placed_stay_there(device):
    def program(run):
        flat = torch.zeros(9000, dtype=BF16)
        run.params[3].grad = flat.view(-1)
        run.backward(0)
        flat.mul_(3)
        run.step()
        return flat

    same_as_resident(program)


def test_autograd_grad_leaves_the_gradients_alone(device):
    def program(run):
        found = [torch.autograd.grad(run.loss(0), run.params), gradients(run)]
        run.backward(1)
        found.append(torch.autograd.grad(loss := run.loss(2), run.params, retain_graph=True))
        loss.backward(inputs=run.params[:2])
        run.step()
        return found

    same_as_resident(program)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_gradients_with_a_graph_of_their_own(device):
    def program(run):
        run.backward(0)
        run.params[1].pow(3).sum().backward(create_graph=True)
        run.params[1].grad.square().sum().backward()
        run.step()

    same_as_resident(program)


def test_a_sparse_gradient_is_added_to_a_dense_one(device):
    def program(run):
        run.backward(0)
        nn.functional.embedding(torch.tensor([1, 5]), run.params[0], sparse=True).sum().backward()
        run.step()

    same_as_resident(program, specs=[((9, 4), torch.float32)])


def test_a_nan_in_the_last_gradient_changes_nothing(device):
    run = Run("all").train()
    before = everything(run.opt)
    (run.params[0].sum() * torch.nan + run.loss(3)).backward()
    with pytest.warns(RuntimeWarning, match='"p0"'):  # noqa: PT031
        run.opt.step()
        assert run.opt.skipped_steps == 1
    assert_same(everything(run.opt), before)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_backward_pass_that_fails_half_way_leaves_no_trace(device, earlier):
    def fail(_):
        raise torch.OutOfMemoryError

    def program(run):
        if earlier:
            run.backward(5)
        hook = run.params[1].register_hook(fail)
        with pytest.raises(torch.OutOfMemoryError):
            run.backward(0)
        hook.remove()
        run.opt.zero_grad()
        run.train(first=1)

    same_as_resident(program)


@pytest.mark.parametrize("first", [True, False])
def test_the_programs_own_hooks_see_and_change_gradients(device, first):
    def program(run):
        kept = []

        def after(param):
            param.grad.data.mul_(2)
            kept.append(param.grad)

        if first:
            run.opt = None
        run.params[0].register_hook(lambda gradient: gradient + 1)
        run.params[3].register_post_accumulate_grad_hook(after)
        run.opt = run.opt or run.optimizer(run.offload)
        for seed in range(2):
            run.backward(seed)
            kept[-1].data.add_(1)
            run.step()

    same_as_resident(program)


def test_two_optimizers_of_the_same_parameters(device):
    def program(run):
        other = run.optimizer(run.offload)
        for seed in range(2):
            run.backward(seed)
            run.backward(seed + 2)
            other.step()
            run.step()
        return everything(other), report_of(other)

    same_as_resident(program)


class Tied(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.table, self.reentrant = nn.Embedding(300, 32), reentrant
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))

    def run(self, function, hidden):
        if self.reentrant is None:
            return function(hidden)
        return checkpoint(function, hidden, use_reentrant=self.reentrant)

    def forward(self, ids):
        hidden = self.table(ids)
        for block in [*self.blocks, self.blocks[0]]:
            hidden = self.run(block, hidden).tanh()
        return self.run(lambda it: it @ self.table.weight.T, hidden).float().logsumexp(-1).mean()


@pytest.mark.parametrize(
    ("reentrant", "compiled"), [(None, False), (True, False), (False, False), (None, True)]
)
def test_a_model_with_tied_and_reused_weights(device, reentrant, compiled):
    def trained(offload):
        torch.manual_seed(0)
        model = Tied(reentrant).to(BF16)
        opt, reports = sst.Muon.for_model(model, max_grad_norm=0.1, offload=offload), []
        forward = torch.compile(model, backend="aot_eager") if compiled else model
        for step in range(3):
            for size in range(1 + step):
                forward(torch.randperm(300)[: 20 + size]).backward()
            opt.step()
            reports.append(report_of(opt))
            model.zero_grad()
        return reports, everything(opt), list(copy.deepcopy(model).state_dict().values())

    assert_same(trained("all"), trained(None))


def test_lazy_parameters_train(device):
    def trained(offload):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.LazyLinear(5))
        opt = sst.AdamW(model.parameters(), offload=offload)
        for _ in range(3):
            model(torch.ones(2, 3)).sum().backward()
            opt.step()
            opt.zero_grad()
        return everything(opt)

    assert_same(trained("all"), trained(None))


@pytest.mark.gpu
def test_a_backward_pass_on_a_side_stream(cuda):
    def program(run):
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for seed in range(3):
                run.backward(seed)
                run.backward(seed + 3)
                run.step()
        torch.cuda.current_stream().wait_stream(side)

    same_as_resident(program, specs=[((1 << 24,), BF16)] * 4)
