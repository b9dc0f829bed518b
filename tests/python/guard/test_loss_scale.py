"""The dynamic loss scale, and torch's GradScaler."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import inside
import shardstep as ss
import shardstep.torch as sst
from runs import FORMAT_1, Run
from support import all_bits, assert_close, delay, plain_adamw

DATA = FORMAT_1.parent


def dynamic(**guard):
    return plain_adamw({"w": torch.ones(1)}, loss_scale="dynamic", **guard)


def feed(opt, value, times=1):
    gradient = torch.full((1,), float(value))
    return [opt.step({"w": gradient}) for _ in range(times)][-1]


def test_it_starts_at_65536_and_halves_quietly(device):
    opt = dynamic()
    assert (opt.loss_scale, feed(opt, 3 * 65536).grad_norm) == (65536, 3)
    report = feed(opt, "inf")
    assert (report.reason, report.nonfinite_names) == ("nonfinite", ["w"])
    assert (opt.loss_scale, opt.skipped_steps, feed(opt, 32768).grad_norm) == (32768, 1, 1)


def test_it_stops_at_1_and_warns_only_there(device):
    opt = dynamic()
    feed(opt, "nan", 16)
    assert (opt.loss_scale, opt.skipped_steps) == (1, 16)
    with pytest.warns(RuntimeWarning, match=r'skipped a step \(17 in all\).*"w"'):
        assert (feed(opt, "nan").skipped, opt.skipped_steps, opt.loss_scale) == (True, 17, 1)


def test_it_raises_only_at_1(device):
    opt = dynamic(nonfinite="error")
    assert feed(opt, "nan", 16).skipped
    with pytest.raises(ss.NonFiniteError):
        feed(opt, "nan")


def test_it_doubles_after_2000_good_steps_in_a_row(device):
    opt = dynamic()
    feed(opt, 1, 5)
    feed(opt, "nan")
    feed(opt, 1, 1999)
    opt.step({"w": torch.ones(1)}, skip=True)
    opt.step()
    assert opt.loss_scale == 32768
    before = torch.from_dlpack(opt.state("w")["exp_avg"]).clone()
    # The step that doubles it still divides by the old one.
    assert feed(opt, 32768).grad_norm == 1
    assert_close(torch.from_dlpack(opt.state("w")["exp_avg"]), 0.9 * before + 0.1)
    assert opt.loss_scale == 65536


def test_it_stays_finite(device):
    opt = dynamic()
    inside.set_counters(opt, loss_scale=2.0**126, good_steps=1999)
    assert (feed(opt, 2.0**126).grad_norm, opt.loss_scale) == (1, 2.0**126)


def test_it_gives_the_bits_of_the_same_fixed_scale(device):
    runs = [Run(loss_scale=scale).play("ssaas") for scale in ("dynamic", 65536)]
    assert all_bits(runs[0].opt) == all_bits(runs[1].opt)


def test_it_may_be_switched_between_windows(device):
    opt = dynamic()
    feed(opt, "nan")
    opt.loss_scale = "dynamic"
    assert opt.loss_scale == 32768
    opt.loss_scale = 4
    assert feed(opt, 8).grad_norm == 2
    opt.loss_scale = "dynamic"
    opt.accumulate({"w": torch.full((1,), 65536.0)}, count=4)
    with pytest.raises(ValueError, match="fixed at 'dynamic' while a window is open"):
        opt.loss_scale = 65536
    assert opt.step().grad_norm == 0.25


def test_other_words_are_refused():
    with pytest.raises(TypeError, match="loss_scale is 'auto', expected a number or 'dynamic'"):
        plain_adamw({"w": torch.ones(1)}, loss_scale="auto")
    with pytest.raises(TypeError, match="expected a number"):
        ss.gradient_stats({"w": torch.ones(1)}, loss_scale="dynamic")


def spoil_one_rank(comm):
    opt = dynamic(comm=comm, zero=True)
    feed(opt, "nan" if comm.rank == 1 else 1)
    return opt.loss_scale, feed(opt, 32768 * (comm.rank + 1)).grad_norm


def test_all_ranks_halve_together(on_ranks):
    assert on_ranks(2, spoil_one_rank) == [(32768, 1.5)] * 2


def differ(comm):
    with pytest.raises(ValueError, match=r"loss_scale.*dynamic"):
        plain_adamw({"w": torch.ones(1)}, comm=comm, loss_scale="dynamic" if comm.rank else 1)


def test_ranks_must_agree_on_it(on_ranks):
    on_ranks(2, differ)


def half_precision_run(make):
    """Float16 autocast, with a loss that overflows it at first."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    step = make(model.parameters())
    for x in torch.randn(12, 4, 8):
        with torch.autocast(x.device.type, torch.float16):
            loss = 50 * model(x).float().square().mean()
        model.zero_grad()
        scale = step(loss)
    return torch.nn.utils.parameters_to_vector(model.parameters()), scale


@pytest.mark.parametrize("way", ["dynamic", "GradScaler"])
def test_float16_training_follows_torchs(device, way):
    def with_scaler(opt, clip):
        scaler = torch.amp.GradScaler(device)

        def step(loss):
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(opt)
                torch.nn.utils.clip_grad_norm_(opt.param_groups[0]["params"], clip)
            scaler.step(opt)
            scaler.update()
            return scaler.get_scale()

        return step

    def ours(params):
        if way == "GradScaler":
            return with_scaler(sst.AdamW(params, eps=1e-2, max_grad_norm=1), None)
        opt = sst.AdamW(params, eps=1e-2, max_grad_norm=1, loss_scale="dynamic")

        def step(loss):
            opt.scale(loss).backward()
            opt.step()
            return opt.loss_scale

        return step

    weights, scale = half_precision_run(ours)
    expected, theirs = half_precision_run(lambda p: with_scaler(torch.optim.AdamW(p, eps=1e-2), 1))
    assert 2**7 <= scale == theirs < 2**16
    assert_close(weights, expected, atol=1e-5)


def worn():
    weight = torch.nn.Parameter(torch.ones(1))
    opt = sst.AdamW([weight], loss_scale="dynamic")
    assert opt.loss_scale == 65536
    for value in torch.nan, 1, 1:
        weight.grad = torch.full((1,), float(value))
        opt.step()
    return opt


@pytest.mark.parametrize("way", ["state dict", "save", "window", "pickle", "deepcopy", "new group"])
def test_it_survives(device, tmp_path, way):
    opt, other = worn(), sst.AdamW([torch.nn.Parameter(torch.ones(1))], loss_scale="dynamic")
    if way == "state dict":
        torch.save(opt.state_dict(), tmp_path / "state")
        other.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    elif way in ("save", "window"):
        if way == "window":
            opt.accumulate()
        opt.save(tmp_path)
        other.load(tmp_path)
    elif way == "new group":
        other = opt
        other.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
    else:
        other = copy.deepcopy(opt) if way == "deepcopy" else pickle.loads(pickle.dumps(opt))
    assert (inside.scaler(other), other.skipped_steps) == ((32768, 2), 1)
    assert other.scale(torch.tensor(2.0)) == 65536
    if way == "window":
        other.step()
        assert other.report.grad_norm == 1 / 32768


@pytest.mark.parametrize("kind", ["state dict", "checkpoint"])
def test_format_1_still_opens(kind):
    opt = sst.AdamW([torch.nn.Parameter(torch.ones(1))], loss_scale="dynamic")
    if kind == "checkpoint":
        opt.load(DATA / "checkpoint_1_dynamic")
    else:
        opt.load_state_dict(torch.load(DATA / "state_dict_1_dynamic.pt", weights_only=True))
    assert (inside.scaler(opt), opt.skipped_steps) == ((32768, 2), 1)


@pytest.mark.parametrize("saved", [(4.0, 2000), (4.0, 0.5), (0.5, 0), (4.0,)])
def test_an_impossible_state_is_refused(saved):
    opt = worn()
    packed = opt.state_dict()
    packed["param_groups"][0]["loss_scale"] = saved
    with pytest.raises(ValueError, match=r"the dynamic scale is|good_steps|loss_scale"):
        opt.load_state_dict(packed)
    assert inside.scaler(opt) == (32768, 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchs_checkpoints_of_either_kind_leave_the_programs_scale(tmp_path):
    def move(source, target, folder):
        dcp.save(source.state_dict(), checkpoint_id=folder, no_dist=True)
        dcp.load(packed := target.state_dict(), checkpoint_id=folder, no_dist=True)
        target.load_state_dict(packed)
        return inside.scaler(target)

    def fixed():
        return sst.AdamW([torch.nn.Parameter(torch.ones(1))], loss_scale=8)

    assert move(worn(), fixed(), tmp_path / "a") == (8, None)
    assert move(fixed(), worn(), tmp_path / "b") == (32768, 2)


def test_a_loss_that_cannot_have_been_scaled_is_refused():
    opt = sst.AdamW([weight := torch.nn.Parameter(torch.ones(1))], loss_scale="dynamic")
    weight.sum().backward()
    for call in opt.step, opt.accumulate, opt.step:
        with pytest.raises(ValueError, match=r"call opt.scale\(loss\)"):
            call()
    opt.zero_grad()
    opt.scale(weight.sum()).backward()
    opt.step()
    assert opt.report.grad_norm == 1


def test_scale_widens_a_float16_loss_and_names_a_bad_scale():
    opt = worn()
    assert opt.scale(torch.full((1,), 4, dtype=torch.float16)).item() == 4 * 32768
    opt.loss_scale = "Dynamic"
    with pytest.raises(TypeError, match="loss_scale is 'Dynamic', expected a number or 'dynamic'"):
        opt.scale(torch.ones(()))


@pytest.mark.gpu
def test_it_follows_a_model_to_the_gpu():
    opt = worn()
    weight = opt.param_groups[0]["params"][0]
    weight.data, weight.grad = weight.data.cuda(), None
    opt.scale(weight.sum()).backward()
    opt.step()
    assert (opt.report.grad_norm, inside.scaler(opt)) == (1, (32768, 3))


@pytest.mark.gpu
def test_scaling_the_loss_does_not_wait(cuda):
    opt, loss = worn(), torch.tensor(2.0)
    opt.scale(loss)
    opt.param_groups[0]["params"][0].grad.fill_(torch.nan)
    delay()
    opt.step()
    scaled = opt.scale(loss)
    assert not torch.cuda.current_stream().query()
    assert scaled == 32768
