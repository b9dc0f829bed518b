"""Offloaded state gives the bits of resident state."""

import copy
import gc
import math
import os
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardstep as ss
import shardstep.torch as sst
from inside import core
from support import DTYPES, delay
from twins import BF16, Run, assert_same, assert_twins, everything, piece_bytes

OFFLOADS = pytest.mark.parametrize("offload", ["state", "all"])
PACKED = {"moments": "packed", "master_bits": 24}


def train(run):
    run.train()


@st.composite
def programs(draw):
    """Sizes are in pieces, and a step is its micro-batches and the parameters that they use."""
    muon = draw(st.booleans())
    pieces = st.sampled_from([0, 1e-4, 0.002, 0.3, 0.7, 1.3])
    tensors = st.lists(st.tuples(pieces, st.sampled_from(DTYPES)), min_size=2, max_size=4)
    options = {
        "moments": draw(st.sampled_from(["float32", "bfloat16", "packed"][: 3 - muon])),
        "master_bits": draw(st.sampled_from([32, 24, 16])),
        "cautious_decay": draw(st.booleans()),
        "max_grad_norm": draw(st.sampled_from([None, 1.0])),
        "loss_scale": draw(st.sampled_from([1.0, 3.0])),
    }
    if muon:
        options |= {"make": sst.Muon, "normuon_beta": draw(st.sampled_from([None, 0.9]))}
    elif options["moments"] == "float32":
        options["amsgrad"] = draw(st.booleans())
    kinds = st.sampled_from(["step", "twice", "window", "skip", "unused"])
    return draw(tensors), options, draw(st.lists(kinds, min_size=2, max_size=3))


@settings(max_examples=25)
@given(programs(), st.sampled_from(["state", "all"]))
def test_any_program_has_the_bits_of_its_resident_twin(device, drawn, offload):
    tensors, options, steps = drawn
    sizes = [(int(pieces * piece_bytes() / 8 / 27), dtype) for pieces, dtype in tensors]
    specs = [((max(rows, int("make" in options)), 27), dtype) for rows, dtype in sizes]

    def program(run):
        for seed, kind in enumerate([*steps, "step"]):
            for micro in range(2 if kind in ("twice", "window") else 1):
                run.backward(10 * seed + micro, [1] if kind == "unused" else None)
                if kind == "window":
                    run.opt.accumulate(3)
            run.step(skip=kind == "skip")

    assert_twins(offload, program, specs=specs, **options)


@OFFLOADS
def test_sizes_around_a_piece_and_beyond_the_staging_memory(device, offload):
    piece = piece_bytes() // 10
    sizes = [0, 1, piece - 8192, piece - 1, piece + 1, 5, 9 * piece + 3, 8191]
    assert_twins(offload, train, specs=[((size,), BF16) for size in sizes], max_grad_norm=1.0)


@OFFLOADS
def test_hundreds_of_small_tensors_in_mixed_dtypes(device, offload):
    specs = [((1 + 37 * at % 300,), DTYPES[at % 7 // 3]) for at in range(400)]
    assert_twins(offload, train, specs=specs, **PACKED)


@OFFLOADS
@pytest.mark.parametrize("make", [sst.AdamW, sst.Muon])
def test_channels_last_weights(device, offload, make):
    def program(run):
        for param in run.params:
            param.data = param.data.to(memory_format=torch.channels_last)
        run.backward(0)
        run.backward(1)
        strides = [param.grad.stride() for param in run.params]
        run.step()
        run.train()
        return strides

    options = {"matrices": "flatten"} if make is sst.Muon else {}
    specs = [((24, 16, 3, 3), BF16), ((8, 4, 5, 5), torch.float32)]
    assert_twins(offload, program, specs=specs, make=make, max_grad_norm=1.0, **options)


@OFFLOADS
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((96, 40), {"split": [48, 24, 24]}),
        ((96, 40), {"split": [24, 48, 24]}),
        ((40, 96), {"split": [48, 24, 24], "transposed": True}),
        ((5, 48, 24), {"matrices": "batch", "normuon_beta": 0.9}),
        ((5, 48, 24), {"matrices": "batch", "split": [32, 16]}),
    ],
)
def test_matrices_that_share_a_tensor(products, offload, shape, options):
    specs = [(shape, BF16), (shape, torch.float16), (shape, BF16)]
    assert_twins(offload, train, specs=specs, make=sst.Muon, **options)


@OFFLOADS
def test_matrices_that_fill_a_piece_or_do_not_fit(products, offload):
    rows = piece_bytes() // 4 // 256
    specs = [((count, 256), BF16) for count in (rows // 4, 2 * rows, 5 * rows, rows // 4, 300)]

    def program(run):
        run.train()
        # Far smaller gradients are packed a second time, from the momentum.
        (run.loss(5) * 1e-6).backward()
        run.step()

    assert_twins(offload, program, specs=specs, make=sst.Muon, master_bits=24, ns_steps=2)


@OFFLOADS
def test_tracked_norms_and_a_dynamic_scale(device, offload):
    def program(run):
        norms = []
        for seed in range(8):
            run.opt.scale(run.loss(seed, [0, 2, 3])).backward()
            run.step()
            norms.append(run.opt.report.weight_norms)
        assert run.opt.skipped_steps > 0
        return run.opt.loss_scale, norms

    assert_twins(offload, program, loss_scale="dynamic", track_norms=True)


@OFFLOADS
def test_state_is_on_the_host_from_the_start(device, offload):
    run = Run(offload)
    for stage in range(3):
        held = [each for entry in run.opt.state.values() for each in entry.values()]
        assert len(held) == 15
        assert all(each.is_cpu for each in held)
        run.opt.load_state_dict(Run(None).train().opt.state_dict()) if stage else run.train()


@OFFLOADS
@pytest.mark.parametrize("route", ["save", "background", "dict", "window"])
@pytest.mark.parametrize("offloads_first", [True, False])
def test_a_run_goes_on_with_or_without_offload(device, tmp_path, offload, route, offloads_first):
    before, after = (offload, None) if offloads_first else (None, offload)
    expected, first, second = (Run(each, **PACKED) for each in (None, before, after))
    for run in expected, first:
        run.train()
        run.backward(7)
        run.opt.accumulate(2) if route == "window" else run.opt.step()
    if route == "dict":
        second.opt.load_state_dict(first.opt.state_dict())
        for own, theirs in zip(second.params, first.params, strict=True):
            own.data.copy_(theirs)
    else:
        saving = first.opt.save(tmp_path, wait=route != "background")
        if saving:
            first.train()
            saving.result()
        second.opt.load(tmp_path)
    for run in expected, second:
        run.opt.zero_grad()
        run.step()
        run.train(first=8)
    assert_same(everything(second.opt), everything(expected.opt))


@OFFLOADS
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_checkpoint_resumes(device, tmp_path, offload):
    def make(offload):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(9, 16), torch.nn.Linear(16, 3)).to(BF16)
        return model, sst.Muon.for_model(model, offload=offload)

    def step(model, opt):
        model(torch.ones(2, 9, dtype=BF16)).square().sum().backward()
        opt.step()
        opt.zero_grad()

    expected, first, second = make(None), make(offload), make(offload)
    for run in expected, first, expected:
        step(*run)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    dcp.load(held := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=held["m"], optim_state_dict=held["o"])
    step(*second)
    assert_same(everything(second[1]), everything(expected[1]))


@OFFLOADS
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_offloads_too(device, offload, duplicate):
    def program(run):
        run.params, run.opt = duplicate((run.train().params, run.opt))
        run.train(first=2)
        assert (f"offload={offload!r}" in repr(run.opt)) == bool(run.offload)

    assert_twins(offload, program)


@OFFLOADS
def test_thawing_adding_a_group_and_replacing_state(device, offload):
    def program(run):
        run.params[0].requires_grad_(False)
        run.opt = run.optimizer(run.offload)
        run.train()
        run.params[0].requires_grad_(True)
        run.train(first=2)
        run.params.append(torch.nn.Parameter(torch.ones(50)))
        run.opt.add_param_group({"params": [("late", run.params[-1])]})
        run.opt.state[run.params[1]]["exp_avg"] = torch.ones(20)
        run.opt.state[run.params[3]]["exp_avg"].mul_(2)
        run.train(first=4)
        assert run.opt.state[run.params[1]]["exp_avg"].is_cpu or not run.offload

    assert_twins(offload, program)


def test_the_core_api_offloads(device):
    def trained(offload):
        torch.manual_seed(0)
        weights = {"m": torch.randn(40, 24).to(BF16), "v": torch.randn(9000)}
        groups = [
            ss.Group({"m": weights["m"]}, ss.Muon()),
            ss.Group({"v": weights["v"]}, ss.AdamW()),
        ]
        opt = ss.Optimizer(groups, 1.0, offload=offload)
        for _ in range(3):
            gradients = {name: torch.randn_like(each) for name, each in weights.items()}
            if device == "cuda":
                delay()
            opt.step(gradients)
        assert opt.state("v")["exp_avg"].device == ("cpu" if offload else str(weights["v"].device))
        return {k: torch.tensor(np.asarray(it)) for k, it in opt.state("v").items()}, weights

    assert_same(trained("state"), trained(None))


@pytest.mark.parametrize("value", [True, "cpu", "ALL", 1, ["state"]])
def test_a_wrong_value_is_refused(value):
    with pytest.raises(ValueError, match=r"offload is .* expected None or 'state' or 'all'"):
        Run(value)


def test_empty_state_has_no_address_that_torch_could_find_twice(device):
    run = Run("state", [((33, 0), BF16), ((5,), BF16)]).train()
    entry = run.opt.state[run.params[0]]
    assert {it.untyped_storage().data_ptr() for it in entry.values() if not it.numel()} == {0}


def test_a_group_cannot_have_its_own():
    with pytest.raises(ValueError, match="offload, which is the whole optimizer's"):
        sst.AdamW([{"params": [torch.nn.Parameter(torch.ones(3))], "offload": "all"}])


def test_a_new_optimizer_loads_a_dict_into_the_memory_that_it_steps_in(device):
    first, second = Run(None), Run("state")
    first.train()
    second.opt.load_state_dict(first.opt.state_dict())
    loaded = [second.opt.state[it]["exp_avg"].data_ptr() for it in second.params]
    second.train()
    assert [second.opt.state[it]["exp_avg"].data_ptr() for it in second.params] == loaded


@pytest.mark.gpu
@OFFLOADS
def test_a_model_moves_to_the_gpu_and_back(cuda, offload):
    def program(run):
        for seed, device in enumerate(["cpu", cuda, "cpu", cuda]):
            torch.nn.ParameterList(run.params).to(device)
            for entry in run.opt.state.values() if not run.offload else ():
                entry.update({key: each.to(device) for key, each in entry.items()})
            sum((seed + 1) * it.float().sum() for it in run.params).backward()
            run.step()

    assert_twins(offload, program)


def test_the_core_api_has_no_gradients_to_offload():
    with pytest.raises(ValueError, match=r"offload is 'all', expected None or 'state'$"):
        ss.Optimizer([ss.Group({"w": torch.ones(1)}, ss.AdamW())], offload="all")


@OFFLOADS
def test_too_little_host_memory_is_refused_with_the_figures(offload):
    # No page of the weight is ever touched.
    memory = core.HostBuffer.unpinned(core.free_host_bytes() // 2 // 4 * 4 + 4096)
    param = torch.nn.Parameter(torch.frombuffer(memory, dtype=BF16))
    opt = sst.AdamW([param], offload=offload)
    needed = core.size_text(param.numel() * (12 if offload == "all" else 10))
    with pytest.raises(MemoryError, match=f"needs {needed} of host memory, and .* free.*packed"):
        opt.step()


@pytest.mark.parametrize(
    ("place", "options", "sides"),
    [
        ("meta", {"offload": "state"}, "4.0 MiB on the GPU, 10.0 MiB on the host"),
        ("meta", {"offload": "all", **PACKED}, "2.0 MiB on the GPU, 5.0 MiB on the host"),
        ("cpu", {"offload": "state"}, "0 bytes on the GPU, 14.0 MiB on the host"),
    ],
)
def test_the_printout_has_the_bytes_on_each_side(place, options, sides):
    weight = torch.nn.Parameter(torch.zeros(1024, 1024, dtype=BF16, device=place))
    assert repr(sst.AdamW([weight], **options)).endswith(sides)


@OFFLOADS
def test_the_hosts_memory_goes_with_the_optimizer(device, offload):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    run = Run(offload, [((1 << 23,), BF16)]).train(1)
    gc.collect()
    before, run.opt = resident(), None
    assert before - resident() >= 0.95 * (12 if offload == "all" else 10) * (1 << 23)
    run.backward(0)
    assert type(run.params[0].grad) is torch.Tensor


@pytest.mark.gpu
@OFFLOADS
@pytest.mark.parametrize("reader", ["state", "state_dict", "save", "backward"])
def test_what_follows_a_step_at_once_on_another_stream_sees_it(cuda, tmp_path, offload, reader):
    def program(run):
        run.train()
        run.backward(3)
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            delay()
            run.opt.step()
        if not run.offload and reader != "backward":
            side.synchronize()
        if reader == "state":
            return [run.opt.state[param]["exp_avg"].clone() for param in run.params]
        if reader == "state_dict":
            return copy.deepcopy(run.opt.state_dict()["state"])
        if reader == "save":
            run.opt.save(tmp_path, wait=False).result()
            (other := Run(None)).opt.load(tmp_path)
            return everything(other.opt)
        run.opt.zero_grad()
        run.backward(4)
        return run.step()

    assert_twins(offload, program)


@pytest.mark.gpu
@OFFLOADS
def test_a_step_does_not_wait(cuda, offload):
    run = Run(offload).train()
    delay()
    (behind_delay := torch.cuda.Event()).record()
    run.backward(0)
    run.opt.step()
    assert not behind_delay.query()


@pytest.mark.gpu
@OFFLOADS
@pytest.mark.parametrize("make", [sst.AdamW, sst.Muon])
def test_copies_that_are_held_up_at_random_change_nothing(cuda, offload, make):
    rival, random = torch.cuda.Stream(), np.random.default_rng(0)
    far = torch.empty(1 << 28, dtype=torch.uint8, device="cpu").pin_memory()
    near = torch.empty_like(far, device="cuda")

    def hold_up(*_):
        with torch.cuda.stream(rival):
            size = int(random.integers(1, len(far)))
            ends = (far[:size], near[:size])[:: random.choice([1, -1])]
            ends[0].copy_(ends[1], non_blocking=True)
        torch.cuda._sleep(int(random.integers(0, 2) * random.integers(0, 5_000_000)))

    def program(run):
        for param in run.params:
            param.register_hook(hold_up)
        for seed in range(10):
            for micro in range(1 + seed % 2):
                run.backward(2 * seed + micro)
            hold_up()
            run.opt.step()
            run.opt.zero_grad()
        run.step()

    specs = [((rows, 1024), BF16) for rows in (40000, 3000, 70000, 9000, 500, 30000, 20000)]
    assert_twins(offload, program, specs=specs, make=make, max_grad_norm=1.0)


@pytest.mark.gpu
@OFFLOADS
def test_a_graph_is_refused(cuda, offload):
    run = Run(offload).train()
    run.backward(0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        run.params[0].sum()
        with pytest.raises(ValueError, match="cannot capture a step with offload"):
            run.opt.step()


@pytest.mark.gpu
@OFFLOADS
def test_a_data_loaders_workers_fork_beside_the_state(cuda, offload):
    def program(run):
        run.train()
        with torch.device("cpu"):
            loader = torch.utils.data.DataLoader(
                range(3), num_workers=2, multiprocessing_context="fork"
            )
            for batch in loader:
                with torch.device("cuda"):
                    run.train(1, first=int(batch))

    assert_twins(offload, program)


@pytest.mark.gpu
@pytest.mark.parametrize(("offload", "gradients"), [("state", 48), ("all", 18)])
def test_the_gpu_holds_no_state_and_few_gradients(cuda, offload, gradients):
    each = 32 << 20
    params = [torch.nn.Parameter(torch.ones(each // 2, dtype=BF16)) for _ in range(48)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    opt = sst.AdamW(params, offload=offload, **PACKED)
    for _ in range(2):
        sum(param.sum() for param in params).backward()
        opt.step()
        opt.zero_grad()
        opt.load_state_dict(opt.state_dict())
    staging = 480 << 20 if offload == "state" else 0
    assert torch.cuda.max_memory_allocated() - before <= gradients * each + staging + (1 << 20)
    assert torch.cuda.memory_allocated() - before < 1 << 20


@pytest.mark.gpu
@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_the_31_elements(cuda):
    size, ends = 2**31 + 5, []
    for offload in "all", None:
        param = torch.nn.Parameter(torch.ones(size, dtype=BF16))
        opt = sst.AdamW([param], 0.1, offload=offload, moments="packed", master_bits=16)
        for _ in range(2):
            param.backward(param.detach())
        opt.step()
        codes = opt.state[param]["packed_moments"]
        ends.append(
            [opt.report.grad_norm, param[-99:].clone(), codes[-99:].clone(), codes[::9973].clone()]
        )
        del param, opt, codes
    assert_same(*ends)
    assert ends[0][0] == pytest.approx(2 * math.sqrt(size))
