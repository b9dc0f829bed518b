"""What each format of state costs in loss: a GPT learns Python, and is then tuned on C++ headers.

The text is the source of the standard library and of the installed torch and transformers.
"""

import importlib
import importlib.util
import random
import statistics
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import shardstep.torch as sst
from timing import header, row

WIDTH, HEADS, LAYERS, VOCABULARY, CONTEXT, BATCH = 512, 8, 8, 32768, 512, 48
BETA2S = 0.95, 0.999, 0.95  # One for each seed.
HELD_OUT, MOST_CHARACTERS = 32, 130 << 20  # Batches; of one text.
REFERENCES = {"AdamW": "AdamW float32, 32", "Muon": "Muon float32, 32"}


class Phase(NamedTuple):
    name: str
    steps: int
    lr: float


PRE_TRAINING, FINE_TUNING = Phase("pre-training", 1200, 1e-3), Phase("fine-tuning", 300, 2e-5)
Make = Callable[[nn.Module, dict[str, Any]], torch.optim.Optimizer]  # From AdamW's options.


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (F.rms_norm(each, each.shape[-1:], eps=1e-6) for each in (q, k))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(F.gelu(self.up(self.norm2(x)))))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.RMSNorm(WIDTH, 1e-6)
        for block in self.blocks:
            block.compile()
        self.compiled_loss = torch.compile(self.loss)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.blocks(self.tokens(ids[:, :-1]) + self.positions.weight)
        return self.compiled_loss(x, ids[:, 1:].flatten())

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy((self.norm(x).flatten(0, 1) @ self.tokens.weight.T).float(), targets)

    @torch.no_grad()
    def reset(self, seed: int) -> None:
        torch.manual_seed(seed)
        for param in self.parameters():
            param.normal_(0, 0.02) if param.ndim == 2 else param.fill_(1)


def groups_of(model: nn.Module) -> list[dict[str, Any]]:
    vectors, matrices = ([p for p in model.parameters() if p.ndim == axes] for axes in (1, 2))
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


def contenders(phase: Phase) -> dict[str, Make]:
    def adamw(**state: Any) -> Make:
        return lambda model, own: sst.AdamW(groups_of(model), **own, **state)

    def muon(**state: Any) -> Make:
        scale: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw"}
        return lambda model, own: sst.Muon.for_model(model, own["lr"], adamw=own, **scale, **state)

    found = {
        f"{name} {moments}, {bits}": make(moments=moments, master_bits=bits)
        for name, make, formats in (
            ("AdamW", adamw, [("float32", 32), ("bfloat16", 24), ("packed", 24), ("packed", 16)]),
            ("Muon", muon, [("float32", 32), ("bfloat16", 24)] if phase is PRE_TRAINING else []),
        )
        for moments, bits in formats
    }
    if importlib.util.find_spec("flashoptim"):
        flash = importlib.import_module("flashoptim").FlashAdamW
        found["AdamW of flashoptim"] = lambda model, own: flash(groups_of(model), **own)
    if phase is PRE_TRAINING:  # The backward pass does not repeat bit for bit.
        found["AdamW float32, 32, again"] = found[REFERENCES["AdamW"]]
    else:
        found["AdamW of torch, on bfloat16"] = lambda model, own: torch.optim.AdamW(
            groups_of(model), **own, fused=True
        )
    return found


def read(paths: Iterable[Path]) -> list[str]:
    """Return files in a fixed random order, without the very large ones, which are generated."""
    chosen = sorted(path for path in paths if path.stat().st_size < 1 << 18)
    random.Random(0).shuffle(chosen)
    texts, size = [], 0
    while chosen and size < MOST_CHARACTERS:
        texts.append(chosen.pop().read_text("utf-8", "replace"))
        size += len(texts[-1])
    return texts


def corpora() -> dict[Phase, Tensor]:
    """Return each phase's tokens, in rows of one sequence and its next token."""
    torchs, transformers = (
        Path(str(importlib.import_module(name).__file__)).parent
        for name in ("torch", "transformers")
    )
    standard = Path(sysconfig.get_path("stdlib")).rglob("*.py")
    own = (path for path in standard if "site-packages" not in path.parts)
    python = read(chain(own, torchs.rglob("*.py"), transformers.rglob("*.py")))
    headers = read((torchs / "include").rglob("*.h"))
    tokenizer = importlib.import_module("tokenizers").ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(python[::4], VOCABULARY, show_progress=False)

    def rows(texts: Sequence[str]) -> Tensor:
        batches = (tokenizer.encode_batch(texts[at : at + 512]) for at in range(0, len(texts), 512))
        ids = torch.cat([torch.tensor(each.ids, dtype=torch.int64) for each in chain(*batches)])
        return ids[: len(ids) - len(ids) % (CONTEXT + 1)].view(-1, CONTEXT + 1)

    return {PRE_TRAINING: rows(python), FINE_TUNING: rows(headers)}


def train(model: GPT, make: Make, phase: Phase, rows: Tensor, seed: int) -> float:
    """Return the loss on the first rows, whose files are not trained on."""
    held, rest = rows[: HELD_OUT * BATCH], rows[HELD_OUT * BATCH :]
    torch.manual_seed(seed)
    epochs = -(-phase.steps * BATCH // len(rest))
    order = torch.cat([torch.randperm(len(rest), device=rows.device) for _ in range(epochs)])
    opt = make(model, {"lr": phase.lr, "betas": (0.9, BETA2S[seed]), "weight_decay": 0.1})
    if ours := isinstance(opt, sst.AdamW | sst.Muon):
        opt.max_grad_norm = 1.0
    for step, chosen in enumerate(torch.split(order, BATCH)[: phase.steps]):
        done = step / phase.steps
        for group in opt.param_groups:
            group["lr"] = phase.lr * min(10 * (done + 1 / phase.steps), (1 - done) / 0.9)
        model(rest[chosen]).backward()
        if not ours:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        model.zero_grad()
    return float(torch.stack([model(ids).detach() for ids in torch.split(held, BATCH)]).mean())


def measure(model: GPT, text: dict[Phase, Tensor]) -> None:
    losses: dict[tuple[Phase, str], list[float]] = defaultdict(list)
    for seed in range(len(BETA2S)):
        model.reset(seed)
        for phase, rows in text.items():
            start = {name: each.clone() for name, each in model.state_dict().items()}
            # The reference comes last, so that all are tuned from its weights.
            for name, make in reversed(contenders(phase).items()):
                model.load_state_dict(start)
                losses[phase, name].append(train(model, make, phase, rows, seed))
                print(
                    f"seed {seed}, {phase.name}, {name}: {losses[phase, name][-1]:.4f}", flush=True
                )
    for phase, rows in text.items():
        seeds = (f"seed {seed}, beta2 {beta2}" for seed, beta2 in enumerate(BETA2S))
        header(f"{phase.name}, from {rows.numel() / 1e6:.1f} M tokens", *seeds, "mean")
        for name in contenders(phase):
            own, reference = losses[phase, name], losses[phase, REFERENCES[name.split()[0]]]
            gaps = [a - b for a, b in zip(own, reference, strict=True)]
            shown, form = (own, ".4f") if own is reference else (gaps, "+.4f")
            row(name, *(format(each, form) for each in [*shown, statistics.mean(shown)]))


def table() -> None:
    measure(GPT().to("cuda", torch.bfloat16), {k: v.cuda() for k, v in corpora().items()})
