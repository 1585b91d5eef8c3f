"""Nests in the styles that people write, which the automatic scheduler must spread over the device."""

import numpy as np
import pytest
from test_scheduler import CPU, GPU, RANDOM, build, check, numbers, proved, threads, used

import tkc
from tkc.ir import driver
from tkc.ir.nodes import Load, Op, Store
from tkc.ir.plan import Atomic, Fill
from tkc.ir.walk import evaluated, statements


def atomics(compiled):
    bodies = (function.body for function in compiled.plan.functions)
    return [s for body in bodies for s in statements(body) if isinstance(s, Atomic) and s.target.buffer.name == "Y"]


PAIRS = """
kernel f(X: f32[N], out Y: f32[N]):
    for i in range(N):
        for j in range(i + 1, N):
            force = X[i] * X[j] + X[i]
            Y[i] += force
            Y[j] -= force
"""


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
def test_a_loop_over_pairs_becomes_two_sums(target):
    compiled = build(PAIRS, target, N=8192)
    assert "duplicate" in used(compiled) and not atomics(compiled)
    check(PAIRS, compiled, X=numbers(37))


@pytest.mark.parametrize(
    ("change", "directive", "message"),
    [
        (("X[i] * X[j]", "X[i] * Y[j]"), "duplicate(j)", "several copies would depend on Y"),
        (("Y[j] -=", "Y[j] ="), "duplicate(j)", "several copies would depend on Y"),
        (("Y[j] -=", "Y[i] -="), "duplicate(j)", "must write several elements"),
        (("for j", "a = Y[i]\n        for j"), "absorb(j)", "only set variables that it leaves alone"),
        (("Y[j] -=", "Y[j] ="), "subtotal(j)", "does not update one element"),
    ],
)
def test_results_that_meet_are_not_taken_apart(change, directive, message):
    with pytest.raises(tkc.CompileError, match=message):
        tkc.parse(PAIRS.replace(*change) + f"schedule s for f:\n    {directive}\n")


CHOSEN = """
kernel f(start: i32[S + 1], X: f32[N, D], out Y: f32[N]):
    for s in range(S):
        for p in range(start[s], start[s + 1]):
            for d in range(D):
                Y[p] += X[p, d]
"""


def test_a_sum_into_an_element_that_data_chooses_gathers_in_a_variable():
    compiled = build(CHOSEN, S=20_000, N=1_000_000, D=64)
    assert "subtotal" in used(compiled)
    assert len(atomics(compiled)) == 1  # once a sum, in the copy of the loop for segments that overlap
    check(CHOSEN, compiled, start=np.int32([0, 3, 3, 7]), X=numbers(8, 21))


STYLES = {
    "a sum outside its results": (
        """
kernel f(X: f32[A], out Y: f32[N, N]):
    for a in range(A):
        whole = floor(X[a])
        for y, x in grid(N, N):
            Y[y, x] += whole * y + x
""",
        {"A": 360, "N": 1024},
        {"X": numbers(5), "sizes": {"N": 7}},
    ),
    "variables between the loops": (
        """
kernel f(X: f32[A, 2], out Y: f32[N, N]):
    for a in range(A):
        for y in range(N):
            dy = (y - X[a, 0]) * (y - X[a, 1])
            for x in range(N):
                Y[y, x] += dy * x
""",
        {"A": 20_000, "N": 1024},
        {"X": numbers(5, 2), "sizes": {"N": 7}},
    ),
    "a scatter of patches": (
        """
kernel f(X: f32[N], out Y: f32[1024, 1024]):
    for n, dy, dx in grid(N, 3, 3):
        Y[i32(abs(X[n])) + dy, dx] += X[n]
""",
        {"N": 1 << 22},
        {"X": numbers(9)},
    ),
    "an arg-max by index": (
        """
kernel f(X: f32[R, N], out Y: i32[R]):
    for r in range(R):
        best = 0
        for n in range(1, N):
            if abs(X[r, n]) > abs(X[r, best]):
                best = n
        Y[r] = best
""",
        {"R": 1024, "N": 32_000},
        {"X": numbers(3, 70)},
    ),
    "an arg-max into one tensor": (
        """
kernel f(X: f32[B, N, N], out Y: i32[B, 2]):
    for b in range(B):
        top = -inf
        for y, x in grid(N, N):
            if X[b, y, x] > top:
                top = X[b, y, x]
                Y[b, 0] = y
                Y[b, 1] = x
""",
        {"B": 512, "N": 256},
        {"X": numbers(2, 9, 9)},
    ),
    "few results of long sums": (
        """
kernel f(X: f32[C, N + 2, N + 2], G: f32[C, N, N], out Y: f32[C, 3, 3]):
    for c, y, x, i, j in grid(C, N, N, 3, 3):
        Y[c, i, j] += X[c, y + i, x + j] * G[c, y, x]
""",
        {"C": 96, "N": 320},
        {"X": numbers(2, 9, 9), "G": numbers(2, 7, 7)},
    ),
}


@pytest.mark.parametrize("name", STYLES)
def test_the_device_is_filled(name):
    text, sizes, arguments = STYLES[name]
    compiled = build(text, **sizes)
    assert max(threads(compiled, **sizes)) >= 16_384
    check(text, compiled, **arguments)


def test_each_row_has_bins_of_its_own():
    text = "kernel f(X: u8[R, N], out Y: i32[R, 256]):\n    for r, n in grid(R, N):\n        Y[r, X[r, n]] += 1"
    compiled = build(text, R=4096, N=16_384)
    assert compiled.plan.functions[-1].shared_bytes >= 1024 and not atomics(compiled)
    check(text, compiled, X=np.arange(600).reshape(2, 300).astype(np.uint8))


REVISITED = """
kernel f(Q: f32[N, 32], X: f32[N + 8, 32], out Y: f32[N, 32]):
    for i, j in grid(N, 8):
        weight = 0.0
        for d in range(32):
            weight += Q[i, d] * X[i + j, d]
        for d in range(32):
            Y[i, d] += weight * X[i + j, d]
"""


def test_rows_that_a_loop_comes_back_to_share_a_block_and_stay_in_registers():
    compiled = build(REVISITED, N=65_536)
    (function,) = compiled.plan.functions
    staged = {directive.arguments[0].text for directive in compiled.directives if directive.name == "stage"}
    assert staged == {"Q", "Y"} and function.threads >= 128 and not function.shared_bytes
    check(REVISITED, compiled, Q=numbers(19, 32), X=numbers(27, 32))


INTERIOR = """
kernel f(X: f32[H, W], out Y: f32[H, W]):
    across: f32[H, W]
    down: f32[H, W]
    for y, x in grid(H - 2, W - 2):
        across[y + 1, x + 1] = X[y + 1, x + 2] - X[y + 1, x]
        down[y + 1, x + 1] = X[y + 2, x + 1] - X[y, x + 1]
    for y in range(1, H - 1):
        for x in range(1, W - 1):
            for i, j in grid(3, 3):
                Y[y, x] += across[y + i - 1, x + j - 1] * down[y + i - 1, x + j - 1]
"""


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
def test_stencils_on_an_interior_are_fused_and_clear_only_the_border(target):
    compiled = build(INTERIOR, target, H=4096, W=4096)
    assert not compiled.plan.scratch and not any(isinstance(step, Fill) for step in compiled.plan.steps)
    for shape in (7, 19), (1, 5), (2, 1), (3, 3):
        check(INTERIOR, compiled, X=numbers(*shape))


@pytest.mark.parametrize(
    ("lines", "rough"),
    [
        ("Y[i] = X[i] / sqrt(X[0])", {"rough_div", "rough_sqrt"}),
        ("Y[i] = i32(exp(X[i] / X[0]))", {"rough_div"}),
        ("Y[i] = i32(X[i] / X[0] + 1)", set()),
        ("Y[i] = acos(X[i] / X[0])", set()),
        ("a = X[i] / 3 - X[0]; Y[i] = sqrt(a)", {"rough_sqrt"}),
        ("Y[i] = log((X[i] / 3 - X[0]) ** 2)", {"rough_div"}),
        ("Y[i] = bitcast(bitcast(X[i] / X[0], u32) & 0xFF800000, f32)", set()),
        ("Y[i] = sqrt(X[i]); Y[i] = floor(Y[i])", set()),
        ("a = X[i] / 3; b = a * 2; Y[i] = sqrt(X[i]) if b < 1 else 0", {"rough_sqrt"}),
    ],
)
def test_a_quotient_is_rough_only_where_nothing_can_tell(lines, rough):
    text = "kernel f(X: f32[N], out Y: f32[N]):\n    for i in range(N):\n        " + lines.replace("; ", "\n        ")
    (function,) = driver.build(proved(text), GPU, driver.Sizes(), None).plan.functions
    assert {node.op for node in evaluated(function.body) if isinstance(node, Op) and "rough" in node.op} == rough


EARLY = """
kernel f(X: f32[N], out Y: f32[N]):
    U: f32[N]
    T: f32[N]
    for i in range(N):
        T[i] = X[i]
        U[i] = T[i]
        T[i] += 1
    for i in range(N):
        Y[i] = T[i] * U[i]
"""


def test_an_element_that_another_result_reads_half_made_is_not_fused():
    check(EARLY, build(EARLY, N=1 << 20), X=numbers(9))
    with pytest.raises(tkc.CompileError, match="before its element is finished"):
        tkc.parse(EARLY + "schedule s for f:\n    inline(T)\n")


def test_a_producer_stays_if_what_was_inlined_into_it_reads_an_input_that_changes():
    text = """
kernel f(X: f32[N], out Y: f32[N]):
    V: f32[N]
    T: f32[N]
    U: f32[N]
    for i in range(N):
        V[i] = X[i]
    for i in range(N):
        T[i] = V[i] * 2
    for i in range(N):
        U[i] = T[i] + 1
    for i in range(N):
        V[i] = 0
    for i, k in grid(N - 4, 5):
        Y[i] += U[i + k]
"""
    check(text, build(text, N=1 << 20), X=numbers(9))


@pytest.mark.parametrize(("key", "position"), [("V[1]", "V[2]"), ("V[2]", "V[1]")])
def test_arg_mins_that_share_some_of_their_cells_run_in_order(key, position):
    text = "kernel f(X: i32[N], Z: i32[N], inout V: i32[3]):\n    for i in range(N):\n"
    for a, b, x, z in ("V[0]", "V[1]", "X[i]", "Z[i]"), (key, position, "Z[i]", "X[i]"):
        text += f"        if {x} < {a} or ({x} == {a} and {z} < {b}):\n            {a} = {x}\n            {b} = {z}\n"
    assert [loop.kind for loop in driver.classify(proved(text))] == ["ordered"]


def test_the_best_value_is_not_read_ahead_of_a_tensor_that_the_loop_declares():
    text = """
kernel f(X: f32[N], out Y: i32[1]):
    best = 0
    for i in range(N):
        T: f32[N]
        if X[i] + T[i] > X[best] + T[best]:
            best = i
    Y[0] = best
"""
    check(text, build(text, N=1024), X=numbers(9))


def test_a_gather_before_an_empty_loop_is_still_checked():
    text = """
kernel f(X: f32[N], at: i32[N], count: i32[N], out Y: f32[N]):
    for i in range(N):
        v = X[at[i]]
        for j in range(count[i]):
            Y[i] += v
"""
    with pytest.raises(tkc.BoundsError):
        tkc.parse(text).f.on("interp")(numbers(2), np.int32([0, 9]), np.int32([1, 0]))


RAGGED = """
kernel f(Q: f32[8, 32], X: f32[N, T, 32], length: i32[N], out Y: f32[N, 8]):
    for n, q in grid(N, 8):
        for t in range(length[n]):
            dot = 0.0
            for d in range(32):
                dot += Q[q, d] * X[n, t, d]
            Y[n, q] = max(Y[n, q], dot)
"""


def test_rows_of_one_ragged_length_share_a_block():
    compiled = build(RAGGED, N=6000, T=180)
    assert compiled.plan.functions[-1].threads > 8
    check(RAGGED, compiled, Q=numbers(8, 32), X=numbers(3, 5, 32), length=np.int32([5, 0, 2]))


@pytest.mark.parametrize("value", ["Y or X[at[k]] > 0", "(Y or X[at[k]] > 0) or X[0] > 5"])
def test_a_bad_index_behind_a_raised_flag_is_not_met(value):
    text = f"""
kernel f(X: f32[N], at: i32[K], out Y: bool):
    for k in range(K):
        Y = {value}
"""
    check(text, build(text, K=1 << 20), X=np.float32([0, 1]), at=np.int32([0, 1] + [9] * 30))


NEIGHBOURS = """
DY = [-1, 0, 0, 1]
DX = [0, -1, 1, 0]
kernel f(X: f32[H, W], out Y: f32[H, W]):
    for y, x in grid(H, W):
        for k in range(4):
            row, column = y + DY[k], x + DX[k]
            if 0 <= row < H:
                Y[y, x] += X[row, column % W] * DY[k] + X[row, x]
"""


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
def test_offsets_from_a_table_become_constants(target):
    compiled = build(NEIGHBOURS, target, H=2048, W=2048)
    loads = [node for node in evaluated(compiled.scheduled.body) if isinstance(node, Load)]
    assert loads and not any(load.buffer.values or load.checked for load in loads)
    check(NEIGHBOURS, compiled, X=numbers(5, 37))


def test_a_table_may_be_indexed_by_an_element_that_a_guard_skips():
    text = """
D = [3, 1, 2, 0]
kernel f(X: f32[N], out Y: f32[N]):
    for i, k in grid(N, 4):
        Y[i] += X[i] * D[k]
        if k > 0:
            Y[i] += D[D[k - 1]]
"""
    compiled = build(text)
    assert "expand" in used(compiled)
    check(text, compiled, X=numbers(5))


BORDERS = {
    "reflected": "Y[x] = X[abs(x - 2)] + X[x + 2 if x + 2 < N else 2 * N - 4 - x]",
    "wrapped by statements": "at = x - 1\n        if at < 0:\n            at += N\n        Y[x] = X[at]",
    "copied": "Y[x] = X[x] if x == 0 or x == N - 1 else X[x - 1] + X[x + 1]",
    "rolled": "Y[x] = X[(x + N // 3) % N]",
}


@pytest.mark.parametrize("body", BORDERS.values(), ids=BORDERS)
@pytest.mark.parametrize("fixed", [{}, {"N": 1000}], ids=["symbolic", "fixed"])
def test_far_from_a_border_whole_vectors_are_read_with_no_test(body, fixed):
    text = f"kernel f(X: f32[N], out Y: f32[N]):\n    for x in range(N):\n        {body}\n"
    compiled = build(text, CPU, fixed, N=1000)
    stores = (s for s in statements(compiled.plan.functions[0].body) if isinstance(s, Store))
    fastest = list(evaluated([next(s for s in stores if s.target.buffer.name == "Y")]))
    reads = [node for node in fastest if isinstance(node, Load)]
    assert reads and all(load.buffer.name == "X" and load.dtype.lanes > 1 for load in reads)
    assert not any(isinstance(node, Op) and node.op in ("select", "masked") for node in fastest)
    check(text, compiled, X=numbers(1000))


def test_an_index_that_wraps_around_keeps_its_remainder():
    text = """
kernel f(X: f32[N], out Y: f32[N]):
    for x in range(N):
        Y[x] = X[(x * 0x3E3779B97F4A7C15 + 5) % N]
"""
    check(text, build(text, CPU, N=1 << 22), X=numbers(50))


FLAT = """
kernel f(X: f32[M * K], W: f32[K * N], out Y: f32[M * N]):
    for t in range(M * N):
        k = 0
        while k < K:
            Y[t] += X[t // N * K + k] * W[k * N + t % N]
            k += 1
"""


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
def test_a_product_written_as_in_c_gets_staged_tiles(target):
    compiled = build(FLAT, target, M=2048, K=2048, N=2048)
    assert {"X", "W"} & {str(d.arguments[0]) for d in compiled.directives if d.name == "stage"}
    check(FLAT, compiled, {"M": 5, "K": 3, "N": 7}, X=numbers(15), W=numbers(21))


SIMILARITY = """
kernel f(X: f32[M, D], W: f32[N, D], out Y: f32[M, N]):
    for i, j in grid(M, N):
        dot, left, right = 0.0, 0.0, 0.0
        for d in range(D):
            dot += X[i, d] * W[j, d] * exp2(d % 3)
            left += X[i, d] ** 2
            right += W[j, d] ** 2
        Y[i, j] = 2 * dot - left - right
"""


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
def test_what_a_loop_does_not_change_is_worked_out_once(target):
    compiled = build(SIMILARITY, target, M=2048, N=2048, D=64)
    main = compiled.plan.functions[-1].body
    assert {"X_table", "W_table", "value_table"} <= {buffer.name for buffer in compiled.plan.scratch}
    assert not any(isinstance(node, Op) and "exp" in node.op for node in evaluated(main))
    check(SIMILARITY, compiled, X=numbers(5, 7), W=numbers(3, 7))
    assert "tabulate" not in used(build(SIMILARITY, target, M=16, N=16, D=16))


@pytest.mark.parametrize(
    "line",
    [
        "Y[i, j] = exp(X[i, 0] * j)",
        "Y[i, j] = exp(Y[i, 0])",
        "Y[i, j] = exp(X[i, i]) if i < D and j > 0 else 0",
        "T: f32[M]\n        Y[i, j] = exp(T[i])",
    ],
    ids=["varying", "overwritten", "conditional", "declared inside"],
)
def test_a_value_that_cannot_go_before_a_loop_is_not_tabulated(line):
    head = SIMILARITY.partition("dot")[0]
    with pytest.raises(tkc.CompileError, match="repeats no sum"):
        tkc.parse(f"{head}{line}\nschedule s for f:\n    tabulate(j)\n")


LAYERS = """
kernel f(X: f32[B, D], U: f32[H, D], V: f32[D, H], out Y: f32[B, D]):
    for b, h in grid(B, H):
        z = 0.0
        for i in range(D):
            z += X[b, i] * U[h, i]
        for o in range(D):
            Y[b, o] += max(z, 0.0) * V[o, h]
"""


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
def test_layers_written_a_row_at_a_time_become_two_products(target):
    compiled = build(LAYERS, target, B=2048, D=512, H=512)
    assert {"U", "V"} <= {str(d.arguments[0]) for d in compiled.directives if d.name == "stage"}
    check(LAYERS, compiled, X=numbers(5, 7), U=numbers(3, 7), V=numbers(7, 3))


PADDED = """
kernel f(X: f16[B, T, D], W: f16[Q, D], length: i32[B], out Y: f32[B, Q]):
    for b, q in grid(B, Q):
        for t in range(length[b]):
            dot = 0.0
            for d in range(D):
                dot += X[b, t, d] * W[q, d]
            Y[b, q] = max(Y[b, q], dot)
"""


def test_a_product_over_ragged_rows_reaches_the_matrix_unit():
    assert {"cap", "tensorize"} <= used(build(PADDED, fixed={"B": 999, "T": 90, "D": 128, "Q": 32}))


def test_a_capped_loop_ignores_the_padding_and_still_refuses_a_length_past_it():
    text = PADDED.replace("    for b", "    assert D > 0\n    for b")
    kernel = tkc.parse(text + "schedule s for f:\n    cap(t)\n    parallel(b)\n").f.on("opencl")
    x, w = numbers(3, 4, 5).astype("f2"), numbers(2, 5).astype("f2")
    x[0], x[1, 2:] = np.nan, np.inf
    wanted = [np.zeros(2), (x[1, :2] @ w.T).max(0).clip(0), (x[2] @ w.T).max(0).clip(0)]
    np.testing.assert_array_equal(kernel(x, w, np.int32([-1, 2, 4])), wanted)
    with pytest.raises(tkc.BoundsError, match=r"X\[b, t, d\]"):
        kernel(x, w, np.int32([0, 2, 5]))


def test_a_length_may_pass_a_row_that_is_never_read():
    text = PADDED.replace("q], dot)", "q], dot + t)")
    compiled = build(text, B=999, T=90, D=128, Q=32)
    check(text, compiled, X=np.zeros((2, 3, 0), "f2"), W=np.zeros((2, 0), "f2"), length=np.int32([2, 7]))
    with pytest.raises(tkc.CompileError, match="may be empty"):
        tkc.parse(text + "schedule s for f:\n    cap(t)\n")


FLUXES = """
kernel f(X: f32[H, W], out Y: f32[H, W]):
    for y, x in grid(H - 1, W - 1):
        across, down = X[y, x + 1] - X[y, x], X[y + 1, x] - X[y, x]
        Y[y, x] += across + down
        Y[y, x + 1] -= across
        Y[y + 1, x] -= down
"""


def test_fluxes_between_neighbours_need_no_atomics_on_a_cpu():
    compiled = build(FLUXES, CPU, H=2048, W=2048)
    assert not atomics(compiled) and min(threads(compiled, H=2048, W=2048)) > 1
    check(FLUXES, compiled, X=numbers(7, 37))


def test_the_search_for_repeated_sums_passes_over_plain_variables(monkeypatch):
    monkeypatch.setattr("tkc.ir.directives.tabulate.needed_for", None)  # which reads the whole body each time
    steps = "".join(f"        v{n + 1} = v{n} * v{n} + 1\n" for n in range(20))
    head = SIMILARITY.partition("dot")[0]
    assert "tabulate" not in used(build(f"{head}v0 = f32(i + j)\n{steps}        Y[i, j] = v20\n", M=2048, N=2048))


@pytest.mark.parametrize("fixed", [{}, {"N": 1001}], ids=["symbolic", "fixed"])
def test_a_shift_that_wraps_around_the_integers_does_so_in_every_tile(fixed):
    text = "kernel f(X: f32[N], s: i64, out Y: f32[N]):\n    for i in range(N):\n        Y[i] = X[(i + s) % N]\n"
    check(text, build(text, CPU, fixed, N=1001), {"s": 2**63 - 500}, X=np.arange(1001, dtype="f4"))


def test_a_row_whose_elements_each_run_a_long_iteration_is_not_unrolled():
    text = """
kernel f(X: f64[M], T: f64[N], out Y: f64[M]):
    for m, n in grid(M, N):
        x = T[n] * X[m]
        for step in range(20):
            change = (x - sin(x) / 2 - T[n]) / (1 - cos(x) / 2)
            x -= change
            if abs(change) < 1e-9:
                break
        Y[m] += x
"""
    assert "unroll" not in used(build(text, fixed={"M": 20_000, "N": 60}))


@pytest.mark.parametrize(
    "text",
    [
        """
kernel f(X: f32[H * W], out Y: f32[H * W]):
    for i in range(H * W):
        if 0 < i // W < H - 1 and 0 < i % W < W - 1:
            Y[i] = X[i - W] + X[i + W] + X[i - 1] + X[i + 1] - 4 * X[i]
""",
        """
kernel f(X: f32[H, W], s: i32, out Y: f32[H // 4, W // 4]):
    for y, x, a, b in grid(H // 4, W // 4, 3, 3):
        Y[y, x] = max(Y[y, x], X[y * s + a, x * s + b])
""",
        """
kernel f(X: f32[H * W], out Y: f32[H * W]):
    for y in range(1, H - 1):
        for x in range(1, W - 1):
            Y[y * W + x] = X[y * W + x - W] + X[y * W + x + W] + X[y * W + x - 1] + X[y * W + x + 1]
""",
    ],
    ids=["a flat stencil", "a stride from a parameter", "flat rows that are proved in bounds"],
)
def test_no_thread_gets_a_copy_of_a_whole_tensor(text):
    compiled = build(text, fixed={"H": 2000, "W": 2000})
    assert not compiled.plan.scratch and threads(compiled)[-1] >= 50_000
    assert not any(str(directive).startswith("stage(X") for directive in compiled.directives)


def test_a_warp_walks_one_tree_together_with_its_samples_in_shared_memory():
    text = """
kernel f(X: f32[N, F], feature: i32[T, 63], out Y: f32[N]):
    for t, n in grid(T, N):
        node = 0
        while node < 63:
            node = 2 * node + (1 if X[n, feature[t, node]] < 0 else 2)
        Y[n] += node
"""
    compiled = build(text, fixed={"F": 12, "T": 40}, N=200_000)
    assert {"bind(n_t, thread.x)", "stage(X, n_b, shared)"} <= set(map(str, compiled.directives))
    check(text, compiled, X=numbers(9, 12), feature=RANDOM.integers(0, 12, (40, 63), np.int32))


def test_a_sum_over_several_short_loops_is_shared_out_along_all_of_them():
    text = """
kernel f(X: f32[B, H, W, C], out Y: f32[C]):
    for c, b, y, x in grid(C, B, H, W):
        Y[c] += X[b, y, x, c]
"""
    sizes = {"B": 8, "H": 56, "W": 56, "C": 512}
    compiled = build(text, **sizes)
    assert max(threads(compiled, **sizes)) >= 30_000
    check(text, compiled, X=numbers(2, 3, 5, 7))
