"""What a PyTorch user would write for each workload of `breadth.py`. On float64 inputs these are also the references.

A peer that loops in Python takes its loop's body as `step`, so that torch.compile can be given that alone.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

D2Q9 = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
REACH = 4
SIDE = 256
SPAN = 2 * REACH + 1
WORD = 0xFFFFFFFF


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def syrk(a: Tensor, c: Tensor, alpha: float, beta: float) -> Tensor:
    lower = torch.ones_like(c, dtype=torch.bool).tril()
    return torch.where(lower, torch.addmm(c, a, a.T, alpha=alpha, beta=beta), c)


def covariance(data: Tensor) -> Tensor:
    centred = data - data.mean(0)
    return centred.T @ centred / (len(data) - 1)


def lu(a: Tensor) -> Tensor:
    """PyTorch must pivot on the CPU, which moves no row of a matrix whose diagonal dominates."""
    return torch.linalg.lu_factor_ex(a, pivot=not a.is_cuda).LU


def relax(d: Tensor, column: Tensor, row: Tensor) -> Tensor:
    return torch.minimum(d, column[:, None] + row)


def floyd_warshall(d: Tensor, step: Callable[..., Tensor] = relax) -> Tensor:
    for k in range(len(d)):
        d = step(d, d[:, k], d[k])
    return d


def eliminate(
    below: Tensor, diagonal: Tensor, above: Tensor, right: Tensor, ratio: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    pivot = diagonal.addcmul(below, ratio, value=-1)
    return above / pivot, right.addcmul(below, x, value=-1) / pivot


def tridiagonal(*bands: Tensor, step: Callable[..., tuple[Tensor, Tensor]] = eliminate) -> Tensor:
    rows = [(torch.zeros_like(bands[0][0]), torch.zeros_like(bands[0][0]))]
    for row in zip(*bands):
        rows.append(step(*row, *rows[-1]))
    solution = [rows.pop()[1]]
    for ratio, x in reversed(rows[1:]):
        solution.append(x.addcmul(ratio, solution[-1], value=-1))
    return torch.stack(solution[::-1])


def mttkrp(x: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return x.flatten(1) @ (b[:, None] * c).flatten(0, 1)


def maxwell(ex: Tensor, ey: Tensor, hz: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ey[1:].sub_(hz[1:] - hz[:-1], alpha=0.5)
    ex[:, 1:].sub_(hz[:, 1:] - hz[:, :-1], alpha=0.5)
    hz[:-1, :-1].sub_(ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1], alpha=0.7)
    return ex, ey, hz


def fdtd(start: Tensor, steps: int, step: Callable[..., tuple[Tensor, ...]] = maxwell) -> Tensor:
    fields = torch.zeros_like(start), torch.zeros_like(start), start.clone()
    for _ in range(steps):
        fields = step(*fields)
    return fields[2]


def diffuse(u: Tensor) -> Tensor:
    m = slice(1, -1)
    around = u[:-2, m, m] + u[2:, m, m] + u[m, :-2, m] + u[m, 2:, m] + u[m, m, :-2] + u[m, m, 2:]
    new = u.clone()
    new[m, m, m] = 0.25 * u[m, m, m] + 0.125 * around
    return new


def heat3d(u: Tensor, steps: int, step: Callable[..., Tensor] = diffuse) -> Tensor:
    for _ in range(2 * steps):
        u = step(u)
    return u


def lattice_boltzmann(before: Tensor, omega: float) -> Tensor:
    f = [plane.roll((cy, cx), (0, 1)) for plane, (cx, cy) in zip(before, D2Q9)]
    rho = sum(f)
    ux, uy = (f[1] - f[3] + f[5] - f[6] - f[7] + f[8]) / rho, (f[2] - f[4] + f[5] + f[6] - f[7] - f[8]) / rho
    rest, after = 1 - 1.5 * (ux * ux + uy * uy), []
    for plane, (cx, cy) in zip(f, D2Q9):
        cu, weight = 3 * cx * ux + 3 * cy * uy, 4 / 9 / 4 ** (cx * cx + cy * cy)
        after.append(plane.lerp(weight * rho * (rest + cu + 0.5 * cu * cu), omega))
    return torch.stack(after)


def fft(x: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.fft(torch.view_as_complex(x)))


def _calls(z: Tensor, strike: Tensor, volatility: float) -> Tensor:
    return ((volatility * z - 0.5 * volatility**2).exp() - strike[:, None]).relu().mean(1)


def monte_carlo(strike: Tensor, volatility: float, paths: int, seed: int) -> Tensor:
    a, b = torch.arange(paths, device=strike.device), 0
    for r in range(10):
        product = a * 0xD256D193
        a, b = ((product >> 32) ^ (seed + r * 0x9E3779B9) ^ b) & WORD, product & WORD
    u, v = (((bits >> 9).to(strike.dtype) + 0.5) / 2**23 for bits in (a, b))
    return _calls((-2 * u.log()).sqrt() * (2 * math.pi * v).cos(), strike, volatility)


def monte_carlo_by_randn(strike: Tensor, volatility: float, paths: int, seed: int) -> Tensor:
    """Other random numbers, so it agrees only to within the sampling error."""
    return _calls(torch.randn(paths, device=strike.device, dtype=strike.dtype), strike, volatility)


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


def int4_gemv(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    x, scale = widened(x), widened(scale)
    low, high = (half.to(x.dtype) - 8 for half in (packed & 15, packed >> 4))
    return ((low * x[0::2] + high * x[1::2]).view(*scale.shape, 16) * scale[..., None]).sum((1, 2))


def rotary(x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    (first, second), c, s = x.chunk(2, -1), cosine[:, None], sine[:, None]
    return torch.cat([first * c - second * s, second * c + first * s], -1).to(x.dtype)


def attention_widened(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Faster on a CPU that has no f16 arithmetic."""
    return F.scaled_dot_product_attention(widened(q), widened(k), widened(v)).to(q.dtype)


def gated_linear(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def gated_linear_widened(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return gated_linear(widened(x), widened(gate), widened(up)).to(x.dtype)


def cost_volume(first: Tensor, second: Tensor) -> Tensor:
    height, width = first.shape[2:]
    shifted = F.pad(second, (REACH,) * 4).unfold(3, width, 1).transpose(2, 3)
    rows = [(first[:, :, None] * shifted[:, :, :, dy : dy + height]).mean(1) for dy in range(SPAN)]
    return F.leaky_relu_(torch.cat(rows, 1), 0.1)


def cost_volume_at_once(first: Tensor, second: Tensor) -> Tensor:
    height, width = first.shape[2:]
    shifted = F.pad(second, (REACH,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    return F.leaky_relu_((first[:, :, None, None] * shifted).mean(1).flatten(1, 2), 0.1)


def embedding_bag(table: Tensor, index: Tensor, start: Tensor) -> Tensor:
    return F.embedding_bag(index, table, start, mode="sum", include_last_offset=True)


def message_passing(x: Tensor, source: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add_(0, target, x[source] * weight[:, None])


def compact(x: Tensor, threshold: float) -> Tensor:
    kept = x[x > threshold]
    return F.pad(kept, (0, len(x) - len(kept)))


def gaussian_sum(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    exponent = torch.addmm(-0.5 * y.square().sum(1), x, y.T).sub_(0.5 * x.square().sum(1, keepdim=True))
    return exponent.exp_() @ weight


def gaussian_sum_by_differences(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    distance = sum((x[:, None, d] - y[:, d]).square() for d in range(x.shape[1]))
    return (weight * (-0.5 * distance).exp()).sum(1)


def forest(x: Tensor, feature: Tensor, threshold: Tensor, leaf: Tensor) -> Tensor:
    """Every sample descends every tree, a level at a time."""
    feature, node = feature.long(), x.new_zeros(len(x), len(leaf), dtype=torch.int64)
    for _ in range(feature.shape[1].bit_length()):
        node = 2 * node + 1 + (x.gather(1, feature.T.gather(0, node)) >= threshold.T.gather(0, node))
    return leaf.T.gather(0, node - feature.shape[1]).sum(1)


def sobel(rgb: Tensor) -> Tensor:
    r, g, b = rgb.int().unbind(2)
    grey = F.pad(((77 * r + 150 * g + 29 * b) >> 8).short()[None], (1, 1, 1, 1), mode="replicate")[0]
    across, down = grey[:, 2:] - grey[:, :-2], grey[2:] - grey[:-2]
    gx, gy = across[:-2] + 2 * across[1:-1] + across[2:], down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return (gx.abs() + gy.abs()).clamp(max=255).to(torch.uint8)


def median(image: Tensor) -> Tensor:
    height, width = image.shape
    window = [image[y : height - 2 + y, x : width - 2 + x] for y in range(3) for x in range(3)]
    for done in range(5):
        for k in range(8 - done):
            window[k], window[k + 1] = window[k].minimum(window[k + 1]), window[k].maximum(window[k + 1])
    return window[4]


def resized(height: int, width: int) -> dict[str, int]:
    return {"P": height * 2 // 3, "Q": width * 2 // 3}


def resize(image: Tensor) -> Tensor:
    """No argument is a float, so the reference too is float32."""
    size = tuple(resized(*image.shape[:2]).values())
    return (F.interpolate(image.permute(2, 0, 1)[None].float(), size, mode="bilinear")[0] / 255).contiguous()


def bilateral(image: Tensor, near: Tensor, sigma: float) -> Tensor:
    (height, width), centre = image.shape, image.to(near.dtype)
    padded, total, weights = F.pad(centre[None], (2, 2, 2, 2), mode="replicate")[0], 0, 0
    for dy in range(5):
        for dx in range(5):
            other = padded[dy : dy + height, dx : dx + width]
            weight = (other - centre).square_().mul_(-0.5 / sigma**2).exp_().mul_(near[dy, dx])
            total, weights = total + weight * other, weights + weight
    return (total / weights).round_().to(torch.uint8)


def inscribed(views: int, bins: int) -> dict[str, int]:
    """The whole image lies in every view."""
    return {"S": bins * 2 // 3}


def offsets(sinogram: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """The two terms of a pixel's distance from the middle of each view."""
    side = inscribed(*sinogram.shape)["S"]
    axis = torch.arange(side, device=angle.device, dtype=angle.dtype) - (side - 1) / 2
    return angle.cos()[:, None, None] * axis, angle.sin()[:, None, None] * axis[:, None]


def backproject(sinogram: Tensor, angle: Tensor) -> Tensor:
    across, down = (F.pad(t[..., None] * (2 / (sinogram.shape[1] - 1)), (0, 1)) for t in offsets(sinogram, angle))
    batches = zip(sinogram[:, None, None].split(90), across.split(90), down.split(90))
    return sum(F.grid_sample(views, x + y, align_corners=True).sum((0, 1)) for views, x, y in batches)


def backproject_by_gathers(sinogram: Tensor, angle: Tensor) -> Tensor:
    across, down = offsets(sinogram, angle)
    t = across + (down + (sinogram.shape[1] - 1) / 2)
    k = t.long().flatten(1)
    return sinogram.gather(1, k).view_as(t).lerp(sinogram[:, 1:].gather(1, k).view_as(t), t.frac()).sum(0)
