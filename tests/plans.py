"""Plans built by hand, for testing the printers apart from the rest of the compiler."""

from dataclasses import replace

import numpy as np

from tkc.codegen import emit
from tkc.ir.nodes import Alloc, Buffer, Const, Op, Param
from tkc.ir.plan import Function, Launch, Plan
from tkc.ir.types import I32
from tkc.ir.walk import statements, writes
from tkc.runtime.runner import Runner

THREAD = Op("thread_id", (), I32)
BLOCK = Op("block_id", (Const(0, I32),), I32)


def i32(value):
    return Const(value, I32)


def index(var, scale=1, plus=0):
    """`var * scale + plus`, known not to overflow."""
    scaled = var if scale == 1 else Op("mul", (var, i32(scale)), I32, True)
    return scaled if plus == 0 else Op("add", (scaled, scaled.like(plus)), I32, True)


def array(name, dtype, size, scope="global"):
    return Buffer(name, dtype, (Const(size),), scope)


def plan_of(target, buffers, body, blocks=1, threads=1, scalars=(), name="test", **fields):
    """One launch of one function."""
    shared = [s.buffer for s in statements(body) if isinstance(s, Alloc) and s.buffer.scope == "shared"]
    shared_bytes = sum(-(-b.shape[0].value * b.dtype.bytes // 16) * 16 for b in shared)
    written = frozenset(writes(body) & set(buffers))
    function = Function(name, tuple(buffers), written, tuple(scalars), threads, shared_bytes, tuple(body))
    params = [Param(b.name, b, "inout" if b in written else "in") for b in buffers]
    params += [Param(var.name, var, "scalar") for var in scalars]
    launch = Launch(function, (Const(blocks), Const(1)), tuple(scalars))
    return replace(Plan(name, target, tuple(params), (), (), (), None, (), (function,), (launch,)), **fields)


def run(device, plan, arrays, **scalars):
    """The contents of every buffer after the plan has run."""
    source = emit(plan)
    runner = Runner(device, plan, source, device.compile(plan, source))
    held = [device.array(np.ascontiguousarray(data)) for data in arrays]
    batch = runner.prepare(scalars).batch
    with device.lock:
        batch(*(data.handle for data in held), *scalars.values())
    device.synchronize()
    return [data.numpy() for data in held]
