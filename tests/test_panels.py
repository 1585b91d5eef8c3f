"""Triangular problems in panels."""

from random import Random

import numpy as np
import pytest
from random_cases import interpreted
from test_scheduler import CPU, build, check, numbers, proved, used

import tkc
from tkc.ir import driver
from tkc.ir.analysis.accesses import accesses
from tkc.ir.schedule import Directive, Name
from tkc.ir.verify import verify

HEAD = """
kernel f(X: i32[N, N], out Y: i32[N, N]):
    for i, j in grid(N, N):
        Y[i, j] = X[i, j]
"""
PROBLEMS = {
    "right-looking": """
    for k in range(N):
        for i in range(k + 1, N):
            Y[i, k] ^= Y[k, k]
            for j in range(k + 1, N):
                Y[i, j] -= Y[i, k] * Y[k, j]
""",
    "with a factor and the diagonal": """
    for k in range(N - 1):
        for i in range(k + 1, N):
            factor = Y[i, k] ^ Y[k, k]
            for j in range(k, N):
                Y[i, j] -= factor * Y[k, j]
""",
    "symmetric, in two loops": """
    for k in range(N):
        for i in range(k + 1, N):
            Y[i, k] ^= Y[k, k]
        for i in range(k + 1, N):
            for j in range(k + 1, i + 1):
                Y[i, j] -= Y[i, k] * Y[j, k]
""",
    "left-looking": """
    for j in range(N):
        for i in range(j + 1, N):
            s = X[i, j]
            for k in range(j):
                s -= Y[i, k] * Y[j, k]
            Y[i, j] = s ^ Y[j, j]
""",
    "backwards": """
    for i in range(N - 1, -1, -1):
        for j in range(N):
            for k in range(i + 1, N):
                Y[i, j] -= X[i, k] * Y[k, j]
            Y[i, j] ^= X[i, i]
""",
}


@pytest.mark.parametrize("loops", PROBLEMS.values(), ids=PROBLEMS)
def test_most_of_a_large_problem_is_a_product_in_a_register_tile(loops):
    compiled = build(HEAD + loops, CPU, N=500)
    tiled = (a for a in accesses(compiled.scheduled.body) if a.write and a.buffer.scope == "local")
    assert "panel" in used(compiled) and any(tiled)
    check(HEAD + loops, compiled, X=numbers(37, 37).astype(np.int32))
    assert "panel" not in used(build(HEAD + loops, CPU, N=100))


@pytest.mark.parametrize(
    ("loop", "inner", "message"),
    [
        ("range(N)", "range(N)", "holds no loop with one end that follows it"),
        ("range(N)", "range(k + 1, N)", "a part that can run separately"),
        ("range(X[0, 0])", "range(k)", "a range of known size"),
    ],
)
def test_a_loop_with_nothing_to_leave_its_order_is_refused(loop, inner, message):
    text = f"""{HEAD}
    for k in {loop}:
        for i in {inner}:
            Y[0, 0] = Y[0, 0] * 3 + X[i, 0]
        Y[0, 0] ^= 1
schedule s for f:
    panel(k, 4)
"""
    with pytest.raises(tkc.CompileError, match=message):
        tkc.parse(text)


def test_a_read_of_what_the_loop_changes_gets_no_table():
    text = HEAD + "    for k, a, b in grid(N, N, N):\n        Y[a, b] += Y[a, k] * Y[k, b]\n"
    with pytest.raises(tkc.CompileError, match="that loop repeats no"):
        tkc.parse(f"{text}schedule s for f:\n    tabulate(b)\n")


def draw_loops(random):
    """An ordered loop `k` around triangles, whose statements read and write `Y` anywhere."""
    pick = random.choice

    def body(names, values, depth):
        for _ in range(pick([1, 1, 2])):
            cell, a, b = (f"Y[{pick(names)}, {pick(names)}]" for _ in range(3))
            if random.random() < 0.7:  # as real ones do
                cell, a, b = f"Y[{names[-2:][0]}, {names[-1]}]", f"Y[{names[-2:][0]}, k]", pick([b, "X[k, k]"])
            if depth and random.random() < 0.75:
                name, outer = "ij"[-depth], pick(["k", "k", "k", *names])
                ends = pick(["{}", "{} + 1", "1, {}", "{}, N", "{} + 1, N", "{} + 2, N - 1", "N - {}", "N"])
                value = [f"v{depth}"] * pick([0, 1])
                yield from (f"{v} = {a}" for v in value)
                yield f"for {name} in range({ends.format(outer)}):"
                yield from (f"    {line}" for line in body([*names, name], values + value, depth - 1))
                yield from (f"{cell} ^= {v}" for v in value)
            else:
                yield f"{pick([cell, cell, *values])} {pick(['-=', '-=', '='])} {pick([a, *values])} * {b} + 1"

    lines = "".join(f"        {line}\n" for line in body(["k"], [], 2))
    return f"    for k in range({pick(['N', 'N', 'N - 1', '1, N', 'N - 1, -1, -1'])}):\n{lines}"


def panel_case(seed):
    """Whether the kernel could go in panels."""
    random = Random(seed)
    kernel, size = proved(HEAD + draw_loops(random)), random.choice([0, 2, 6, 7, 8, 9])
    directives = [Directive("panel", (Name("k"), random.choice([1, 2, 3, 4])))]
    try:
        scheduled = driver.schedule(kernel, directives)
    except tkc.CompileError:
        return False
    for more in (Directive("tabulate", (Name(name),)) for name in "ijk"):
        try:
            scheduled = driver.schedule(kernel, [*directives, more])
            directives.append(more)
        except tkc.CompileError:
            pass
    verify(scheduled)
    arrays = {"X": np.random.default_rng(seed).integers(-9, 9, (size, size), np.int32)}
    arrays["Y"] = np.zeros_like(arrays["X"])
    with np.errstate(over="ignore"):
        found, wanted = (interpreted(each, {"N": size}, arrays)["Y"] for each in (scheduled, kernel))
    np.testing.assert_array_equal(found, wanted, f"seed {seed}")
    return True


def test_random_triangles_keep_their_result():
    assert sum(map(panel_case, range(16))) >= 6


def test_a_range_may_come_from_a_parameter_that_is_known_not_to_overflow():
    text = HEAD.replace("out Y", "n: i64, out Y").replace("    for i, j", "    assert 0 <= n <= N\n    for i, j")
    text += PROBLEMS["right-looking"].replace("N", "n")
    kernel, x = tkc.parse(f"{text}schedule s for f:\n    panel(k, 4)\n").f, numbers(11, 11).astype(np.int32)
    np.testing.assert_array_equal(kernel.on("opencl")(x, 10), tkc.parse(text).f.on("interp")(x, 10))


@pytest.mark.parametrize(("element", "paneled"), [("X[k, i]", False), ("X[i, k]", True)])
def test_a_solve_that_already_streams_its_matrix_is_left_alone(element, paneled):
    text = f"""
kernel f(X: f32[N, N], out Y: f32[N]):
    for k in range(N):
        Y[k] = (Y[k] + 1) / X[k, k]
        for i in range(k + 1, N):
            Y[i] -= {element} * Y[k]
"""
    assert ("panel" in used(build(text, CPU, N=6000))) == paneled
