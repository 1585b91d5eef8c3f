"""Halide peers. Halide gets the algorithm and the exact shapes, and its autoschedulers do the rest.

They can search for minutes, so scheduled pipelines are kept on disk. Indices run innermost first.
"""

import hashlib
import os
from functools import cache
from pathlib import Path

import halide as hl
import numpy as np

from . import torch_peers

CACHE = Path(__file__).parent.parent / "build" / "halide"
THREADS = os.cpu_count()
INVERSE = np.array(torch_peers.INVERSE)

x, y, z, w = VARS = [hl.Var(v) for v in "xyzw"]


def func(rank, value):
    f = hl.Func()
    f[VARS[:rank]] = value
    return f


def transposed(matrix):
    """A stage of its own, which the autoscheduler may store or inline."""
    return func(2, matrix[y, x])


def over(*extents):
    return hl.RDom([(0, n) for n in extents])


def summed(rank, term):
    f = func(rank, hl.f32(0))
    f[VARS[:rank]] += term
    return f


def algorithm(name, inputs, args, sizes):
    """The expression for one element of the result, in terms of x, y, z, w."""
    A, B, C, D = (*inputs, None, None, None)[:4]
    rows, columns = args[0].shape[0], args[0].shape[-1]
    match name:
        case "sgemm" | "hgemm" | "matmul_odd":
            k = over(columns).x
            product = summed(2, hl.f32(A[k, y]) * hl.f32(B[x, k]))[x, y]
            return hl.f32(args[3]) * product + hl.f32(args[4]) * C[x, y] if name == "sgemm" else product
        case "sgemm_tn":
            k = over(rows).x
            return summed(2, transposed(A)[k, y] * B[x, k])[x, y]
        case "rowsum":
            return summed(1, A[over(columns).x, x])[x]
        case "winograd_inverse":  # the constant table written out, one axis at a time

            def transform(element, index):
                return hl.mux(index, [sum(element(a) * int(m) for a, m in enumerate(col) if m) for col in INVERSE.T])

            half = func(4, transform(lambda a: A[x, y, z, a], w))
            return transform(lambda b: half[x, y, b, w], z)
        case "color_cube":
            n, S = over(rows).x, sizes["S"]
            error = hl.f32(z) / S * A[n] + hl.f32(y) / S * B[n] + hl.f32(x) / S * C[n] - D[n]
            return hl.sqrt(summed(3, error * error)[x, y, z] / rows)
        case "conv2d" | "depthwise":
            _, H, W, _ = args[0].shape
            padded = hl.BoundaryConditions.constant_exterior(A, hl.f32(0), [(hl.Expr(), hl.Expr()), (0, W), (0, H)])
            if name == "conv2d":
                r = over(columns, 3, 3)
                return summed(4, padded[r.x, y + r.y - 1, z + r.z - 1, w] * B[x, r.x, r.y, r.z])[x, y, z, w]
            r = over(7, 7)
            return summed(4, padded[x, y + r.x - 3, z + r.y - 3, w] * B[x, r.x, r.y])[x, y, z, w]
        case "gemv":
            j = over(columns).x
            return summed(1, A[j, x] * B[j])[x]
        case "saxpy":
            return 2 * A[x] + B[x]
        case "transpose":
            return A[y, x]
        case "softmax":
            c = over(columns).x
            top = func(1, hl.Float(32).min())
            top[x] = hl.max(top[x], A[c, x])
            power = func(2, hl.exp(A[x, y] - top[y]))
            return power[x, y] * func(1, 1 / summed(1, power[c, x])[x])[y]
        case "layernorm":
            c = over(columns).x
            mean = func(1, summed(1, A[c, x])[x] / columns)
            spread = summed(1, (A[c, x] - mean[x]) * (A[c, x] - mean[x]))
            scale = func(1, 1 / hl.sqrt(spread[x] / columns + hl.f32(1e-5)))
            return (A[x, y] - mean[y]) * scale[y] * B[x] + C[x]
        case "cumsum":
            i, total = over(rows - 1).x + 1, func(1, A[x])
            total[i] = total[i - 1] + total[i]
            return total[x]
        case "spmv":  # a reduction domain is a box, so cut each row out of the longest
            r = over(int(np.diff(args[0]).max()))
            r.where(r.x < A[x + 1] - A[x])
            p = hl.clamp(A[x] + r.x, 0, len(args[1]) - 1)
            return summed(1, C[p] * D[hl.clamp(B[p], 0, len(args[3]) - 1)])[x]
        case "minplus":
            k, best = over(columns).x, func(2, hl.Float(32).max())
            best[x, y] = hl.min(best[x, y], A[k, y] + B[x, k])
            return best[x, y]
        case "l1_distance":
            d = over(columns).x
            return summed(2, hl.abs(A[d, y] - transposed(B)[x, d]))[x, y]
        case "nearest":
            d, k = over(columns).x, over(len(args[1])).x
            gap = transposed(A)[x, d] - B[d, y]
            return hl.argmin(summed(2, gap * gap)[x, k])[0]
        case "nbody":
            j, position = over(rows).x, transposed(A)
            d = [position[j, c] - position[x, c] for c in range(3)]
            square = d[0] * d[0] + d[1] * d[1] + d[2] * d[2] + hl.f32(0.01)
            pull = func(1, (hl.f32(0),) * 3)
            pull[x] = tuple(pull[x][c] + d[c] * (B[j] / (square * hl.sqrt(square))) for c in range(3))
            return hl.mux(x, [pull[y][c] for c in range(3)])
        case "laplace3d":
            return (
                A[x + 1, y + 1, z]
                + A[x + 1, y + 1, z + 2]
                + A[x + 1, y, z + 1]
                + A[x + 1, y + 2, z + 1]
                + A[x, y + 1, z + 1]
                + A[x + 2, y + 1, z + 1]
                - 6 * A[x + 1, y + 1, z + 1]
            )
        case "blur":
            across = func(2, sum(A[x + d, y] for d in range(7)))
            return sum(across[x, y + d] for d in range(7)) / 49
        case "histogram":
            counts = func(1, 0)
            counts[hl.i32(A[over(rows).x])] += 1
            return counts[x]
        case "small_matmuls":
            return sum(A[k, y, z] * B[x, k, z] for k in range(8))
        case "jacobi":  # one sweep of the interior
            return (A[x + 1, y] + A[x + 1, y + 2] + A[x, y + 1] + A[x + 2, y + 1]) / 4


@cache
def load(scheduler):
    hl.load_plugin(str(next(Path(hl.install_dir()).glob(f"lib*/libautoschedule_{scheduler.lower()}.so"))))


def fix_shape(buffer, array):
    for d, (extent, stride) in enumerate(zip(array.shape[::-1], array.strides[::-1], strict=True)):
        buffer.dim(d).set_bounds(0, extent).set_stride(stride // array.itemsize).set_estimate(0, extent)


def compiled(name, args, sizes, like, scheduler):
    """A function of the arrays among `args` and of a result laid out as `like`."""
    arrays = [a for a in args if isinstance(a, np.ndarray)]
    inputs = [hl.ImageParam(hl.Buffer(a).type(), a.ndim, f"input{n}") for n, a in enumerate(arrays)]
    for buffer, array in zip(inputs, arrays, strict=True):
        fix_shape(buffer, array)
    target = hl.get_jit_target_from_environment()
    key = Path(__file__).read_text(), [np.shape(a) or a for a in args], hl.install_dir(), str(target), THREADS
    path = CACHE / f"{name}-{scheduler}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.hlpipe"
    if not path.exists():
        load(scheduler)
        result = func(like.ndim, algorithm(name, inputs, args, sizes))
        result.set_estimates([(0, n) for n in like.shape[::-1]])
        fix_shape(result.output_buffer(), like)
        pipeline = hl.Pipeline(result)
        pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(scheduler, {"parallelism": str(THREADS)}))
        CACHE.mkdir(parents=True, exist_ok=True)
        hl.serialize_pipeline(pipeline, str(path.with_suffix(".part")))
        path.with_suffix(".part").replace(path)
    pipeline = hl.deserialize_pipeline(str(path), {i.name(): i.parameter() for i in inputs})
    return pipeline.compile_to_callable(inputs, target)


def peer(name, args, sizes, shape, dtype, scheduler):
    """A function of no arguments that runs the workload on `args` and returns its result."""
    spare = np.empty(shape, dtype)
    kernel = compiled(name, args, sizes, spare[1:-1, 1:-1] if name == "jacobi" else spare, scheduler)
    buffers = [hl.Buffer(a) for a in args if isinstance(a, np.ndarray)]

    def call():
        out = np.empty(shape, dtype)
        kernel(*buffers, out)
        return out

    def sgemm():  # a Halide output may not alias an input
        args[2][:] = call()
        return args[2]

    def jacobi():
        U, steps = args
        old, new = U, U.copy()
        for _ in range(steps):
            kernel(old, new[1:-1, 1:-1])
            old, new = new, old
        if old is not U:
            U[:] = old
        return U

    return {"sgemm": sgemm, "jacobi": jacobi}.get(name, call)
