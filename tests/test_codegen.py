"""Memory, statements and names, as each dialect prints them."""

import re
import subprocess
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
import toolchains
from plans import BLOCK, THREAD, array, i32, index, plan_of, run

from tkc.codegen import emit
from tkc.codegen.names import identifier
from tkc.codegen.targets import target_for
from tkc.ir.errors import ArgumentError
from tkc.ir.evaluate import meaning
from tkc.ir.nodes import Alloc, Break, Buffer, Const, For, If, Load, Op, Store, Var, While
from tkc.ir.plan import Atomic, Barrier, Let
from tkc.ir.types import BOOL, DTYPES, F16, F32, F64, I8, I32, I64, U8, U32, U64
from tkc.runtime.memory import host_type

THREADS = 32
TARGETS = [target_for(*choice) for choice in (["opencl"], ["opencl", "cpu"], ["glsl"], ["cuda"], ["hip"])]


@pytest.fixture
def gpu(request, device):
    """A device that runs blocks of threads, and its target: in GLSL also without the optional ways to reach memory."""
    if device.target.kind == "cpu":
        device = request.getfixturevalue("gpu_like")
    kept = frozenset(name for name in device.target.features if not re.search(r"BitAccess|Float\d+Atomic", name))
    return device, {device.target, replace(device.target, features=kept)}


on_gpus = pytest.mark.devices("opencl", "vulkan", "hip", "cuda")


def copies(dtype, lanes):
    """Each thread's run goes from global to shared memory, and its neighbour's on to registers. There it is reversed,
    and goes back the same way. The last element alone is read from shared memory as a scalar."""
    source, result = array("source", dtype, THREADS * lanes), array("result", dtype, THREADS * (lanes + 1))
    tile = array("tile", dtype, THREADS * lanes, "shared")
    first, second = array("first", dtype, lanes, "local"), array("second", dtype, lanes, "local")
    mine, neighbour, k = index(THREAD, lanes), index(Op("bitxor", (THREAD, i32(1)), I32), lanes), Var("k", I32)

    def whole(buffer, at):
        return Load(buffer, (at,), dtype.vector(lanes))

    body = [
        *map(Alloc, (tile, first, second)),
        Store(whole(tile, mine), whole(source, mine)),
        Barrier(),
        Store(whole(first, i32(0)), whole(tile, neighbour)),
        For(k, i32(0), i32(lanes), (Store(second[k], first[i32(lanes - 1) - k]),), "unroll"),
        Barrier(),
        Store(whole(tile, mine), whole(second, i32(0))),
        Barrier(),
        Store(whole(result, mine), whole(tile, mine)),
        Store(result[index(THREAD, 1, THREADS * lanes)], tile[mine + (lanes - 1)]),
    ]
    return [source, result], body


@on_gpus
@pytest.mark.parametrize("names", ["bool i8 u16", "f16 f32 i64 f64"])
def test_vector_copies(gpu, names):
    device, targets = gpu
    cases = [(t, n) for t in map(DTYPES.get, names.split()) for n in (2, 4, 8, 16) if n * t.bytes <= 16]
    parts = [copies(*case) for case in cases]
    body = sorted((stmt for _, stmts in parts for stmt in stmts), key=lambda stmt: not isinstance(stmt, Alloc))
    random, arrays = np.random.default_rng(0), []
    for dtype, lanes in cases:
        values = random.integers(0, 2, THREADS * lanes) if dtype == BOOL else random.integers(-99, 99, THREADS * lanes)
        arrays += [values.astype(host_type(dtype)), np.ones(THREADS * (lanes + 1), host_type(dtype))]
    for target in targets:
        results = run(device, plan_of(target, [b for buffers, _ in parts for b in buffers], body, 1, THREADS), arrays)
        for source, result in zip(results[::2], results[1::2]):
            moved = source.reshape(THREADS // 2, 2, -1)[:, ::-1, ::-1].reshape(THREADS, -1)
            np.testing.assert_array_equal(result, np.concatenate([moved.ravel(), moved[:, -1]]))


@pytest.mark.parametrize("dtype", [U8, F16, F32, F64], ids=str)
def test_a_vector_copy_is_one_instruction_on_cuda(dtype):
    target = target_for("cuda", "sm_90")
    source = emit(plan_of(target, *copies(dtype, 16 // dtype.bytes), 1, THREADS))
    toolchains.binary("cuda", source.text, source.options, "sm_90")
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), b"copies", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=compute_90"])
    text = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, text)
    accesses = re.findall(r"\b(ld|st)\.(global|shared|local)\S*?(?:\.v(\d))?\.[a-z](\d+)\s", text.decode())
    narrow = [(action, space) for action, space, lanes, bits in accesses if int(lanes or 1) * int(bits) != 128]
    assert len(accesses) == 8
    assert sorted(narrow) == [("ld", "shared"), ("st", "global")]  # the scalar at the end


@on_gpus
def test_threads_store_narrow_neighbours(gpu):
    device, targets = gpu
    source, result, tile = array("x", I8, THREADS), array("y", I8, THREADS + 3), array("tile", I8, THREADS, "shared")
    body = [
        Alloc(tile),
        Store(tile[THREAD], source[THREAD]),
        Barrier(),
        Store(result[THREAD + 1], tile[i32(31) - THREAD]),
    ]
    x = np.arange(-16, 16, dtype="i1") * 7
    for target in targets:
        _, y = run(device, plan_of(target, [source, result], body, 1, THREADS), [x, np.full(THREADS + 3, -5, "i1")])
        assert y.tolist() == [-5, *x[::-1], -5, -5]


def atomics(target, dtype):
    """Every update, by all threads, of one cell of global memory and of one of shared memory."""
    ops = ["add", "mul", "min", "max", *(["fmin", "fmax"] if dtype.is_float else ["bitand", "bitor", "bitxor"])]
    values, cells = array("values", dtype, THREADS), array("cells", dtype, 2 * len(ops))
    tile, first = array("tile", dtype, len(ops), "shared"), len(ops) > THREAD
    body = [Alloc(tile), If(first, (Store(tile[THREAD], cells[THREAD + len(ops)]),)), Barrier()]
    body += [Atomic(buffer[i32(n)], op, values[THREAD]) for n, op in enumerate(ops) for buffer in (cells, tile)]
    body += [Barrier(), If(first, (Store(cells[THREAD + len(ops)], tile[THREAD]),))]
    return ops, plan_of(target, [values, cells], body, 1, THREADS)


@on_gpus
@pytest.mark.parametrize("dtype", [I32, U32, I64, U64, F32, F64], ids=str)
def test_atomics(gpu, dtype):
    device, targets = gpu
    values = np.resize([1, -2, 0.5, 4] if dtype.is_float else [7, -3, 13, -9, 21], THREADS).astype(host_type(dtype))
    for target in targets:
        ops, plan = atomics(target, dtype)
        _, cells = run(device, plan, [values, np.full(2 * len(ops), 3, values.dtype)])
        assert cells.tolist() == 2 * [reduce(meaning(op, dtype, dtype), values.tolist(), 3) for op in ops]


def shuffles(target):
    buffers = [array(f"x_{t}", t, 64) for t in (I32, U32, F32, I64, U64, F64)]
    lane = Op("bitxor", (THREAD % target.subgroup, i32(3)), I32)
    return plan_of(
        target, buffers, [Store(x[THREAD], Op("shuffle", (x[THREAD], lane), x.dtype)) for x in buffers], 1, 64
    )


@on_gpus
def test_shuffle(device):
    if device.target.subgroup < 4:
        pytest.skip("this device has no sub-groups")
    plan = shuffles(device.target)
    arrays = [(np.arange(64) * (2**33 + 1)).astype(host_type(param.symbol.dtype)) for param in plan.params]
    for before, after in zip(arrays, run(device, plan, arrays)):
        np.testing.assert_array_equal(after, before[np.arange(64) ^ 3])


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "gfx1201", "gfx90a"])
def test_real_compilers_accept_every_access(arch):
    target = target_for("cuda" if arch.startswith("sm") else "hip", arch)
    plans = [shuffles(target), *(atomics(target, t)[1] for t in (I32, U32, I64, U64, F32, F64))]
    plans += [plan_of(target, *copies(t, 16 // t.bytes)) for t in (I8, F16, I32, F32, U64, F64)]
    plans.append(tables(target))
    source = emit(replace(plans[0], functions=tuple(plan.functions[0] for plan in plans)))
    assert len(set(source.entries)) == len(plans)
    assert toolchains.binary(target.language, source.text, source.options, arch)


def test_large_shared_memory_is_dynamic_on_cuda():
    x = array("x", F32, 1)
    tiles = [array("odd", U8, 3, "shared"), array("large", F32, 20000, "shared")]
    body = [*map(Alloc, tiles), Store(tiles[1][THREAD], x[i32(0)]), Barrier(), Store(x[i32(0)], tiles[1][i32(7)])]
    source = emit(plan_of(target_for("cuda", "sm_90"), [x], body, 1, THREADS))
    assert sorted(map(int, re.findall(r"\(tk_shared \+ (\d+)\)", source.text))) in ([0, 16], [0, 80000])
    assert toolchains.binary("cuda", source.text, source.options, "sm_90")


TABLES = {
    F32: (1e-20, -np.inf, np.nan, -0.0),
    F64: (np.pi, np.inf, 1e300, 5e-300),
    F16: (0.1, -65504.0, np.inf, 2.0**-24),
    I64: (-(2**63), 2**63 - 1, 0, -1),
    I8: (-128, 127, 0, -1),
    BOOL: (True, False, False, True),
}


def tables(target):
    results = [array("result", dtype, 4) for dtype in TABLES]
    body = [Store(r[BLOCK], Buffer("step", r.dtype, (Const(4),), "constant", TABLES[r.dtype])[BLOCK]) for r in results]
    return plan_of(target, results, body, 4)


@on_gpus
def test_tables_are_exact(device):
    results = run(device, tables(device.target), [np.zeros(4, host_type(dtype)) for dtype in TABLES])
    for result, (dtype, values) in zip(results, TABLES.items()):
        assert list(map(repr, result)) == list(map(repr, np.array(values, host_type(dtype))))


@on_gpus
def test_scalars_of_every_type(device):
    values = {t: True if t == BOOL else -2.5 if t.is_float else t.limits[t.kind == "uint"] for t in DTYPES.values()}
    scalars, results = [Var(f"x_{t}", t) for t in values], [array("result", t, 1) for t in values]
    plan = plan_of(device.target, results, [Store(r[i32(0)], x) for r, x in zip(results, scalars)], scalars=scalars)
    given = {x.name: values[x.dtype] for x in scalars}
    assert [r[0] for r in run(device, plan, [np.zeros(1, host_type(t)) for t in values], **given)] == [*values.values()]


NAMES = """input half main gl_x gl_FragCoord a__b a_b threadIdx größe grosse 变量 α _ __ _X tk_floordiv_i32 tk tk_shared
float4 vec3 mat2x2 uint8_t M_PI FLT_MAX NAN NULL linux kernel min expf barrier as_int get_group_id atomicAdd x_table
x_as_f32x4 x x x_2 image sampler2D sample this new dot length cl_khr_fp64 GL_core_profile CLK_sRGB defined errno y1
unroll true int16 double""".split()
PROSE = "*/ #error\n#error \\\n??/\r#error\0\u2028#error \\ \n\ud800 tk_no_such_helper double"


@on_gpus
def test_any_name_and_docstring_compile(device):
    data, names = array("output", I32, 1), [*NAMES, "n" * 2000]
    scalars, variables = [Var(name, I32) for name in ("texture", "in")], [Var(name, I32) for name in names]
    steps = [Op("min", (before + BLOCK + 1, i32(999)), I32) // scalars[1] for before in [scalars[0], *variables]]
    body = [*map(Let, variables, steps), Store(data[i32(0)], variables[-1])]
    plan = plan_of(device.target, [data], body, scalars=scalars, name="größe", doc=PROSE)
    assert run(device, plan, [np.zeros(1, "i4")], **{"texture": 5, "in": 1})[0] == 5 + len(names)
    assert not emit(plan).features


def test_no_macro_of_the_host_compiler_survives_as_a_name():
    defined = subprocess.run(["g++", "-dM", "-E", "-xc++", "-"], input="", capture_output=True, text=True, check=True)
    macros = set(re.findall(r"#define (\w+) ", defined.stdout))
    assert macros and not macros & set(map(identifier, macros))


def sample(target):
    x, y, n = array("X", F32, 64), array("Y", F32, 1), Var("N", I32)
    total, count, i = Buffer("total", F32, scope="local"), Buffer("count", I32, scope="local"), Var("i", I32)
    value = x[index(i, 2, 1)]
    grow = If(value < 0, (Store(total[()], total[()] + (value - 1) * value),), (If(value < 1, (Break(),)),))
    spin = While((If(count[()] > 3, (Break(),)), Store(count[()], count[()] + 1)))
    body = [Alloc(total), Store(total[()], Const(0.1, F32)), Alloc(count), Store(count[()], i32(0))]
    body += [For(i, i32(0), n, (grow,)), spin]
    return plan_of(target, [x, y], [*body, For(i, i32(0), n, (Store(y[i32(0)], total[()]),))], scalars=[n], name="dot")


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.language}-{target.kind}")
def test_source_reads_as_written_by_hand(target):
    text = emit(sample(target)).text
    assert re.search(r"float total = 0\.1f?;", text)
    assert "total += (X[i * 2 + 1] - 1.0" in text
    assert text.count("for (int i = 0; i < N; ++i) {") == 2
    assert not re.search(r"tk_[a-z]|#extension|#include|EXTENSION", text)


def test_glsl_needs_only_what_it_uses():
    wide, narrow = (
        plan_of(target, *copies(F16, 2)) for target in (target_for("glsl"), target_for("glsl", "vulkan1.1"))
    )
    assert emit(wide).features == {"storageBuffer16BitAccess"}
    assert emit(narrow).features == set()
    assert emit(atomics(target_for("glsl"), I64)[1]).features == {
        "shaderInt64",
        "shaderBufferInt64Atomics",
        "shaderSharedInt64Atomics",
    }


@pytest.mark.parametrize(("language", "arch"), [("hip", "gfx9999"), ("cuda", "gfx1100"), ("metal", None)])
def test_an_unknown_target_is_refused_with_the_choices(language, arch):
    with pytest.raises(ArgumentError, match=f"{arch or language}.*choose from"):
        target_for(language, arch)
