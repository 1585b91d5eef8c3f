"""A plan as JSON, for programs that launch the device code themselves. docs/export.md describes the format."""

import math
from collections.abc import Sequence

from tkc.ir.nodes import Body, Break, Buffer, Const, Expr, For, If, Op, Stmt, Var, While
from tkc.ir.plan import Fill, Function, Launch, Plan, Read, Source
from tkc.ir.types import I64

from .host import requirements
from .names import fresh
from .statements import passed

Record = dict[str, object]


def version(plans: Sequence[Plan]) -> int:
    """The oldest that can describe them."""
    return 2 if any(function.maps for plan in plans for function in plan.functions) else 1


def scalar_offsets(function: Function) -> list[int]:
    """Where each scalar lies among the push constants, and then where they end."""
    offsets, end = [], 0
    for size in (passed(var.dtype).bytes for var in function.scalars):
        offsets.append(end + -end % size)
        end = offsets[-1] + size
    return [*offsets, end]


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


class Describer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.names: dict[Var, str] = {p.symbol: p.name for p in plan.params if isinstance(p.symbol, Var)}
        self.names |= {size: size.name for size in plan.sizes}

    def expr(self, expr: Expr) -> object:
        if isinstance(expr, Var):
            return self.names[expr]
        if isinstance(expr, Const):
            return expr.value if expr.dtype == I64 else {"type": expr.dtype.name, "value": _number(expr.value)}
        assert isinstance(expr, Op)
        return {"op": expr.op, "type": expr.dtype.name, "args": self.exprs(expr.args)}

    def exprs(self, exprs: Sequence[Expr]) -> list[object]:
        return [self.expr(expr) for expr in exprs]

    def declare(self, var: Var) -> str:
        return self.names.setdefault(var, fresh(var.name, self.names.values()))

    def steps(self, body: Body) -> list[Record]:
        return [self.step(stmt) for stmt in body]

    def step(self, stmt: Stmt) -> Record:
        match stmt:
            case Launch(function, grid, arguments):
                number = self.plan.functions.index(function)
                return {"do": "launch", "function": number, "grid": self.exprs(grid), "scalars": self.exprs(arguments)}
            case Fill(buffer):
                return {"do": "fill", "binding": self.plan.buffers.index(buffer)}
            case Read(var, buffer):
                return {"do": "read", "binding": self.plan.buffers.index(buffer), "name": self.declare(var)}
            case For(var, start, stop, body):
                name = self.declare(var)
                return {"do": "for", "name": name, "range": self.exprs((start, stop)), "steps": self.steps(body)}
            case While(body):
                return {"do": "repeat", "steps": self.steps(body)}
            case If(condition, body, orelse):
                return {"do": "if", "test": self.expr(condition), "steps": self.steps(body), "else": self.steps(orelse)}
        assert isinstance(stmt, Break)
        return {"do": "break"}

    def function(self, function: Function, entry: str, file: str) -> Record:
        return {
            "file": file,
            "entry": entry,
            "threads": function.threads,
            "shared_bytes": function.shared_bytes,
            "dynamic_shared_bytes": function.dynamic_shared_bytes(self.plan.target),
            "bindings": [self.plan.buffers.index(buffer) for buffer in function.buffers],
            "scalars": [
                {"type": passed(var.dtype).name, "offset": offset}
                for var, offset in zip(function.scalars, scalar_offsets(function))
            ],
            "tensor_maps": [{"binding": self.plan.buffers.index(t.buffer), "box": t.box} for t in function.maps],
        }

    def kernel(self, source: Source, files: Sequence[str]) -> Record:
        """`files` has the source file of each function."""
        plan = self.plan
        roles: dict[Buffer | Var | None, str] = {plan.error: "error"} | {p.symbol: p.mode for p in plan.params}
        return {
            "name": plan.name,
            "doc": plan.doc,
            "features": sorted(source.features),
            "options": source.options,
            "sizes": [size.name for size in plan.sizes],
            "scalars": [
                {"name": p.name, "type": p.symbol.dtype.name, "default": p.default and _number(p.default)}
                for p in plan.params
                if isinstance(p.symbol, Var)
            ],
            "bindings": [
                {"name": b.name, "role": roles.get(b, "scratch"), "type": b.dtype.name, "shape": self.exprs(b.shape)}
                for b in self.plan.buffers
            ],
            "requires": [{"test": self.expr(r.condition), "message": r.message} for r in requirements(plan)],
            "faults": plan.faults,
            "functions": [self.function(*each) for each in zip(plan.functions, source.entries, files, strict=True)],
            "steps": self.steps(plan.steps),
        }
