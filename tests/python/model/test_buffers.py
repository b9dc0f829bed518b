"""A checkpoint has all that a run needs of its model, however the optimizer was made."""

import gc
import math
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardstep as ss
import shardstep.torch as sst
from networks import whole, wrapped
from support import bits, run_python

MAKERS = {
    "AdamW.for_model": sst.AdamW.for_model,
    "Muon.for_model": sst.Muon.for_model,
    "named": lambda model: sst.AdamW(model.named_parameters()),
    "unnamed": lambda model: sst.AdamW(model.parameters()),
    "compiled": lambda model: sst.AdamW(torch.compile(model).named_parameters()),
    "for_model of a part": lambda model: sst.AdamW.for_model(model[2]),
    "a part": lambda model: sst.AdamW(model[2].named_parameters()),
}


class Counting(nn.Module):
    """Replaces its buffer on each call, and keeps a value outside any tensor."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.calls = 0

    def forward(self, x):
        self.total, self.calls = self.total + x.detach().mean(0), self.calls + 1
        return x + self.total / self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3), Counting())


def train(model, opt, shift=5.0):
    model(torch.randn(8, 3) + shift).square().mean().backward()
    opt.step()
    model.zero_grad()


def seen(model):
    return {k: bits(whole(v)) if torch.is_tensor(v) else v for k, v in model.state_dict().items()}


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("maker", MAKERS)
def test_a_loaded_model_gives_the_same_outputs(device, tmp_path, maker, wait):
    model, resumed = normed(), normed()
    opt = MAKERS[maker](model)
    for _ in range(3):
        train(model, opt)
    if saving := opt.save(tmp_path, wait=wait):
        saving.result()
    MAKERS[maker](resumed).load(tmp_path)
    assert seen(resumed) == seen(model)
    assert not resumed[3].cache.any()


def test_weights_that_an_earlier_optimizer_trained_are_saved_once_frozen(device, tmp_path):
    def second_phase(model):
        model[0].requires_grad_(False)
        return sst.AdamW([param for param in model.parameters() if param.requires_grad])

    model = normed()
    train(model, sst.AdamW(model.parameters()))
    second_phase(model).save(tmp_path)
    for _ in range(2):
        (opt := second_phase(resumed := normed())).load(tmp_path)
        assert seen(resumed) == seen(model)
        opt.save(tmp_path)


def test_buffers_have_the_same_names_inside_a_container_and_outside(tmp_path):
    outer, resumed = nn.ModuleDict({"model": normed()}), normed()
    train(outer.model, opt := sst.AdamW(outer.model.named_parameters()))
    opt.save(tmp_path)
    sst.AdamW(resumed.named_parameters()).load(tmp_path)
    assert seen(resumed) == seen(outer.model)


@pytest.mark.parametrize("how", ["unnamed", "for_model"])
def test_one_optimizer_saves_the_buffers_of_several_models(tmp_path, how):
    def make(*models):
        if how == "for_model":
            return sst.AdamW.for_model(nn.ModuleList(models))
        return sst.AdamW([param for model in models for param in model.parameters()])

    models, resumed = [normed(), normed()], [normed(), normed()]
    opt = make(*models)
    for shift, model in enumerate(models):
        train(model, opt, shift)
    opt.save(tmp_path)
    make(*resumed).load(tmp_path)
    assert list(map(seen, resumed)) == list(map(seen, models))


def test_buffers_that_begin_without_their_shape_or_are_not_dense_come_back(device, tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(3, 3), torch.ao.quantization.PerChannelMinMaxObserver())
        model.register_buffer("later", None)
        model.register_buffer("ids", torch.arange(3).expand(2, 3))
        model.register_buffer("graph", torch.eye(3).to_sparse())
        return model, sst.AdamW(model.named_parameters())

    (model, opt), (resumed, other) = make(), make()
    train(model, opt)
    model.later, model.ids, model.graph = torch.ones(2, 2), model.ids + 1, 2 * model.graph
    opt.save(tmp_path)
    other.load(tmp_path)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_loads_where_either_side_lacks_the_model(tmp_path):
    model = normed()
    bare = {name: nn.Parameter(param.detach().clone()) for name, param in model.named_parameters()}
    sst.AdamW(model.named_parameters()).save(tmp_path / "with")
    (opt := sst.AdamW(bare.items())).load(tmp_path / "with")
    opt.save(tmp_path / "without")
    with pytest.warns(RuntimeWarning, match="running_mean.*not in the checkpoint") as caught:
        sst.AdamW(model.named_parameters()).load(tmp_path / "without")
    assert len(caught) == 1


def test_an_optimizer_does_not_keep_its_model_alive():
    model = normed()
    optimizers = sst.AdamW.for_model(model), sst.AdamW(model.parameters())
    for opt in optimizers:
        train(model, opt)
    gc.collect()
    held = weakref.ref(model)
    del model
    assert held() is None


def test_a_model_is_found_behind_gc_freeze(tmp_path):
    code = """
import gc, sys, torch, shardstep.torch as sst
def main():
    model = torch.nn.BatchNorm1d(2)
    gc.freeze()
    sst.AdamW(model.named_parameters()).save(sys.argv[1])
main()
"""
    run_python("-c", code, tmp_path)
    assert "running_mean" in (tmp_path / "manifest.json").read_text()


@pytest.mark.filterwarnings("ignore:shardstep skipped")
@pytest.mark.parametrize("good_steps", [0, 1])
@pytest.mark.parametrize("maker", ["named", "Muon.for_model"])
def test_statistics_that_a_nan_has_poisoned_are_not_saved(device, tmp_path, maker, good_steps):
    opt = MAKERS[maker](model := normed())
    for shift in [0] * good_steps + [math.nan]:
        train(model, opt, shift)
    assert opt.skipped_steps == 1
    with pytest.raises(ss.CheckpointError, match=r'"1.running_mean" .*NaN'):
        opt.save(tmp_path)


def test_a_buffer_may_hold_a_nan_only_if_it_began_with_one(device, tmp_path):
    model = normed()
    model.register_buffer("unseen", torch.full((2,), math.nan))
    model.register_buffer("mask", torch.zeros(2, dtype=torch.float64))
    train(model, opt := sst.AdamW(model.named_parameters()))
    opt.save(tmp_path)
    model.mask[0] = -math.inf
    opt.save(tmp_path)
    model.mask[0] = math.nan
    with pytest.raises(ss.CheckpointError, match=r'"mask" .*NaN'):
        opt.save(tmp_path)


def saves_on_ranks(comm, how, folder):
    def make():
        model = normed()
        spread = wrapped(model, how, comm.world_size)
        return model, spread, sst.AdamW(spread.named_parameters(), zero=how == "zero")

    model, spread, opt = make()
    train(spread, opt, comm.rank)
    own = bits(model[1].running_mean)
    with torch.no_grad():
        spread.eval()(torch.ones(2, 3))  # FSDP2 now shows gathered copies.
    opt.save(folder)
    resumed, _, other = make()
    other.load(folder)
    return own, bits(resumed[1].running_mean)


@pytest.mark.parametrize("how", ["ddp", "zero", "fsdp"])
def test_all_ranks_get_the_first_ranks_buffers(on_ranks, tmp_path, how):
    (first, loaded), (second, loaded_too) = on_ranks(2, saves_on_ranks, how, tmp_path)
    assert first == loaded == loaded_too != second


def draws_buffers(comm, maker):
    torch.manual_seed(comm.rank)
    model = nn.Linear(3, 3)
    model.register_buffer("features", torch.randn(3))
    model.register_buffer("phases", torch.randn(3), persistent=False)
    own = list(map(bits, model.buffers()))
    if maker == "for_model":
        sst.Muon.for_model(model, zero=True)
    else:
        sst.AdamW(model.parameters(), zero=True)
    return own, list(map(bits, model.buffers()))


@pytest.mark.parametrize("maker", ["for_model", "constructor"])
def test_zero_starts_every_rank_with_rank_0s_buffers(on_ranks, maker):
    (first, kept), (second, received) = on_ranks(2, draws_buffers, maker)
    assert first == kept == received != second


def routed():
    model = nn.ModuleDict({"gate": nn.Linear(2, 2), "up": nn.Linear(2, 2), "out": nn.Linear(2, 2)})
    model._keep_in_fp32_modules, model._keep_in_fp32_modules_strict = ["out.bias"], {"gate"}
    model.up.register_buffer("biases", 9 + torch.arange(16) / 1000)
    return model


WIDE = {"gate.weight", "gate.bias", "out.bias", "up.biases"}


def test_export_narrows_neither_buffers_nor_what_the_model_keeps_wide(shardstep, tmp_path):
    sst.AdamW.for_model(model := routed()).save(tmp_path)
    shardstep("export", tmp_path, tmp_path / "model", "--dtype", "bfloat16")
    found = load_file(tmp_path / "model")
    assert {name for name, each in found.items() if each.dtype == torch.float32} == WIDE
    assert torch.equal(found["up.biases"], model.up.biases)


def sends_routed(comm):
    if comm.rank == 0:
        return sst.send_weights(routed(), dtype=torch.bfloat16)
    return {name for name, each in sst.receive_weights() if each.dtype == torch.float32}


def test_nor_does_send_weights(on_ranks):
    assert on_ranks(2, sends_routed)[1] == WIDE
