"""`spike_sigmas`, and a skip that the device reads."""

import copy
import math
import pickle
import random
import statistics

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as through_torch

import inside
import shardstep as ss
import shardstep.torch as sst
from networks import make, network, whole, wrapped
from support import plain_adamw

pytestmark = pytest.mark.filterwarnings("ignore:shardstep skipped")


def guarded(**guard):
    return plain_adamw({"w": torch.ones(1)}, **{"spike_sigmas": 6, **guard})


def reports(opt, norms):
    found = []
    for norm in norms:
        gradient = torch.full((1,), float(norm))
        if isinstance(opt, ss.Optimizer):
            found.append(opt.step({"w": gradient}))
            continue
        opt.param_groups[0]["params"][0].grad = gradient
        opt.step()
        found.append(opt.report)
    return found


def skipped(opt, norms):
    return [at for at, report in enumerate(reports(opt, norms)) if report.skipped]


def noisy(count):
    """Whole numbers, which float32 holds, with some far out."""
    draw = random.Random(0)
    return [round(draw.lognormvariate(7, 1.5 if at % 9 == 0 else 0.2)) for at in range(count)]


@pytest.mark.parametrize(
    ("norms", "expected"),
    [
        ([1] * 100 + [1e6] + [1] * 5 + [2, 1, 1.25], [100, 106]),
        ([1] * 200 + [10] * 100, list(range(200, 231))),
        ([0] * 200 + [1] * 5, []),
        ([1] * 63 + [1e6], []),
        ([1] * 64 + [math.inf, 1e6], [64, 65]),
    ],
    ids=["two spikes", "a lasting change", "zeros", "too few", "after an infinity"],
)
@pytest.mark.filterwarnings("ignore:shardstep has learnt nothing")
def test_which_steps_are_skipped(device, norms, expected):
    assert skipped(guarded(), norms) == expected


def test_against_the_formula(device):
    seen, expected = [], []
    for at, norm in enumerate(norms := noisy(400)):
        recent, limit = seen[-128:], math.inf
        if len(recent) >= 64:
            mean = statistics.fmean(recent)
            limit = mean + 3 * max(statistics.stdev(recent), 0.05 * mean)
        expected += [at] * (norm > limit)
        seen.append(min(norm, limit))
    assert len(expected) > 5
    assert skipped(guarded(spike_sigmas=3), norms) == expected


def test_a_spike_warns_and_changes_nothing_not_even_a_dynamic_scale(device):
    weight = torch.ones(1)
    opt = plain_adamw({"w": weight}, spike_sigmas=6, nonfinite="error", loss_scale="dynamic")
    reports(opt, [65536] * 64)
    before = weight.item(), inside.scaler(opt)
    with pytest.warns(RuntimeWarning, match="a spike: the gradient's norm of 8"):
        (report,), _ = reports(opt, [8 * 65536]), opt.skipped_steps
    report = pickle.loads(pickle.dumps(report))
    assert (report.reason, report.grad_norm, report.clip) == ("spike", 8, 1)
    assert (weight.item(), inside.scaler(opt)) == before


def test_an_overflow_comes_first(device):
    assert reports(guarded(), [1] * 64 + [1e30])[-1].reason == "overflow"


@pytest.mark.parametrize("sigmas", [2.9, -6, math.nan, math.inf, "6"])
def test_other_sigmas_are_refused(sigmas):
    with pytest.raises(ss.Error, match="spike_sigmas is"):
        guarded(spike_sigmas=sigmas)


def in_torch(**guard):
    return sst.AdamW([("w", torch.nn.Parameter(torch.ones(1)))], **{"spike_sigmas": 3, **guard})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["save", "state_dict", "dcp", "copy", "regroup"])
def test_a_resumed_run_skips_the_same_steps(device, tmp_path, way):
    first, rest = noisy(260)[:150], noisy(260)[150:]
    reports(opt := in_torch(), first)
    resumed = in_torch(spike_sigmas=None if way == "save" else 3)
    if way == "save":
        opt.save(tmp_path)
        resumed.load(tmp_path)
    elif way == "state_dict":
        resumed.load_state_dict(copy.deepcopy(opt.state_dict()))
    elif way == "dcp":
        dcp.save({"opt": opt}, checkpoint_id=tmp_path, no_dist=True)
        dcp.load({"opt": resumed}, checkpoint_id=tmp_path, no_dist=True)
    elif way == "copy":
        resumed = copy.deepcopy(opt)
    else:
        reports(resumed, first)
        resumed.add_param_group({"params": [("more", torch.nn.Parameter(torch.ones(0)))]})
    assert skipped(resumed, rest) == skipped(opt, rest) != []
    assert inside.recent_norms(resumed) == inside.recent_norms(opt)


def test_the_norms_are_state_and_the_test_is_an_option(tmp_path):
    reports(opt := guarded(), [1] * 64)
    opt.save(tmp_path / "with")
    guarded(spike_sigmas=None).save(tmp_path / "without")
    other = guarded(spike_sigmas=4)
    other.load(tmp_path / "with", parts=("state",))
    assert (other.spike_sigmas, skipped(other, [9])) == (4, [0])
    other.load(tmp_path / "without")
    assert (other.spike_sigmas, skipped(other, [9])) == (4, [])
    other.spike_sigmas = None
    other.load(tmp_path / "with", parts=("options",))
    assert (other.spike_sigmas, skipped(other, [99])) == (6, [])


def test_a_state_dict_without_the_norms_warns():
    reports(plain := in_torch(spike_sigmas=None), [1])
    with pytest.warns(RuntimeWarning, match="it has no recent norms"):
        in_torch().load_state_dict(plain.state_dict())


def test_a_state_dict_with_unsound_norms_is_refused():
    packed = (opt := in_torch()).state_dict()
    assert packed["param_groups"][0]["shardstep_format"] == 2
    packed["param_groups"][0]["recent_norms"] = (math.nan,)
    with pytest.raises(ss.Error, match="recent norms"):
        opt.load_state_dict(packed)


@pytest.mark.parametrize("home", ["cpu", None])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_tensor_as_skip(device, home, dtype):
    weight, given = torch.ones(1), {"w": torch.ones(1)}
    opt, (yes, no) = plain_adamw({"w": weight}), torch.tensor([1, 0], dtype=dtype, device=home)
    assert opt.step(given, skip=yes).reason == opt.step({}, skip=yes).reason == "requested"
    assert weight.item() == 1
    assert not opt.step(given, skip=no).skipped
    assert weight.item() == pytest.approx(0.9)


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda")
def test_replays_read_the_flag_and_skip_spikes():
    reports(opt := in_torch(), [1])
    gradient, loss = opt.param_groups[0]["params"][0].grad, torch.zeros(())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Nothing may wait in here.
        opt.step(skip=loss > 10)
    reasons = []
    for value, norm in [(1, 1)] * 63 + [(11, 1), (1, 5), (1, 1)]:
        loss.fill_(value)
        gradient.fill_(norm)
        graph.replay()
        reasons.append(opt.report.reason)
    assert reasons == [None] * 63 + ["requested", "spike", None]


def one_rank_sees_it(comm, how, folder):
    model = wrapped(network(), how, 2)
    opt, reasons = make(model, "muon", spike_sigmas=6, zero=how == "zero"), []
    for step in range(68):
        if step == 65:
            opt.save(folder, wait=False)
            opt = make(model, "muon", zero=how == "zero")
            opt.load(folder)
        before = whole(model[0].weight).clone()
        model.zero_grad()
        (model(torch.ones(2, 64)).mean() * (1e4 if (step, comm.rank) == (65, 1) else 1)).backward()
        opt.step(skip=torch.tensor((step, comm.rank) == (66, 0)))
        reasons.append(opt.report.reason)
        assert torch.equal(whole(model[0].weight), before) == opt.report.skipped
    assert reasons == [None] * 65 + ["spike", "requested", None]


def quietly(comm, *arguments):
    with pytest.warns(RuntimeWarning, match="a spike"):
        one_rank_sees_it(comm, *arguments)


@pytest.mark.parametrize("how", ["zero", "fsdp"])
def test_all_ranks_decide_alike(on_ranks, tmp_path, how):
    on_ranks(2, quietly, how, tmp_path)


def stepped_with(model, opt, size):
    model.zero_grad()
    (model(torch.ones(2, 64)).mean() * size).backward()
    opt.step()
    return opt.report.reason


def resumes_in_full(comm, broadcast):
    model = wrapped(network(), "fsdp", 2)
    opt, resumed = (make(model, "adamw", spike_sigmas=6) for _ in range(2))
    for _ in range(5):
        stepped_with(model, opt, 1)
    options = through_torch.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    full = through_torch.get_optimizer_state_dict(model, opt, options=options)
    given = {} if broadcast and comm.rank else full
    through_torch.set_optimizer_state_dict(model, resumed, given, options=options)
    assert inside.recent_norms(resumed) == inside.recent_norms(opt) != []


@pytest.mark.parametrize("broadcast", [False, True])
def test_a_full_state_dict_brings_every_rank_the_norms(on_ranks, broadcast):
    on_ranks(2, resumes_in_full, broadcast)


def with_other_norms(comm):
    opt = guarded(comm=comm)
    inside.set_counters(opt, recent_norms=[1.0] * 64 * comm.rank)
    drift = pytest.warns(RuntimeWarning, match="its recent norms.* differs between the ranks")
    with pytest.warns(RuntimeWarning, match="a spike"), drift:
        assert (skipped(opt, [1000] + [1] * 128 + [1000]), opt.skipped_steps) == ([129], 1)


def test_ranks_with_other_norms_skip_nothing_until_they_agree(on_ranks):
    on_ranks(2, with_other_norms)
