"""shardstep.Tensor, and DLPack both ways."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import shardstep as ss
from support import DTYPES, assert_close, bits, plain_adamw


class Legacy:
    """A producer from before DLPack 1.0."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


@pytest.mark.parametrize("shape", [(4, 8), (), (0, 3)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64", "bool"])
def test_zeros_are_what_was_asked_for(device, shape, dtype):
    tensor = ss.zeros(shape, dtype, device=device)
    assert (tensor.shape, tensor.dtype, tensor.device) == (shape, dtype, str(torch.ones(1).device))
    assert torch.equal(torch.from_dlpack(tensor), torch.zeros(shape, dtype=getattr(torch, dtype)))


def test_memory_is_shared_both_ways(device):
    original = torch.zeros(3, 4).t()
    back = torch.from_dlpack(ss.from_dlpack(original))
    back[1, 2] = 5
    assert original[1, 2] == 5
    assert back.stride() == original.stride()


def test_an_export_outlives_its_tensor_and_may_die_on_another_thread(device):
    held = [torch.from_dlpack(ss.from_dlpack(torch.arange(4.0)))]
    gc.collect()
    assert held[0].tolist() == [0, 1, 2, 3]
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    assert not held


def test_uint16_is_read_as_bfloat16():
    array = np.array([0x3F80, 0xC000], np.uint16)
    assert np.asarray(ss.from_dlpack(array, dtype="bfloat16")).tolist() == [1, -2]
    with pytest.raises(TypeError, match="another size"):
        ss.from_dlpack(array, dtype="float32")


@pytest.mark.parametrize("dtype", DTYPES)
def test_conversions_round_as_torch_does(device, dtype):
    values = torch.cat(
        [torch.randn(999) * 10.0 ** torch.randint(-9, 6, (999,)), torch.tensor([65520, torch.inf])]
    )
    converted = ss.from_dlpack(values).to(dtype=dtype)
    assert bits(torch.from_dlpack(converted)) == bits(values.to(dtype))


def test_copies_cross_devices_and_strides(device):
    source = torch.arange(24.0, device="cpu").reshape(2, 3, 4).permute(2, 0, 1)
    target = torch.zeros(3, 2, 4, dtype=torch.float16).permute(2, 1, 0)
    ss.from_dlpack(target).copy_from(source)
    assert target.tolist() == source.tolist()
    assert np.asarray(ss.from_dlpack(target).to(device="cpu")).tolist() == source.tolist()
    assert np.asarray(ss.from_dlpack(source).to(device=device)).tolist() == source.tolist()


def test_a_copy_from_overlapping_memory_reads_before_it_writes(device):
    square = torch.arange(9.0).reshape(3, 3)
    expected = square.t().tolist()
    ss.from_dlpack(square).copy_from(square.t())
    assert square.tolist() == expected


def test_an_export_copies_only_when_asked(device):
    original = torch.ones(3)
    torch.from_dlpack(ss.from_dlpack(original).__dlpack__(copy=True)).zero_()
    assert original.tolist() == [1, 1, 1]


def test_a_read_only_array_stays_read_only():
    array = np.ones(3, np.float32)
    array.flags.writeable = False
    tensor = ss.from_dlpack(array)
    assert not np.from_dlpack(tensor).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        tensor.copy_from(np.zeros(3, np.float32))
    with pytest.raises(BufferError):
        tensor.__dlpack__()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (((-1,),), ValueError, "not negative"),
        (((2**40, 2**40),), ValueError, "2\\^63"),
        (((2**58,),), MemoryError, "cannot allocate"),
        (((1.5,),), TypeError, "shape"),
        (((1,), "float33"), (TypeError, ValueError), "float33"),
        (((1,), "float32", "tpu"), ValueError, "tpu"),
    ],
)
def test_bad_requests_for_zeros_are_refused(arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        ss.zeros(*arguments)
    assert isinstance(caught.value, ss.Error)


def test_a_legacy_producer_can_be_stepped(device):
    weight = torch.ones(5)
    assert not plain_adamw({"w": Legacy(weight)}).step({"w": Legacy(torch.ones(5))}).skipped
    assert_close(weight, 0.9)


def test_our_own_tensors_can_be_stepped(device):
    weight, gradient = ss.zeros((2,), device=device), ss.zeros((2,), device=device)
    gradient.copy_from(np.ones(2, np.float32))
    plain_adamw({"w": weight}).step({"w": gradient})
    assert_close(np.asarray(weight), -0.1)


def test_the_optimizer_keeps_a_weight_alive_and_lets_go_once():
    array = np.ones(4, np.float32)
    freed = []
    alive = weakref.ref(array, freed.append)
    opt = plain_adamw({"w": ss.from_dlpack(array)})
    del array
    gc.collect()
    opt.step({"w": np.ones(4, np.float32)})
    assert_close(alive().copy(), 0.9)
    del opt
    gc.collect()
    assert len(freed) == 1


def test_a_gradient_is_not_kept(device):
    opt = plain_adamw({"w": torch.ones(4)})
    gradient = torch.ones(4)
    alive = weakref.ref(gradient)
    opt.step({"w": gradient})
    del gradient
    assert alive() is None


def test_state_outlives_its_optimizer(device):
    opt = plain_adamw({"w": torch.ones(4)})
    opt.step({"w": torch.ones(4)})
    first = opt.state("w")["exp_avg"]
    del opt
    gc.collect()
    assert_close(np.asarray(first), 0.1)


def test_a_lazily_conjugated_view_is_read_as_its_values_and_never_written(device):
    lazy, plain = torch.tensor([1 + 2j]).conj(), torch.zeros(1, dtype=torch.complex64)
    ss.from_dlpack(plain).copy_from(lazy)
    assert plain.tolist() == [1 - 2j]
    with pytest.raises(ValueError, match="lazily conjugated"):
        ss.from_dlpack(lazy)


def test_a_tensor_without_memory_is_refused(device):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        ss.from_dlpack(freed)
