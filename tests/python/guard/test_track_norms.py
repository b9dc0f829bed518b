"""The norms of each update and weight."""

import pickle

import pytest
import torch

import shardstep as ss
import shardstep.torch as sst
from boxes import BoxRun, random_layout
from networks import make, network, train, whole, wrapped
from support import all_bits, laid_out, master, plain_adamw, state

FORMATS = [
    (torch.float32, {}),
    (torch.float16, {}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"moments": "bfloat16", "master_bits": 24}),
    (torch.bfloat16, {"moments": "packed", "master_bits": 16}),
]


def mixed(dtype, options, **guard):
    torch.manual_seed(0)
    shapes = {"long": (20_004,), "odd": (3, 7), "idle": (9001,), "empty": (0,)}
    vectors = {name: laid_out(torch.randn(s).to(dtype), "reversed") for name, s in shapes.items()}
    matrices = {name: torch.randn(2, 100, 90).to(dtype) for name in ("stack", "resting")}
    narrow = options | ({"moments": "bfloat16"} if options else {})
    muon = ss.Muon(lr=0.1, matrices="batch", split=[30, 70], **narrow)
    groups = [ss.Group(vectors, ss.AdamW(lr=0.01, **options)), ss.Group(matrices, muon)]
    return vectors | matrices, ss.Optimizer(groups, **guard)


@pytest.mark.parametrize(("dtype", "options"), FORMATS)
def test_they_are_the_masters_and_change_no_result(device, dtype, options):
    (weights, opt), (_, plain) = mixed(dtype, options, track_norms=True), mixed(dtype, options)

    def masters():
        return {name: master(each, state(opt, name)).double() for name, each in weights.items()}

    for _ in range(2):
        gradients = {name: torch.randn_like(weights[name]) for name in ("long", "odd", "stack")}
        before, report, after = masters(), opt.step(gradients), masters()
        assert plain.step(gradients).update_norms is None
        assert list(report.update_norms) == list(report.grad_norms)
        changes = {name: float((after[name] - before[name]).norm()) for name in weights}
        assert report.update_norms == pytest.approx(changes, rel=1e-5)
        sizes = {name: float(each.norm()) for name, each in after.items()}
        assert report.weight_norms == pytest.approx(sizes, rel=1e-5)
    assert all_bits(opt) == all_bits(plain)


def test_a_report_keeps_them_and_a_skip_has_none(device):
    opt, given = plain_adamw({"w": torch.ones(4)}, track_norms=True), {"w": torch.ones(4)}
    first = opt.step(given)
    for skip in [False, True, torch.tensor(True)] * 4:
        report = opt.step(given, skip=skip)
        assert (report.update_norms is None) == (report.weight_norms is None) == bool(skip)
    for report in first, pickle.loads(pickle.dumps(first)):
        assert report.update_norms == pytest.approx({"w": 0.2})
        assert report.weight_norms == pytest.approx({"w": 1.8})
    opt.track_norms = False
    assert opt.step(given).weight_norms is None


def test_a_pickle_without_them_opens():
    report = ss.Report.__new__(ss.Report)
    report.__setstate__((0, 2.0, 1.0, [], [("w", 2.0)]))
    assert (report.grad_norms, report.update_norms) == ({"w": 2.0}, None)


def test_a_load_and_a_copy_leave_it_on(tmp_path):
    weight = torch.nn.Parameter(torch.ones(4))
    sst.AdamW([("w", weight)]).save(tmp_path)
    (opt := sst.AdamW([("w", weight)], track_norms=True)).load(tmp_path)
    assert opt.track_norms
    assert pickle.loads(pickle.dumps(opt)).track_norms


SPECS = [("a", (5, 6), torch.float32, ss.AdamW), ("b", (8, 3), torch.bfloat16, ss.AdamW)]
SPECS += [("c", (12, 8), torch.float32, lambda: ss.Muon(lr=0.1)), ("d", (3,), torch.float32, None)]


def reported(comm, seed):
    layout = comm and random_layout(seed, SPECS, comm.world_size)
    report = BoxRun(comm, SPECS, layout, track_norms=True).play("saas").report
    return report.update_norms, report.weight_norms


@pytest.mark.parametrize("seed", range(4))
def test_any_tiling_counts_each_element_once(on_ranks, seed):
    ranks = on_ranks(4, reported, seed)
    assert ranks == ranks[:1] * 4
    for found, expected in zip(ranks[0], reported(None, seed), strict=True):
        assert found == pytest.approx(expected, rel=5e-3)


def in_torch(comm, how):
    model = wrapped(network(), how, 2)
    opt = make(model, "muon", track_norms=True, zero=how == "zero")
    before = {name: whole(each).clone() for name, each in model.named_parameters()}
    report = train(model, opt, torch.full((2, 64), 1.0 + comm.rank))
    after = {name: whole(each) for name, each in model.named_parameters()}
    changes = {name: float((after[name] - before[name]).norm()) for name in after}
    assert report.update_norms == pytest.approx(changes, rel=1e-5)
    opt.track_norms = False
    with pytest.raises(ss.Error, match="track_norms has changed, but on several ranks it is fixed"):
        opt.step()


@pytest.mark.parametrize("how", ["zero", "fsdp"])
def test_they_cover_all_ranks_and_cannot_be_switched_there(on_ranks, how):
    on_ranks(2, in_torch, how)


def only_the_first(comm):
    with pytest.raises(ss.Error, match="track_norms is"):
        plain_adamw({"w": torch.ones(2)}, comm=comm, track_norms=comm.rank == 0)


def test_ranks_that_differ_in_it_are_refused(on_ranks):
    on_ranks(2, only_the_first)
