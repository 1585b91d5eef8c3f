"""Numba peers: the kernels' loops, in the order a competent user would pick, the outermost legal one parallel.

Each takes the workload's arguments and then, unless it works in place, an uninitialised result.
"""

import numba
import numpy as np
from numba import prange

from . import torch_peers

f32 = np.float32
THREADS = numba.config.NUMBA_NUM_THREADS
INVERSE = np.array(torch_peers.INVERSE, f32)

jit = numba.njit(parallel=True, fastmath={"reassoc", "contract", "arcp"}, error_model="numpy", cache=True)


@jit
def sgemm(A, B, C, alpha, beta):
    for i in prange(A.shape[0]):
        acc = np.zeros(B.shape[1], f32)
        for k in range(A.shape[1]):
            a = A[i, k]
            for j in range(B.shape[1]):
                acc[j] += a * B[k, j]
        for j in range(B.shape[1]):
            C[i, j] = f32(alpha) * acc[j] + f32(beta) * C[i, j]


@jit
def sgemm_tn(A, B, C):
    for i in prange(A.shape[1]):
        C[i] = 0
        for k in range(A.shape[0]):
            a = A[k, i]
            for j in range(B.shape[1]):
                C[i, j] += a * B[k, j]


@jit
def matmul_odd(A, B, C):
    for i in prange(A.shape[0]):
        C[i] = 0
        for k in range(A.shape[1]):
            a = A[i, k]
            for j in range(B.shape[1]):
                C[i, j] += a * B[k, j]


def hgemm(A, B, C):  # Numba has no float16 on the CPU, so widening is part of the call
    matmul_odd(A.astype(f32), B.astype(f32), C)


@jit
def rowsum(A, B):
    for r in prange(A.shape[0]):
        total = f32(0)
        for c in range(A.shape[1]):
            total += A[r, c]
        B[r] = total


@jit
def winograd_inverse(G, Y):
    for p in prange(G.shape[2]):
        for h in range(4):
            for w in range(4):
                Y[h, w, p] = 0
                for a in range(6):
                    for b in range(6):
                        weight = INVERSE[a, h] * INVERSE[b, w]
                        if weight != 0:
                            for c in range(G.shape[3]):
                                Y[h, w, p, c] += G[a, b, p, c] * weight


@jit
def color_cube(r, g, b, target, score):
    S = len(score)
    for x in prange(S):
        for y in range(S):
            for z in range(S):
                total = f32(0)
                for n in range(len(r)):
                    error = f32(x / S) * r[n] + f32(y / S) * g[n] + f32(z / S) * b[n] - target[n]
                    total += error * error
                score[x, y, z] = np.sqrt(total / len(r))


@jit
def conv2d(X, F, Y):
    N, H, W, C = X.shape
    for n in prange(N):
        for y in range(H):
            for x in range(W):
                Y[n, y, x] = 0
                for dy in range(3):
                    for dx in range(3):
                        if 1 <= y + dy <= H and 1 <= x + dx <= W:
                            for c in range(C):
                                value = X[n, y + dy - 1, x + dx - 1, c]
                                for o in range(F.shape[3]):
                                    Y[n, y, x, o] += value * F[dy, dx, c, o]


@jit
def gemv(A, x, y):
    for i in prange(A.shape[0]):
        total = f32(0)
        for j in range(A.shape[1]):
            total += A[i, j] * x[j]
        y[i] = total


@jit
def saxpy(x, y, z):
    for i in prange(len(x)):
        z[i] = f32(2) * x[i] + y[i]


@jit
def transpose(X, Y):
    for c in prange(X.shape[1]):
        for r in range(X.shape[0]):
            Y[c, r] = X[r, c]


@jit
def softmax(X, Y):
    R, C = X.shape
    for r in prange(R):
        top, total = f32(-np.inf), f32(0)
        for c in range(C):
            top = max(top, X[r, c])
        for c in range(C):
            Y[r, c] = np.exp(X[r, c] - top)
            total += Y[r, c]
        for c in range(C):
            Y[r, c] /= total


@jit
def layernorm(X, gain, bias, Y):
    R, C = X.shape
    for r in prange(R):
        total, spread = f32(0), f32(0)
        for c in range(C):
            total += X[r, c]
        mean = total / f32(C)
        for c in range(C):
            spread += (X[r, c] - mean) ** 2
        scale = f32(1 / np.sqrt(spread / C + 1e-5))
        for c in range(C):
            Y[r, c] = (X[r, c] - mean) * scale * gain[c] + bias[c]


@numba.njit(cache=True)  # no loop here is legally parallel
def cumsum(x, y):
    total = f32(0)
    for i in range(len(x)):
        total += x[i]
        y[i] = total


@jit
def spmv(start, column, value, x, y):
    for r in prange(len(y)):
        total = f32(0)
        for p in range(np.uint32(start[r]), np.uint32(start[r + 1])):  # unsigned: no wrap-around tests
            total += value[p] * x[np.uint32(column[p])]
        y[r] = total


@jit
def minplus(A, B, C):
    for i in prange(A.shape[0]):
        C[i] = np.inf
        for k in range(A.shape[1]):
            a = A[i, k]
            for j in range(B.shape[1]):
                C[i, j] = min(C[i, j], a + B[k, j])


@jit
def l1_distance(X, Y, distance):
    for i in prange(len(X)):
        for j in range(len(Y)):
            total = f32(0)
            for d in range(X.shape[1]):
                total += abs(X[i, d] - Y[j, d])
            distance[i, j] = total


@jit
def nearest(points, centres, label):
    for n in prange(len(points)):
        best, where = f32(np.inf), 0
        for k in range(len(centres)):
            distance = f32(0)
            for d in range(points.shape[1]):
                distance += (points[n, d] - centres[k, d]) ** 2
            if distance < best:
                best, where = distance, k
        label[n] = where


@jit
def nbody(position, mass, pull):
    x, y, z = position[:, 0].copy(), position[:, 1].copy(), position[:, 2].copy()
    for i in prange(len(mass)):
        px, py, pz = f32(0), f32(0), f32(0)
        for j in range(len(mass)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            square = dx * dx + dy * dy + dz * dz + f32(0.01)
            strength = mass[j] / (square * np.sqrt(square))
            px += dx * strength
            py += dy * strength
            pz += dz * strength
        pull[i, 0], pull[i, 1], pull[i, 2] = px, py, pz


@jit
def laplace3d(U, V):
    for z in prange(V.shape[0]):
        for y in range(V.shape[1]):
            for x in range(V.shape[2]):
                V[z, y, x] = (
                    U[z, y + 1, x + 1]
                    + U[z + 2, y + 1, x + 1]
                    + U[z + 1, y, x + 1]
                    + U[z + 1, y + 2, x + 1]
                    + U[z + 1, y + 1, x]
                    + U[z + 1, y + 1, x + 2]
                    - f32(6) * U[z + 1, y + 1, x + 1]
                )


@jit
def blur_passes(image, rows, blurred):
    for y in prange(rows.shape[0]):
        for x in range(rows.shape[1]):
            total = f32(0)
            for d in range(7):
                total += image[y, x + d]
            rows[y, x] = total
    for y in prange(blurred.shape[0]):
        for x in range(blurred.shape[1]):
            total = f32(0)
            for d in range(7):
                total += rows[y + d, x]
            blurred[y, x] = total / f32(49)


def blur(image, blurred):  # NumPy's allocator asks for huge pages; Numba's does not
    blur_passes(image, np.empty((len(image), blurred.shape[1]), f32), blurred)


@jit
def depthwise(X, F, Y):
    N, H, W, C = X.shape
    for n in prange(N):
        for y in range(H):
            for x in range(W):
                Y[n, y, x] = 0
                for dy in range(7):
                    for dx in range(7):
                        if 3 <= y + dy < H + 3 and 3 <= x + dx < W + 3:
                            for c in range(C):
                                Y[n, y, x, c] += X[n, y + dy - 3, x + dx - 3, c] * F[dy, dx, c]


@jit
def histogram(pixels, counts):
    private = np.zeros((THREADS, 256), np.int32)
    for t in prange(THREADS):
        for pixel in pixels[t * len(pixels) // THREADS : (t + 1) * len(pixels) // THREADS]:
            private[t, pixel] += 1
    counts[:] = private.sum(0)


@jit
def small_matmuls(A, B, C):
    for n in prange(len(A)):
        for i in range(8):
            for j in range(8):
                total = f32(0)
                for k in range(8):
                    total += A[n, i, k] * B[n, k, j]
                C[n, i, j] = total


@jit
def jacobi(U, steps):
    H, W = U.shape
    V = np.empty_like(U)
    for _ in range(steps):
        for y in prange(H - 2):
            for x in range(W - 2):
                V[y + 1, x + 1] = f32(0.25) * (U[y, x + 1] + U[y + 2, x + 1] + U[y + 1, x] + U[y + 1, x + 2])
        for y in prange(H - 2):
            for x in range(W - 2):
                U[y + 1, x + 1] = V[y + 1, x + 1]
