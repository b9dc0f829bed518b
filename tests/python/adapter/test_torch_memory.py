"""State and scratch are torch's memory, which the core borrows."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import shardstep.torch as sst
from inside import Allocator
from support import bits, delay

MIB = 1 << 20


class Loop:
    def __init__(self, shape=(3, 96, 300), **options):
        torch.manual_seed(0)
        self.params = [nn.Parameter(torch.randn(each).bfloat16()) for each in (shape, (1 << 16,))]
        groups = [
            {"params": self.params[:1], "matrices": "batch", "moments": "bfloat16"},
            {
                "params": self.params[1:],
                "algorithm": "adamw",
                "moments": "packed",
                "master_bits": 24,
            },
        ]
        self.opt = sst.Muon(groups, **options)
        for param in self.params:
            param.grad = torch.randn_like(param)
        self.opt.step()

    def entries(self):
        return [(entry, key) for entry in self.opt.state.values() for key in entry]

    def move(self, device, how="replace"):
        for entry, key in self.entries():
            moved = entry[key].to(device, copy=True)
            entry.update({key: moved}) if how == "replace" else setattr(entry[key], "data", moved)

    def bits(self):
        return list(map(bits, self.params + [entry[key] for entry, key in self.entries()]))


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("how", ["replace", "data"])
@pytest.mark.parametrize("returns", [False, True])
def test_state_that_is_parked_is_freed_at_once_and_the_run_goes_on(device, how, returns):
    loop, plain = Loop(), Loop()
    for _ in range(3):
        storages = [weakref.ref(entry[key].untyped_storage()) for entry, key in loop.entries()]
        loop.move("cpu", how)
        assert not any(each() is not None for each in storages)
        litter = [torch.full_like(param, 7) for param in loop.params * 4]
        if returns:
            loop.move(device, how)
        for each in loop, plain:
            each.opt.step()
        assert loop.bits() == plain.bits()
        assert all(bool((each == 7).all()) for each in litter)


def test_a_storage_that_is_emptied_is_an_error_until_it_is_filled_again(device):
    loop, plain = Loop(), Loop()
    tensor = loop.opt.state[loop.params[1]]["packed_moments"]
    values = tensor.clone()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"packed_moments of .* no memory of its own"):
        loop.opt.step()
    tensor.untyped_storage().resize_(values.nbytes)
    tensor.copy_(values)
    for each in loop, plain:
        each.opt.step()
    assert loop.bits() == plain.bits()


def test_state_that_was_cast_is_named(device):
    entry = (loop := Loop()).opt.state[loop.params[1]]
    entry["packed_moments"] = entry["packed_moments"].float()
    with pytest.raises(TypeError, match=r'packed_moments of "group1\.param0" has dtype float32'):
        loop.opt.step()


def test_a_load_without_conversion_writes_in_place(device, tmp_path):
    loop = Loop()
    addresses = [entry[key].data_ptr() for entry, key in loop.entries()]
    loop.opt.save(tmp_path)
    loop.opt.load(tmp_path)
    loop.opt.load_state_dict(Loop().opt.state_dict())
    assert [entry[key].data_ptr() for entry, key in loop.entries()] == addresses


@pytest.mark.parametrize("shape", [(3, 97, 301), (12, 512, 1024)], ids=str)
def test_scratch_may_lie_anywhere_and_hold_anything(device, shape):
    shape = shape if device == "cuda" else (1, shape[1] // 2, shape[2] // 2)
    lend, kept = Allocator.__call__, []

    def dirty(*arguments):
        address, storage = lend(*arguments)
        kept.append(storage.fill_(255))
        return address, storage

    with mock.patch.object(Allocator, "__call__", dirty):
        loop = Loop(shape)
        loop.opt.step()
        loop.opt.step()
    plain = Loop(shape)
    plain.opt.step()
    plain.opt.step()
    assert loop.bits() == plain.bits()


def test_an_allocators_error_is_its_own_and_nothing_is_written(device):
    loop, plain = Loop(), Loop()
    refusing = mock.patch.object(Allocator, "__call__", side_effect=torch.OutOfMemoryError)
    for call in loop.opt.step, loop.opt.accumulate:
        with refusing, pytest.raises(torch.OutOfMemoryError):
            call()
    assert loop.bits() == plain.bits()
    for each in loop, plain:
        each.opt.step()
    assert loop.bits() == plain.bits()


@pytest.mark.gpu
def test_torch_counts_state_and_sums_and_has_the_scratch_back_after_a_step(cuda):
    Loop((12, 512, 1024))
    before, loop = allocated(), Loop((12, 512, 1024))
    elements = loop.params[0].numel()
    assert allocated() - before == pytest.approx(8 * elements, abs=4 * MIB)
    torch.cuda.reset_peak_memory_stats()
    loop.opt.step()
    assert torch.cuda.max_memory_allocated() - allocated() >= 32 * MIB + 4 * elements
    loop.move("cpu")
    assert allocated() - before == pytest.approx(4 * elements, abs=3 * MIB)
    loop.move("cuda")
    loop.opt.accumulate()
    assert allocated() - before == pytest.approx(10 * elements, abs=4 * MIB)
    del loop
    assert allocated() == before


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["current", "argument", "made there"])
def test_memory_is_not_reused_under_a_step_on_another_stream(cuda, way):
    side, plain = torch.cuda.Stream(), Loop((12, 512, 1024))
    main = torch.cuda.current_stream()
    stepping, freeing = (main, side) if way == "made there" else (side, main)
    with torch.cuda.stream(freeing):
        torch.cuda.synchronize()
        loop = Loop((12, 512, 1024))
    plain.opt.step()
    sizes = [entry[key].nbytes for entry, key in loop.entries()] + [80 * MIB]
    torch.cuda.synchronize()
    with torch.cuda.stream(stepping):
        delay()
    with torch.cuda.stream(main if way == "argument" else stepping):
        loop.opt.step(stream=side if way == "argument" else None)
    loop.opt.state.clear()
    with torch.cuda.stream(freeing):
        litter = [torch.full((size,), 255, dtype=torch.uint8) for size in sizes * 2]
    torch.cuda.synchronize()
    assert list(map(bits, loop.params)) == list(map(bits, plain.params))
    assert all(bool((each == 255).all()) for each in litter)


@pytest.mark.gpu
def test_graphs_keep_the_state_and_one_scratch(cuda):
    loop, plain = Loop((12, 512, 1024)), Loop((12, 512, 1024))
    graphs, readings = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            loop.opt.step()
        readings.append(allocated())
    assert readings[1] - readings[0] < MIB
    for call in graphs[0].replay, loop.opt.step, graphs[1].replay:
        call()
        plain.opt.step()
    assert loop.bits() == plain.bits()
    loop.move("cpu")
    torch.cuda.empty_cache()
    litter = [torch.full_like(param, 7) for param in loop.params * 8]
    graphs[0].replay()
    plain.opt.step()
    assert list(map(bits, loop.params)) == list(map(bits, plain.params))
    assert all(bool((each == 7).all()) for each in litter)
