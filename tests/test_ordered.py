"""Long loops that seem to need their order, and that a GPU must still share among its threads."""

import numpy as np
import pytest
from test_scheduler import CPU, build, check, numbers, threads, used

import tkc

HEAD = "kernel f(X: f32[N], out Y: f32[N]):\n    a, b = 0.0, 1.0\n    for i in range(N):\n"
BODIES = {
    "the last value": ("relay", "if X[i] > 2:", "    a = X[i] + i", "Y[i] = a"),
    "a sum that starts again": ("relay", "if X[i] > 2:", "    a = 0", "a += X[i]", "Y[i] = a"),
    "a sum of sums": ("relay", "a += X[i]", "b += a", "Y[i] = b"),
    "either extreme": ("relay", "if X[i] < a:", "    a = X[i]", "elif X[i] > b:", "    b = X[i]"),
    "a search": ("seek", "if X[i] * i > 700:", "    a = i", "    break", "Y[i] = X[i]"),
}


def kernel(*lines):
    return HEAD + "".join(f"        {line}\n" for line in lines) + "    Y[0] += a + 2 * b\n"


@pytest.mark.parametrize("case", BODIES.values(), ids=BODIES)
def test_a_long_loop_is_shared_out(case):
    directive, text = case[0], kernel(*case[1:])
    compiled = build(text, N=1 << 22)
    assert directive in used(compiled) and not compiled.warnings
    assert sum(count >= 8192 for count in threads(compiled, N=1 << 22)) >= 2
    check(text, compiled, X=numbers(300))
    assert directive not in used(build(text, N=100)) | used(build(text, CPU, N=1 << 22))


@pytest.mark.parametrize(
    ("lines", "directive", "message"),
    [
        (("a = a / 2 + X[i]", "Y[i] = a"), "relay(i, 4)", "updated by one operator"),
        (("a, b = b, a + X[i]",), "relay(i, 4)", "it depends on b"),
        (("if X[i] > 0:", "    a = Y[0]", "Y[i] = a + 1"), "relay(i, 4)", "it depends on Y"),
        (("a += X[i]",), "relay(i, 4)", "no variable that needs a relay"),
        (("a += X[i]",), "seek(i)", "it has no `break`"),
        (("a += X[i]", "if a > 9:", "    break"), "seek(i)", "depends on a"),
        (("if X[i64(X[i])] > 0:", "    break"), "seek(i)", "could meet a bad index"),
        (("t: f32[4]", "t[i64(X[i])] = 1", "if t[3] > 0:", "    break"), "seek(i)", "could meet a bad index"),
        (("s = 0", "for k in range(i64(X[i])):", "    s ^= k", "if s == 0:", "    break"), "seek(i)", "never end"),
    ],
)
def test_a_true_recurrence_stays_in_order(lines, directive, message):
    with pytest.raises(tkc.CompileError, match=message):
        tkc.parse(f"{kernel(*lines)}schedule s for f:\n    {directive}\n")
    assert used(build(kernel(*lines), N=1 << 22)).isdisjoint({"relay", "seek"})


@pytest.mark.parametrize(("stop", "sought"), [("1 << 40", False), ("n", False), ("N * N", False), ("min(n, N)", True)])
def test_a_range_that_only_its_break_keeps_short_is_not_searched_in_full(stop, sought):
    text = f"""
kernel f(X: f32[N], n: i64, out Y: i64):
    for i in range({stop}):
        if i * i >= n:
            Y = i
            break
"""
    assert ("seek" in used(build(text, N=1 << 20))) == sought


def test_a_long_delay_line_is_not_relayed_one_variable_at_a_time():
    starts = "".join(f"    v{n}: f32 = 0\n" for n in range(15))
    shifts = [f"v{n + 1} = v{n}" for n in reversed(range(14))]
    text = kernel("Y[i] = v14", *shifts, "v0 = X[i]").replace("    for", f"{starts}    for")
    assert "relay" not in used(build(text, N=1 << 22))


TREE = """
kernel f(X: f32[B, N], out Y: f32[B]):
    for b in range(B):
        v: f32[N]
        for j in range(N):
            v[j] = X[b, j]
        for step in range(N - 1, 0, -1):
            for j in range(step):
                v[j] = max(v[j + 1] - 1, v[j])
        Y[b] = v[0]
"""


def test_a_row_that_is_updated_in_place_is_read_and_then_written():
    compiled = build(TREE, fixed={"N": 200}, B=512)
    assert min(threads(compiled, B=512)) >= 512 * 32
    check(TREE, compiled, X=numbers(1, 200) * np.float32(50))


def test_a_sum_of_sums_keeps_its_scan_when_the_first_sum_could_become_an_array():
    text = kernel("a += X[i] * 2", "b += a * 2", "Y[i] = b")
    compiled = build(text, fixed={"N": 1 << 24})
    assert "relay" in used(compiled) and "distribute" not in used(compiled) and not compiled.warnings


def test_a_scan_that_reads_two_neighbours_keeps_no_copy_of_a_whole_block():
    text = """
kernel f(X: i32[N], out Y: i32[N], out n: i64):
    for i in range(1, N):
        if X[i] != X[i - 1]:
            Y[n] = X[i]
            n += 1
"""
    assert max(function.shared_bytes for function in build(text, N=1 << 24).plan.functions) <= 8 << 10
