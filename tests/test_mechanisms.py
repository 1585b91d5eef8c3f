"""Optimisations that no result reveals: each leaves its mark on the plan, which still computes what the loops do."""

from dataclasses import replace

import numpy as np
import pytest
from simulator import Memory, simulate

from tkc import CompileError, dsl
from tkc.codegen import emit
from tkc.ir import driver
from tkc.ir.analysis.accesses import accesses, placed
from tkc.ir.evaluate import evaluate
from tkc.ir.facts import extent_of
from tkc.ir.nodes import If, Op, Store
from tkc.ir.plan import Barrier
from tkc.ir.target import Target
from tkc.ir.walk import loads, loops, statements, subexpressions

GPU = Target("opencl", units=2)
CPU = Target("opencl", "cpu", units=2, max_threads=1, vector_bytes=32)


def build(text, schedule, target=GPU, **sizes):
    program = dsl.parse(f"{text}\nschedule s for f:\n    " + schedule.replace("; ", "\n    ") + "\n")
    kernel = driver.prove(program.kernels["f"])
    return driver.build(kernel, target, driver.Sizes(sizes), program.schedules[0].directives).plan


def numbers(*shape):
    """Small integers make every sum exact."""
    return np.random.default_rng(0).integers(-9, 10, shape).astype(np.float32)


def check(plan, x, expected, **symbolic):
    """Every kernel here reads `X` and writes `Y`."""
    found = simulate(plan, symbolic, {"X": x, "Y": np.zeros_like(expected)})["Y"]
    np.testing.assert_array_equal(found, expected, strict=True)


def code(plan):
    """The last function, which comes after any that write zeros."""
    return plan.functions[-1].body


def widths(body, name, write=False):
    """The elements that each read, or each write, of a tensor moves."""
    return [a.load.dtype.lanes for a in accesses(body, lambda buffer: buffer.name == name) if a.write == write]


SHIFTED = """
kernel f(X: f32[N], out Y: f32[N]):
    for i in range(N - 1):
        Y[i + 1] = 2 * X[i + 1]
"""
VECTORS = "b, t, v = split(i, 4, 4); bind(b, block.x); bind(t, thread.x); vectorize(v)"


def test_pad_aligns_the_vectors_of_a_shifted_loop():
    plain, padded = (build(SHIFTED, schedule, N=64) for schedule in (VECTORS, f"pad(i, 1); {VECTORS}"))
    assert max(widths(code(plain), "Y", write=True)) == 1
    assert max(widths(code(padded), "Y", write=True)) == 4
    x = numbers(64)
    check(padded, x, np.r_[np.float32(0), 2 * x[1:]])


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("early", [0, 1, 21])
def test_the_iterations_that_pad_adds_do_nothing(target, early):
    plan = build(SHIFTED, f"pad(i, {early}); b, v = split(i, 4); bind(b, block.x); vectorize(v)", target)
    for n in (0, 1, 2, 19):
        x = numbers(n)
        check(plan, x, 2 * x * (np.arange(n) > 0), N=n)


REVERSED = """
kernel f(X: f32[8, 4], out Y: f32[8, 4]):
    for row, i in grid(8, 4):
        r = 0
        for bit in range(2):
            r = 2 * r + (i >> bit) % 2
        Y[row, i] = X[row, r]
"""


def test_what_every_lane_would_compute_alike_is_computed_once():
    plan = build(REVERSED, "vectorize(row)", CPU)
    assert set(widths(code(plan), "r")) == {1}
    check(plan, x := numbers(8, 4), x[:, [0, 2, 1, 3]])


FROM_DATA = """
kernel f(X: i32[N], out Y: f32[N]):
    for j in range(N):
        for i in range(X[j], 8):
            Y[j] += 1
"""


@pytest.mark.parametrize(
    ("text", "schedule", "message"),
    [
        (SHIFTED, "bind(i, block.x); pad(i, 1)", "cannot pad i: it is bound already"),
        (FROM_DATA, "pad(i, 1)", "cannot pad i: .* its start depends on data"),
        (SHIFTED, "pad(i, -1)", "do not fit pad"),
        (SHIFTED, "j = pad(i, 1)", "do not fit pad"),
    ],
    ids=["bound", "data", "negative", "result"],
)
def test_pad_is_refused(text, schedule, message):
    with pytest.raises(CompileError, match=message):
        build(text, schedule)


def test_overlapping_windows_are_read_as_one_run_of_vectors():
    text = """
kernel f(X: f32[N + 4], out Y: f32[N]):
    for i in range(N):
        Y[i] = X[i] + 2 * X[i + 1] + 3 * X[i + 2] + 4 * X[i + 3]
"""
    plan, x = build(text, VECTORS, N=32), numbers(36)
    assert widths(code(plan), "X") == [4, 4]
    check(plan, x, x[:32] + 2 * x[1:33] + 3 * x[2:34] + 4 * x[3:35])


def test_interleaved_fields_are_read_and_written_as_vectors():
    text = """
kernel f(X: f32[N, 3], out Y: f32[N, 2]):
    for i in range(N):
        Y[i, 0] = X[i, 0] + X[i, 1]
        Y[i, 1] = X[i, 2]
"""
    plan, x = build(text, VECTORS, N=32), numbers(32, 3)
    assert widths(code(plan), "X") == [4, 4, 4] and widths(code(plan), "Y", write=True) == [4, 4]
    check(plan, x, np.c_[x[:, 0] + x[:, 1], x[:, 2]])


def test_a_run_is_not_read_ahead_of_the_stores_that_feed_it():
    text = """
kernel f(X: f32[N, 8], out Y: f32[N, 8]):
    for i in range(N):
        for j in range(7):
            Y[i, j + 1] = Y[i, j] + X[i, j]
"""
    plan, x = build(text, "bind(i, thread.x); unroll(j)", N=4), numbers(4, 8)
    assert max(widths(code(plan), "X")) == 4 and set(widths(code(plan), "Y")) == {1}
    check(plan, x, x.cumsum(1) - x)


TRIANGLE = """
kernel f(X: f32[N, K], inout Y: f32[N, N]):
    for i in range(N):
        for j in range(N):
            if j <= i:
                for k in range(K):
                    Y[i, j] += X[i, k] * X[j, k]
"""
TILED = (
    "io, jo, ii, ji = tile(i, j, 4, 4); reorder(k, ii, ji); bind(io, block.y); bind(jo, block.x); "
    "bind(ii, thread.y); bind(ji, thread.x); stage(X, jo, shared)"
)


@pytest.mark.parametrize("n", [12, 10])
def test_a_block_outside_a_triangle_reads_nothing(n, monkeypatch):
    plan, x, readers, load = build(TRIANGLE, TILED, N=n, K=3), numbers(n, 3), set(), Memory.load

    def watched(memory, *place):
        if memory.buffer.name == "X":
            readers.add(divmod(memory.machine.block, 3))
        return load(memory, *place)

    monkeypatch.setattr(Memory, "load", watched)
    check(plan, x, np.tril(x @ x.T))
    assert readers == {(row, column) for row in range(3) for column in range(row + 1)}


CUT_OFF = """
kernel f(X: f32[N], out Y: f32[N]):
    for i in range(N):
        for j in range(max(i - {0}, 0), min(i + {0} + 1, N)):
            Y[i] += X[j]
"""


@pytest.mark.parametrize(("radius", "extent"), [(1, 3), (4, 9), (200, None)])
def test_a_short_range_that_borders_cut_off_gets_a_constant_extent(radius, extent):
    text = CUT_OFF.format(radius)
    _, window = loops(driver.prove(dsl.parse(text).kernels["f"]).body)
    assert extent_of(window) == extent
    plan = build(text, "parallel(i)")
    for n in (0, 1, 2, 11):
        x, at = numbers(n), np.arange(n)
        check(plan, x, (abs(at - at[:, None]) <= radius) @ x, N=n)


WINDOW = """
kernel f(X: f32[N], out Y: f32[N]):
    for i in range(N):
        for d in range(3):
            Y[i] += X[{}]
"""


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize(
    ("index", "mode", "sizes"),
    [("min(max(i + d - 1, 0), N - 1)", "edge", {"N": 64}), ("(i + d - 1) % N", "wrap", {"N": 64})],
    ids=["clamped", "wrapped"],
)
def test_a_tile_away_from_the_borders_reads_its_window_without_clamps(index, mode, sizes, target):
    def clamped(body):
        indices = (index for a in accesses(body, lambda buffer: buffer.name == "X") for index in a.load.indices)
        return any(isinstance(e, Op) and e.op in ("min", "max", "mod") for i in indices for e in subexpressions(i))

    plan = build(WINDOW.format(index), "b, v = split(i, 4); bind(b, block.x); vectorize(v); unroll(d)", target, **sizes)
    versions = [(s.body, s.orelse) for s in statements(code(plan)) if isinstance(s, If) and widths(s.body, "X")]
    assert any(not clamped(inside) and clamped(border) for inside, border in versions)
    x = numbers(64)
    padded = np.pad(x, 1, mode)
    check(plan, x, padded[:-2] + padded[1:-1] + padded[2:], N=64)


def test_the_test_for_an_inner_tile_is_printed_alike_every_time():
    text = """
kernel f(X: f32[N, N], out Y: f32[N, N]):
    for i in range(N):
        for j in range(N):
            Y[i, j] = X[max(i - 1, 0), max(j - 1, 0)] + X[min(i + 1, N - 1), min(j + 1, N - 1)]
"""
    schedule = "io, jo, ii, ji = tile(i, j, 2, 4); bind(io, block.x); unroll(ii); vectorize(ji)"
    plans = [build(text, schedule) for _ in range(6)]  # all alive, so that their symbols hash differently
    assert len({emit(plan).text for plan in plans}) == 1


TOTAL = """
kernel f(X: f32[N], out Y: f32[1]):
    for i in range(N):
        Y[0] += X[i]
"""
CHAINS = "o, c, v = split(i, 4, 8); bind(c, vthread); vectorize(v)"


def test_each_vthread_of_a_cpu_reduction_has_a_vector_of_partials_to_itself():
    plan = build(TOTAL, CHAINS, CPU, N=256)
    ((partials, around),) = (
        (stmt.target, path)
        for stmt, path in placed(code(plan))
        if isinstance(stmt, Store) and any(load.buffer.name == "X" for load in loads(stmt.value))
    )
    assert partials.dtype.lanes == 8 and partials.buffer.shape[0].value == 4 * 8
    assert [loop.var in partials.free for loop in around] == [False, True]


@pytest.mark.parametrize("n", [0, 5, 32, 75, 256])
def test_the_partials_of_all_vthreads_are_combined(n):
    x = numbers(n)
    for plan in (build(TOTAL, CHAINS, CPU, N=n), build(TOTAL, CHAINS, CPU)):
        check(plan, x, x.sum(keepdims=True), N=n)


STEPPING = """
kernel f(X: f32[H, W], out Y: f32[H, W], STEPS: i32):
    V: f32[H, W]
    for y, x in grid(H, W):
        Y[y, x] = X[y, x]
    for t in range(1, STEPS + 1):
        for y, x in grid(H - 2, W - 1):
            V[y + 1, x + 1] = Y[y, x + 1] - Y[y + 2, x + 1] + Y[y + 1, x] + t
        for y, x in grid(H - 2, W - 1):
            Y[y + 1, x + 1] = V[y + 1, x + 1]
"""


@pytest.mark.parametrize("shape", [(7, 10), (1, 3)])
def test_a_gpu_takes_two_steps_of_a_light_stencil_in_one_launch(shape):
    kernel, sizes = driver.prove(dsl.parse(STEPPING).kernels["f"]), driver.Sizes({}, {}, {"H": 999, "W": 999})
    plan = driver.build(kernel, GPU, sizes, None).plan
    (loop,) = loops(plan.steps)
    assert len(loop.body) == 2 and [buffer.name for buffer in plan.scratch] == ["V"]
    assert [evaluate(loop.stop, dict.fromkeys(loop.stop.free, steps)) for steps in (3, 4, 9)] == [0, 1, 2]
    x = numbers(*shape)
    expected = x.copy()
    for t in range(1, 8):
        expected[1:-1, 1:] = expected[:-2, 1:] - expected[2:, 1:] + expected[1:-1, :-1] + t
    check(plan, x, expected, H=shape[0], W=shape[1], STEPS=7)


def test_each_lane_of_a_scatter_can_have_bins_of_its_own():
    text = "kernel f(X: u8[N], out Y: i32[256]):\n    for i in range(N):\n        Y[X[i]] += 1"
    threads = "b, o, w, t = split(i, 3, 2, 4); bind(b, block.x); bind(w, thread.y); bind(t, thread.x)"
    plan = build(text, f"{threads}; stage(Y, b, shared, t)", N=61)
    assert plan.functions[-1].shared_bytes == 4 * 256 * 4
    x = (numbers(61) * 13).astype(np.int8).view(np.uint8)
    check(plan, x, np.bincount(x, minlength=256).astype(np.int32))


RUNNING = """
kernel f(X: f32[N], out Y: f32[N]):
    s = 0.0
    for i in range(N):
        s += X[i]
        Y[i] = s
"""


def test_sub_groups_scan_their_own_stretches_without_barriers():
    threads = "b, w, u, t = split(i, 2, 3, 4); bind(b, block.x); bind(w, thread.y); bind(t, thread.x)"
    plan = build(RUNNING, threads, replace(GPU, subgroup=4), N=61)
    stretches = [loop for function in plan.functions for loop in loops(function.body) if loop.var.name == "u"]
    assert stretches and Barrier not in {type(stmt) for stmt in statements(stretches)}
    x = numbers(61)
    check(plan, x, x.cumsum())


def test_a_tile_reads_and_checks_its_common_index_once():
    text = """
kernel f(X: i32[N, 4], out Y: i32[N, 4]):
    for i, j in grid(N, 4):
        Y[i, j] = X[X[X[i, 0], 1], j]
"""
    plan = build(text, "b, t = split(i, 4); bind(b, block.x); bind(t, thread.x); vectorize(j)", N=10)
    (lanes,) = loops(code(plan))
    assert max(widths(code(plan), "X")) == 4 and not widths(lanes.body, "X")
    x = np.abs(numbers(10, 4)).astype(np.int32)
    check(plan, x, x[x[x[:, 0], 1]])


def test_a_tile_makes_no_read_that_a_break_skips():
    text = """
kernel f(X: i32[N], out Y: i32[N, 2, 2]):
    for i, a in grid(N, 2):
        for b in range(2):
            if X[i] < 0:
                break
            Y[i, a, b] = X[X[i]]
"""
    x = np.array([2, -1, 0], np.int32)
    check(build(text, "unroll(a); unroll(b)", N=3), x, np.where(x < 0, 0, x[x]).repeat(4).reshape(3, 2, 2))


def test_a_copy_of_flags_gives_back_only_those_that_it_covers():
    text = """
kernel f(X: f32[3], out Y: bool[16]):
    for b, i in grid(3, 8):
        if i < 4:
            Y[4 * b + i] = True
"""
    check(build(text, "bind(b, block.x); stage(Y, b, local)"), numbers(3), np.arange(16) < 12)


def test_a_register_tile_does_not_span_a_small_batch():
    text = "kernel f(A: f32[4, N, N], out C: f32[4, N, N]):\n    for b, i, j, k in grid(4, N, N, N):\n"
    kernel = driver.prove(dsl.parse(text + "        C[b, i, j] += A[b, i, k] * A[b, k, j]\n").kernels["f"])
    scheduled = driver.build(kernel, GPU, driver.Sizes({"N": 512}), None).scheduled
    assert {loop.kind[:5] for loop in loops(scheduled.body) if loop.var.name.startswith("b")} == {"block"}


@pytest.mark.parametrize(("rows", "launches"), [("3", 2), ("2", 3)])
def test_a_combine_that_meets_every_element_needs_no_zeros(rows, launches):
    text = f"kernel f(X: f32[3, N], out Y: f32[3]):\n    for r, i in grid({rows}, N):\n        Y[r] += X[r, i]"
    plan = build(text, "distribute(r); b, t = split(i, 4); bind(r, block.y); bind(b, block.x); bind(t, thread.x)", N=10)
    assert len(plan.steps) == launches
    x = numbers(3, 10)
    check(plan, x, x.sum(1) * (np.arange(3) < int(rows)))


def test_an_nvidia_gpu_scans_in_one_pass():
    threads = "b, w, u, t = split(i, 2, 2, 32); bind(b, block.x); bind(w, thread.y); bind(t, thread.x); unroll(u)"
    plan = build(RUNNING, threads, Target("cuda", arch="sm_90", vendor="nvidia", subgroup=32), N=8400)
    assert len(plan.functions) == 1 and "volatile" in emit(plan).text
    x = numbers(8400)
    check(plan, x, x.cumsum())


TWICE = """
kernel f(X: f32[7, 3], out Y: f32[3]):
    T: f32[3]
    for i in range(3):
        for j in range(i, 7):
            T[i] += X[j, i] if j != 2 else 2 * X[j, i]
    for i, k in grid(3, 3):
        Y[i] += (T[k - 1] if k > 0 else 0) + T[2 - k]
"""


def test_a_read_on_both_sides_of_a_condition_is_clamped_for_both():
    plan, x = (
        build(TWICE, "b, t = split(i[1], 4); bind(b, block.x); bind(t, thread.x); compute_at(T, t)"),
        numbers(7, 3),
    )
    sums = np.tril(x).sum(0) + x[2]
    check(plan, x, np.full(3, sums[:2].sum() + sums.sum(), np.float32))


def test_a_pipeline_takes_no_stage_for_the_first_zero():
    text = (
        "kernel f(X: f32[N], out Y: f32[N]):\n    for i in range(1, N):\n        a = X[i] * X[i - 1]\n        Y[i] += a"
    )
    x = numbers(9)
    check(build(text, "pipeline(i, [0, 1])"), x, np.r_[np.float32(0), x[1:] * x[:-1]], N=9)
