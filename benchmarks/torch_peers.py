"""What a PyTorch user would write for each workload. On float64 inputs these are also the references."""

import torch
import torch.nn.functional as F
from torch import Tensor

INVERSE = [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]


def hgemm(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype == torch.float16:
        return torch.mm(a, b, out_dtype=torch.float32)
    wide = torch.promote_types(a.dtype, torch.float32)
    return a.to(wide) @ b.to(wide)


def winograd_inverse(g: Tensor) -> Tensor:
    def step(t: Tensor) -> Tensor:
        return torch.stack([sum(t[a] * row[h] for a, row in enumerate(INVERSE) if row[h]) for h in range(4)], 1)

    return step(step(g))


def cube_side(pixels: int) -> int:
    return 32 if pixels > 100_000 else 16 if pixels > 1000 else 3


def color_cube(r: Tensor, g: Tensor, b: Tensor, target: Tensor, rows: slice = slice(None)) -> Tensor:
    side = cube_side(len(r))
    axis = torch.arange(side, device=r.device, dtype=r.dtype) / side
    w = torch.stack(torch.meshgrid(axis[rows], axis, axis, indexing="ij"), -1).reshape(-1, 3)
    error = w[:, 0:1] * r + w[:, 1:2] * g + w[:, 2:3] * b - target
    return (error * error).mean(1).sqrt().reshape(-1, side, side)


def conv2d(x: Tensor, f: Tensor) -> Tensor:
    weight = f.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1).permute(0, 2, 3, 1)


def depthwise(x: Tensor, f: Tensor) -> Tensor:
    weight = f.permute(2, 0, 1)[:, None].contiguous(memory_format=torch.channels_last)
    return F.conv2d(x.permute(0, 3, 1, 2), weight, padding=3, groups=x.shape[3]).permute(0, 2, 3, 1)


def spmv(start: Tensor, column: Tensor, value: Tensor, x: Tensor) -> Tensor:
    return torch.sparse_csr_tensor(start, column, value, (len(start) - 1, len(x)), check_invariants=False) @ x


def minplus(a: Tensor, b: Tensor, rows: slice = slice(None)) -> Tensor:
    return (a[rows, :, None] + b).amin(1)


def l1_distance(x: Tensor, y: Tensor, rows: slice = slice(None)) -> Tensor:
    return (x[rows, None] - y).abs().sum(2)


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    return torch.addmm((centres * centres).sum(1), points, centres.T, alpha=-2).argmin(1)


def nbody(position: Tensor, mass: Tensor, rows: slice = slice(None)) -> Tensor:
    d = [position[None, :, c] - position[rows, None, c] for c in range(3)]
    strength = mass * (d[0] * d[0] + d[1] * d[1] + d[2] * d[2] + 0.01).rsqrt() ** 3
    return torch.stack([(dc * strength).sum(1) for dc in d], 1)


def laplace3d(u: Tensor) -> Tensor:
    m = slice(1, -1)
    return u[:-2, m, m] + u[2:, m, m] + u[m, :-2, m] + u[m, 2:, m] + u[m, m, :-2] + u[m, m, 2:] - 6 * u[m, m, m]


def blur(x: Tensor) -> Tensor:
    rows = sum(x[:, d : x.shape[1] - 6 + d] for d in range(7))
    return sum(rows[d : x.shape[0] - 6 + d] for d in range(7)) / 49


def _sweep(u: Tensor) -> Tensor:
    return 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def jacobi(u: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        u[1:-1, 1:-1] = _sweep(u)
    return u


def jacobi_by_where(u: Tensor, steps: int) -> Tensor:
    inner = F.pad(torch.ones_like(u[1:-1, 1:-1], dtype=torch.bool), (1, 1, 1, 1))
    for _ in range(steps):
        u = torch.where(inner, F.pad(_sweep(u), (1, 1, 1, 1)), u)
    return u
