"""NorMuon and cautious decay."""

import copy
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import meshes
import reference
import shardstep as ss
import shardstep.torch as sst
from runs import MIXED, Run, data_files, everything, joined, rewrite
from support import all_bits, assert_close, bits, master, relative_error, state

RECIPE = {"normuon_beta": 0.9, "cautious_decay": True}


def alone(weight, rule):
    return ss.Optimizer([ss.Group({"w": weight}, rule)])


def uneven(shape):
    """Rows and columns of many sizes, which NorMuon has to even out."""
    return torch.randn(shape) * (0.2 + torch.rand(*shape[:-1], 1)) * (0.2 + torch.rand(shape[-1]))


@pytest.mark.parametrize("moments", ["float32", "bfloat16", "packed"])
def test_cautious_decay_spares_the_weights_that_grow(device, moments):
    weight = torch.tensor([1.0, 1, -1, -1])
    rule = ss.AdamW(lr=0.1, weight_decay=0.5, cautious_decay=True, moments=moments)
    alone(weight, rule).step({"w": torch.tensor([1.0, -1, 1, 0])})
    assert_close(weight, [0.85, 1.1, -1.1, -0.95])


@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"amsgrad": True}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cautious_adamw_follows_float64(device, dtype, options):
    torch.manual_seed(0)
    options = {"lr": 0.01, "weight_decay": 1, "cautious_decay": True, **options}
    weight = torch.randn(9001).to(dtype)
    opt, expected = alone(weight, ss.AdamW(**options)), reference.AdamW(weight, **options)
    for gradient in torch.randn(5, 9001):
        opt.step({"w": gradient})
        expected.step(gradient)
    assert_close(master(weight, state(opt, "w")), expected.weight, rtol=1e-5, atol=1e-6)


def test_cautious_muon_decays_by_the_sign_of_its_final_direction(device):
    torch.manual_seed(0)
    start, gradient = torch.randn(40, 72), uneven((40, 72))
    plain, cautious = start.clone(), start.clone()
    alone(plain, ss.Muon(lr=0.5, weight_decay=0, normuon_beta=0.9)).step({"w": gradient})
    alone(cautious, ss.Muon(lr=0.5, weight_decay=0.5, **RECIPE)).step({"w": gradient})
    shrinks = (start - plain) * start >= 0
    assert 0.4 < shrinks.float().mean() < 0.6
    assert_close(cautious, plain - 0.25 * start * shrinks, atol=1e-6)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axis", ["outputs", "longer"])
@pytest.mark.parametrize("shape", [(67, 131), (131, 67), (64, 64), (1, 9), (136, 1100)])
def test_normuon_follows_float64(device, shape, axis, transposed):
    torch.manual_seed(0)
    options = {"lr": 0.1, "normuon_beta": 0.7, "normuon_axis": axis, "transposed": transposed}
    weight = torch.zeros(shape)
    opt, expected = alone(weight, ss.Muon(**options)), reference.Muon(weight, **options)
    for _ in range(4):
        gradient = uneven(shape)
        opt.step({"w": gradient})
        expected.step(gradient)
    assert relative_error(weight, expected.weight) < (0.005 if min(shape) >= 64 else 0.03)
    assert relative_error(state(opt, "w")["neuron_variance"], expected.variance.flatten()) < 0.01


@pytest.mark.parametrize(("axis", "lines"), [("outputs", 30), ("longer", 12 + 24)])
def test_each_block_of_each_expert_is_a_matrix_of_its_own(device, axis, lines):
    torch.manual_seed(0)
    options = {"lr": 0.1, "normuon_axis": axis, **RECIPE}
    stack = torch.randn(2, 3, 30, 12)
    blocks = [block.clone() for each in stack.flatten(0, 1) for block in each.split([6, 24])]
    opt = alone(stack, ss.Muon(matrices="batch", split=[6, 24], **options))
    apart = [alone(block, ss.Muon(**options)) for block in blocks]
    for gradient in uneven((2, *stack.shape)):
        opt.step({"w": gradient})
        pieces = (block for each in gradient.flatten(0, 1) for block in each.split([6, 24]))
        for each, piece in zip(apart, pieces, strict=True):
            each.step({"w": piece})
    expected = torch.cat([state(each, "w")["neuron_variance"] for each in apart])
    assert_close(state(opt, "w")["neuron_variance"], expected.view(2, 3, lines), rtol=1e-2)
    assert_close(stack, torch.cat(blocks).view(stack.shape), atol=1e-3)


def test_zeros_stay_zero_and_the_update_keeps_its_norm(device):
    torch.manual_seed(0)
    weight, plain, gradient = torch.zeros(70, 20), torch.zeros(70, 20), uneven((70, 20))
    opt = alone(weight, ss.Muon(lr=1, normuon_beta=0))
    opt.step({"w": torch.zeros(70, 20)})
    assert not weight.any()
    assert not state(opt, "w")["neuron_variance"].any()
    gradient[3] = 0
    opt.step({"w": gradient})
    alone(plain, ss.Muon(lr=1)).step({"w": gradient})
    rows = torch.full((70,), float(plain.norm()) / 69**0.5).index_fill(0, torch.tensor(3), 0)
    assert_close(weight.norm(dim=1), rows, rtol=1e-3, atol=0)


def test_a_skip_and_a_missing_gradient_leave_the_variances_alone(device):
    opt = alone(torch.ones(9, 5), ss.Muon(**RECIPE))
    opt.step({"w": uneven((9, 5))})
    before = all_bits(opt)
    opt.step({"w": uneven((9, 5))}, skip=torch.tensor(True))
    opt.step({})
    assert all_bits(opt) == before


def test_compact_state_keeps_float32_variances(device):
    torch.manual_seed(0)
    weight, gradient = torch.zeros(96, 64, dtype=torch.bfloat16), uneven((96, 64))
    expected = reference.Muon(weight, lr=0.1, **RECIPE)
    opt = alone(weight, ss.Muon(lr=0.1, moments="bfloat16", master_bits=24, **RECIPE))
    opt.step({"w": gradient})
    expected.step(gradient)
    assert state(opt, "w")["neuron_variance"].dtype == torch.float32
    assert relative_error(master(weight, state(opt, "w")), expected.weight) < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normuon_beta": 1}, "normuon_beta is 1"),
        ({"normuon_beta": -0.1}, "normuon_beta is -0.1"),
        ({"normuon_beta": "yes"}, "normuon_beta is 'yes', expected a number"),
        ({"normuon_beta": False}, "normuon_beta is False, expected a number or None"),
        ({"normuon_axis": "rows"}, "normuon_axis is 'rows', expected 'outputs' or 'longer'"),
        ({"cautious_decay": "no"}, "cautious_decay is 'no', expected True or False"),
        ({"algorithm": "adamw", "normuon_beta": 0.0}, "only Muon has it"),
    ],
)
def test_unsound_options_are_refused(options, message):
    with pytest.raises(ss.Error, match=message):
        sst.Muon([{"params": [nn.Parameter(torch.ones(2, 2))], **options}])


def in_torch(**options):
    model = nn.Linear(4, 6, bias=False)
    nn.init.ones_(model.weight)
    return model, sst.Muon(model.named_parameters(), lr=0.1, **options)


def stepped(model, opt, turn):
    torch.manual_seed(turn)
    model.weight.grad = uneven((6, 4))
    opt.step()
    opt.zero_grad()
    return bits(model.weight), bits(opt.state[model.weight].get("neuron_variance", model.weight))


def test_the_options_may_change_between_steps(device):
    model, opt = in_torch()
    stepped(model, opt, 0)
    group, entry = opt.param_groups[0], opt.state[model.weight]
    group.update(RECIPE)
    stepped(model, opt, 1)
    before, group["normuon_beta"] = entry["neuron_variance"].clone(), 1 - 1e-12
    stepped(model, opt, 2)
    assert_close(entry["neuron_variance"], before)
    group["transposed"] = True
    with pytest.warns(RuntimeWarning, match=r"of shape \(6,\) starts afresh"):
        stepped(model, opt, 3)
    assert entry["neuron_variance"].shape == (4,)
    group["normuon_beta"] = None
    stepped(model, opt, 4)
    assert entry.keys() == {"momentum_buffer"}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["save", "state_dict", "dcp", "copy", "frozen"])
def test_a_resumed_run_has_the_same_bits(device, tmp_path, way):
    options = {"transposed": True, "normuon_axis": "longer", **RECIPE}
    model, opt = in_torch(**options)
    stepped(model, opt, 0)
    other, resumed = in_torch(**options if way == "dcp" else {})
    other.load_state_dict(model.state_dict())
    if way in ("save", "frozen"):
        for each in model, other:
            each.requires_grad_(way == "save")
        opt.save(tmp_path, wait=False).result()
        resumed.load(tmp_path)
        for each in model, other:
            each.requires_grad_(True)
    elif way == "state_dict":
        assert opt.state_dict()["param_groups"][0]["shardstep_format"] == 2
        resumed.load_state_dict(copy.deepcopy(opt.state_dict()))
    elif way == "dcp":
        dcp.save({"opt": opt}, checkpoint_id=tmp_path, no_dist=True)
        dcp.load({"opt": resumed}, checkpoint_id=tmp_path, no_dist=True)
    else:
        other, resumed = copy.deepcopy((model, opt))
    assert stepped(other, resumed, 1) == stepped(model, opt, 1)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("key", RECIPE)
def test_an_option_that_torch_would_drop_is_named(tmp_path, key):
    stepped(*(saved := in_torch(spike_sigmas=6, **{key: RECIPE[key]})), 0)
    dcp.save({"opt": saved[1]}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(ss.Error, match=f"saved with {key}="):
        dcp.load({"opt": in_torch(spike_sigmas=6)[1]}, checkpoint_id=tmp_path, no_dist=True)


def test_a_run_saved_without_variances_starts_them_at_zero(tmp_path):
    stepped(*(plain := in_torch()), 0)
    plain[1].save(tmp_path)
    model, opt = in_torch(**RECIPE)
    for load in lambda: opt.load(tmp_path), lambda: opt.load_state_dict(plain[1].state_dict()):
        stepped(model, opt, 1)
        load()
        assert not opt.state[model.weight]["neuron_variance"].any()
        assert opt.state[model.weight]["momentum_buffer"].any()


def test_variances_of_other_lines_are_refused(tmp_path):
    stepped(*(saved := in_torch(transposed=True, **RECIPE)), 0)
    saved[1].save(tmp_path)
    model, opt = in_torch(**RECIPE)
    with pytest.raises(ss.CheckpointError, match=r"has shape \(4,\) there, but \(6,\) here"):
        opt.load(tmp_path, parts=("weights", "state"))
    packed = saved[1].state_dict()
    packed["param_groups"][0]["transposed"] = False
    with pytest.raises(ss.Error, match=r"neuron_variance of .* has shape \(4,\) there, but \(6,\)"):
        opt.load_state_dict(packed)
    assert model.weight.eq(1).all()


SPECS = [*MIXED, ("experts", (3, 9, 5), torch.bfloat16, "normuon")]
SPECS += [("tiny", (1, 2), torch.float32, "normuon"), ("none", (0, 4), torch.float32, "normuon")]


@pytest.mark.parametrize("fault", ["bytes", "missing", "position"])
def test_damaged_variances_are_named_and_change_nothing(tmp_path, fault):
    (saved := Run(specs=SPECS).play("s")).opt.save(tmp_path)
    if fault == "bytes":
        values = bits(state(saved.opt, "experts")["neuron_variance"])
        for file in data_files(tmp_path):
            file.write_bytes(file.read_bytes().replace(values, values[::-1]))
    else:
        tensors = {} if fault == "missing" else {"neuron_variance": 99}
        rewrite(tmp_path, lambda top: [each.update(tensors=tensors) for each in top["parameters"]])
    before = everything(run := Run(specs=SPECS, seed=1))
    with pytest.raises(ss.CheckpointError, match=r"safetensors|neuron_variance"):
        run.opt.load(tmp_path)
    assert everything(run) == before


def plays(comm, placement, folder, moves):
    run = Run(comm, placement, SPECS)
    if moves:
        run.play(moves).opt.save(folder, wait=False).result()
    else:
        run.opt.load(folder)
    return run.holdings()


@pytest.mark.parametrize("placement", ["whole", "zero", "flat"])
def test_every_rank_keeps_the_same_variances_and_any_ranks_load_them(on_ranks, tmp_path, placement):
    ranks = on_ranks(3, plays, placement, tmp_path, "sxsa")
    for name in "experts", "tiny":
        (only,) = {found[name, "neuron_variance"] for found, *_ in ranks}
        assert any(only[1])
    assert joined(on_ranks(2, plays, "zero", tmp_path, "")) == joined(ranks)


def thaws(comm):
    model = nn.Sequential(nn.Linear(8, 6, bias=False), nn.Linear(6, 20, bias=False))
    opt = sst.Muon(model.named_parameters(), zero=True, **RECIPE)
    for frozen in False, True, False:
        model[1].requires_grad_(not frozen)
        before = opt.state[model[1].weight]["neuron_variance"].clone()
        model(torch.randn(4, 8)).square().sum().backward()
        opt.step()
        opt.zero_grad()
        after = opt.state[model[1].weight]["neuron_variance"]
        assert torch.equal(after, before) if frozen else (after > 0.899 * before).all()
    return after.tolist()


def test_variances_outlast_a_change_of_zeros_intervals(on_ranks):
    first, second = on_ranks(2, thaws)
    assert first == second


def on_a_mesh(comm, sizes, folder):
    def start():
        model = meshes.Model()
        model, share = meshes.spread(model, "rows", **sizes) if sizes else (model, slice(None))
        return model, meshes.optimizer_for(model, "muon", normuon_beta=0.9), share

    model, opt, share = start()
    for turn in range(2):
        meshes.train(model, opt, turn, share)
    found = meshes.everything(model, opt)
    if sizes:
        dcp.save(dict(zip("mo", get_state_dict(model, opt), strict=True)), checkpoint_id=folder)
        model, opt, _ = start()
        loaded = dict(zip("mo", get_state_dict(model, opt), strict=True))
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(model, opt, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
        assert meshes.everything(model, opt) == found
    return found


@pytest.mark.parametrize("sizes", [{"dp": 2, "tp": 2}, {"replicas": 2, "dp": 2}])
def test_a_mesh_follows_one_process_and_resumes_through_torch(on_ranks, tmp_path, sizes):
    ranks, expected = on_ranks(4, on_a_mesh, sizes, tmp_path), on_a_mesh(None, {}, None)
    keys = [key for key in expected if key[1] == "neuron_variance"]
    assert keys
    for found, key in itertools.product(ranks, keys):
        assert found[key] == ranks[0][key]
        assert relative_error(torch.tensor(found[key]), torch.tensor(expected[key])) < 0.02
