"""Contractions for the matrix units: `python -m benchmarks --suite matrices`."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, randint, randn

from . import torch_peers as peers
from .breadth import HALF, halves
from .suite import SUITE, Workload


def batched_nt(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype == torch.float16:
        return torch.bmm(a, b.mT, out_dtype=torch.float32)
    return peers.hgemm(a, b.mT)


def linear(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.gelu(peers.hgemm(x, w) + b)


def quantised(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b.T)


W = Workload
MATRICES = {
    "hgemm_2048": SUITE["hgemm"],
    "hgemm_4096": replace(SUITE["hgemm"], gpu=(4096,) * 3),
    "hgemm_ragged": replace(SUITE["hgemm"], gpu=(3000, 2504, 3400)),
    "batched_nt": W("matrices.batched_nt", lambda b, m, k, n: (halves(b, m, k), halves(b, n, k)), [batched_nt],
                    (2, 5, 7, 9), (3, 67, 35, 71), (8, 256, 512, 256), (16, 1024, 1024, 1024)),
    "linear": W("matrices.linear", lambda m, k, n: (halves(m, k), halves(k, n) / k**0.5, randn(n)), [linear],
                (5, 7, 9), (131, 67, 139), (512, 1024, 1024), (4096, 1024, 4096)),
    "quantised": W("matrices.quantised", lambda *n: tuple(randint(-128, 128, n, dtype=torch.int8) for _ in "ab"),
                   [quantised], (24, 8), (136, 72), (1024, 1024), (4096, 4096), compiles=False),
    "half_conv": W("matrices.half_conv", lambda n, h, c: (halves(n, h, h, c), halves(3, 3, c, c)), [peers.conv2d],
                   (2, 5, 3), (3, 13, 19), (4, 28, 64), (64, 28, 128), **HALF),
}  # fmt: skip
