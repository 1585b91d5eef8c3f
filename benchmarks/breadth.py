"""43 workloads of many families, written in many styles: `python -m benchmarks --suite breadth`."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randint, randn

from . import breadth_peers as peers
from .suite import Arguments, Workload, factors, matrix, sparse

HALF = {"width": 2, "tolerance": 1e-3}  # for a result in f16


def halves(*shape: int) -> Tensor:
    return randn(shape, dtype=torch.float16)


def octets(*shape: int) -> Tensor:
    return randint(256, shape, dtype=torch.uint8)


def positive_definite(n: int) -> Arguments:
    a = randn(n, n)
    return (a @ a.T / n + torch.eye(n),)


def dominant(n: int) -> Arguments:
    """The diagonal is large enough to be every pivot, and small enough not to hide errors elsewhere."""
    return (rand(n, n) - 0.5 + torch.eye(n) * (1 + n**0.5),)


def reflected(r: int, q: int, p: int) -> Arguments:
    """The matrix is orthogonal, so that repeated calls neither overflow nor fade."""
    normal = F.normalize(randn(p), dim=0)
    return randn(r, q, p), (torch.eye(p) - 2 * normal.outer(normal)).roll(1, 0)


def rotations(b: int, s: int, h: int, d: int) -> Arguments:
    angle = torch.arange(s)[:, None] * 10000 ** (-torch.arange(0, d, 2) / d)
    return halves(b, s, h, d), angle.cos(), angle.sin()


def bags(rows: int, d: int, count: int, per_bag: int) -> Arguments:
    return randn(rows, d), randint(rows, (count * per_bag,)), sparse(count, per_bag)[0].long()


def graph(nodes: int, d: int, edges: int) -> Arguments:
    return randn(nodes, d), randint(nodes, (edges,)), randint(nodes, (edges,)), randn(edges)


def trees(n: int, features: int, count: int, depth: int) -> Arguments:
    inner = count, 2**depth - 1
    return randn(n, features), randint(features, inner, dtype=torch.int32), randn(inner), randn(count, 2**depth)


def photograph(h: int, w: int) -> Arguments:
    bell = (-torch.arange(-2, 3).square() / 4.5).exp()
    return octets(h, w) // 2 + 64, bell.outer(bell), 30.0


W = Workload
BREADTH = {w.name: w for w in [
    W("breadth/algebra.atax", lambda m, n: (randn(m, n).double(), randn(n).double()), [lambda a, x: (a @ x) @ a],
      (5, 7), (67, 1031), (1900, 2100), (5700, 6300), passes=1, width=8, tolerance=1e-12),
    W("breadth/algebra.syrk", lambda n, k: (randn(n, k), randn(n, n), 0.5, 0.25), [peers.syrk],
      (5, 7), (131, 67), (600, 500), (2400, 1000), updates=1),
    W("breadth/algebra.covariance", matrix, [peers.covariance, lambda data: data.T.cov()],
      (7, 5), (131, 67), (1400, 400), (4000, 1200)),
    W("breadth/algebra.three_matmuls", lambda m, k, p, q, n: (*factors(m, k, p), *factors(p, q, n)),
      [lambda a, b, c, d: (a @ b) @ (c @ d)],
      (3, 4, 5, 6, 7), (67, 37, 71, 41, 73), (400, 500, 450, 600, 550), (800, 1000, 900, 1200, 1100), compiles=False),
    W("breadth/algebra.thin_gram", lambda n, p: (randn(n, p), rand(n)), [lambda x, w: (x.T * w) @ x],
      (11, 3), (10_007, 5), (1 << 19, 8), (1 << 22, 8), passes=1),
    W("breadth/algebra.cholesky", positive_definite, [lambda a: torch.linalg.cholesky_ex(a).L],
      (6,), (67,), (512,), (512,), compiles=False),
    W("breadth/algebra.lu", dominant, [peers.lu], (6,), (67,), (512,), (384,), compiles=False),
    W("breadth/algebra.floyd_warshall", lambda n: (rand(n, n),), [peers.floyd_warshall],
      (6,), (67,), (384,), (256,), updates=0, step=peers.relax),
    W("breadth/algebra.doitgen", reflected, [torch.matmul],
      (2, 3, 5), (7, 19, 37), (150, 140, 160), (250, 220, 160), updates=0, compiles=False),
    W("breadth/algebra.tridiagonal", lambda *shape: (rand(shape), rand(shape) + 2, rand(shape), randn(shape)),
      [peers.tridiagonal], (5, 3), (37, 131), (64, 1 << 15), (32, 1 << 19), passes=1, step=peers.eliminate),
    W("breadth/algebra.mttkrp", lambda i, j, k, r: (randn(i, j, k), randn(j, r), randn(k, r)),
      [peers.mttkrp, lambda x, b, c: (x @ c * b).sum(1)],
      (3, 4, 5, 2), (37, 19, 67, 13), (200, 250, 300, 32), (400, 500, 600, 32)),

    W("breadth/simulation.fdtd", lambda h, w, steps: (randn(h, w), steps), [peers.fdtd],
      (5, 7, 3), (67, 131, 5), (500, 600, 20), (2000, 2400, 10), step=peers.maxwell),
    W("breadth/simulation.heat3d", lambda n, steps: (randn(n, n + 1, n + 2), steps), [peers.heat3d],
      (4, 2), (21, 3), (100, 5), (254, 4), updates=0, step=peers.diffuse),
    W("breadth/simulation.lattice_boltzmann", lambda h, w: (rand(9, h, w) + 0.5, 1.2), [peers.lattice_boltzmann],
      (4, 5), (37, 67), (512, 1024), (2048, 2048), passes=1),
    W("breadth/simulation.fft", lambda b, n: (randn(b, n, 2),), [peers.fft],
      (3, 8), (37, 128), (1024, 1024), (16384, 1024), passes=1, compiles=False),
    W("breadth/simulation.monte_carlo", lambda paths: (torch.linspace(0.8, 1.2, 5), 0.2, paths, 2024),
      [peers.monte_carlo, peers.monte_carlo_by_randn], (23,), (100_003,), (1 << 20,), (1 << 24,), tolerance=5e-4),
    W("breadth/simulation.gray_scott", lambda h, w, steps: (rand(2, h, w) / 2 + 0.1, steps), [peers.gray_scott],
      (5, 7, 3), (67, 131, 5), (512, 512, 10), (2048, 2048, 10), updates=0, step=peers.react),
    W("breadth/simulation.cloud_in_cell", lambda n: (rand(n, 2), rand(n)), [peers.cloud_in_cell],
      (11,), (10_007,), (1 << 20,), (1 << 22,)),

    W("breadth/networks.rms_norm", lambda r, c: (halves(r, c), halves(c)),
      [lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-5)],
      (5, 7), (67, 1031), (1024, 5120), (16384, 5120), passes=1, **HALF),
    W("breadth/networks.group_norm", lambda n, c, h: (halves(n, c, h, h), halves(c), halves(c)),
      [lambda x, gain, bias: F.group_norm(x, len(gain) // 8, gain, bias)],
      (2, 16, 3), (3, 24, 13), (4, 256, 64), (32, 256, 64), passes=1, **HALF),
    W("breadth/networks.int4_gemv", lambda n, k: (halves(k), octets(n, k // 2), halves(n, k // 32)), [peers.int4_gemv],
      (3, 64), (67, 1056), (4096, 4096), (28672, 8192), passes=1),
    W("breadth/networks.rotary", rotations, [peers.rotary],
      (2, 3, 2, 6), (3, 37, 5, 26), (1, 1024, 32, 128), (8, 2048, 32, 128), passes=1, **HALF),
    W("breadth/networks.causal_attention", lambda *shape: (randn(shape), randn(shape), randn(shape)),
      [partial(F.scaled_dot_product_attention, is_causal=True)],
      (1, 2, 5, 3), (2, 3, 67, 19), (1, 8, 512, 64), (4, 16, 512, 64), compiles=False),
    W("breadth/networks.attention", lambda *shape: (halves(*shape), halves(*shape), halves(*shape)),
      [F.scaled_dot_product_attention, peers.attention_widened],
      (1, 1, 67, 3), (2, 3, 131, 19), (1, 8, 512, 64), (4, 16, 2048, 64), compiles=False, tolerance=2e-3),
    W("breadth/networks.cross_entropy", lambda n, v: (halves(n, v), randint(v, (n,))),
      [lambda logits, label: F.cross_entropy(peers.widened(logits), label, reduction="none")],
      (5, 7), (67, 1031), (128, 50257), (2048, 50257), passes=1),
    W("breadth/networks.gated_linear", lambda m, k, n: (halves(m, k), halves(n, k) / k**0.5, halves(n, k) / k**0.5),
      [peers.gated_linear, peers.gated_linear_widened],
      (5, 7, 9), (131, 67, 139), (256, 512, 1376), (2048, 2048, 5504), tolerance=1e-3),
    W("breadth/networks.batch_norm", lambda n, c, h: (randn(n, c, h, h), randn(c), randn(c)),
      [lambda x, gain, bias: F.batch_norm(x, None, None, gain, bias, training=True).relu_()],
      (2, 3, 3), (3, 19, 13), (32, 64, 56), (128, 64, 56), passes=1),
    W("breadth/networks.cost_volume", lambda *shape: (randn(shape), randn(shape)),
      [peers.cost_volume, peers.cost_volume_at_once],
      (1, 2, 5, 6), (2, 13, 19, 37), (1, 64, 96, 128), (8, 64, 96, 128)),

    W("breadth/tables.column_std", matrix, [lambda x: x.std(0)],
      (7, 5), (1031, 67), (20_000, 300), (200_000, 300), passes=1),
    W("breadth/tables.unit_vectors", matrix, [F.normalize], (7, 3), (10_007, 3), (1 << 21, 3), (1 << 24, 3), passes=1),
    W("breadth/tables.logsumexp", matrix, [lambda x: x.logsumexp(1)],
      (2, 11), (3, 100_003), (3, 2_000_000), (3, 20_000_000), passes=1),
    W("breadth/tables.embedding_bag", bags, [peers.embedding_bag],
      (7, 3, 5, 2), (1031, 19, 67, 9), (100_000, 64, 8192, 20), (1_000_000, 64, 65536, 20), compiles=False),
    W("breadth/tables.message_passing", graph, [peers.message_passing],
      (5, 3, 11), (131, 19, 1031), (20_000, 32, 200_000), (200_000, 32, 2_000_000)),
    W("breadth/tables.compact", lambda n: (randn(n), 0.5), [peers.compact],
      (23,), (100_003,), (1 << 22,), (1 << 25,), passes=1, compiles=False),
    W("breadth/tables.gaussian_sum", lambda m, n, d: (randn(m, d), randn(n, d), randn(n)),
      [peers.gaussian_sum, peers.gaussian_sum_by_differences],
      (5, 7, 3), (131, 259, 3), (2000, 3000, 3), (10_000, 15_000, 3)),
    W("breadth/tables.forest", trees, [peers.forest],
      (7, 3, 4, 2), (1031, 13, 19, 5), (10_000, 28, 100, 6), (200_000, 28, 100, 6)),

    W("breadth/images.max_pool", lambda n, c, h: (randn(n, c, h, h),), [lambda x: F.max_pool2d(x, 3, 2, 1)],
      (1, 2, 6), (3, 5, 37), (8, 64, 112), (64, 64, 112), passes=1),
    W("breadth/images.sobel", lambda h, w: (octets(h, w, 3) // 2,), [peers.sobel],
      (5, 7), (131, 259), (2160, 3840), (4320, 7680), passes=1, width=1),
    W("breadth/images.median", lambda h, w: (octets(h, w),), [peers.median],
      (5, 7), (131, 259), (2160, 3840), (4320, 7680), passes=1, width=1),
    W("breadth/images.resize", lambda h, w: (octets(h, w, 3),), [peers.resize],
      (5, 7), (131, 259), (1080, 1920), (4320, 7680), keywords=peers.resized, passes=1, tolerance=1e-3),
    W("breadth/images.decimate", lambda c, n, t: (randn(c, n), randn(t)),
      [lambda signal, taps: F.conv1d(signal[:, None], taps[None, None], stride=4)[:, 0],
       lambda signal, taps: (signal.unfold(1, len(taps), 4) * taps).sum(2)],
      (2, 19, 5), (3, 1031, 13), (8, 480_000, 33), (64, 480_000, 33), passes=1),
    W("breadth/images.bilateral", photograph, [peers.bilateral], (5, 7), (131, 259), (720, 1280), (3000, 4000),
      width=1, tolerance=8e-3, judged=lambda result, *_: result.float()),  # one level
    W("breadth/images.backproject", lambda a, d: (randn(a, d), torch.arange(a) * (math.pi / a)),
      [peers.backproject, peers.backproject_by_gathers],
      (5, 9), (37, 101), (180, 384), (360, 768), keywords=peers.inscribed),
]}  # fmt: skip
