"""Cutting a kernel into the steps of the host and the functions of the device."""

from dataclasses import dataclass, field, replace
from itertools import groupby

from ..analysis.accesses import map_inside
from ..build import cast, ceil_div, digits, maximum, minimum, negate, product, variable, zero
from ..directives.bind import is_block
from ..directives.refusal import Refusal
from ..facts import Facts
from ..nodes import OFF_CHIP, ONE, ZERO, Alloc, Body, Buffer, Const, Expr, For, If, Kernel, Op, Stmt, Store, Var
from ..plan import HOST_OPERATORS, Fill, Function, Launch, Read
from ..simplify import simplify
from ..target import Target
from ..types import BOOL, I32, I64
from ..walk import breaks, is_static, map_own, reads, rebuffer, statements, subexpressions, uses, writes
from .blocks import has_blocks
from .bulk import tensor_maps
from .checks import Faults
from .function import lower_function
from .widths import Widths


@dataclass
class Host:
    kernel: Kernel
    target: Target
    widths: Widths
    faults: Faults = field(default_factory=Faults)
    scratch: list[Buffer] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)
    touched: set[Var | Buffer] = field(default_factory=set)

    def steps(self, body: Body, facts: Facts) -> Body:
        def on_host(stmt: Stmt) -> bool:
            return has_blocks(stmt) or breaks((stmt,))

        work: list[Stmt] = []
        for stmt in (stmt for stmt in body if not isinstance(stmt, Alloc)):
            work += self._with_host_values(stmt) if on_host(stmt) else (stmt,)
        runs = [(host, tuple(run)) for host, run in groupby(work, lambda s: on_host(s) or isinstance(s, Read))]
        private: dict[int, Body] = {}
        for alloc in (stmt for stmt in body if isinstance(stmt, Alloc)):
            users = [n for n, (_, run) in enumerate(runs) if alloc.buffer in uses(run)]
            if len(users) == 1 and not runs[users[0]][0]:
                private[users[0]] = (*private.get(users[0], ()), alloc)
            else:  # whatever it was declared as, every launch must see it
                on_chip = alloc.buffer.scope not in OFF_CHIP
                common = {alloc.buffer: replace(alloc.buffer, scope="global")} if on_chip else {}
                runs = [(host, rebuffer(run, common)) for host, run in runs]
                self.scratch.append(common.get(alloc.buffer, alloc.buffer))
        steps: Body = ()
        for n, (host, run) in enumerate(runs):
            if not host:
                steps += self._launch([], private.get(n, ()) + run, facts)
            for stmt in run if host else ():
                if isinstance(stmt, For) and is_block(stmt):
                    blocks = [stmt]
                    while isinstance(inner := blocks[-1].body[0], For) and is_block(inner):
                        blocks.append(inner)
                    steps += self._launch(blocks, blocks[-1].body, facts)
                else:
                    self.touched |= uses((stmt,))
                    stmt = map_inside(stmt, facts, self.steps)
                    steps += (replace(stmt, kind="serial") if isinstance(stmt, For) else stmt,)
        return steps

    def _with_host_values(self, stmt: Stmt) -> Body:
        """Has the device work out the bounds and conditions that the host cannot."""
        before: list[Stmt] = []

        def fetch(expr: Expr) -> Expr:
            nodes = list(subexpressions(expr))
            if is_static(expr) and all(
                not e.dtype.is_float and getattr(e, "op", "add") in HOST_OPERATORS for e in nodes
            ):
                return expr
            low, high = Facts().interval(expr)
            narrow = I32 if I32.limits[0] <= low and high <= I32.limits[1] else I64
            buffer, (_, store) = variable("for_host", cast(expr, narrow))
            self.scratch.append(buffer)
            var = Var("decided" if expr.dtype == BOOL else "bound", narrow)
            before.extend((store, Read(var, buffer)))
            return negate(var.equals(0)) if expr.dtype == BOOL else cast(var, I64)

        def visit(outer: Stmt) -> Stmt:
            outer = map_own(outer, fetch)
            if isinstance(outer, For) and is_block(outer) and has_blocks(*outer.body):
                return replace(outer, body=tuple(map(visit, outer.body)))
            return outer

        stmt = visit(stmt)
        return (*before, stmt)

    def _launch(self, blocks: list[For], body: Body, facts: Facts) -> Body:
        fresh = writes(body) - self.touched - {p.symbol for p in self.kernel.params if p.mode == "inout"}
        self.touched |= uses(body)
        match [stmt for stmt in statements(body) if not isinstance(stmt, For | If)]:
            case [Store(target, Const(0) as value)] if target.buffer in fresh and value == zero(value.dtype):
                if not any(isinstance(symbol, Buffer) for symbol in reads(body)) and not target.checked:
                    return (Fill(target.buffer),)
        counts = [simplify(maximum(loop.stop - loop.start, 0), facts) for loop in blocks]
        total, row = simplify(product(counts), facts), Const(self.target.max_blocks)
        block = cast(Op("block_id", (Const(0, I32),), I32), I64)
        grid: tuple[Expr, Expr] = total, ONE
        number, values = Var("block"), []
        folded = self.target.max_blocks < 2**31 - 1 and not facts.interval(total)[1] <= self.target.max_blocks
        if folded:
            block += cast(Op("block_id", (Const(1, I32),), I32), I64) * row
            grid = (
                simplify(minimum(total, row), facts),
                simplify(ceil_div(total, self.target.max_blocks), facts),
            )
        if blocks:
            places = digits(number, counts)
            values = [
                (number, block),
                *((loop.var, place + loop.start) for loop, place in zip(blocks, places, strict=True)),
            ]
        name = self.kernel.name + (f"_{len(self.functions) + 1}" if self.functions else "")
        here = facts.inside(For(number, ZERO, total + row if folded else total, ())).along(blocks)
        lowered = lower_function(body, here, self.target, self.widths, self.faults, values, [number < total] * folded)
        known = {*self.kernel.sizes, *(param.symbol for param in self.kernel.params)}
        if loose := next((b for b in lowered.scratch if not product(b.shape).free <= known), None):
            raise Refusal(f"each block needs its own {loose.name}, but data decides how many there are", subject=loose)
        self.scratch += lowered.scratch
        order = [p.symbol for p in self.kernel.params] + self.scratch + [self.faults.flag]
        used = uses(lowered.body)
        buffers = tuple(symbol for symbol in order if isinstance(symbol, Buffer) and symbol in used)
        scalars = {inner: outer for outer, inner in lowered.scalars.items() if inner in used}
        function = Function(
            name,
            buffers,
            frozenset(writes(lowered.body) & set(buffers)),
            tuple(scalars),
            lowered.threads,
            lowered.shared_bytes,
            lowered.body,
            tensor_maps(lowered.body),
        )
        self.functions.append(function)
        return (Launch(function, grid, tuple(scalars.values())),)
