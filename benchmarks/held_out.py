"""Ten workloads that were first timed unseen, with their peers: `python -m benchmarks --suite held-out`."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randint, randn

from .breadth import halves, octets
from .breadth_peers import widened
from .suite import Arguments, Workload, sparse

DEGREE = 4
GRAVITY = 9.81
PRIME = 2**31 - 1


def tracks(b: int, d: int) -> Arguments:
    return randn(b, d, d).double(), randn(b, d, d).double(), randn(d, d).double()


def kalman_predict_by_sums(f: Tensor, p: Tensor, noise: Tensor) -> Tensor:
    fp = (f[..., None] * p[:, None]).sum(2)
    return (fp[:, :, None] * f[:, None]).sum(3) + noise


def passages(q: int, n: int, t: int, d: int) -> Arguments:
    return halves(q, d) / d**0.5, halves(n, t, d), randint(t // 3, t + 1, (n,), dtype=torch.int32)


def maxsim(query: Tensor, documents: Tensor, length: Tensor) -> Tensor:
    padding = torch.arange(documents.shape[1], device=length.device) >= length[:, None]
    return widened((documents @ query.T).masked_fill_(padding[..., None], -math.inf).amax(1)).sum(1)


def gelu_bias_grad(dy: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    return torch.ops.aten.gelu_backward(widened(dy), x + bias, approximate="tanh").sum(0)


def gelu_bias_grad_in_halves(dy: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    return torch.ops.aten.gelu_backward(dy, x + bias.to(x.dtype), approximate="tanh").sum(0, dtype=bias.dtype)


def pond(h: int, w: int, steps: int) -> Arguments:
    return torch.cat([1 + rand(1, h, w), rand(2, h, w) - 0.5]), 0.05, steps


def rusanov(a: Tensor, b: Tensor, along: int) -> list[Tensor]:
    """Twice the fluxes from the cells `a` to the cells `b`. `along` is the momentum that crosses the face."""
    u, v = a[along] / a[0], b[along] / b[0]
    speed = torch.maximum(u.abs() + (GRAVITY * a[0]).sqrt(), v.abs() + (GRAVITY * b[0]).sqrt())
    fluxes = [a[along] + b[along], a[1] * u + b[1] * v, a[2] * u + b[2] * v]
    fluxes[along] = fluxes[along].add(a[0].square() + b[0].square(), alpha=0.5 * GRAVITY)
    return [flux.addcmul(speed, a[c] - b[c]) for c, flux in enumerate(fluxes)]


def flow(state: Tensor, dt: float) -> Tensor:
    east = rusanov(state[:, 1:-1, :-1], state[:, 1:-1, 1:], 1)
    south = rusanov(state[:, :-1, 1:-1], state[:, 1:, 1:-1], 2)
    outflow = torch.stack([e[:, 1:] - e[:, :-1] + s[1:] - s[:-1] for e, s in zip(east, south)])
    return state.sub(F.pad(outflow, (1, 1, 1, 1)), alpha=0.5 * dt)


def shallow_water(state: Tensor, dt: float, steps: int, step: Callable[..., Tensor] = flow) -> Tensor:
    for _ in range(steps):
        state = step(state, dt)
    return state


def mesh(nodes: int, per_node: int) -> Arguments:
    """Edges are sorted by their first end, and the other is numbered nearby, as in a mesh."""
    first = torch.arange(nodes * per_node) // per_node
    second = (first + randint(1, min(nodes, 1000), first.shape)) % nodes
    return randn(nodes, 3), torch.stack([first, second], 1).int(), rand(len(first)) + 1, 50.0


def springs(position: Tensor, ends: Tensor, rest: Tensor, stiffness: float) -> Tensor:
    a, b = ends.unbind(1)
    delta = position.index_select(0, b) - position.index_select(0, a)
    pull = delta * (stiffness * (1 - rest / torch.linalg.vector_norm(delta, dim=1)))[:, None]
    return torch.zeros_like(position).index_add_(0, a, pull).index_add_(0, b, -pull)


def springs_by_axes(position: Tensor, ends: Tensor, rest: Tensor, stiffness: float) -> Tensor:
    a, b = (end.long() for end in ends.unbind(1))
    deltas = [axis.index_select(0, b) - axis.index_select(0, a) for axis in position.unbind(1)]
    pull = stiffness * (1 - rest * sum(delta.square() for delta in deltas).rsqrt())
    pulls = [pull * delta for delta in deltas]
    return torch.stack([p.new_zeros(len(position)).scatter_add_(0, a, p).scatter_add_(0, b, -p) for p in pulls], 1)


def integrals(n: int) -> Arguments:
    return tuple(randn((n,) * axes, dtype=torch.float64) for axes in (2, 4, 2))


def fock(core: Tensor, eri: Tensor, density: Tensor) -> Tensor:
    coulomb, exchange = eri.flatten(2) @ density.flatten(), (eri @ density[..., None]).sum((1, 3))
    return core + coulomb - 0.5 * exchange


def fock_by_sums(core: Tensor, eri: Tensor, density: Tensor) -> Tensor:
    return core + (eri.sub(eri.transpose(1, 2), alpha=0.5) * density).sum((2, 3))


def chebyshev_kan(x: Tensor, coefficient: Tensor) -> Tensor:
    """The constant terms are a bias."""
    x = x.tanh()
    basis = [1, x]
    while len(basis) <= DEGREE:
        basis.append(2 * x * basis[-1] - basis[-2])
    weights = coefficient.permute(2, 0, 1)
    return torch.addmm(weights[0].sum(0), torch.cat(basis[1:], 1), weights[1:].flatten(0, 1))


def scenery(h: int, w: int) -> Arguments:
    """Waves under noise that varies by row, so that rows differ in their best filter."""
    y, x = torch.arange(h)[:, None, None], torch.arange(w)[:, None]
    waves = 100 + 40 * (x / 5 + torch.arange(3)).sin() * (y / 23).cos() + 40 * (y / 3).sin()
    return (waves.to(torch.uint8) + (octets(h, w, 3) >> (3 + y // 7 % 6).to(torch.uint8)),)


def png_filter(image: Tensor) -> Tensor:
    rows = image.flatten(1)
    padded = F.pad(rows, (3, 0, 1, 0)).short()
    left, up, corner = padded[1:, :-3], padded[:-1, 3:], padded[:-1, :-3]
    pa, pb, pc = (up - corner).abs(), (left - corner).abs(), (left + up - 2 * corner).abs()
    paeth = torch.where((pa <= pb) & (pa <= pc), left, torch.where(pb <= pc, up, corner))
    residuals = [rows, *(rows - guess.byte() for guess in (left, up, (left + up) >> 1, paeth))]
    best = torch.stack([r.minimum(-r).sum(1, dtype=torch.int32) for r in residuals], 1).argmin(1, keepdim=True)
    for method in range(1, 5):
        rows = torch.where(best == method, residuals[method], rows)
    return torch.cat([best.byte(), rows], 1)


def survey(s: int, t: int) -> Arguments:
    period, phase, e, omega, amplitude = rand(5, s, dtype=torch.float64)
    orbits = torch.stack([2 + 300 * period, math.tau * phase, 0.6 * e, math.tau * omega, 50 * amplitude], 1)
    return orbits, 1000 * rand(t).double(), 20 * randn(t).double(), 1 + rand(t).double()


def orbit_fit(orbits: Tensor, time: Tensor, velocity: Tensor, sigma: Tensor) -> Tensor:
    """Four of Newton's steps are enough for eccentricities up to 0.6."""
    period, phase, e, omega, amplitude = orbits.T[..., None]
    mean = math.tau / period * time - phase
    anomaly = mean.addcmul(e, mean.sin())
    for _ in range(4):
        anomaly = anomaly - (anomaly - e * anomaly.sin() - mean) / (1 - e * anomaly.cos())
    cosine, along, across = anomaly.cos(), amplitude * omega.cos(), amplitude * omega.sin() * (1 - e * e).sqrt()
    model = (along * (cosine - e) - across * anomaly.sin()) / (1 - e * cosine) + along * e
    return ((velocity - model) / sigma).square().sum(1)


def corpus(n: int, per_document: int, k: int) -> Arguments:
    shingles = randint(PRIME, (n * per_document,), dtype=torch.int32)
    return shingles, sparse(n, per_document)[0], randint(1, PRIME, (k,)), randint(PRIME, (k,))


def minhash(shingles: Tensor, start: Tensor, a: Tensor, b: Tensor) -> Tensor:
    hashes = (shingles[:, None] * a).add_(b).remainder_(PRIME).int()
    owner = torch.repeat_interleave(start.diff().long(), output_size=len(shingles))
    signature = hashes.new_full((len(start) - 1, len(a)), PRIME)
    return signature.scatter_reduce_(0, owner[:, None].expand_as(hashes), hashes, "amin")


def minhash_padded(shingles: Tensor, start: Tensor, a: Tensor, b: Tensor) -> Tensor:
    place = start[:-1, None] + torch.arange(int(start.diff().max()), device=start.device)
    hashes = (shingles[place.clamp(max=len(shingles) - 1)][..., None] * a).add_(b).remainder_(PRIME).int()
    return hashes.masked_fill_((place >= start[1:, None])[..., None], PRIME).amin(1)


W = Workload
HELD_OUT = {w.name: w for w in [
    W("breadth/held_out.kalman_predict", tracks,
      [lambda f, p, noise: torch.baddbmm(noise, f @ p, f.mT), kalman_predict_by_sums],
      (5, 3), (1031, 7), (50_000, 6), (500_000, 6), passes=1, width=8, tolerance=1e-12),
    W("breadth/held_out.maxsim", passages,
      [maxsim, lambda query, documents, length: maxsim(widened(query), widened(documents), length)],
      (3, 5, 7, 6), (13, 67, 37, 43), (32, 500, 180, 128), (32, 6000, 180, 128)),
    W("breadth/held_out.gelu_bias_grad", lambda n, c: (halves(n, c), halves(n, c), randn(c)),
      [gelu_bias_grad, gelu_bias_grad_in_halves], (5, 7), (67, 1031), (2048, 3072), (16384, 3072), passes=1),
    W("breadth/held_out.shallow_water", pond, [shallow_water],
      (5, 7, 2), (67, 131, 5), (500, 600, 5), (2000, 2400, 4), updates=0, step=flow),
    W("breadth/held_out.springs", mesh, [springs, springs_by_axes], (7, 2), (1031, 5), (100_000, 6), (1_000_000, 6)),
    W("breadth/held_out.fock", integrals, [fock, fock_by_sums],
      (4,), (19,), (58,), (92,), passes=1, width=8, tolerance=1e-12),
    W("breadth/held_out.chebyshev_kan", lambda b, i, o: (randn(b, i), randn(i, o, DEGREE + 1)), [chebyshev_kan],
      (5, 3, 4), (131, 37, 67), (1024, 256, 256), (8192, 512, 256)),
    W("breadth/held_out.png_filter", scenery, [png_filter],
      (5, 7), (131, 259), (1080, 1920), (4000, 6000), passes=1, width=1),
    W("breadth/held_out.orbit_fit", survey, [orbit_fit],
      (5, 7), (1031, 37), (8000, 60), (200_000, 60), width=8, tolerance=1e-9),
    W("breadth/held_out.minhash", corpus, [minhash, minhash_padded],
      (5, 3, 4), (131, 19, 37), (500, 100, 128), (4000, 100, 128)),
]}  # fmt: skip
