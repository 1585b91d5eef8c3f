"""Written schedules: their results, the code that they ask for, their refusals, and what `explain` gives back."""

import re
import shlex
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tkc
from tkc.cli import main
from tkc.codegen.targets import target_for
from tkc.ir import driver
from tkc.ir.analysis.accesses import accesses
from tkc.ir.nodes import Alloc, Const, For, If
from tkc.ir.plan import Barrier
from tkc.ir.walk import loops, reads, statements, writes

# `wmma` warns on a device that has no matrix unit.
pytestmark = pytest.mark.filterwarnings("ignore::tkc.PerformanceWarning")

EXAMPLES = Path(__file__).parent.parent / "examples"
FOUNDING = ("vec4", "staged", "wmma", "pipelined", "loop_kinds")


def path_of(name):
    return EXAMPLES / "schedules" / f"{name}.tk"


@cache
def founding(name):
    (kernel,) = tkc.load(path_of(name)).kernels.values()
    return kernel.on(schedule=name if kernel.schedules else None)


def command(line):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def check(name, kernel, sizes):
    """Small integers make every sum exact."""
    random = np.random.default_rng(0)

    def numbers(*shape, dtype=np.float32):
        return random.integers(-4, 5, shape).astype(dtype)

    match name, sizes:
        case "vec4", (m, n, k):
            a, b, found = numbers(m, k), numbers(k, n), numbers(m, n)
            expected = 2 * a @ b - found
            kernel(a, b, found, alpha=2.0, beta=-1.0)
        case "staged", (m, n, k):
            a, b = numbers(k, m), numbers(k, n)
            found, expected = kernel(a, b), a.T @ b
        case "wmma", (m, n, k):
            a, b = numbers(m, k, dtype=np.float16), numbers(k, n, dtype=np.float16)
            found, expected = kernel(a, b), a.astype(np.float32) @ b
        case "pipelined", (n,):
            a = numbers(16, n)
            found, expected = kernel(a), a * 2 + 3
        case "loop_kinds", (steps, m):
            found = numbers(steps, m, 4, 2, 32)
            expected = found * 2
            kernel(found)
    np.testing.assert_array_equal(found, expected, f"{name} at {sizes}", strict=True)


# Full tiles come first, since only the first few shapes of a kernel get code of their own.
SIZES = {
    "vec4": [(16, 16, 8), (9, 13, 7), (1, 1, 1), (3, 5, 0), (0, 5, 3), (3, 0, 5)],
    "staged": [(64, 128, 16), (65, 70, 11), (1, 1, 1), (3, 5, 0), (0, 5, 3), (3, 0, 5)],
    "wmma": [(128, 128, 32), (17, 130, 19), (1, 1, 1), (3, 5, 0), (0, 5, 3)],
    "pipelined": [(8,), (1,), (0,), (2,), (3,), (7,)],
    "loop_kinds": [(3, 5), (1, 1), (0, 2), (2, 0)],
}


@pytest.mark.parametrize("name", FOUNDING)
def test_a_founding_schedule_is_right_at_every_size(name, gpu_like):
    for sizes in SIZES[name]:
        check(name, founding(name).on(gpu_like), sizes)


@pytest.mark.devices("vulkan", "hip", "cuda")
@pytest.mark.parametrize("name", ["vec4", "staged", "pipelined", "loop_kinds"])
def test_a_founding_schedule_is_right_on_other_devices(name, device):
    check(name, founding(name).on(device), SIZES[name][1 if name in ("vec4", "staged") else 0])


@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [
        ("vec4", "-t glsl", [(9, 13, 7), (1, 1, 0)]),
        ("staged", "-t opencl", [(5, 66, 9), (1, 1, 0)]),
        ("wmma", "-t hip --size M=3,N=5,K=17", [(3, 5, 17)]),
        ("pipelined", "-t opencl", SIZES["pipelined"]),
        ("loop_kinds", "-t cuda", SIZES["loop_kinds"]),
    ],
    ids=FOUNDING,
)
def test_emit_tk_gives_a_program_with_the_same_result(name, options, sizes):
    text = command(f"compile {shlex.quote(str(path_of(name)))} {options} --emit tk")
    assert "thread." in text and "schedule" not in text
    for each in sizes:
        check(name, tkc.parse(text)[founding(name).name].on("interp"), each)


# What each schedule asks for


def plan_for(name, language, **sizes):
    kernel, target, known = founding(name), target_for(language), driver.Sizes(sizes)
    return driver.build(kernel.ir, target, known, kernel.choose(target)[1]).plan


def lowered(name, language, **sizes):
    (function,) = plan_for(name, language, **sizes).functions
    return function


def touching(body, name):
    return [access for access in accesses(body) if access.buffer.name == name]


def arrays(function, scope):
    found = (stmt.buffer for stmt in statements(function.body) if isinstance(stmt, Alloc))
    return {buffer.name: buffer.shape[0].value for buffer in found if buffer.scope == scope and buffer.shape}


def names(symbols):
    return {symbol.name for symbol in symbols}


def has_guards(body):
    return any(isinstance(stmt, If) for stmt in statements(body)) or any(access.guards for access in accesses(body))


def test_vec4_moves_four_columns_at_a_time():
    function = lowered("vec4", "glsl", M=64, N=64, K=64)
    assert function.threads == 2 * 8
    lanes = {name: {access.load.dtype.lanes for access in touching(function.body, name)} for name in "ABC"}
    assert lanes == {"A": {4}, "B": {4}, "C": {4}}
    (load,) = touching(function.body, "B")
    assert [(loop.kind, loop.stop.value) for loop in load.loops] == [("serial", 16), ("unroll", 4)]


def test_staged_shares_out_its_copies_and_sums_in_64_registers():
    function = lowered("staged", "opencl", M=128, N=128, K=64)
    assert function.threads == 8 * 8
    assert arrays(function, "shared") == {"As": 8 * 64, "Bs": 8 * 64}
    for name in "AB":
        (load,) = touching(function.body, name)
        steps, *inner = load.loops
        assert load.stmt.target.buffer.name == f"{name}s" and "thread" in names(load.load.free)
        assert prod(loop.stop.value for loop in inner) * load.load.dtype.lanes * function.threads == 8 * 64
    order = ["barrier" if isinstance(stmt, Barrier) else bool(names(reads([stmt])) & {*"AB"}) for stmt in steps.body]
    assert order == [True, True, "barrier", False, "barrier"]

    assert arrays(function, "local")["C_local"] == 64
    for access in touching(function.body, "C_local"):  # constant indices let the array live in registers
        assert access.load.indices[0].free <= {loop.var for loop in access.loops if loop.kind == "unroll"}
    assert [(access.write, steps in access.loops) for access in touching(function.body, "C")] == [(True, False)]


def test_pipelined_has_three_phases_over_rotating_buffers():
    function = lowered("pipelined", "opencl", N=9)
    assert arrays(function, "shared") == {"B": 2 * 16, "C": 2 * 16}
    phases = [stmt for stmt in function.body if isinstance(stmt, For)]
    assert [(loop.stop.value - loop.start.value, names(writes(loop.body))) for loop in phases] == [
        (2, {"B", "C"}),
        (7, {"B", "C", "D"}),
        (2, {"C", "D"}),
    ]
    steady = phases[1]
    assert not has_guards(steady.body)
    for name in "BC":
        written, read = (access.load.indices[0] for access in touching(steady.body, name))
        assert written != read and steady.var in written.free & read.free


def test_loop_kinds_puts_each_loop_where_it_says():
    plan = plan_for("loop_kinds", "opencl", L=3, M=5)
    (on_host,), (function,) = plan.steps, plan.functions
    (launch,) = on_host.body
    assert (on_host.stop, launch.grid, function.threads) == (Const(3), (Const(5), Const(1)), 32)
    assert {loop.var.name: loop.kind for loop in loops(function.body)} == {"k": "unroll", "x": "unroll"}


@pytest.mark.parametrize(("name", "language"), [("vec4", "glsl"), ("staged", "opencl"), ("wmma", "hip")])
def test_sizes_that_divide_leave_no_guards(name, language):
    assert not has_guards(lowered(name, language, M=256, N=256, K=64).body)
    assert has_guards(lowered(name, language, M=255, N=255, K=63).body)


@pytest.mark.parametrize("sizes", [{"M": 100, "N": 100, "K": 64}, {}], ids=["ragged", "symbolic"])
@pytest.mark.parametrize("name", ["vec4", "staged"])
def test_full_tiles_have_a_version_without_guards(name, sizes):
    body = lowered(name, "glsl", **sizes).body
    sums = [loop for loop in loops(body) if loop.var.name == "ki" and names(writes(loop.body)) & {"acc", "C_local"}]
    assert any(not has_guards(loop.body) for loop in sums)


# Refusals

KERNELS = """
kernel skew(inout A: f32[M, N]):
    for i, j in grid(M - 1, N - 1):
        A[i + 1, j] += A[i, j + 1]

kernel relay(inout A: f32[N], inout B: f32[N]):
    for i in range(1, N):
        for j in range(2):
            A[i] = B[i - 1] + j
        B[i] = A[i] * A[i]

kernel matmul(A: f32[M, K], B: f32[K, N], out C: f32[M, N]):
    for i, j, k in grid(M, N, K):
        C[i, j] += A[i, k] * B[k, j]

kernel search(X: f32[N], out at: i64):
    for i in range(N):
        if X[i] > 0:
            at = i
            break

kernel shift(inout X: f32[N]):
    T: f32[N]
    for i in range(N):
        T[i] = X[i] * 2
    for j in range(1, N):
        X[j] = T[j - 1]
"""
CONFLICT = re.compile(
    r": (.*) (reads|writes) (\w+\[.*\]) \(line (\d+)\) and (.*) (reads|writes) (\w+\[.*\]) \(line (\d+)\), both (.*)"
)


def refusal(kernel, *directives, target=None):
    """The error, and the text of the line that it blames."""
    text = KERNELS + f"\nschedule s for {kernel}:\n" + "".join(f"    {line}\n" for line in directives)
    with pytest.raises(tkc.CompileError) as caught:
        module = tkc.parse(text)
        if target:
            module[kernel].source(*target)
    return caught.value, text.splitlines()[caught.value.line - 1].strip()


def element(access, iteration):
    """An example leaves out the loops around the one that is refused, which are at their first iteration here."""
    name, indices = access.rstrip("]").split("[")
    return name, eval(f"[{indices}]", {"io": 0} | eval(f"dict({iteration})"))


@pytest.mark.parametrize(
    ("kernel", "directive", "start"),
    [
        ("skew", "reorder(j, i)", "cannot move i inside j"),
        ("skew", "io, jo, ii, ji = tile(i, j, 4, 4)", "cannot move ii inside jo"),
        ("skew", "parallel(i)", "cannot parallelise i"),
        ("skew", "vectorize(i)", "cannot vectorize i"),
        ("skew", "bind(i, block.x)", "cannot bind i"),
        ("skew", "bind(i, thread.x)", "cannot bind i"),
        ("skew", "bind(i, vthread)", "cannot bind i"),
        ("relay", "distribute(i)", "cannot run the statements of i as separate loops"),
        ("relay", "reorder(j, i)", "cannot run the statements of i as separate loops"),
        ("relay", "f = fuse(i, j)", "cannot run the statements of i as separate loops"),
        ("relay", "pipeline(i, [0, 2])", "cannot pipeline i"),
    ],
)
def test_a_dependence_is_named_with_two_iterations_that_meet(kernel, directive, start):
    error, line = refusal(kernel, directive)
    assert line == directive and error.message.startswith(start)
    found = CONFLICT.fullmatch(error.message.removeprefix(start)).groups()
    first, second, both = found[:4], found[4:8], found[8]
    assert first[0] != second[0] and "writes" in (first[1], second[1])
    for iteration, _, access, number in first, second:
        assert element(access, iteration) == element(both, "")
        assert f"{both[0]}[" in KERNELS.splitlines()[int(number) - 1]


@pytest.mark.parametrize(
    ("kernel", "directives", "message"),
    [
        ("matmul", ["spilt(i, 8)"], "did you mean split?"),
        ("matmul", ["io, ii = split(i, 8)", "unroll(i)"], "there is no loop i now"),
        ("matmul", ["unroll(i[1])"], "there is no i[1]"),
        ("matmul", ["io = split(i, 8)"], "a, b = split(i, 8)"),
        ("matmul", ["io, ii = split(i, 0)"], "must be from 1 to"),
        ("matmul", ["f = fuse(i, k)"], "j lies between the two loops"),
        ("matmul", ["f = fuse(j, i)"], "inside the one before it"),
        ("matmul", ["reorder(i, j, i)"], "named twice"),
        ("matmul", ["bind(i, warp.x)"], "there is no axis warp.x"),
        ("matmul", ["bind(i, block.x)", "unroll(i)"], "i is already block.x"),
        ("matmul", ["bind(i, thread.x)", "bind(j, thread.x)"], "already has the threads of thread.x"),
        ("matmul", ["stage(D, k, local)"], "uses no tensor D"),
        ("matmul", ["bind(j, block.x)", "stage(A, i, shared)"], "spans several blocks"),
        ("matmul", ["pipeline(k, 2)"], "nothing is staged"),
        ("matmul", ["pipeline(k, [0, 1])"], "but 2 stages are given"),
        ("matmul", ["stage(A, k, local)", "pipeline(k, 9)"], "from 1 to 8 stages"),
        ("matmul", ["alternate(k)"], "does not end by copying"),
        ("matmul", ["inline(C)"], "not the name of one scratch tensor"),
        ("relay", ["pipeline(i, [1, 0])"], "share A would change places"),
        ("search", ["parallel(i)"], "it has a `break`"),
        ("search", ["io, ii = split(i, 8)"], "it has a `break`"),
        ("shift", ["reorder(j, i)"], "not nested in one another"),
        ("shift", ["inline(T)"], "X, which T is computed from, changes"),
        ("shift", ["compute_at(T, j)"], "X, which T is computed from, changes"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_directive_that_cannot_happen_is_refused_at_its_line(kernel, directives, message):
    error, line = refusal(kernel, *directives)
    assert line == directives[-1]
    assert message in f"{error.message}\n{error.hint}"


def test_too_many_threads_says_by_how_many():
    directives = "io, jo, ii, ji = tile(i, j, 20, 32)", "bind(ii, thread.y)", "bind(ji, thread.x)", "bind(io, block.x)"
    error, line = refusal("matmul", *directives, target=["opencl"])
    assert error.message == "a block of 640 threads is 384 more than this device's limit of 256"
    assert line == "bind(ji, thread.x)"


def test_too_much_shared_memory_says_by_how_much_and_blames_the_largest_copy():
    error, line = refusal(
        "matmul",
        "io, jo, ii, ji = tile(i, j, 4, 32)",
        "ko, ki = split(k, 256)",
        "reorder(ko, ii, ji)",
        "bind(io, block.x)",
        "bind(ji, thread.x)",
        "Bs = stage(B, ko, shared)",
        "As = stage(A, ko, shared)",
        target=["opencl"],
    )
    assert re.fullmatch(r"36864 bytes of shared memory \(.*\) are 4096 more than .* limit of 32768", error.message)
    assert "As: 4096" in error.message and "Bs: 32768" in error.message
    assert line == "Bs = stage(B, ko, shared)"


# `explain`, pasted back


@pytest.mark.parametrize("place", ["-t cuda --arch sm_90", "-t opencl --arch cpu"], ids=["gpu", "cpu"])
@pytest.mark.parametrize(
    ("file", "kernel", "sizes"),
    [
        ("library.tk", "softmax", "--size R=4096,C=1000"),
        ("library.tk", "cumsum", ""),
        ("custom.tk", "nearest", "--size N=100000,D=16,K=64"),
        ("custom.tk", "blur", "--size H=1030,W=1000"),
        ("custom.tk", "histogram", "--size N=1000000"),
        ("custom.tk", "jacobi", "--size H=512,W=512"),
        ("matrices.tk", "linear", "--size M=256,K=256,N=256"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_the_explained_schedule_gives_the_same_source(file, kernel, sizes, place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, options = (EXAMPLES / file).read_text(), f"{file} -k {kernel} {sizes} {place}"
    Path(file).write_text(text)
    printed, automatic = command(f"explain {options}"), command(f"compile {options}")
    assert "schedule: auto" in printed and "    pass\n" not in printed
    Path(file).write_text(text + printed)
    assert command(f"compile {options} --schedule explained") == automatic


def test_parallel_is_no_promise_about_a_loop_that_is_fused_into_it():
    text = """
kernel k(X: f32[M, N], I: i32[N], inout Y: f32[M, N]):
    for i, j in grid(M, N):
        Y[i, I[j]] = X[i, j]

schedule s for k:
    parallel(i)
    f = fuse(i, j)
"""
    with pytest.raises(tkc.CompileError, match="cannot parallelise f"):
        tkc.parse(text)
