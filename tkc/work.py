"""How much a kernel does at given sizes, counted from its loops."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tkc.ir import walk
from tkc.ir.evaluate import evaluate
from tkc.ir.nodes import Alloc, Body, Buffer, Expr, For, If, Kernel, Number, Op, Store, Var, While, scalars_of
from tkc.runtime.runner import shape_of

GUESS = 32  # the trips of a loop that data decides
FREE = frozenset(["cast", "bitcast", "select", "neg", "abs"])


@dataclass
class Work:
    steps: float = 0  # assignments
    flops: float = 0  # operations on floats, as written; a guarded branch counts as taken
    chain: float = 1  # the most assignments to one element, which is how far rounding errors build up
    traffic: int = 0  # bytes, if each argument crosses the bus once in each direction that it must
    guessed: bool = False  # whether some loop's length depends on data


def symbols(kernel: Kernel, values: Mapping[str, object]) -> dict[Var, Number]:
    """The kernel's sizes and scalars among `values`, with the defaults of the scalars that are not."""
    named = {**{p.name: p.default for p in kernel.params}, **values}
    known = [*kernel.sizes, *scalars_of(kernel.params).values()]
    return {var: value for var in known if isinstance(value := named.get(var.name), int | float)}


def nbytes(buffer: Buffer, values: Mapping[Var, Number]) -> int:
    return math.prod(shape_of(buffer, values)) * buffer.dtype.bytes


def _flops(expr: Expr) -> int:
    operations = (e for e in walk.subexpressions(expr) if isinstance(e, Op) and e.dtype.is_float)
    return sum(2 if e.op == "fma" else e.op not in FREE for e in operations)


def count(kernel: Kernel, values: Mapping[Var, Number]) -> Work:
    """A loop's variable stands at its middle value, so a triangular nest counts as half its square."""
    work, known = Work(), dict(values)
    depths: dict[Buffer, int] = {}

    def visit(body: Body, around: list[tuple[Var | None, float]]) -> None:
        times = math.prod(trips for _, trips in around)
        for stmt in body:
            work.flops += times * sum(map(_flops, walk.expressions(stmt)))
            match stmt:
                case Alloc():
                    depths[stmt.buffer] = len(around)
                case Store():
                    work.steps += times
                    moving = {var for index in stmt.target.indices if walk.is_static(index) for var in index.free}
                    repeats = (trips for var, trips in around[depths.get(stmt.target.buffer, 0) :] if var not in moving)
                    work.chain = max(work.chain, math.prod(repeats))
                case For() if (stmt.start.free | stmt.stop.free) <= known.keys():
                    start, stop = int(evaluate(stmt.start, known)), int(evaluate(stmt.stop, known))
                    known[stmt.var] = (start + stop) // 2
                    visit(stmt.body, [*around, (stmt.var, max(stop - start, 0))])
                case For() | While():
                    work.guessed = True
                    visit(stmt.body, [*around, (stmt.var if isinstance(stmt, For) else None, GUESS)])
                case If():
                    visit(stmt.body + stmt.orelse, around)

    visit(kernel.body, [])
    for param in kernel.params:
        if isinstance(param.symbol, Buffer):
            work.traffic += nbytes(param.symbol, values) * (2 if param.mode == "inout" else 1)
    return work
