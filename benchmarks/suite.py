"""The 25 workloads: each one's kernel, sizes, inputs, peers and reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, randn

from . import torch_peers as peers

EXAMPLES = Path(__file__).parent.parent / "examples"

Arguments = tuple[Tensor | float, ...]
Scale = Literal["small", "odd", "cpu", "gpu"]


@dataclass(frozen=True)
class Workload:
    kernel: str  # FILE.KERNEL in examples/
    make: Callable[..., Arguments]  # the arguments, from one of the four tuples of extents
    peers: list[Callable[..., Tensor]]  # where users know two ways to write it, the faster counts
    small: tuple[int, ...]
    odd: tuple[int, ...]
    cpu: tuple[int, ...]
    gpu: tuple[int, ...]
    keywords: Callable[..., dict[str, int]] = field(default=lambda *_: {})  # sizes that no input fixes
    updates: int | None = None  # the argument that holds the result, if the kernel works in place
    passes: int = 0  # if memory bounds it: how often the arguments and the result must cross the bus
    width: int = 4  # the bytes in an element of the result
    rows: int = 0  # if the eager peer needs an enormous temporary: the reference makes this many rows at a time
    compiles: bool = True  # whether torch.compile can trace the peer
    step: Callable[..., object] | None = None  # if the peer loops in Python: the body, which alone is compiled
    tolerance: float = 1e-4  # on the largest error, as a share of the largest value
    judged: Callable[..., Tensor] = field(default=lambda result, *_: result)  # what of a result is compared

    @property
    def path(self) -> Path:
        return EXAMPLES / f"{self.kernel.partition('.')[0]}.tk"

    @property
    def name(self) -> str:
        return self.kernel.partition(".")[2]

    def arguments(self, scale: Scale, place: str = "cpu") -> Arguments:
        """The same values every time, made on the PyTorch device `place`."""
        torch.manual_seed(0)
        with torch.device(place):
            return self.make(*getattr(self, scale))

    def sizes(self, scale: Scale) -> dict[str, int]:
        return self.keywords(*getattr(self, scale))

    def reference(self, arguments: Arguments) -> Tensor:
        wide = [a.double() if isinstance(a, Tensor) and a.is_floating_point() else a for a in arguments]
        if not self.rows:
            return self.peers[0](*wide)
        pieces: list[Tensor] = []
        while not pieces or len(pieces[-1]) == self.rows:
            first = len(pieces) * self.rows
            pieces.append(self.peers[0](*wide, rows=slice(first, first + self.rows)))
        return torch.cat(pieces)

    def error(self, result: Tensor, reference: Tensor, arguments: Arguments) -> float:
        """The largest error as a share of the largest value. Integers must be equal, and NaN is never right."""
        if result.shape != reference.shape:
            return math.inf
        got, wanted = self.judged(result.to(reference.device), *arguments), self.judged(reference, *arguments)
        if not wanted.is_floating_point():
            return 0.0 if (got == wanted).all() else math.inf
        return ((got - wanted).abs_().max() / wanted.abs().max()).nan_to_num(math.inf, math.inf).item()


def matrix(rows: int, columns: int) -> Arguments:
    return (randn(rows, columns),)


def factors(m: int, k: int, n: int, dtype: torch.dtype = torch.float32) -> Arguments:
    return randn(m, k, dtype=dtype), randn(k, n, dtype=dtype)


def sparse(rows: int, per_row: int) -> Arguments:
    """Rows of 0 to `2 * per_row` entries, in pairs that keep the total independent of chance."""
    spread = torch.randint(-per_row, per_row + 1, (rows // 2,))
    lengths = per_row + F.pad(torch.cat([spread, -spread]), (0, rows % 2))[torch.randperm(rows)]
    start, entries = F.pad(lengths.cumsum(0), (1, 0)).int(), rows * per_row
    return start, torch.randint(rows, (entries,), dtype=torch.int32), randn(entries), randn(rows)


def distance_to(label: Tensor, points: Tensor, centres: Tensor) -> Tensor:
    """Rounding may decide a near tie either way, so labels are judged by how far their centres are."""
    distance = (points - centres[label.long().clamp(0, len(centres) - 1)]).square().sum(1)
    return distance.where((label >= 0) & (label < len(centres)), math.nan)


W = Workload
SUITE = {
    "sgemm": W("founding.sgemm", lambda m, k, n: (*factors(m, k, n), randn(m, n), 0.5, 0.25),
               [lambda a, b, c, alpha, beta: c.addmm_(a, b, alpha=alpha, beta=beta)],
               (5, 7, 9), (131, 67, 139), (1024,) * 3, (1024,) * 3, updates=2),
    "sgemm_tn": W("founding.sgemm_tn", lambda m, k, n: (randn(k, m), randn(k, n)), [lambda a, b: a.T @ b],
                  (5, 7, 9), (131, 67, 139), (2048,) * 3, (2048,) * 3),
    "hgemm": W("founding.hgemm", lambda *extents: factors(*extents, torch.float16), [peers.hgemm],
               (5, 7, 9), (131, 67, 139), (1024,) * 3, (2048,) * 3),
    "rowsum": W("founding.rowsum", matrix, [lambda x: x.sum(1)],
                (5, 7), (67, 4099), (4096, 4096), (8192, 8192), passes=1),
    "winograd_inverse": W("founding.winograd_inverse", lambda p, c: (randn(6, 6, p, c),), [peers.winograd_inverse],
                          (3, 5), (37, 67), (196 * 16, 64), (196 * 128, 64), passes=1),
    "color_cube": W("founding.color_cube", lambda n: tuple(torch.rand(n) for _ in range(4)), [peers.color_cube],
                    (11,), (1031,), (65536,), (262144,), keywords=lambda n: {"S": peers.cube_side(n)},
                    rows=1, tolerance=5e-4),
    "matmul_odd": W("library.matmul", factors, [torch.mm],
                    (5, 7, 9), (131, 67, 139), (1531, 777, 2049), (1531, 777, 2049)),
    "conv2d": W("library.conv2d", lambda n, h, c: (randn(n, h, h, c), randn(3, 3, c, c)), [peers.conv2d],
                (2, 5, 3), (3, 13, 19), (4, 56, 64), (32, 56, 64)),
    "gemv": W("library.gemv", lambda m, n: (randn(m, n), randn(n)), [torch.mv],
              (5, 7), (67, 4099), (4096, 4096), (8192, 8192), passes=1),
    "saxpy": W("library.saxpy", lambda n: (randn(n), randn(n)), [lambda x, y: torch.add(y, x, alpha=2.0)],
               (11,), (100_003,), (1 << 24,), (1 << 26,), passes=1),
    "transpose": W("library.transpose", matrix, [lambda x: x.T.contiguous()],
                   (5, 7), (131, 259), (4096, 4096), (8192, 8192), passes=1),
    "softmax": W("library.softmax", matrix, [lambda x: x.softmax(1)],
                 (5, 7), (67, 1031), (1024, 4096), (16384, 4096), passes=1),
    "layernorm": W("library.layernorm", lambda r, c: (randn(r, c), randn(c), randn(c)),
                   [lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias)],
                   (5, 7), (67, 1031), (1024, 4096), (16384, 4096), passes=1),
    "cumsum": W("library.cumsum", lambda n: (randn(n),), [lambda x: x.cumsum(0)],
                (11,), (100_003,), (1 << 22,), (1 << 26,), passes=1),
    "spmv": W("library.spmv", sparse, [peers.spmv],
              (9, 2), (1031, 24), (1 << 17, 24), (1 << 20, 24), passes=1, compiles=False),
    "minplus": W("custom.minplus", factors, [peers.minplus],
                 (5, 7, 9), (131, 67, 139), (768,) * 3, (2048,) * 3, rows=16),
    "l1_distance": W("custom.l1_distance", lambda n, d: (randn(n, d), randn(n, d)), [peers.l1_distance],
                     (5, 7), (131, 67), (1024, 128), (4096, 128), rows=64),
    "nearest": W("custom.nearest", lambda n, k, d: (randn(n, d), randn(k, d)), [peers.nearest],
                 (9, 5, 3), (1031, 37, 13), (1 << 16, 256, 16), (1 << 20, 256, 16), judged=distance_to),
    "nbody": W("custom.nbody", lambda n: (randn(n, 3), randn(n).abs()), [peers.nbody],
               (9,), (1031,), (4096,), (32768,), rows=1024),
    "laplace3d": W("custom.laplace3d", lambda n: (randn(n, n, n),), [peers.laplace3d],
                   (6,), (37,), (192,), (512,), passes=1),
    "blur": W("custom.blur", matrix, [peers.blur], (9, 12), (131, 259), (2160, 3840), (8192, 8192), passes=1),
    "depthwise": W("custom.depthwise", lambda n, h, c: (randn(n, h, h, c), randn(7, 7, c)), [peers.depthwise],
                   (2, 5, 3), (3, 13, 19), (8, 56, 96), (64, 56, 96), passes=1),
    "histogram": W("custom.histogram", lambda n: (torch.randint(256, (n,), dtype=torch.uint8),),
                   [lambda x: torch.bincount(x, minlength=256)],
                   (99,), (100_003,), (1 << 24,), (1 << 26,), passes=1, compiles=False),
    "small_matmuls": W("custom.small_matmuls", lambda n: (randn(n, 8, 8), randn(n, 8, 8)),
                       [torch.bmm, lambda a, b: (a[..., None] * b[:, None]).sum(2)],
                       (3,), (131,), (1 << 15,), (1 << 18,), passes=1),
    "jacobi": W("custom.jacobi", lambda n, steps: (randn(n, n), steps), [peers.jacobi, peers.jacobi_by_where],
                (7, 3), (131, 5), (1024, 20), (4096, 20), updates=0, passes=20),
}  # fmt: skip
