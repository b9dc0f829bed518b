"""The step in float64, written from the formulas and sharing nothing with the library."""

import math

import torch

DEFAULT = [(3.4445, -4.7750, 2.0315)] * 5
POLAR_EXPRESS = [
    (7.892583, -20.383014, 13.555306),
    (3.911485, -2.546464, 0.426899),
    (3.760658, -2.512819, 0.432365),
    (3.160400, -2.149650, 0.399637),
    (2.191097, -1.441662, 0.328146),
]


def guard(gradients, limit=None, loss_scale=1.0):
    """Return the unscaled, clipped gradients, and their norm before clipping."""
    unscaled = [gradient.double() / loss_scale for gradient in gradients]
    norm = math.sqrt(sum(float(gradient.square().sum()) for gradient in unscaled))
    clip = 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))
    return [gradient * clip for gradient in unscaled], norm


def decayed(rule, direction):
    shrunk = (1 - rule.lr * rule.weight_decay) * rule.weight
    return (
        shrunk.where(direction * rule.weight >= 0, rule.weight) if rule.cautious_decay else shrunk
    )


class AdamW:
    def __init__(
        self,
        weight,
        lr=1e-3,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=1e-2,
        amsgrad=False,
        maximize=False,
        cautious_decay=False,
    ):
        self.weight = weight.detach().double()
        self.first = self.second = self.highest = torch.zeros_like(self.weight)
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self.amsgrad, self.maximize = amsgrad, maximize
        self.cautious_decay, self.steps = cautious_decay, 0

    def step(self, gradient):
        gradient = -gradient.double() if self.maximize else gradient.double()
        beta1, beta2 = self.betas
        self.steps += 1
        self.first = beta1 * self.first + (1 - beta1) * gradient
        self.second = beta2 * self.second + (1 - beta2) * gradient**2
        self.highest = torch.maximum(self.highest, self.second) if self.amsgrad else self.second
        spread = (self.highest / (1 - beta2**self.steps)).sqrt() + self.eps
        direction = self.first / (1 - beta1**self.steps) / spread
        self.weight = decayed(self, direction) - self.lr * direction


def orthogonalize(x, schedule=DEFAULT, eps=1e-7, dtype=torch.float64):
    """The plain iteration. In bfloat16 it is torch's."""
    tall = x.shape[-2] > x.shape[-1]
    x = (x.mT if tall else x).to(dtype)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=eps)
    for a, b, c in schedule:
        gram = x @ x.mT
        if x.ndim == 2:
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        else:
            x = a * x + (b * gram + c * gram @ gram) @ x
    return (x.mT if tall else x).double()


class Muon:
    """For one matrix."""

    def __init__(
        self,
        weight,
        lr=1e-3,
        weight_decay=0.1,
        momentum=0.95,
        nesterov=True,
        adjust_lr_fn="original",
        transposed=False,
        schedule=DEFAULT,
        cautious_decay=False,
        normuon_beta=None,
        normuon_axis="outputs",
    ):
        self.weight = weight.detach().double()
        self.buffer = torch.zeros_like(self.weight)
        self.lr, self.weight_decay, self.momentum = lr, weight_decay, momentum
        self.nesterov, self.schedule = nesterov, schedule
        rows, cols = reversed(weight.shape) if transposed else weight.shape
        self.cautious_decay, self.beta, self.variance = cautious_decay, normuon_beta, 0
        by_outputs = normuon_axis == "outputs" or rows >= cols
        self.along = 1 if by_outputs != transposed else 0
        self.scale = {
            "original": math.sqrt(max(1, rows / cols)),
            "match_rms_adamw": 0.2 * math.sqrt(max(rows, cols)),
            "spectral_unclamped": math.sqrt(rows / cols),
        }[adjust_lr_fn]

    def step(self, gradient):
        mu, gradient = self.momentum, gradient.double()
        self.buffer = mu * self.buffer + (1 - mu) * gradient
        direction = (1 - mu) * gradient + mu * self.buffer if self.nesterov else self.buffer
        direction = orthogonalize(direction, self.schedule)
        if self.beta is not None:
            means = direction.square().mean(self.along, keepdim=True)
            self.variance = self.beta * self.variance + (1 - self.beta) * means
            evened = direction / (self.variance.sqrt() + 1e-10)
            direction = evened * (direction.norm() / evened.norm()).nan_to_num()
        self.weight = decayed(self, direction) - self.lr * self.scale * direction


def head(input, weight, target, bias=None, *, softcap=None, z_loss=0, temperature=1, **options):
    """Return the loss of float64 tensors, and each token's entropy."""
    logits = torch.nn.functional.linear(input, weight, bias) / temperature
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    reduction, counts = (
        options.pop("reduction", "mean"),
        target != options.get("ignore_index", -100),
    )
    losses = torch.nn.functional.cross_entropy(
        logits.reshape(-1, len(weight)), target.flatten().long(), reduction="none", **options
    ).view(target.shape)
    losses = losses + z_loss * logits.logsumexp(-1).square() * counts
    entropy = torch.distributions.Categorical(logits=logits, validate_args=False).entropy() * counts
    if reduction == "none":
        return losses, entropy
    return losses.sum() / (counts.sum() if reduction == "mean" else 1), entropy
