"""Runs that `for_model` has stored. In format 2 it knew no frozen parameters or buffers."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import shardstep.torch as sst
from stored import SAMPLES, Net, set_up, train

WAYS = ["save", "state dict", "torch by name", "torch in full", "torch by position"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def resume(stored_with, way, scratch, **options):
    folder = SAMPLES / stored_with
    dicts = torch.load(folder / "dicts.pt", weights_only=True)
    model = Net(seed=1)
    opt, scheduler = set_up(model, **options)
    model.load_state_dict(dicts["model"])
    if way == "save":
        with pytest.warns(RuntimeWarning, match=r"mixer\.weight.*running_mean") as caught:
            assert opt.load(folder / "saved")["scheduler"] == dicts["scheduler"]
        assert len(caught) == 1
    elif way == "state dict":
        opt.load_state_dict(dicts["optimizer"])
    elif way == "torch by name":
        packed = {"optimizer": get_optimizer_state_dict(model, opt)}
        dcp.load(packed, checkpoint_id=folder / "torch_by_name")
        set_optimizer_state_dict(model, opt, packed["optimizer"])
    elif way == "torch in full":
        dcp_to_torch_save(folder / "torch_by_name", scratch / "whole.pt")
        packed = torch.load(scratch / "whole.pt", weights_only=True)["optimizer"]
        set_optimizer_state_dict(model, opt, packed, options=StateDictOptions(full_state_dict=True))
    else:
        dcp_to_torch_save(folder / "torch_by_position", scratch / "whole.pt")
        opt.load_state_dict(torch.load(scratch / "whole.pt", weights_only=True)["optimizer"])
    scheduler.load_state_dict(dicts["scheduler"])
    train(model, opt, scheduler, range(3, 5))
    return without_noise(model.state_dict(), dicts["after"])


def without_noise(*ends):
    # Batch norm cancels this bias, so its gradient is rounding noise, which AdamW magnifies.
    noise = "stem.bias", "norm.running_mean"
    return [{name: each for name, each in end.items() if name not in noise} for end in ends]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("routing", ["basic", "careful"])
def test_it_resumes_with_its_scheduler(tmp_path, routing, way):
    options = {"routing": "basic"} if routing == "basic" else {}
    torch.testing.assert_close(*resume(routing, way, tmp_path, **options), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("way", ["save", "state dict"])
def test_the_refusal_of_another_rule_names_the_routing_that_fits(way):
    opt, folder = sst.Muon.for_model(_model := Net()), SAMPLES / "basic"
    packed = torch.load(folder / "dicts.pt", weights_only=True)["optimizer"]
    with pytest.raises(ValueError, match=r'"stem.weight" .*give for_model routing="basic"'):
        opt.load(folder / "saved") if way == "save" else opt.load_state_dict(packed)


def test_or_else_the_overrides(tmp_path):
    saved, own = Net(), Net()
    overrides = {"head.weight": {"algorithm": "muon"}}
    sst.Muon.for_model(saved, routing="basic", overrides=overrides).save(tmp_path)
    with pytest.raises(ValueError, match="overrides=") as caught:
        sst.Muon.for_model(own).load(tmp_path)
    cure = eval(re.search("overrides=(.*)", str(caught.value))[1])
    assert cure["stem.weight"] == {"algorithm": "muon", "matrices": "flatten"}
    sst.Muon.for_model(own, overrides=cure).load(tmp_path)


@pytest.mark.parametrize("way", ["save", "torch by name"])
def test_format_3_still_opens(way):
    """The same run with NorMuon, stored after three steps. `after` has the model two steps on."""
    folder, model = SAMPLES.with_name("for_model_3"), Net(seed=1)
    dicts = torch.load(folder / "dicts.pt", weights_only=True)
    opt, scheduler = set_up(model, normuon_beta=0.9)
    if way == "save":
        assert opt.load(folder / "saved") == {"losses": [step / 7 for step in range(100)]}
    else:
        model.load_state_dict(dicts["model"])
        packed = {"optimizer": get_optimizer_state_dict(model, opt)}
        dcp.load(packed, checkpoint_id=folder / "torch_by_name")
        assert packed["optimizer"]["param_groups"][0]["shardstep_format"].startswith("[3,")
        set_optimizer_state_dict(model, opt, packed["optimizer"])
    torch.testing.assert_close(model.state_dict(), dicts["model"], rtol=0, atol=0)
    scheduler.load_state_dict(dicts["scheduler"])
    train(model, opt, scheduler, range(3, 5))
    torch.testing.assert_close(
        *without_noise(model.state_dict(), dicts["after"]), rtol=1e-5, atol=1e-6
    )
