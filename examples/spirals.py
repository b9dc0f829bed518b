"""Train a small network to tell three spirals apart, with NumPy or CuPy and no torch."""

import argparse
import contextlib
import importlib
from pathlib import Path
from typing import Any

import numpy as np

import shardstep as ss

Array = Any  # NumPy's or CuPy's.
POINTS, ARMS, WIDTH, STEPS = 600, 3, 64, 200


def spirals(random: np.random.Generator) -> tuple[Array, Array]:
    arm, radius = random.integers(ARMS, size=POINTS), random.uniform(0.1, 1, POINTS)
    angle = 5 * radius + 2 * np.pi * arm / ARMS + random.normal(0, 0.15, POINTS)
    points = 3 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return points, np.eye(ARMS)[arm]


def forward(xp: Any, w: dict[str, Array], x: Array) -> tuple[Array, Array, Array]:
    first = xp.tanh(x @ w["in"] + w["bias"])
    second = xp.tanh(first @ w["hidden"])
    logits = second @ w["out"]
    odds = xp.exp(logits - logits.max(1, keepdims=True))
    return first, second, odds / odds.sum(1, keepdims=True)


def gradients(xp: Any, w: dict[str, Array], x: Array, target: Array) -> dict[str, Array]:
    """Of the mean cross entropy."""
    first, second, odds = forward(xp, w, x)
    at_out = (odds - target) / len(x)
    at_hidden = at_out @ w["out"].T * (1 - second**2)
    at_in = at_hidden @ w["hidden"].T * (1 - first**2)
    return {
        "out": second.T @ at_out,
        "hidden": first.T @ at_hidden,
        "in": x.T @ at_in,
        "bias": at_in.sum(0),
    }


def train(xp: Any, checkpoint: Path | None, last: int) -> None:
    random = np.random.default_rng(0)
    shapes = {"in": (2, WIDTH), "bias": (WIDTH,), "hidden": (WIDTH, WIDTH), "out": (WIDTH, ARMS)}
    w = {
        name: xp.asarray(random.normal(0, shape[0] ** -0.5, shape), np.float32)
        for name, shape in shapes.items()
    }
    x, target, unseen, answer = (
        xp.asarray(each, np.float32) for each in (*spirals(random), *spirals(random))
    )
    muon = ss.Group({"hidden": w["hidden"]}, ss.Muon(lr=0.02, transposed=True))
    adamw = ss.Group({name: w[name] for name in ("in", "bias", "out")}, ss.AdamW(lr=0.02))
    opt = ss.Optimizer([muon, adamw], max_grad_norm=1.0)

    done = opt.load(checkpoint) if checkpoint and (checkpoint / "manifest.json").exists() else 0
    for step in range(done + 1, last + 1):
        report = opt.step(gradients(xp, w, x, target))  # It changes the arrays of `w` in place.
        if step % 40 == 0:
            right = (forward(xp, w, unseen)[2].argmax(1) == answer.argmax(1)).mean()
            print(
                f"step {step:3}  gradient norm {report.grad_norm:.4f}  accuracy {float(right):.3f}"
            )
    if checkpoint:
        opt.save(checkpoint, max(done, last))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cupy", action="store_true", help="on the GPU, on a stream of its own")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="resume from it, and save")
    parser.add_argument("--stop-after", type=int, default=STEPS, metavar="STEP")
    args = parser.parse_args()
    try:
        xp = importlib.import_module("cupy" if args.cupy else "numpy")
    except ImportError as error:
        raise SystemExit(f"--cupy needs CuPy: {error}") from None
    with contextlib.nullcontext() if xp is np else xp.cuda.Stream(non_blocking=True):
        try:
            train(xp, args.checkpoint, min(args.stop_after, STEPS))
        except ss.CheckpointError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
