"""Matrix units: on lavapipe, on models of AMD's and NVIDIA's instructions, and on any real GPU that is here."""

import re
from dataclasses import replace

import code_object
import hip_shim
import ml_dtypes
import numpy as np
import pytest
import toolchains
from conftest import open_device, opens
from hip_shim import nvidia

import tkc
from tkc.codegen import emit
from tkc.codegen.targets import target_for
from tkc.dsl import parse
from tkc.ir import driver, units
from tkc.ir.errors import CompileError, DeviceError
from tkc.ir.printer import show
from tkc.ir.target import Target
from tkc.ir.types import I8

KERNELS = """
T = f16
R = f32

kernel nn(A: T[M, K], B: T[K, N], out C: R[M, N]):
    for i, j, k in grid(M, N, K):
        C[i, j] += A[i, k] * B[k, j]

kernel tn(A: T[K, M], B: T[K, N], out C: R[M, N]):
    for k, i, j in grid(K, M, N):
        C[i, j] += B[k, j] * A[k, i]

kernel tt(A: T[K, M], B: T[N, K], inout C: R[N, M]):
    for i, j, k in grid(M, N, K):
        C[j, i] += A[k, i] * B[j, k]

kernel batched_nt(A: T[2, M, K], B: T[2, N, K], out C: R[2, M, N]):
    for b, i, j, k in grid(2, M, N, K):
        C[b, i, j] += A[b, i, k] * B[b, j, k]

kernel linear(X: T[M, K], W: T[K, N], bias: f32[N], out Y: f16[M, N]):
    for i, j in grid(M, N):
        acc = bias[j]
        for k in range(K):
            acc += X[i, k] * W[k, j]
        Y[i, j] = max(acc, 0) + i

kernel conv(X: T[2, M, M, K], F: T[3, 3, K, N], out Y: R[2, M, M, N]):
    for n, y, x, o, dy, dx, c in grid(2, M, M, N, 3, 3, K):
        inside = 1 <= y + dy <= M and 1 <= x + dx <= M
        Y[n, y, x, o] += (X[n, y + dy - 1, x + dx - 1, c] if inside else 0) * F[dy, dx, c, o]

kernel guarded_conv(X: T[2, M, M, K], F: T[3, 3, K, N], out Y: R[2, M, M, N]):
    for n, y, x, o, dy, dx, c in grid(2, M, M, N, 3, 3, K):
        if 1 <= y + dy <= M and 1 <= x + dx <= M:
            Y[n, y, x, o] += X[n, y + dy - 1, x + dx - 1, c] * F[dy, dx, c, o]

kernel short_sum(A: T[M, K], B: T[K, N], out C: R[M, N]):
    for i, j, k in grid(M, N, K - 1):
        C[i, j] += A[i, k] * B[k, j]

kernel causal(A: T[M, K], B: T[K, N], out C: R[M, N]):
    for i, j, k in grid(M, N, K):
        if k <= i:
            C[i, j] += A[i, k] * B[k, j]

kernel triangle(A: T[M, K], B: T[K, N], inout C: R[M, N]):
    for i, j, k in grid(M, N, K):
        if j <= i:
            C[i, j] += A[i, k] * B[k, j]
"""
FOUNDING = """
schedule wmma for {kernel}:
    bx, wx, fx, ii = split(i, 2, 4, 16)
    by, wy, fy, jj = split(j, 2, 4, 16)
    ko, ki = split(k, 16)
    reorder(bx, by, wx, wy, ko, fx, fy, ii, jj, ki)
    bind(bx, block.x)
    bind(by, block.y)
    bind(wx, thread.y)
    bind(wy, thread.z)
    stage(C, wy, local)
    unroll(fx)
    unroll(fy)
    tensorize(ii, jj, ki)
"""
STAGED = """
schedule staged for {kernel}:
    bx, wx, ii = split(i, 2, {rows})
    by, jj = split(j, {columns})
    ko, ki = split(k, {chunk})
    reorder(bx, by, wx, ko, ii, jj, ki)
    bind(bx, block.x)
    bind(by, block.y)
    bind(wx, thread.y)
    stage(C, wx, local)
    stage(A, ko, shared)
    stage(B, ko, shared)
    tensorize(ii, jj, ki)
    pipeline(ko, {stages})
"""
AMD, NVIDIA = hip_shim.ARCHITECTURES, ("sm_80", "sm_90")
INSTRUCTIONS = re.compile(r"amdgcn_(wmma|mfma)|mma\.sync|wgmma\.mma|coopMatMulAdd")
HOST_TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "i8": np.int8, "f32": np.float32, "i32": np.int32}


def device_for(name):
    try:
        return hip_shim.device(name) if name in AMD else nvidia.device(name) if name in NVIDIA else open_device(name)
    except (DeviceError, ImportError) as error:
        toolchains.missing(str(error))


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("device")
        names = chosen.split(",") if chosen else [*AMD, *NVIDIA, "vulkan", *(["cuda"] if opens("cuda") else [])]
        metafunc.parametrize("place", [name for name in names if name != "interp"])


def compiled(text, name, target, sizes, **constants):
    program = parse(KERNELS + text, constants=constants)
    directives = program.schedules[0].directives if text else None
    return driver.build(driver.prove(program.kernels[name]), target, driver.Sizes(sizes), directives)


def expected(name, a, b, c=None):
    if "conv" in name:
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(a, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        return np.einsum("nyxcde,deco->nyxo", windows, b)
    return {
        "nn": lambda: a @ b,
        "tn": lambda: a.T @ b,
        "tt": lambda: c + b @ a,
        "batched_nt": lambda: a @ b.transpose(0, 2, 1),
        "linear": lambda: (np.maximum(a @ b + c, 0) + np.arange(len(a))[:, None]).astype(np.float16),
        "short_sum": lambda: a[:, :-1] @ b[:-1],
        "triangle": lambda: c + np.tril(a @ b),
    }[name]()


def check(place, name, m, n, k, schedule="", t="f16", unit=True, spoil=lambda *arrays: None):
    """Small integers make every sum exact."""
    device, r = device_for(place), "i32" if t == "i8" else "f32"
    shapes = {
        "tn": [(k, m), (k, n)],
        "tt": [(k, m), (n, k), (n, m)],
        "batched_nt": [(2, m, k), (2, n, k)],
        "linear": [(m, k), (k, n), (n,)],
        "triangle": [(m, k), (k, n), (m, n)],
    }.get(name, [(2, m, m, k), (3, 3, k, n)] if "conv" in name else [(m, k), (k, n)])
    random = np.random.default_rng(m + n + k)
    values = [random.integers(-4, 5, shape).astype(np.float64) for shape in shapes]
    spoil(*values)
    arrays = [value.astype(HOST_TYPES[kind]) for value, kind in zip(values, (t, t, r), strict=False)]
    source = emit(compiled(schedule, name, device.target, {"M": m, "N": n, "K": k}, T=t, R=r).plan).text
    if unit and not any(units.units(device.target, tkc.ir.types.DTYPES[t])):
        pytest.skip(f"{device} has no matrix unit for {t}")
    assert bool(INSTRUCTIONS.search(source)) == unit
    found = tkc.parse(KERNELS + schedule, T=t, R=r)[name].on(device)(*arrays)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(arrays[2] if found is None else found, expected(name, *values))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("nn", (128, 64, 320)),
        ("tn", (72, 136, 200)),
        ("tt", (45, 67, 83)),
        ("batched_nt", (70, 50, 132)),
        ("linear", (65, 72, 40)),
        ("conv", (5, 24, 24)),
    ],
)
def test_a_plain_contraction_reaches_the_unit(place, name, sizes):
    check(place, name, *sizes)


@pytest.mark.parametrize(("name", "t"), [("nn", "bf16"), ("nn", "i8"), ("batched_nt", "i8")])
def test_other_operand_types(place, name, t):
    check(place, name, 40, 48, 112, t=t)


@pytest.mark.parametrize(
    ("name", "rows", "columns", "stages", "k"),
    [("nn", 64, 128, 4, 400), ("tn", 128, 64, 3, 328), ("tt", 64, 64, 2, 136), ("batched_nt", 64, 192, 5, 456)],
)
def test_warpgroups_read_tiles_in_every_order(name, rows, columns, stages, k):
    schedule = STAGED.format(kernel=name, rows=rows, columns=columns, chunk=64, stages=stages)
    assert "wgmma.mma" in emit(compiled(schedule, name, target_for("cuda", "sm_90"), {}).plan).text
    check("cuda" if opens("cuda") else "sm_90", name, 136, 200, k, schedule)


@pytest.mark.parametrize(
    ("name", "sizes", "boxes"),
    [
        ("nn", driver.Sizes({"M": 100, "N": 72, "K": 200}), {"A": (128, 64), "B": (64, 64)}),
        ("nn", driver.Sizes({"M": 100, "N": 68, "K": 200}), {"A": (128, 64)}),  # B's rows start on multiples of 8 bytes
        ("batched_nt", driver.Sizes(multiples={"K": 8}), {"A": (1, 128, 64), "B": (1, 64, 64)}),
        ("nn", driver.Sizes(), {}),
    ],
)
def test_the_copy_engine_takes_the_boxes_of_aligned_tensors(name, sizes, boxes):
    program = parse(KERNELS + STAGED.format(kernel=name, rows=64, columns=64, chunk=64, stages=3))
    kernel, directives = driver.prove(program.kernels[name]), program.schedules[0].directives
    plan = driver.build(kernel, target_for("cuda", "sm_90"), sizes, directives).plan
    assert {tensor.buffer.name: tensor.box for function in plan.functions for tensor in function.maps} == boxes
    assert ("cp.async.bulk.tensor" in emit(plan).text) == bool(boxes)


def test_a_tensor_map_follows_its_tensor_to_a_new_address():
    device = device_for("cuda" if opens("cuda") else "sm_90")
    schedule = STAGED.format(kernel="nn", rows=64, columns=64, chunk=64, stages=3)
    kernel = tkc.parse(KERNELS + schedule).nn.on(device)
    *left, right = (np.random.default_rng(n).integers(-4, 5, (68, 136)).astype(np.float16) for n in range(3))
    arrays, b = list(map(device.array, left)), device.array(right.T)  # which keeps cp.async, beside the engine
    for n in (0, 1, 1, 0):
        np.testing.assert_array_equal(kernel(arrays[n], b).numpy(), left[n].astype(np.float32) @ right.T)


def test_a_bulk_copy_that_is_awaited_too_late_is_noticed(monkeypatch):
    modelled = nvidia.modelled
    monkeypatch.setattr(nvidia, "modelled", lambda text: modelled(text.replace("> pending", "> pending + 1")))
    with pytest.raises(AssertionError, match="nan"):
        check("sm_90", "nn", 8, 8, 192, STAGED.format(kernel="nn", rows=64, columns=64, chunk=64, stages=4))


@pytest.mark.parametrize("place_name", ["gfx1100", "gfx942", "sm_80"])
@pytest.mark.parametrize("sizes", [(128, 128, 32), (33, 130, 21), (1, 1, 1)])
def test_the_founding_schedule_reads_its_operands_from_global_memory(place_name, sizes):
    check(place_name, "nn", *sizes, FOUNDING.format(kernel="nn"))


def infinite_ends(a, b, *_):
    a[-1, -1], b[-1, 0] = np.inf, -np.inf


def test_padding_brings_no_nan(place):
    check(place, "nn", 20, 24, 40, spoil=infinite_ends)


def test_a_sum_that_stops_short_of_its_tensors_leaves_out_the_rest():
    schedule = STAGED.format(kernel="short_sum", rows=16, columns=16, chunk=32, stages=2)
    check("sm_80", "short_sum", 20, 24, 40, schedule, spoil=infinite_ends)


def test_a_guard_that_zeros_cannot_replace_is_refused_for_floats_only():
    check("sm_80", "guarded_conv", 4, 16, 16, unit=False)
    check("sm_80", "guarded_conv", 4, 16, 16, t="i8")
    check("gfx1100", "triangle", 40, 40, 24, FOUNDING.format(kernel="triangle"))  # which only spares whole sums
    with pytest.raises(tkc.CompileError, match="cannot skip the products"):
        compiled(FOUNDING.format(kernel="causal"), "causal", target_for("hip"), {})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    stage(C, wy, local)\n", "", "stage C in `local` memory"),
        ("wy, thread.z", "wy, thread.x", "lanes take thread.x"),
        ("tensorize(ii, jj, ki)", "tensorize(ii, ki, jj)", "summed over the third"),
        ("tensorize(ii, jj, ki)", "tensorize(ii, jj, ko)", "constant extents"),
        ("fy, ii, jj, ki", "ii, fy, jj, ki", None),
    ],
)
def test_a_schedule_that_does_not_suit_the_unit_is_refused(old, new, message):
    schedule = FOUNDING.format(kernel="nn").replace(old, new)
    if message is None:
        check("gfx1100", "nn", 40, 40, 40, schedule)
        return
    with pytest.raises(tkc.CompileError, match=message):
        compiled(schedule, "nn", target_for("hip"), {})


def test_f32_stays_off_the_units():
    result = compiled(FOUNDING.format(kernel="nn"), "nn", target_for("cuda", "sm_90"), {}, T="f32")
    assert "plain loops" in result.warnings[0]
    assert not INSTRUCTIONS.search(emit(result.plan).text)


def test_f32_tiles_are_copied_in_the_background_too():
    schedule = STAGED.format(kernel="nn", rows=4, columns=16, chunk=8, stages=3)
    schedule = schedule.replace("tensorize(ii, jj, ki)", "bind(jj, thread.x)")
    assert "cp.async.cg" in emit(compiled(schedule, "nn", target_for("cuda"), {"K": 44, "N": 20}, T="f32").plan).text
    check("sm_80", "nn", 13, 20, 44, schedule, t="f32", unit=False)


def test_the_scheduled_kernel_prints_as_a_program_with_the_same_result():
    text = show(compiled("", "nn", target_for("cuda", "sm_80"), {"M": 20, "N": 24, "K": 40}).scheduled)
    assert "matrix.depth" in text
    a, b = (np.arange(m * n).reshape(m, n).astype(np.float16) % 7 for m, n in ((20, 40), (40, 24)))
    for device in tkc.device("interp"), device_for("sm_80"), tkc.device("opencl"):
        np.testing.assert_array_equal(tkc.parse(text).nn.on(device)(a, b), a.astype(np.float32) @ b)


@pytest.mark.parametrize("place_name", ["gfx1100", "sm_80"])
def test_a_planted_layout_error_is_noticed(place_name, monkeypatch):
    def planted(target, dtype, units=units.units):
        return (replace(u, sums=lambda lane, e, u=u: u.sums(lane, (e + 2) % u.count)) for u in units(target, dtype))

    monkeypatch.setattr(units, "units", planted)
    with pytest.raises(AssertionError, match="Mismatched|nan location mismatch"):
        check(place_name, "nn", 31, 32, 32)


@pytest.mark.parametrize(
    ("arch", "t", "schedule"),
    [("gfx1100", "f16", FOUNDING), *((arch, t, "") for arch in AMD for t in ("f16", "bf16", "i8"))],
    ids=lambda value: "founding" if value == FOUNDING else value,
)
def test_hiprtc_builds_them_without_spills(arch, t, schedule):
    sizes, types = dict.fromkeys("MNK", 4096), {"T": t, "R": "i32" if t == "i8" else "f32"}
    source = emit(compiled(schedule.format(kernel="nn"), "nn", target_for("hip", arch), sizes, **types).plan)
    assert INSTRUCTIONS.search(source.text)
    (used,) = code_object.resources(toolchains.binary("hip", source.text, source.options, arch)).values()
    assert (used.spills, used.private_bytes) == (0, 0)


@pytest.mark.parametrize(("arch", "t"), [("sm_80", "bf16"), ("sm_80", "i8"), ("sm_90", "f16"), ("sm_90", "bf16")])
def test_nvrtc_builds_them(arch, t):
    types = {"T": t, "R": "i32" if t == "i8" else "f32"}
    source = emit(compiled("", "nn", target_for("cuda", arch), dict.fromkeys("MNK", 4096), **types).plan)
    assert ("wgmma.mma" if arch == "sm_90" else "mma.sync") in source.text
    assert toolchains.binary("cuda", source.text, source.options, arch).startswith(b"\x7fELF")


def test_cooperative_matrices_of_integers_start_from_zero():
    features = frozenset({units.cooperative_feature(I8, (16, 16, 32))})
    target = Target("glsl", vendor="nvidia", units=8, subgroup=32, features=features)
    source = emit(compiled("", "nn", target, {"M": 40, "N": 48, "K": 112}, T="i8", R="i32").plan)
    assert "coopMatMulAdd" in source.text
    assert toolchains.binary("glsl", source.units[-1])


PAIR = """
kernel pair(A: f16[M, K], B: f16[2, K, N], out C: f32[2, M, N]):
    for i, j in grid(M, N):
        acc: f32[2]
        for t, k in grid(2, K):
            acc[t] += A[i, k] * B[t, k, j]
        for u in range(2):
            C[u, i, j] = acc[u]

schedule tiled for pair:
    bx, ii = split(i, {size})
    by, jj = split(j, {size})
    ko, ki = split(k, {size})
    reorder(bx, by, ii, jj)
    bind(bx, block.x)
    bind(by, block.y)
    stage(A, ko, shared)
    stage(B, ko, shared)
    tensorize(ii, jj, ki)
"""


def test_an_epilogue_that_loops_over_tiles_of_sums():
    random = np.random.default_rng(0)
    a, b = (random.integers(-4, 5, shape).astype(np.float16) for shape in [(21, 32), (2, 32, 36)])
    np.testing.assert_array_equal(tkc.parse(PAIR.format(size=16)).pair.on(device_for("sm_80"))(a, b), a @ b)
    with pytest.raises(CompileError, match="only the row and column loops index"):
        compiled(PAIR.format(size=64), "pair", target_for("cuda", "sm_90"), {})


SCALED = """
kernel scaled(A: f16[M, 320], B: f16[320, 64], scale: f32[5], out C: f32[M, 64]):
    for i, j in grid(M, 64):
        for part in range(5):
            total = 0.0
            for k in range(64):
                total += A[i, 64 * part + k] * B[64 * part + k, j]
            C[i, j] += total * scale[part]

schedule deep for scaled:
    b, ii = split(i, 64)
    reorder(b, part, ii, j)
    bind(b, block.x)
    stage(C, b, local)
    stage(A, part, shared)
    stage(B, part, shared)
    tensorize(ii, j, k)
    pipeline(part, 4)
"""


def test_sums_that_a_step_reads_are_not_left_in_flight():
    random = np.random.default_rng(0)
    a, b = (random.integers(-4, 5, shape).astype(np.float16) for shape in [(70, 320), (320, 64)])
    kernel, scale = tkc.parse(SCALED).scaled.on(device_for("cuda" if opens("cuda") else "sm_90")), np.arange(5.0)
    assert "wgmma.mma" in kernel.source("cuda", arch="sm_90", M=70)
    np.testing.assert_array_equal(kernel(a, b, scale.astype(np.float32)), a * scale.repeat(64) @ b)


GATED = """
kernel gated(X: f16[M, K], G: f16[N, K], U: f16[K, N], out Y: f32[M, N], out Z: f32[M, N]):
    for n, m in grid(N, M):
        g, u = 0.0, 1.0
        for k in range(K):
            g += X[m, k] * G[n, k]
            u += U[k, n] * X[m, k]
            Z[m, n] += X[m, k] * U[k, n]
        Y[m, n] = max(g, 0) * u
"""


def test_several_products_in_one_loop_reach_the_unit(place):
    random, kernel = np.random.default_rng(0), tkc.parse(GATED).gated.on(device_for(place))
    x, g, u = (random.integers(-4, 5, shape).astype(np.float16) for shape in [(70, 200), (136, 200), (200, 136)])
    plan = driver.build(kernel.ir, kernel.device.target, driver.Sizes({"M": 70, "N": 136, "K": 200}), None).plan
    assert INSTRUCTIONS.search(emit(plan).text)
    y, z = kernel(x, g, u)
    np.testing.assert_array_equal(z, x.astype(np.float32) @ u)
    np.testing.assert_array_equal(y, np.maximum(x.astype(np.float32) @ g.T, 0) * (z + 1))
