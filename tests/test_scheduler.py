"""The shape of the automatic scheduler's plans for large sizes. The same plans then run at small ones."""

from itertools import permutations

import numpy as np
import pytest
from simulator import simulate

import tkc
from tkc import dsl
from tkc.codegen.targets import target_for
from tkc.ir import driver
from tkc.ir.analysis.accesses import accesses
from tkc.ir.analysis.polyhedra import System
from tkc.ir.evaluate import evaluate
from tkc.ir.facts import Facts
from tkc.ir.nodes import For, Store
from tkc.ir.plan import Launch, Read, is_instruction
from tkc.ir.walk import statements

GPU, CPU = target_for("cuda", "sm_90"), target_for("opencl", "cpu")
RANDOM = np.random.default_rng(0)


def proved(text):
    return driver.prove(dsl.parse(text).kernels["f"])


def build(text, target=GPU, fixed=None, **typical):
    return driver.build(proved(text), target, driver.Sizes(fixed or {}, {}, typical), None)


def used(compiled):
    return {directive.name for directive in compiled.directives}


def threads(compiled, **sizes):
    """Of each launch that is not inside a loop on the host."""
    values = {var: sizes[var.name] for var in compiled.plan.sizes}
    launches = (step for step in compiled.plan.steps if isinstance(step, Launch))
    return [evaluate(launch.grid[0], values) * launch.function.threads for launch in launches]


def numbers(*shape):
    """Small integers make every sum exact."""
    return RANDOM.integers(-3, 4, shape).astype(np.float32)


def check(text, compiled, sizes=(), **arrays):
    """Every kernel here has the one result `Y`."""
    kernel = tkc.parse(text).f.on("interp")
    expected = kernel(**arrays, **dict(sizes))
    known = kernel.solve(**arrays, **dict(sizes)) | dict(sizes)
    found = simulate(compiled.plan, known, arrays | {"Y": expected})["Y"]
    np.testing.assert_array_equal(found, expected, strict=True)


BUTTERFLIES = """
kernel f(X: f32[B, N], out Y: f32[B, N]):
    for b in range(B):
        for i in range(N):
            Y[b, i] = X[b, i]
        for level in range(63 - clz(N)):
            h = 1 << level
            for first in range(0, N, 2 * h):
                for j in range(first, first + h):
                    Y[b, j], Y[b, j + h] = Y[b, j] + Y[b, j + h], Y[b, j] - Y[b, j + h]
"""


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
def test_each_problem_of_a_batch_is_solved_in_a_copy_with_constant_strides(target):
    compiled = build(BUTTERFLIES, target, {"N": 256}, B=10_000)
    (function,) = compiled.plan.functions
    assert "stage" in used(compiled) and not compiled.plan.faults
    assert (function.shared_bytes, function.threads > 1) == ((1024, True) if target is GPU else (0, False))
    check(BUTTERFLIES, compiled, X=numbers(3, 256))


def test_a_few_large_problems_take_their_steps_on_the_host():
    compiled = build(BUTTERFLIES, B=2, N=1 << 20)
    assert isinstance(compiled.plan.steps[-1], For)
    assert not any(isinstance(step, Read) for step in statements(compiled.plan.steps))
    check(BUTTERFLIES, compiled, X=numbers(2, 16))


def test_nested_loops_over_exponents_are_not_all_written_out():
    text = """
kernel f(inout X: f32[B, 64]):
    for r, a, b, c in grid(B, 12, 12, 12):
        for i in range(32):
            X[r, i] += X[r, 32 + ((i >> a) + (i << b) + (7 << c)) % 32]
        for i in range(32):
            X[r, 32 + i] = X[r, i]
"""
    directives = next(driver.candidates(proved(text), CPU, driver.Sizes(hints={"B": 1 << 16})))
    assert [str(directive) for directive in directives if directive.name == "unroll"] == ["unroll(c)"]


def test_many_xors_do_not_exhaust_a_question_to_isl():
    guard = " and ".join(f"i ^ {mask} < N" for mask in range(1, 17))
    kernel = proved(f"kernel f(out Y: f32[N]):\n    for i in range(N):\n        if {guard}:\n            Y[i] = 1")
    system = System(Facts.of(kernel))
    system.enter(accesses(kernel.body)[0].path)
    assert system.points().n_basic_set() == 1


WORKSPACE = """
kernel f(X: f32[R, N], out Y: f32[R]):
    W: f32[N, N]
    for r in range(R):
        for i, j in grid(N, N):
            W[i, j] = X[r, i] * X[r, j]
        for i in range(N):
            W[i, i] += 1
        for i, j in grid(N, N):
            Y[r] += W[j, i] * W[i, N - 1 - j]
"""


@pytest.mark.parametrize(("target", "side"), [(GPU, 10_000), (CPU, 10_000), (GPU, 15_000)], ids=["gpu", "cpu", "one"])
def test_a_workspace_is_not_copied_for_more_iterations_than_memory_holds(target, side):
    compiled = build(WORKSPACE, target, R=100_000, N=side)
    values = {var: {"R": 100_000, "N": side}[var.name] for var in compiled.plan.sizes}
    assert all(4 * np.prod([evaluate(n, values) for n in b.shape]) <= 1 << 30 for b in compiled.plan.scratch)
    check(WORKSPACE, compiled, X=numbers(3, 2))


WAVEFRONT = """
kernel f(X: f32[H, W], out Y: f32[H + 1, W + 2]):
    for y, x in grid(H, W):
        Y[y + 1, x + 1] = X[y, x] + max(Y[y + 1, x], Y[y, x + {reach}])
"""


@pytest.mark.parametrize(("reach", "side", "on_host"), [(1, 100, False), (2, 100, False), (1, 2000, True)])
def test_a_wavefront_runs_diagonal_by_diagonal(reach, side, on_host):
    compiled = build(text := WAVEFRONT.format(reach=reach), H=side, W=side)
    assert compiled.plan.functions[-1].threads >= 32 and not compiled.warnings
    assert isinstance(compiled.plan.steps[-1], For) == on_host
    check(text, compiled, X=numbers(35, 37))


SEGMENTS = """
kernel f(X: f32[N], start: i32[S + 1], out Y: f32[N]):
    for s in range(S):
        first, last = start[s], start[s + 1]
        for i in range(first, last):
            Y[i] = X[i] + s
"""


def test_segments_run_side_by_side_unless_they_overlap():
    compiled = build(SEGMENTS, N=1 << 20, S=1 << 14)
    assert "segments" in used(compiled) and sorted(threads(compiled, N=1 << 20, S=1 << 14))[-2] >= 1 << 14
    assert not any(isinstance(step, Read) for step in statements(compiled.plan.steps))
    for start in ([0, 3, 3, 40], [0, 30, 5, 40]):
        check(SEGMENTS, compiled, X=numbers(41), start=np.array(start, np.int32))


PERMUTE = """
kernel f(X: f32[N, D], to: i32[N], out Y: f32[N, D]):
    for n, d in grid(N, D):
        Y[to[n], d] = X[n, d]
"""


def test_the_last_of_several_stores_to_a_row_wins():
    compiled = build(PERMUTE, fixed={"N": 300, "D": 3})
    assert "claim" in used(compiled) and min(threads(compiled)) >= 32
    check(PERMUTE, compiled, X=numbers(300, 3), to=RANDOM.integers(0, 50, 300, np.int32))


STAGES = """
kernel f(X: f32[R, C], out Y: f32[R]):
    top: f32[R]
    for r, c in grid(R, C):
        top[r] = max(top[r], X[r, c])
    gap: f32[R, C]
    for r, c in grid(R, C):
        gap[r, c] = X[r, c] - top[r]
    for c, r in grid(C, R):
        Y[r] = Y[r] + gap[r, c]
"""


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
def test_nests_over_the_same_rows_are_one_launch_with_no_scratch(target):
    compiled = build(STAGES, target, R=4096, C=1024)
    assert len(compiled.plan.steps) == 1 and not compiled.plan.scratch
    check(STAGES, compiled, X=numbers(5, 9))


CHOSEN_FLAGS = """
kernel f(out Y: bool[H + 1, W + 1]):
    for y, x in grid(H, W):
        Y[y + i32(Y[y, x + 1]), x] = True
"""


@pytest.mark.parametrize(
    ("text", "directive", "message"),
    [
        (SEGMENTS.replace("start[s + 1]", "start[s + 1] + 1"), "segments(s)", "do not keep to segments"),
        (PERMUTE.replace("= X[n, d]", "= Y[n, d]"), "claim(n)", "do more than overwrite each other"),
        (WAVEFRONT.format(reach=2).replace("x + 2", "min(x + 3, W)"), "skew(y, x, 1)", "cannot move y inside x"),
        (WAVEFRONT.format(reach=1), "skew(x, y, 1)", "must be inside the first"),
        (STAGES.replace("X[r, c] - top[r]", "top[R - 1 - r]"), "merge(r[0], r[1])", "cannot merge r and r"),
        (STAGES, "merge(r[0], r[2])", "must come right after the first"),
        (CHOSEN_FLAGS, "reorder(x, y)", "cannot move y inside x"),
    ],
    ids=["segments", "claim", "skew", "unnested", "merge", "apart", "flags"],
)
def test_refusals(text, directive, message):
    with pytest.raises(tkc.CompileError, match=message):
        tkc.parse(f"{text}\nschedule s for f:\n    {directive}\n")


SPREAD_OUT = """
kernel f(X: f32[N], W: f32[4], out Y: f32[2 * N + 2]):
    for i, k in grid(N, 4):
        Y[2 * i + k] += X[i] * W[k]
"""
GRADIENT = """
kernel f(X: f32[N, D], W: f32[D], out Y: f32[D]):
    for n in range(N):
        z = 0.0
        for d in range(D):
            z += X[n, d] * W[d]
        for d in range(D):
            Y[d] += z * X[n, d]
"""
NEAREST_COUNTS = """
kernel f(X: f32[N, D], W: f32[K, D], out Y: f32[K, D]):
    for n in range(N):
        best, label = -inf, 0
        for k in range(K):
            z = 0.0
            for d in range(D):
                z += X[n, d] * W[k, d]
            if z > best:
                best, label = z, k
        for d in range(D):
            Y[label, d] += X[n, d]
"""


@pytest.mark.parametrize(
    ("text", "x", "w"),
    [(SPREAD_OUT, [9], [4]), (GRADIENT, [9, 5], [5]), (NEAREST_COUNTS, [9, 5], [3, 5])],
    ids=["overlapping", "reduction", "scatter"],
)
def test_an_outer_loop_that_adds_into_common_elements_still_fills_the_device(text, x, w):
    sizes = {"N": 1 << 18, "D": 32, "K": 32}
    compiled = build(text, **sizes)
    assert max(threads(compiled, **sizes)) >= 1 << 14
    check(text, compiled, X=numbers(*x), W=numbers(*w))


def test_a_cpu_shares_an_outer_sum_among_its_cores():
    compiled = build(GRADIENT, CPU, N=1 << 16, D=64)
    assert max(threads(compiled, N=1 << 16, D=64)) >= CPU.units and "vectorize" in used(compiled)
    check(GRADIENT, compiled, X=numbers(9, 5), W=numbers(5))


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
def test_the_order_of_the_loops_does_not_change_the_schedule(target):
    extents, sizes = {"y": "H", "c": "C", "dy": "5", "k": "K"}, driver.Sizes({"H": 4096, "C": 64, "K": 32})
    schedules = set()
    for order in list(permutations(extents))[::5]:
        kernel = proved(f"""
kernel f(X: f32[H + 4, K], W: f32[5, K, C], out Y: f32[H, C]):
    for {", ".join(order)} in grid({", ".join(map(extents.get, order))}):
        Y[y, c] += X[y + dy, k] * W[dy, k, c]
""")
        directives = next(driver.candidates(kernel, target, sizes))
        first = next(n for n, directive in enumerate(directives) if directive.name != "reorder")
        schedules.add(directives[first:])
    assert len(schedules) == 1


UPPER = """
kernel f(A: f32[M, M], X: f32[M, N], out Y: f32[M, N]):
    for i, j in grid(M, N):
        for k in range(i + 1, M):
            Y[i, j] += A[i, k] * X[k, j]
"""


def test_the_rows_of_a_triangle_share_their_steps():
    compiled = build(UPPER, M=1000, N=1200)
    assert {"pad", "pipeline"} <= used(compiled)
    assert compiled.plan.functions[-1].shared_bytes <= 48 << 10
    check(UPPER, compiled, A=numbers(37, 37), X=numbers(37, 5))


CHAIN = """
kernel f(A: f32[M, K], X: f32[K, K], out Y: f32[M, K]):
    T: f32[M, K]
    for i, j, k in grid(M, K, K):
        T[i, j] += A[i, k] * X[k, j]
    for i, j, k in grid(M, K, K):
        Y[i, j] += T[i, k] * X[k, j]
"""


def test_ragged_tiles_of_arguments_and_of_scratch_are_copied_in_the_background():
    compiled = build(CHAIN, M=1001, K=1001)
    for function in compiled.plan.functions:
        stores = [s for s in statements(function.body) if isinstance(s, Store) and s.target.buffer.scope == "shared"]
        assert stores and all(is_instruction(store, "copy") for store in stores)
    check(CHAIN, compiled, A=numbers(9, 35), X=numbers(35, 35))


SPLAT = """
kernel f(X: i32[N], out Y: f32[4096]):
    for n in range(N):
        for d in range(4):
            Y[(X[n] + d) % 4096] += d
"""


def test_a_cpu_scatters_into_a_copy_when_each_turn_makes_several_updates():
    compiled = build(SPLAT, CPU, N=8 * 4096 * CPU.units)
    assert "stage" in used(compiled)
    check(SPLAT, compiled, X=RANDOM.integers(0, 4096, 50).astype(np.int32))


THIN = """
kernel f(X: f32[N, 8], out Y: f32[8, 8]):
    for a, b in grid(8, 8):
        total = 1.0
        for n in range(N):
            total += X[n, a] * X[n, b]
        Y[a, b] = abs(total)
"""


def test_a_few_long_sums_use_every_core():
    compiled = build(THIN, CPU, N=1 << 20)
    assert max(threads(compiled, N=1 << 20)) >= 4 * CPU.units
    check(THIN, compiled, X=numbers(70, 8))
