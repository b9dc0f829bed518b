"""The embedding and its loss on several ranks."""

import contextlib
import copy
import hashlib
import math
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

import inside
import shardstep as ss
import shardstep.torch as sst
from networks import mesh_of, whole
from support import DTYPES, assert_close, bits, plain_adamw, relative_error

Embedding = sst.VocabParallelEmbedding
WORLDS = pytest.mark.parametrize("world", [1, 2, 3, 4])


def numbered(rows, dtype=torch.float32):
    return torch.arange(rows, dtype=dtype)[:, None].repeat(1, 3)


def columns(module, logits):
    return logits[..., module.vocab_start : module.vocab_end]


def small_tables(comm):
    for vocab in 5, 2:
        module, last = Embedding.from_full(numbered(vocab)), torch.tensor([vocab - 1])
        each = -(-vocab // comm.world_size)
        assert module.vocab_start == min(comm.rank * each, vocab)
        assert module(last).tolist() == [[vocab - 1] * 3]
        assert_close(module.cross_entropy(module.logits(torch.zeros(1, 3)), last), math.log(vocab))

    for vocab, padding, ids, incoming, expected in [
        (8, None, [0, 0, 3, 5], [1, 2, 4, 8], [3, 0, 0, 4, 0, 8, 0, 0]),
        (6, 4, [1, 4, 4, 3], [1] * 4, [0, 1, 0, 1, 0, 0]),
        (3, None, [2] * 1000, [1] * 1000, [0, 0, 1000]),
    ]:
        table, ids = numbered(vocab, torch.bfloat16), torch.tensor(ids)
        incoming = torch.tensor(incoming, dtype=torch.bfloat16)[:, None].expand(-1, 3)
        module = Embedding.from_full(table, padding)
        module(ids).backward(incoming)
        assert whole(module.weight.grad)[:, 2].tolist() == expected
        core = ss.VocabEmbedding.from_full(table, comm, padding)
        assert (core.vocab_start, core.vocab_end) == (module.vocab_start, module.vocab_end)
        before = comm.stats()["calls"]
        assert torch.equal(torch.from_dlpack(core.forward(ids)), table[ids])
        gradient = torch.from_dlpack(core.backward(ids, incoming))
        assert comm.stats()["calls"] - before == (comm.world_size > 1)
        assert gradient[:, 2].tolist() == expected[core.vocab_start : core.vocab_end]

    module = Embedding(4, 1)
    for smoothing, expected in (0, 0.440190), (0.1, 0.590190):
        logits = columns(module, torch.arange(4.0))
        loss = module.cross_entropy(logits, torch.tensor(3), label_smoothing=smoothing)
        assert_close(loss, expected, atol=1e-6)

    hidden = torch.ones(8, dtype=torch.bfloat16, requires_grad=True)
    rows = torch.tensor([256, 1, 1, -256][: comm.world_size]).bfloat16()
    Embedding.from_full(rows[:, None].expand(-1, 8)).logits(hidden).sum().backward()
    assert hidden.grad.eq(rows.float().sum().bfloat16()).all()

    table = numbered(4)
    table[0] = math.nan
    assert Embedding.from_full(table)(torch.tensor(3)).tolist() == [3] * 3


@WORLDS
def test_small_tables_give_the_known_answers(on_ranks, world):
    on_ranks(world, small_tables)


def bad_ids(comm):
    module, good = Embedding(5, 8), torch.tensor([1, 4])
    opt = sst.AdamW(module.parameters())
    for value in -1, 5, 2**32 + 1:
        bad = torch.tensor([1, value])
        for role, ids, target in ("an id", bad, good), ("a target", good, bad):
            message = f"{role} is {value}, expected 0 to 4"
            if not good.is_cuda:
                with pytest.raises(IndexError, match=message):
                    module.cross_entropy(module.logits(module(ids)), target)
                continue
            for ending in "check", "forward":
                out = module(ids)
                assert out.isnan().any(1).tolist() == [False, ids is bad]
                module.cross_entropy(module.logits(out), target).backward()
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "shardstep", RuntimeWarning)
                    opt.step()
                    assert (opt.report.reason, opt.skipped_steps > 0) == ("nonfinite", True)
                opt.zero_grad()
                module(good)
                with pytest.raises(IndexError, match=message):
                    module.check() if ending == "check" else module(good)
    assert module(good).isfinite().all()
    module.check()


@WORLDS
def test_a_bad_id_is_the_same_error_at_every_world_size(on_ranks, world):
    on_ranks(world, bad_ids)


def follows_torch(comm, native):
    ranks = sst.communicator().bounded(64) if native else None
    results = []
    for dtype in DTYPES:
        table, ids = torch.randn(1003, 24, dtype=dtype) / 4, (torch.rand(6, 50) ** 3 * 1003).long()
        target = ids.roll(1).masked_fill(ids < 3, -100)
        module, exact = Embedding.from_full(table, 7, ranks), table.double().requires_grad_()
        hidden, exact_hidden = module(ids), F.embedding(ids, exact, 7)
        assert torch.equal(hidden.double(), exact_hidden)
        sent = inside.bytes_sent(module)
        loss = module.cross_entropy(module.logits(hidden), target, label_smoothing=0.1)
        fingerprints = 2 * 16 * (comm.world_size - 1) // comm.world_size
        sent = inside.bytes_sent(module) - sent
        assert sent == 20 * 300 * (comm.world_size - 1) + fingerprints
        logits = (exact_hidden @ exact.T).flatten(0, 1)
        expected = F.cross_entropy(logits, target.flatten(), label_smoothing=0.1)
        eps = torch.finfo(dtype).eps
        assert_close(loss, expected, rtol=4 * eps if dtype == torch.float32 else eps / 8)
        ours = torch.autograd.grad(1024 * loss, [module.weight, hidden])
        theirs = torch.autograd.grad(1024 * expected, [exact, exact_hidden])
        for found, wanted in zip(ours, theirs, strict=True):
            assert relative_error(whole(found), wanted) < (4 if dtype == torch.float32 else 1) * eps
        results += [bits(loss), bits(ours[1])]
    return results


@WORLDS
@pytest.mark.parametrize("native", [False, True])
def test_a_tied_model_follows_torch_and_is_alike_on_all_ranks(on_ranks, world, native):
    first, *others = on_ranks(world, follows_torch, native)
    assert all(each == first for each in others)


def new_table(comm):
    direct = Embedding(2500, 1000, padding_idx=2000)
    after = torch.rand((), device="cpu")
    with torch.device("meta"):
        late = Embedding(2500, 1000, padding_idx=2000)
    torch.manual_seed(0)
    late.to_empty(device=direct.weight.device).reset_parameters()
    assert isinstance(late.weight, DTensor) == (comm.world_size > 1)
    assert late.weight.device == direct.weight.device
    assert torch.equal(whole(late.weight), whole(direct.weight))
    return hashlib.sha256(bits(whole(direct.weight))).digest(), after.item()


def test_a_new_table_is_the_same_at_every_world_size(on_ranks):
    assert len({each for world in (1, 2, 3, 4) for each in on_ranks(world, new_table)}) == 1


def stays_a_shard(comm):
    device, table, ids = torch.ones(1).device, numbered(5), torch.tensor([4, 0])
    module = Embedding.from_full(table, device="cpu")
    weight = module.weight
    module(ids.cpu()).sum().backward()
    assert module.to(device, torch.bfloat16).weight is weight
    assert weight.device_mesh.device_type == weight.grad.device_mesh.device_type == device.type
    twins = [
        copy.deepcopy(module),
        Embedding(5, 3),
        Embedding(5, 3),
        Embedding(5, 3, device="meta"),
    ]
    twins[1].load_state_dict(module.state_dict())
    twins[2].load_state_dict({"weight": table.cpu()})
    twins[3].load_state_dict({"weight": table}, assign=True)
    twins.append(Embedding.from_shard(table[module.vocab_start : module.vocab_end].clone(), 5))
    sst.broadcast_module(module)
    for each in module, *twins:
        assert each.weight.to_local().shape == (module.vocab_end - module.vocab_start, 3)
        assert each(ids).tolist() == table[ids].tolist()
    saved = [pickle.dumps(module.state_dict())]
    torch.distributed.broadcast_object_list(saved)
    with (
        pytest.raises(ValueError, match="another rank's") if comm.rank else contextlib.nullcontext()
    ):
        twins[1].load_state_dict(pickle.loads(saved[0]))
    nn.init.zeros_(twins[0].weight)
    assert module(ids).any()


def test_the_weight_stays_a_shard(on_ranks):
    on_ranks(4, stays_a_shard)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = Embedding(7, 64)
        self.blocks = nn.Sequential(nn.Sequential(nn.Linear(64, 64), nn.Tanh()))
        self.blocks.append(nn.Sequential(nn.TransformerEncoderLayer(64, 2, 64, 0.0)))

    def forward(self, ids):
        hidden = self.blocks(self.tokens(ids)) / 8
        return self.tokens.cross_entropy(self.tokens.logits(hidden), ids.roll(1))


def trains(comm, path, fsdp, compiled):
    model, ids = Tied(), torch.arange(20) % 7
    if fsdp:
        fully_shard(model, mesh=mesh_of(comm.world_size), ignored_params={model.tokens.weight})
    opt = sst.Muon.for_model(model, lr=0.01, max_grad_norm=1)
    assert [g["algorithm"] for g in opt.param_groups if "tokens.weight" in g["param_names"]] == [
        "adamw"
    ]
    if path.exists():
        opt.load(path)
    losses, call = [], torch.compile(model, backend="aot_eager") if compiled else model
    for _ in range(2):
        losses.append(loss := call(ids))
        loss.backward()
        opt.step()
        opt.zero_grad()
    opt.save(path)
    return [loss.item() for loss in losses]


@pytest.mark.slow
def test_training_resumes_on_other_ranks(on_ranks, tmp_path):
    expected = [on_ranks(1, trains, tmp_path / "alone", False, False)[0] for _ in range(3)]
    assert expected[2][1] < expected[0][0]
    for losses, (world, *how) in zip(
        expected, [(3, True, False), (4, False, False), (2, False, True)], strict=True
    ):
        assert on_ranks(world, trains, tmp_path / "spread", *how)[0] == pytest.approx(
            losses, rel=2e-3
        )


def core_shards(comm):
    start, stop = [(0, 1), (1, 1), (1, 6)][comm.rank]
    embedding = ss.VocabEmbedding(torch.ones(stop - start, 2), 6, start, comm)
    opt, ids = plain_adamw({"table": embedding.weight}, comm=comm), torch.tensor([0, 5])
    assert opt.step({"table": embedding.backward(ids, embedding.forward(ids))}).grad_norm == 2
    assert_close(
        torch.from_dlpack(embedding.forward(torch.arange(6)))[:, 1], [0.9, 1, 1, 1, 1, 0.9]
    )

    backwards = ss.VocabEmbedding(numbered(6)[4 - 2 * comm.rank :][:2], 6, 4 - 2 * comm.rank, comm)
    assert torch.from_dlpack(backwards.forward(ids))[:, 0].tolist() == [0, 5]

    odd, start = comm.rank == 1, 2 * comm.rank
    for make, message in [
        (
            lambda: ss.VocabEmbedding(torch.ones(2 + odd, 2), 6, start, comm),
            "1 and 2 overlap at row 4",
        ),
        (
            lambda: ss.VocabEmbedding(torch.ones(2 - odd, 2), 6, start, comm),
            "no rank has rows 3 to 3",
        ),
        (lambda: ss.VocabEmbedding(torch.ones([2, 2][odd:]), 6, start, comm), "two axes"),
        (lambda: ss.VocabEmbedding(torch.ones(2, 2 + odd), 6, start, comm), "width is 3 on rank 1"),
        (lambda: ss.VocabEmbedding.from_full(None if odd else torch.ones(6, 2), comm), "DLPack"),
        (lambda: Embedding(6 + odd, 2), "vocabulary size is 7 on rank 1"),
        (lambda: Embedding(6, 2, dtype=DTYPES[odd]), "bfloat16 on rank 1"),
        (lambda: Embedding(6, 2, 0 if odd else None), "padding_idx is 0 on rank 1"),
        (lambda: Embedding.from_shard(torch.ones(2 + odd, 2), 6), "has 3 rows"),
    ]:
        with pytest.raises(ss.Error, match=message):
            make()


def test_any_tiling_works_and_all_ranks_refuse_anything_else(on_ranks):
    on_ranks(3, core_shards)
