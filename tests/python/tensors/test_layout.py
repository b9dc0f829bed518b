"""Sizes, strides and alignments."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
import shardstep as ss
from support import DTYPES, assert_close, bits, master, plain_adamw, state


def test_an_empty_tensor_anywhere_among_many(device):
    values, ones, empty = torch.ones(201, 200, 1), torch.ones(1), torch.ones(0)
    for position, row in enumerate(values):
        weights = list(row)
        weights.insert(position, empty)
        named = {str(i): weight for i, weight in enumerate(weights)}
        opt = plain_adamw(named)
        opt.step({name: ones if len(weight) else empty for name, weight in named.items()})
        assert state(opt, str(position))["step"] == 0
    assert_close(values, 0.9)


def test_ten_thousand_tensors_without_dimensions(device):
    values, gradients = torch.ones(10_000), torch.arange(10_000.0) % 4001 + 1
    opt = plain_adamw({str(i): value for i, value in enumerate(values)})
    report = opt.step({str(i): gradient for i, gradient in enumerate(gradients)})
    assert_close(values, 0.9)
    assert list(report.grad_norms.values()) == gradients.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [5, 16_400])
def test_views_at_odd_offsets_leave_their_neighbours_alone(device, dtype, size):
    for offset in range(1, 8):
        memory = torch.ones(size + 16, dtype=dtype)
        gradient = torch.full((size + 16,), torch.nan, dtype=dtype)[8 - offset :][:size].fill_(1)
        plain_adamw({"w": memory[offset:][:size]}).step({"w": gradient})
        expected = torch.ones_like(memory)
        expected[offset:][:size] = 0.9
        assert_close(memory, expected)


def test_a_transposed_gradient_is_read_in_logical_order(device):
    weight = torch.zeros(2, 2)
    plain_adamw({"w": weight}).step({"w": torch.tensor([[1.0, -1], [1, -1]]).t()})
    assert_close(weight, [[-0.1, -0.1], [0.1, 0.1]])


def test_a_read_only_gradient_works_and_a_read_only_weight_is_refused():
    frozen, weight = np.ones(3, np.float32), np.ones(3, np.float32)
    frozen.flags.writeable = False
    plain_adamw({"w": weight}).step({"w": frozen})
    assert_close(weight, 0.9)
    with pytest.raises(ValueError, match='weight "w" is read-only'):
        plain_adamw({"w": frozen})


def test_negative_strides():
    weight = np.zeros((2, 3), np.float32)
    gradient = np.array([[1, -1, -1], [1, 1, -1]], np.float32)
    plain_adamw({"w": weight[::-1]}).step({"w": gradient[:, ::-1]})
    assert_close(weight, -0.1 * gradient[::-1, ::-1])


def test_a_lazily_negated_gradient_keeps_its_sign(device):
    weight = torch.zeros(3)
    gradient = (torch.ones(3) * 1j).conj().imag
    assert gradient.is_neg()
    plain_adamw({"w": weight}).step({"w": gradient})
    assert_close(weight, 0.1)


def laid_out(values, order, gap=1):
    """The same values, with their axes stored in another order."""
    shape = [values.shape[axis] for axis in order]
    stored = torch.empty([*shape, gap], dtype=values.dtype)[..., 0]
    return stored.permute([order.index(axis) for axis in range(len(order))]).copy_(values)


@given(data=st.data(), shape=st.lists(st.sampled_from([1, 2, 3, 8, 36]), min_size=2, max_size=4))
@pytest.mark.parametrize(
    "rule", [ss.AdamW(lr=0.1), ss.Muon(lr=0.1, matrices="flatten")], ids=["adamw", "muon"]
)
def test_strides_change_no_bit(device, rule, data, shape):
    axes, dtypes = st.permutations(range(len(shape))), st.sampled_from(DTYPES)
    weight = torch.randn(shape, dtype=data.draw(dtypes))
    gradient = torch.randn(shape, dtype=data.draw(dtypes))
    results = []
    for w, g in [
        (
            laid_out(weight, data.draw(axes)),
            laid_out(gradient, data.draw(axes), data.draw(st.integers(1, 3))),
        ),
        (weight, gradient),
    ]:
        opt = ss.Optimizer([ss.Group({"w": w}, rule)], max_grad_norm=0.5)
        norm = opt.step({"w": g}).grad_norm
        results.append([norm, bits(w), *map(bits, state(opt, "w").values())])
    assert results[0] == results[1]


def test_a_broadcast_gradient(device):
    weight = torch.randn(300, 70, dtype=torch.bfloat16)
    gradient = torch.randn(70).expand(300, 70)
    expected = reference.AdamW(weight, lr=0.1, weight_decay=0)
    expected.step(gradient)
    opt = plain_adamw({"w": weight})
    opt.step({"w": gradient})
    assert_close(master(weight, state(opt, "w")), expected.weight)


def test_one_tensor_listed_twice_is_stepped_once(device):
    weight, gradient = torch.ones(2), torch.tensor([3.0, 4.0])
    first = ss.Group({"a": weight}, ss.AdamW(lr=0.1, weight_decay=0))
    opt = ss.Optimizer([first, ss.Group({"b": weight}, ss.AdamW(lr=5))])
    assert opt.step({"a": gradient, "b": gradient}).grad_norms == {"a": 5}
    assert_close(weight, 0.9)


def test_a_frozen_weight_of_any_dtype_has_no_state_and_no_say(device):
    weight, codes, table = torch.ones(2), torch.ones(2, dtype=torch.uint8), torch.ones(2)
    trained = ss.Group({"w": weight}, ss.AdamW(lr=0.1, weight_decay=0))
    opt = ss.Optimizer([ss.Group({"codes": codes, "table": table}), trained])
    assert not opt.step({"w": torch.ones(2), "table": torch.full((2,), torch.nan)}).skipped
    assert (opt.state("codes"), opt.state("table"), table.tolist()) == ({}, {}, [1, 1])
