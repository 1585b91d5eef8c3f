"""A tensor's first zeros are left out only if nothing can see them."""

from random import Random

import numpy as np
import pytest
from random_cases import interpreted
from test_scheduler import GPU, build, check, numbers, proved

from tkc import dsl
from tkc.ir import driver
from tkc.ir.analysis.fills import place_fills
from tkc.ir.printer import show

HEAD = "kernel f(X: i32[N], out Y: i32[N]):\n    assert N > 4\n"


def is_cleared(*lines):
    """Checks too that the result does not depend on what the memory held."""
    kernel = proved(HEAD + "".join(f"    {line}\n" for line in lines))
    filled, x = place_fills(kernel), np.arange(7, dtype=np.int32) % 3
    found = interpreted(filled, {"N": 7}, {"X": x, "Y": np.full_like(x, 77)})["Y"]
    np.testing.assert_array_equal(found, interpreted(kernel, {"N": 7}, {"X": x, "Y": 0 * x})["Y"], str(lines))
    return filled.body != kernel.body


@pytest.mark.parametrize(
    ("lines", "cleared"),
    [
        (("Y[0], Y[1] = 1, 2", "for i in range(2, N):", "    Y[i] = Y[i - 1] * Y[i - 2] + X[i]"), False),
        (("for i in range(N - 1, -1, -1):", "    Y[i] = Y[i + 1] * 2 + X[i] if i < N - 1 else 1"), False),
        (("Y[0] = 1", "for i in range(2, N):", "    Y[i] = Y[i - 1] * 2 + X[i]", "Y[1] = 2"), True),
        (("Y[0] = 1", "for i in range(1, N - 1):", "    Y[i] = Y[i - 1] * 2 + X[i]"), True),
        (("Y[0] = 1", "for i in range(1, N):", "    Y[i] = Y[X[i]] * 2 + 1"), True),
        (("Y[0] = 1", "for i in range(1, N):", "    if X[i] > 0:", "        Y[i] = Y[i - 1] * 2 + 1"), True),
        (
            ("Y[0] = 1", "for i in range(1, N):", "    Y[i] = Y[i - 1] * 2 + 1", "    if X[i] > 1:", "        break"),
            True,
        ),
    ],
)
def test_a_recurrence_that_reads_only_what_it_wrote_needs_no_zeros(lines, cleared):
    assert is_cleared(*lines) == cleared


def draw_lines(random):
    pick = random.choice
    yield from (f"Y[{end}] = {pick(['1', '1', 'Y[0] + 1'])}" for end in ("0", "N - 1") if random.random() < 0.9)
    for _ in range(pick([1, 2])):
        yield f"for i in range({pick(['1, N - 1', '1, N - 1', 'N - 2, 0, -1', '2, N - 1'])}):"
        for _ in range(pick([1, 1, 2])):
            heads = ["if i > 1:", "if X[i] > 0:", "for j in range(i):", "for j in range(1, i):"]
            head = pick([*heads, *["if True:"] * 6])
            places = ["i - 1", "i - 1", "i + 1", "i", "0", "N - 1 - i", *["j"] * 4 * ("j in" in head)]
            yield from (f"    {head}", f"        Y[{pick(['i', 'i', 'i', *places])}] = Y[{pick(places)}] * 2 + X[i]")


def test_random_recurrences_see_no_stale_memory():
    cleared = [is_cleared(*draw_lines(Random(seed))) for seed in range(100)]
    assert 3 <= cleared.count(False) <= 90


FLUXES = """
kernel f(X: f32[N], out Y: f32[N]):
    T: f32[N]
    for i in range(N - 1):
        T[i] = X[i + 1] - X[i]
    for j in range(1, {}):
        Y[j] = T[j] * T[j - 1]
"""


@pytest.mark.parametrize(("stop", "cleared"), [("N - 1", False), ("N", True)])
def test_scratch_is_cleared_only_if_what_was_left_out_is_read(stop, cleared):
    assert ("T_0" in show(place_fills(proved(FLUXES.format(stop))).body)) == cleared


@pytest.mark.parametrize("fusion", ["inline(T)", "a, b = split(j, 4)\n    compute_at(T, a)"])
def test_a_producer_of_part_of_a_tensor_keeps_to_that_part(fusion):
    text = FLUXES.format("N - 1")
    schedule = dsl.parse(f"{text}schedule s for f:\n    {fusion}\n").schedules[0]
    check(text, driver.build(proved(text), GPU, driver.Sizes(), schedule.directives), X=numbers(7))


def test_a_producer_that_leaves_part_of_its_last_result_is_not_inlined():
    text = """
kernel f(X: f32[N, N], out Y: f32[N, N]):
    T: f32[N]
    for r in range(N):
        for i in range(r, N):
            T[i] = X[r, i] * 2
        for j in range(N):
            Y[r, j] = T[j]
"""
    check(text, build(text, N=100), X=numbers(5, 5))


def test_a_loop_that_runs_past_both_ends_clears_only_the_elements_that_exist():
    guarded = (
        "for i in range(N + 2):",
        "    for k in range(2):",
        "        if 1 <= i <= N:",
        "            Y[i - 1] += X[k]",
    )
    assert is_cleared(*guarded)
    assert "if i - 1 >= 0 and" in show(place_fills(proved(HEAD + "".join(f"    {line}\n" for line in guarded))))
