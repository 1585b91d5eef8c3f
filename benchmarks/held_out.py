"""Ten workloads that were first timed unseen, with their peers: `python -m benchmarks --suite held-out`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randint, randn

from .breadth import halves, octets
from .breadth_peers import widened
from .suite import Arguments, Workload

SIDE = 256


def reflected(r: int, q: int, p: int) -> Arguments:
    """The matrix is orthogonal, so that repeated calls neither overflow nor fade."""
    normal = F.normalize(randn(p), dim=0)
    return randn(r, q, p), (torch.eye(p) - 2 * normal.outer(normal)).roll(1, 0)


def eliminate(below: Tensor, diagonal: Tensor, above: Tensor, right: Tensor, ratio: Tensor, x: Tensor) -> Arguments:
    pivot = diagonal.addcmul(below, ratio, value=-1)
    return above / pivot, right.addcmul(below, x, value=-1) / pivot


def tridiagonal(*bands: Tensor, step: Callable[..., Arguments] = eliminate) -> Tensor:
    rows = [(torch.zeros_like(bands[0][0]), torch.zeros_like(bands[0][0]))]
    for row in zip(*bands):
        rows.append(step(*row, *rows[-1]))
    solution = [rows.pop()[1]]
    for ratio, x in reversed(rows[1:]):
        solution.append(x.addcmul(ratio, solution[-1], value=-1))
    return torch.stack(solution[::-1])


def gated_linear(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def resized(height: int, width: int) -> dict[str, int]:
    return {"P": height * 2 // 3, "Q": width * 2 // 3}


def resize(image: Tensor) -> Tensor:
    """No argument is a float, so the reference too is float32."""
    size = tuple(resized(*image.shape[:2]).values())
    return (F.interpolate(image.permute(2, 0, 1)[None].float(), size, mode="bilinear")[0] / 255).contiguous()


def react(state: Tensor) -> Tensor:
    spread = state.roll(1, 1) + state.roll(-1, 1) + state.roll(1, 2) + state.roll(-1, 2) - 4 * state
    u, v = state
    reaction = u * v * v
    return state + torch.stack([0.16 * spread[0] - reaction + 0.035 * (1 - u), 0.08 * spread[1] + reaction - 0.095 * v])


def gray_scott(state: Tensor, steps: int, step: Callable[..., Tensor] = react) -> Tensor:
    for _ in range(steps):
        state = step(state)
    return state


def cloud_in_cell(position: Tensor, mass: Tensor) -> Tensor:
    y, x = (position * SIDE).unbind(1)
    row, column, density = y.floor().long(), x.floor().long(), mass.new_zeros(SIDE * SIDE)
    for r in row, row + 1:
        for c in column, column + 1:
            density.index_add_(0, r % SIDE * SIDE + c % SIDE, mass * (1 - (y - r).abs()) * (1 - (x - c).abs()))
    return density.view(SIDE, SIDE)


def gaussian_sum(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    exponent = torch.addmm(-0.5 * y.square().sum(1), x, y.T).sub_(0.5 * x.square().sum(1, keepdim=True))
    return exponent.exp_() @ weight


def gaussian_sum_by_differences(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    distance = sum((x[:, None, d] - y[:, d]).square() for d in range(x.shape[1]))
    return (weight * (-0.5 * distance).exp()).sum(1)


W = Workload
HELD_OUT = {w.name: w for w in [
    W("breadth/held_out.doitgen", reflected, [torch.matmul],
      (2, 3, 5), (7, 19, 37), (150, 140, 160), (250, 220, 160), updates=0, compiles=False),
    W("breadth/held_out.tridiagonal", lambda *shape: (rand(shape), rand(shape) + 2, rand(shape), randn(shape)),
      [tridiagonal], (5, 3), (37, 131), (64, 1 << 15), (32, 1 << 19), passes=1, step=eliminate),
    W("breadth/held_out.cross_entropy", lambda n, v: (halves(n, v), randint(v, (n,))),
      [lambda logits, label: F.cross_entropy(widened(logits), label, reduction="none")],
      (5, 7), (67, 1031), (128, 50257), (2048, 50257), passes=1),
    W("breadth/held_out.gated_linear", lambda m, k, n: (halves(m, k), halves(n, k) / k**0.5, halves(n, k) / k**0.5),
      [gated_linear, lambda *tensors: gated_linear(*map(widened, tensors)).half()],
      (5, 7, 9), (131, 67, 139), (256, 512, 1376), (2048, 2048, 5504), tolerance=1e-3),
    W("breadth/held_out.batch_norm", lambda n, c, h: (randn(n, c, h, h), randn(c), randn(c)),
      [lambda x, gain, bias: F.batch_norm(x, None, None, gain, bias, training=True).relu_()],
      (2, 3, 3), (3, 19, 13), (32, 64, 56), (128, 64, 56), passes=1),
    W("breadth/held_out.resize", lambda h, w: (octets(h, w, 3),), [resize],
      (5, 7), (131, 259), (1080, 1920), (4320, 7680), keywords=resized, passes=1, tolerance=1e-3),
    W("breadth/held_out.gray_scott", lambda h, w, steps: (rand(2, h, w) / 2 + 0.1, steps), [gray_scott],
      (5, 7, 3), (67, 131, 5), (512, 512, 10), (2048, 2048, 10), updates=0, step=react),
    W("breadth/held_out.cloud_in_cell", lambda n: (rand(n, 2), rand(n)), [cloud_in_cell],
      (11,), (10_007,), (1 << 20,), (1 << 22,)),
    W("breadth/held_out.gaussian_sum", lambda m, n, d: (randn(m, d), randn(n, d), randn(n)),
      [gaussian_sum, gaussian_sum_by_differences], (5, 7, 3), (131, 259, 3), (2000, 3000, 3), (10_000, 15_000, 3)),
    W("breadth/held_out.decimate", lambda c, n, t: (randn(c, n), randn(t)),
      [lambda signal, taps: F.conv1d(signal[:, None], taps[None, None], stride=4)[:, 0],
       lambda signal, taps: (signal.unfold(1, len(taps), 4) * taps).sum(2)],
      (2, 19, 5), (3, 1031, 13), (8, 480_000, 33), (64, 480_000, 33), passes=1),
]}  # fmt: skip
