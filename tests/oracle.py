"""The truth that tests compare with: float64 formulas that share no code with the package."""

import math

import numpy as np
import torch

# Half a unit in the last place for the one rounding on store, plus the error of float32 arithmetic.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 4e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}


def wide(x):
    x = torch.as_tensor(x, dtype=None if isinstance(x, torch.Tensor) else torch.float64).detach().cpu()
    x = x.to_dense() if x.is_sparse else x
    return x.to(torch.complex128 if x.is_complex() else torch.float64, copy=True)


def assert_close(actual, expected, tolerance=None, scale=None):
    """Each error is within `tolerance` of its value, plus float32's share of `scale` (by default the largest value).

    So zeros never pass for small numbers. Non-finite values must match exactly.
    """
    dtype = actual.dtype.to_real()
    tolerance = TOLERANCE[dtype] if tolerance is None else tolerance
    actual, expected = wide(actual), wide(expected)
    assert actual.shape == expected.shape
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    actual, expected = actual[finite], expected[finite]
    if scale is None:
        scale = float(expected.abs().max()) if expected.numel() else 0.0
    underflow = 3e-8 if dtype is torch.float16 else torch.finfo(torch.promote_types(dtype, torch.float32)).tiny
    floor = min(tolerance, TOLERANCE[torch.float32]) * scale + underflow
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=floor)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    flat = [t.detach().cpu().flatten().clone(memory_format=torch.contiguous_format) for t in (actual, expected)]
    assert torch.equal(*(t.as_strided(t.shape, (1,)).view(torch.uint8) for t in flat))


def with_grads(*grads):
    """Parameters that have these very tensors as gradients; None gives one without."""
    parameters = [torch.nn.Parameter(torch.zeros(1) if g is None else g.new_empty(g.shape)) for g in grads]
    for p, g in zip(parameters, grads, strict=True):
        p.grad = g
    return parameters


def _reduced(rows, divisor, reduction):
    if reduction == "none":
        return rows
    return rows.sum() / divisor if reduction == "mean" and divisor else rows.sum()


def z_loss(x, weight, mask=None, reduction="mean"):
    keep = torch.ones(x.shape[:-1], dtype=torch.bool, device="cpu") if mask is None else mask.cpu()
    rows = weight * torch.where(keep[..., None], x, 0).logsumexp(-1) ** 2 * keep
    return _reduced(rows, int(keep.sum()), reduction)


def cross_entropy(
    x, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0, z_weight=0.0, softcap=None
):
    """The loss and its z term, differentiable in the float64 CPU logits `x`."""
    target, width = target.cpu().long(), x.shape[-1]
    keep = target != ignore_index
    x, target = torch.where(keep[..., None], x, 0), target * keep
    if softcap:
        x = torch.where(x == -math.inf, x, softcap * torch.tanh(x / softcap))
    weight = x.new_ones(width) if weight is None else wide(weight)
    nll = -x.log_softmax(-1)
    rows = (1 - label_smoothing) * weight[target] * nll.gather(-1, target[..., None])[..., 0]
    if label_smoothing:
        rows = rows + label_smoothing / width * (nll * weight).sum(-1)
    z_term = z_loss(x, float(z_weight), keep, reduction)
    return _reduced(rows * keep, float((weight[target] * keep).sum()), reduction) + z_term, z_term


def _log_softmax(x, keep=None, temperature=1.0, softcap=None):
    """Of the shaped logits, and their logsumexp. Masked classes get a finite value whose exponential is 0."""
    x = x if keep is None else torch.where(keep.cpu()[..., None], x, 0)
    is_masked = x == -math.inf
    x = torch.where(is_masked, -1e6, (softcap * torch.tanh(x / softcap) if softcap else x) / temperature)
    return x.log_softmax(-1), x.logsumexp(-1)


def token_stats(x, target, temperature=1.0, softcap=None, ignore_index=-100):
    keep = target.cpu() != ignore_index
    (log_p, logsumexp), target = _log_softmax(x, keep, temperature, softcap), target.cpu().long() * keep
    logprob, entropy = log_p.gather(-1, target[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)
    return logprob * keep, entropy * keep, logsumexp * keep, (log_p.argmax(-1) == target) & keep


def soft_cross_entropy(x, target, weight=None, reduction="mean", label_smoothing=0.0, z_weight=0.0, softcap=None):
    log_p, logsumexp = _log_softmax(x, softcap=softcap)
    target = ((1 - label_smoothing) * target + label_smoothing / x.shape[-1]) * (1 if weight is None else wide(weight))
    return _reduced(z_weight * logsumexp**2 - (target * log_p).sum(-1), logsumexp.numel(), reduction)


def distillation(x, teacher, beta=0.0, temperature=1.0, mask=None, reduction="mean"):
    def divergence(log_a, log_b):
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    log_p, log_q = (_log_softmax(logits, mask, temperature)[0] for logits in (x, wide(teacher)))
    if beta in (0, 1):
        rows = divergence(log_p, log_q) if beta else divergence(log_q, log_p)
    else:
        log_m = torch.stack([log_q + math.log(beta), log_p + math.log(1 - beta)]).logsumexp(0)
        rows = beta * divergence(log_q, log_m) + (1 - beta) * divergence(log_p, log_m)
    return _reduced(rows, rows.numel() if mask is None else int(mask.sum()), reduction)


def norm(grads, p=2.0):
    values = np.abs(np.concatenate([wide(g).flatten().numpy() for g in grads]))
    top = values.max(initial=0)
    return top if p == math.inf or not 0 < top < math.inf else top * ((values / top) ** p).sum() ** (1 / p)


def clipped(grads, max_norm, p=2.0, clip_value=math.inf):
    coefficient = min(1, max_norm / (norm(grads, p) + 1e-6))
    return [(wide(g) * coefficient).clamp(-clip_value, clip_value) for g in grads]


def philox(counter, key):
    """Philox4x32-10 on arrays of 32-bit words."""
    counter, key = [np.asarray(word, dtype=np.uint64) for word in counter], list(key)
    for _ in range(10):
        high0, low0 = np.divmod(counter[0] * np.uint64(0xD2511F53), np.uint64(2**32))
        high1, low1 = np.divmod(counter[2] * np.uint64(0xCD9E8D57), np.uint64(2**32))
        counter = [high1 ^ counter[1] ^ np.uint64(key[0]), low1, high0 ^ counter[3] ^ np.uint64(key[1]), low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def normals(key, position, shape, count=0, start=0):
    index = start + np.arange(math.prod(shape), dtype=np.uint64)
    block, lane = index // 4, index % 4
    w = philox([block % 2**32, block // 2**32, block * 0 + position, block * 0 + count], [key % 2**32, key >> 32])
    first, second = np.where(lane < 2, w[0], w[2]), np.where(lane < 2, w[1], w[3])
    radius, angle = np.sqrt(-2 * np.log((first // 256 + 1) / 2**24)), 2 * np.pi * second / 2**32
    return torch.from_numpy(radius * np.where(lane % 2 == 0, np.cos(angle), np.sin(angle))).view(shape)


def seeded(seed=1):
    """A generator, and the first key that is drawn from it."""
    twin = torch.Generator().manual_seed(seed)
    return torch.Generator().manual_seed(seed), int(torch.randint(2**63 - 1, (), generator=twin, device="cpu"))


class Adam:
    """Kingma and Ba's update for one tensor. Like the classes below, it takes the keywords of the optimizer."""

    def __init__(self, p, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, amsgrad=False):
        self.p, self.m, self.v, self.peak, self.t = wide(p), 0, 0, torch.zeros((), device="cpu"), 0
        self.betas, self.eps, self.weight_decay, self.amsgrad = betas, eps, weight_decay, amsgrad

    def direction(self, g):
        (b1, b2), self.t = self.betas, self.t + 1
        self.m, self.v = b1 * self.m + (1 - b1) * g, b2 * self.v + (1 - b2) * g * g
        self.peak = torch.maximum(self.peak, self.v) if self.amsgrad else self.v
        return self.m / (1 - b1**self.t) / ((self.peak / (1 - b2**self.t)).sqrt() + self.eps)

    def step(self, g, lr):
        self.p = self.p - lr * self.direction(g + self.weight_decay * self.p)


class AdamW(Adam):
    """Loshchilov and Hutter."""

    def __init__(self, p, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, amsgrad=False):
        super().__init__(p, betas, eps, weight_decay, amsgrad)

    def step(self, g, lr):
        self.p = self.p * (1 - lr * self.weight_decay) - lr * self.direction(g)


class LAMB(Adam):
    """You et al."""

    def __init__(self, p, betas=(0.9, 0.999), eps=1e-6, weight_decay=1e-2, always_adapt=False):
        super().__init__(p, betas, eps, weight_decay)
        self.adapts = always_adapt or weight_decay != 0

    def step(self, g, lr):
        u = self.direction(g) + self.weight_decay * self.p
        self.p = self.p - lr * u * (self.p.norm() / u.norm() if self.adapts and self.p.any() and u.any() else 1)


class SGD:
    def __init__(self, p, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False):
        self.p, self.m = wide(p), None
        self.momentum, self.dampening, self.weight_decay, self.nesterov = momentum, dampening, weight_decay, nesterov

    def step(self, g, lr):
        g = g + self.weight_decay * self.p
        if self.momentum:
            self.m = g if self.m is None else self.momentum * self.m + (1 - self.dampening) * g
            g = g + self.momentum * self.m if self.nesterov else self.m
        self.p = self.p - lr * g


class Lion:
    """Chen et al."""

    def __init__(self, p, betas=(0.9, 0.99), weight_decay=0.0):
        self.p, self.m, self.betas, self.weight_decay = wide(p), 0, betas, weight_decay

    def step(self, g, lr):
        b1, b2 = self.betas
        self.p = self.p - lr * ((b1 * self.m + (1 - b1) * g).sign() + self.weight_decay * self.p)
        self.m = b2 * self.m + (1 - b2) * g


class Muon:
    """Jordan et al., with the iteration applied to the singular values. A vector takes AdamW."""

    def __init__(
        self, p, weight_decay=0.1, momentum=0.95, nesterov=True, ns_steps=5, adjust_lr_fn=None,
        betas=(0.9, 0.95), adam_eps=1e-8, use_muon=True,
    ):  # fmt: skip
        self.p, self.m, self.adam = wide(p), 0, None if use_muon and p.ndim > 1 else Adam(p, betas, adam_eps)
        self.weight_decay, self.momentum, self.nesterov = weight_decay, momentum, nesterov
        self.ns_steps, self.matches_adamw = ns_steps, adjust_lr_fn == "match_rms_adamw"

    def direction(self, g):
        self.m = self.momentum * self.m + (1 - self.momentum) * g
        x = (self.momentum * self.m + (1 - self.momentum) * g if self.nesterov else self.m).flatten(1)
        left, s, right = torch.linalg.svd(x / x.norm().clamp(min=1e-7), full_matrices=False)
        for _ in range(self.ns_steps):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        adjustment = 0.2 * max(x.shape) ** 0.5 if self.matches_adamw else max(1, len(x) / x.shape[1]) ** 0.5
        return adjustment * (left * s @ right).view(g.shape)

    def step(self, g, lr):
        self.p = self.p * (1 - lr * self.weight_decay) - lr * (self.adam or self).direction(g)
