"""Runs a hand-written kernel on a device, for tests of a runtime that must not depend on the compiler."""

from tkc.ir.nodes import Buffer, Param, Var
from tkc.ir.plan import Function, Plan, Source
from tkc.ir.types import DTYPES, F32


def load(device, text, buffers, scalars="", threads=64, features=()):
    """The program of one function `f`, which takes that many buffers and then scalars of the named types."""
    tensors = tuple(Buffer(f"b{n}", F32) for n in range(buffers))
    values = tuple(Var(f"s{n}", DTYPES[name]) for n, name in enumerate(scalars.split()))
    function = Function("f", tensors, frozenset(tensors), values, threads, 0, ())
    params = tuple(Param(tensor.name, tensor, "inout") for tensor in tensors)
    plan = Plan("handmade", device.target, params, (), (), (), None, (), (function,), ())
    code = Source((text,), ("f",), (), frozenset(features))
    return device.load(plan, code, device.compile(plan, code))
