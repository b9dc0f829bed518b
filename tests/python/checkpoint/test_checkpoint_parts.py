"""Loading parts of a checkpoint, into another model or optimizer; and each rank's own extra."""

import math
import warnings

import pytest
import torch
from torch import nn

import inside
import shardstep as ss
import shardstep.torch as sst
from networks import make, network, train, whole, wrapped
from runs import Run, data_files, everything
from support import DTYPES, bits, master, plain_adamw, state

MASTERS = "weight", "master", "master_remainder"


def masters_of(model, opt):
    return {n: master(p, opt.state.get(p, {})).float().clone() for n, p in model.named_parameters()}


def trained(dtype, **options):
    model = network().to(dtype)
    opt = make(model, "muon", **options)
    for _ in range(2):
        train(model, opt, torch.randn(4, 64, dtype=dtype))
    return model, opt


def test_from_bfloat16_muon_to_float32_adamw_with_a_new_head(device, tmp_path):
    model, opt = trained(torch.bfloat16)
    opt.save(tmp_path, "note")
    expected, new = masters_of(model, opt), network()
    new[6] = nn.Linear(2, 9, bias=False)
    new.append(nn.LayerNorm(9, bias=False))
    new[0].requires_grad_(False)
    expected |= {name: each.clone() for name, each in new[6:].state_dict().items()}
    other = sst.AdamW(new.named_parameters(), lr=0.5)
    with pytest.raises(ss.CheckpointError, match=r'"6.weight" is of shape \(5, 2\) there'):
        other.load(tmp_path, parts=("weights",))
    with pytest.warns(RuntimeWarning) as told:
        assert other.load(tmp_path, parts=("weights",), strict=False) == "note"
    assert [str(each.message) for each in told] == [
        'load: left alone: "8.weight" (not in the checkpoint); "6.weight" (of another shape); '
        '"6.bias" (only in the checkpoint)'
    ]
    assert all(torch.equal(each, expected[name]) for name, each in new.named_parameters())
    assert not any(each.any() for entry in other.state.values() for each in entry.values())
    assert (other.param_groups[0]["lr"], other.max_grad_norm) == (0.5, None)
    assert not train(new, other, torch.randn(4, 64)).skipped


@pytest.mark.parametrize("saved", DTYPES, ids=str)
def test_weights_go_between_any_dtypes_with_their_masters(device, tmp_path, saved):
    model, opt = trained(saved)
    opt.save(tmp_path)
    expected = masters_of(model, opt)
    for dtype, kept in *((each, 32) for each in DTYPES), (torch.bfloat16, 24), (torch.bfloat16, 16):
        new = network().to(dtype)
        new[2].requires_grad_(False)
        other = sst.AdamW(new.named_parameters(), master_bits=kept)
        other.load(tmp_path, parts="weights")
        for name, found in masters_of(new, other).items():
            if name.startswith("2.") or kept == 16:
                own = model.get_parameter(name) if dtype == saved else expected[name].to(dtype)
                assert torch.equal(found, own.float())
            else:
                # A saved bfloat16 weight stays, so its remainder cannot always round up.
                rtol = 0 if kept == 32 else 2**-15 if saved == dtype else 2**-16
                torch.testing.assert_close(found, expected[name], rtol=rtol, atol=0)


def sharded(comm, how, path, expected):
    model = wrapped(network().bfloat16(), how, comm.world_size)
    opt = make(model, "adamw", zero=how == "zero")
    opt.load(path / "float32", parts=["weights"])
    opt.save(path / "bfloat16")
    assert all(
        torch.equal(whole(p).cpu(), e) for p, e in zip(model.parameters(), expected, strict=True)
    )
    with pytest.raises(ss.CheckpointError, match=r"parts is .* on rank 1"):
        opt.load(path / "bfloat16", parts=["weights", "state"][: 1 + comm.rank])


@pytest.mark.parametrize("how", ["zero", "fsdp"])
def test_sharded_ranks_convert_their_own_parts(on_ranks, tmp_path, how):
    (model, opt), back = trained(torch.float32), network()
    opt.save(tmp_path / "float32")
    ties_away = [(p.detach().cpu().view(torch.int32) + 0x8000) >> 16 for p in model.parameters()]
    on_ranks(3, sharded, how, tmp_path, [each.short().view(torch.bfloat16) for each in ties_away])
    sst.AdamW(back.named_parameters()).load(tmp_path / "bfloat16", parts=["weights"])
    assert list(map(bits, back.parameters())) == list(map(bits, model.parameters()))


def split(run):
    """Into what the weights, the state and the options restore."""
    arrays, (rules, (window, skips, _, *guard)) = everything(run)
    weights = {key: each for key, each in arrays.items() if key[1] in MASTERS}
    rest = {key: each for key, each in arrays.items() if key[1] not in MASTERS}
    return {"weights": weights, "state": (rest, window, skips), "options": (rules, guard)}


@pytest.mark.parametrize(
    "parts",
    [(), ("weights",), ("state",), ("options",), ("weights", "options"), ("state", "options")],
    ids=str,
)
def test_only_the_parts_that_are_asked_for_change(device, tmp_path, parts):
    saved, run = Run(max_grad_norm=0.5).play("sxsa"), Run(seed=1).play("s", 7)
    saved.opt.save(tmp_path, 5)
    expected = split(run) | {part: split(saved)[part] for part in parts}
    assert run.opt.load(tmp_path, parts=parts) == 5
    assert split(run) == expected
    assert run.play("s").opt.skipped_steps == ("state" in parts)


@pytest.mark.parametrize(
    ("saved", "own", "part", "expected"),
    [
        ("dynamic", "dynamic", "state", (32768, 0)),
        ("dynamic", "dynamic", "options", (65536, 0)),
        ("dynamic", 4.0, "state", (4, None)),
        ("dynamic", 4.0, "options", (4, None)),
        (2.0, "dynamic", "state", (65536, 0)),
        (2.0, "dynamic", "options", (65536, 0)),
    ],
)
def test_the_loss_scale_is_the_programs_and_a_dynamic_ones_value_is_state(
    tmp_path, saved, own, part, expected
):
    first, second = (plain_adamw({"w": torch.ones(1)}, loss_scale=each) for each in (saved, own))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert first.step({"w": torch.full((1,), math.inf)}).skipped
        first.save(tmp_path)
    second.load(tmp_path, parts=[part])
    assert inside.scaler(second) == expected


def test_options_go_only_to_groups_of_their_rule(tmp_path):
    make(network(), "muon").save(tmp_path)
    model = network()
    groups = [[each for each in model.named_parameters() if each[1].ndim == n] for n in (1, 2)]
    opt = sst.AdamW(
        [{"params": groups[0]}, {"params": groups[1][:3]}], weight_decay=0.5, amsgrad=True
    )
    with pytest.warns(RuntimeWarning, match='"0.weight".*as to options, which are another rule'):
        opt.load(tmp_path, parts=["options"], strict=False)
    assert [(each["weight_decay"], each["amsgrad"]) for each in opt.param_groups] == [
        (0, False),
        (0.5, True),
    ]
    assert not train(model, opt, torch.ones(2, 64)).skipped


def test_without_strict_the_others_resume_with_their_state(device, tmp_path):
    first = plain_adamw({"a": torch.ones(2), "b": torch.ones(2)})
    first.step({"a": torch.ones(2), "b": torch.ones(2)})
    first.save(tmp_path)
    second = plain_adamw({"a": torch.ones(2), "b": torch.ones(3)})
    with pytest.warns(RuntimeWarning, match=r'left alone: "b" \(of another shape\)$'):
        second.load(tmp_path, strict=False)
    assert [state(second, name)["step"] for name in "ab"] == [1, 0]


def test_without_strict_some_name_must_match(tmp_path):
    sst.AdamW(nn.Linear(2, 2).named_parameters()).save(tmp_path)
    opt = sst.AdamW(nn.Linear(2, 2).named_parameters("base"))
    with pytest.raises(ss.CheckpointError, match=r'no name matches: it has "bias".*"base.bias"'):
        opt.load(tmp_path, parts=("weights",), strict=False)


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def test_weights_that_were_not_saved_are_named(tmp_path):
    saved, own = normed(), normed()
    sst.AdamW(saved[0].named_parameters("0")).save(tmp_path)
    with pytest.warns(RuntimeWarning, match=r"1\.bias.*not given to its optimizer"):
        sst.AdamW(own[0].named_parameters("0")).load(tmp_path, parts=("weights",), strict=False)


def test_no_load_overrides_a_setting_of_the_guard_that_the_program_gave(tmp_path):
    Run(max_grad_norm=0.5, nonfinite="error", spike_sigmas=6).opt.save(tmp_path / "set")
    Run().opt.save(tmp_path / "unset")
    given = {"max_grad_norm": 0, "nonfinite": "error", "spike_sigmas": 4}
    for folder in "set", "unset":
        (opt := Run(**given, loss_scale="dynamic").opt).load(tmp_path / folder)
        assert ({key: getattr(opt, key) for key in given}, opt.loss_scale) == (given, 65536)
    (opt := Run().opt).load(tmp_path / "set")
    assert (opt.max_grad_norm, opt.nonfinite, opt.spike_sigmas) == (0.5, "error", 6)


@pytest.mark.parametrize("own", [1, 8, "dynamic"])
@pytest.mark.parametrize("saved", [1, 1024, "dynamic"])
def test_an_open_windows_sums_are_right_at_any_loss_scale(device, tmp_path, saved, own):
    first, second = (plain_adamw({"w": torch.ones(1)}, loss_scale=each) for each in (saved, own))
    first.accumulate({"w": torch.full((1,), 3.0 * first.loss_scale)})
    first.save(tmp_path)
    second.load(tmp_path)
    second.accumulate({"w": torch.full((1,), 5.0 * second.loss_scale)})
    assert second.step().grad_norm == 4


def test_for_model_follows_buffers_that_are_replaced(tmp_path):
    opt = sst.Muon.for_model(model := normed())
    opt.add_param_group({"params": model.state_dict(keep_vars=True).items(), "algorithm": "adamw"})
    model.bfloat16()
    model[1].running_mean += 3
    opt.save(tmp_path)
    model[1].running_mean = torch.zeros(4, dtype=torch.bfloat16)
    opt.load(tmp_path)
    assert model[1].running_mean.tolist() == [3] * 4


def test_parameters_without_names_are_said_to_go_by_position(tmp_path):
    sst.AdamW(network().parameters()).save(tmp_path)
    with pytest.warns(RuntimeWarning, match="matched by their positions"):
        sst.AdamW(network()[:3].parameters()).load(tmp_path, strict=False)


@pytest.mark.parametrize(
    ("options", "moves", "arguments", "kind", "message"),
    [
        ({}, "", {"parts": ["moments"]}, ValueError, "parts has 'moments'"),
        ({}, "", {"parts": None}, TypeError, "parts is None"),
        ({}, "", {"strict": "no"}, TypeError, "strict is 'no'"),
        ({}, "a", {"parts": ["options"]}, ss.CheckpointError, "a window is open here"),
        ({}, "d", {"parts": ["weights"], "strict": False}, ss.CheckpointError, "has been altered"),
    ],
)
def test_a_refused_load_changes_nothing(tmp_path, options, moves, arguments, kind, message):
    Run().play("sa").opt.save(tmp_path)
    if moves == "d":
        (path,) = data_files(tmp_path)
        path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    run = Run(seed=1, **options).play(moves)
    before = everything(run)
    with pytest.raises(kind, match=message):
        run.opt.load(tmp_path, **arguments)
    assert everything(run) == before


@pytest.mark.parametrize(
    ("dtype", "message"), [(torch.float16, "too large for float16"), (torch.int32, "int32 here")]
)
def test_a_weight_that_cannot_be_converted_is_refused(tmp_path, dtype, message):
    plain_adamw({"a": torch.ones(1), "b": torch.full((1,), 1e6)}).save(tmp_path)
    weights = {"a": torch.zeros(1), "b": torch.zeros(1, dtype=dtype)}
    groups = [ss.Group({"a": weights["a"]}, ss.AdamW()), ss.Group({"b": weights["b"]}, None)]
    with pytest.raises(ss.CheckpointError, match=message):
        ss.Optimizer(groups).load(tmp_path, parts=["weights"])
    assert not any(each.any() for each in weights.values())


def saves_its_own(comm, path):
    rank, opt = comm.rank, Run(comm, "zero").opt
    opt.groups[0].rule.lr = torch.tensor(0.5)
    own = {"data": ss.PerRank({"at": rank, "seed": torch.full((rank,), rank)})}
    own["more"] = [0, (ss.PerRank(2.5 * rank),)]
    rest = {"shared": torch.ones(2)} if rank == 0 else {"not saved": object()}
    opt.save(path, dict(reversed((own | rest).items())) if rank else own | rest)
    for extra, message in [
        (
            {"a": ss.PerRank(1)} if rank != 1 else None,
            r"extra\['a'\] is a PerRank on rank 0 but not",
        ),
        ([ss.PerRank(1)] if rank == 2 else [1], r"extra\[0\] is a PerRank on rank 2 but not"),
        (ss.PerRank(object() if rank == 1 else 1), r"extra\.value is a object"),
        (ss.PerRank([ss.PerRank(1)]), "not within another"),
        ({ss.PerRank(1): 1}, "a key of extra is a PerRank"),
    ]:
        with pytest.raises(ss.Error, match=message):
            opt.save(path, extra)


def test_each_ranks_own_values_come_back_as_a_list_at_any_world_size(on_ranks, tmp_path):
    on_ranks(3, saves_its_own, tmp_path)
    extra = Run().opt.load(tmp_path)
    found = [(each["at"], torch.from_dlpack(each["seed"]).tolist()) for each in extra["data"]]
    assert found == [(0, []), (1, [1]), (2, [2, 2])]
    assert (list(extra), extra["more"]) == (["data", "more", "shared"], [0, ([0, 2.5, 5],)])
    assert torch.from_dlpack(extra["shared"]).tolist() == [1, 1]
    Run().opt.save(tmp_path, ss.PerRank("alone"))
    assert Run().opt.load(tmp_path) == ["alone"]
