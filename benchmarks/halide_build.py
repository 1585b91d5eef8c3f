"""Compiles one Halide peer to a shared library. It runs in the Python that has Halide, which need not have tkc.

Halide gets the algorithm and the exact shapes, and its autoschedulers do the rest. They can search for minutes, so
libraries are kept on disk. Indices run innermost first.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import halide as hl
import numpy as np

CACHE = Path(__file__).parent.parent / "build" / "halide"
THREADS = os.cpu_count()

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


def algorithm(name, inputs, shapes, known):
    """The expression for one element of the result, in terms of x, y, z, w."""
    A, B, C, D = (*inputs, None, None, None)[:4]
    rows, columns = shapes[0][0], shapes[0][-1]
    match name:
        case "sgemm" | "hgemm" | "matmul_odd":
            k = over(columns).x
            product = summed(2, hl.f32(A[k, y]) * hl.f32(B[x, k]))[x, y]
            if name != "sgemm":
                return product
            alpha, beta = map(hl.f32, known["scalars"])
            return alpha * product + beta * C[x, y]
        case "sgemm_tn":
            k = over(rows).x
            return summed(2, transposed(A)[k, y] * B[x, k])[x, y]
        case "rowsum":
            return summed(1, A[over(columns).x, x])[x]
        case "winograd_inverse":  # the constant table written out, one axis at a time

            def transform(element, index):
                table = zip(*known["inverse"])
                return hl.mux(index, [sum(element(a) * m for a, m in enumerate(column) if m) for column in table])

            half = func(4, transform(lambda a: A[x, y, z, a], w))
            return transform(lambda b: half[x, y, b, w], z)
        case "color_cube":
            n, S = over(rows).x, known["S"]
            error = hl.f32(z) / S * A[n] + hl.f32(y) / S * B[n] + hl.f32(x) / S * C[n] - D[n]
            return hl.sqrt(summed(3, error * error)[x, y, z] / rows)
        case "conv2d" | "depthwise":
            _, H, W, _ = shapes[0]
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
            r = over(known["longest"])
            r.where(r.x < A[x + 1] - A[x])
            p = hl.clamp(A[x] + r.x, 0, shapes[1][0] - 1)
            return summed(1, C[p] * D[hl.clamp(B[p], 0, shapes[3][0] - 1)])[x]
        case "minplus":
            k, best = over(columns).x, func(2, hl.Float(32).max())
            best[x, y] = hl.min(best[x, y], A[k, y] + B[x, k])
            return best[x, y]
        case "l1_distance":
            d = over(columns).x
            return summed(2, hl.abs(A[d, y] - transposed(B)[x, d]))[x, y]
        case "nearest":
            d, k = over(columns).x, over(shapes[1][0]).x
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


def fix_layout(buffer, layout):
    for d, (extent, stride) in enumerate(zip(layout["shape"][::-1], layout["strides"][::-1], strict=True)):
        buffer.dim(d).set_bounds(0, extent).set_stride(stride).set_estimate(0, extent)


def build(path, target, name, scheduler, layouts, known):
    """The library's one function, `peer`, takes a buffer of each layout. The last is the result."""
    *given, like = layouts
    inputs = [
        hl.ImageParam(hl.Buffer(np.empty(1, layout["dtype"])).type(), len(layout["shape"]), f"input{n}")
        for n, layout in enumerate(given)
    ]
    result = func(len(like["shape"]), algorithm(name, inputs, [layout["shape"] for layout in given], known))
    result.set_estimates([(0, n) for n in like["shape"][::-1]])
    for buffer, layout in zip([*inputs, result.output_buffer()], layouts, strict=True):
        fix_layout(buffer, layout)
    hl.load_plugin(str(next(Path(hl.install_dir()).glob(f"lib*/libautoschedule_{scheduler.lower()}.so"))))
    pipeline = hl.Pipeline(result)
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(scheduler, {"parallelism": str(THREADS)}))
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        pipeline.compile_to_object(f"{folder}/peer.o", inputs, "peer", target)
        subprocess.run(["cc", "-shared", "-o", "peer.so", "peer.o", "-lm", "-lpthread", "-ldl"], cwd=folder, check=True)
        Path(folder, "peer.so").replace(path)


if __name__ == "__main__":
    request, host = json.loads(sys.argv[1]), hl.get_host_target()
    key = hashlib.sha256(repr((Path(__file__).read_text(), request, hl.install_dir(), str(host), THREADS)).encode())
    library = CACHE / f"{request['name']}-{request['scheduler']}-{key.hexdigest()[:16]}.so"
    if not library.exists():
        build(library, host, **request)
    print(library)
