"""Vector loops on a CPU: every operation works on all the lanes, and branches become masks."""

from dataclasses import dataclass, field, replace

from ..analysis.accesses import accesses, map_loops, operand_paths, placed
from ..build import all_of, guarded, loop_over, negate, product, select, within, zero
from ..evaluate import evaluate
from ..facts import Facts, extent_of
from ..linear import Linear
from ..nodes import FALSE, ZERO, Alloc, Body, Break, Buffer, Const, Expr, For, If, Load, Op, Stmt, Store, Var, While
from ..plan import Atomic, Barrier
from ..simplify import flat_form, holds, simplify
from ..types import BOOL, F16
from ..walk import (
    breaks,
    declared,
    evaluated,
    expressions,
    is_static,
    loads,
    redirect,
    statements,
    substitute,
    substitute_in,
    transform,
    uses,
    writes,
)
from .collectives import communicates

CLOSE = 4  # elements from one lane to the next, up to which whole vectors beat single loads
Mask = tuple[Expr, ...]  # conditions on one lane, all of which must hold


def vector_math(body: Body, facts: Facts) -> Body:
    used = {symbol for symbol in uses(body) if isinstance(symbol, Buffer) and symbol.shape and symbol.dtype != BOOL}
    outside = {buffer for buffer in used - declared(body) if buffer.scope not in ("shared", "constant")}
    inputs = outside - writes(body)

    def widen(loop: For, here: Facts) -> Body:
        inner = [stmt for stmt in statements(loop.body) if isinstance(stmt, For) and stmt.kind == "vectorize"]
        if not loop.independent or inner or _has_vectors(loop) or (communicates(loop) and not _shuffles_lanes(loop)):
            return (loop,)
        if any(a.write and loop.var not in a.load.free for a in accesses(loop.body, lambda b: b.scope == "shared")):
            return (loop,)  # each iteration stages its own copy in the one array
        widener = Widener(loop, outside, inputs)
        return widener.body(widener.spread_variables(transform(loop.body, widener.counted)), here.inside(loop), ())

    return map_loops(body, facts, lambda loop: loop.kind == "vectorize", widen)


def _has_vectors(loop: For) -> bool:
    return any(isinstance(stmt, Store) and stmt.value.dtype.lanes > 1 for stmt in statements(loop.body))


def _shuffles_lanes(loop: For) -> bool:
    """Whether the loop's only communication is a collective over its own lanes."""
    return not any(isinstance(stmt, Barrier) for stmt in statements(loop.body)) and all(
        node.args[1].free == {loop.var}
        for node in evaluated(loop.body)
        if isinstance(node, Op) and node.op == "shuffle"
    )


@dataclass
class Widener:
    loop: For
    globals: set[Buffer]
    inputs: set[Buffer]  # those that no block writes, so that any element may be read
    setup: list[Stmt] = field(default_factory=list)  # what the statement being widened needs before it
    running: list[Load] = field(default_factory=list)  # for each loop with a `break`, the lanes still in it
    uniform: set[Buffer] = field(default_factory=set)  # the loop's variables that are the same in all lanes

    def __post_init__(self) -> None:
        self.lane, self.count = self.loop.var, extent_of(self.loop) or 1

    def counted(self, stmt: Stmt) -> Body:
        """A loop whose bounds may differ between lanes runs until every lane has left it."""
        varying = {self.lane, *declared(self.loop.body)}
        if not isinstance(stmt, For) or all(bound.free.isdisjoint(varying) for bound in expressions(stmt)):
            return (stmt,)
        turn = Var("turn")
        value = stmt.start + turn
        inner = transform(substitute_in(stmt.body, {stmt.var: value}), self.counted)  # whose bounds may now differ too
        body = (If(stmt.stop <= value, (Break(),)), *inner)
        return loop_over(
            turn, 2**31 - 1 if Facts().interval(stmt.stop - stmt.start)[1] < 2**31 else 2**62, body, independent=False
        )

    def spread_variables(self, body: Body) -> Body:
        """Gives an element for each lane to the variables that may differ between lanes."""
        varying: set[Var | Buffer] = {self.lane}
        stores = [(stmt, path) for stmt, path in placed(body) if isinstance(stmt, Store | Atomic)]
        own = declared(body)
        while grown := {
            stmt.target.buffer
            for stmt, path in stores
            if stmt.target.buffer in own - varying
            if any(
                not expr.free.isdisjoint(varying)
                for expr in (*expressions(stmt), *(x for x in path if isinstance(x, Expr)))
            )
            or any(breaks(step.body) for step in path if not isinstance(step, Expr))
        }:
            varying |= grown
        arrays = {
            b: replace(b, shape=(*b.shape, self.loop.stop), scope="local") for b in varying if isinstance(b, Buffer)
        }
        body = redirect(
            body, arrays, lambda load: replace(load, buffer=arrays[load.buffer], indices=(*load.indices, self.lane))
        )
        self.uniform = own - varying
        return transform(body, lambda s: (Alloc(arrays.get(s.buffer, s.buffer)) if isinstance(s, Alloc) else s,))

    def body(self, stmts: Body, facts: Facts, mask: Mask) -> Body:
        result: list[Stmt] = []
        for stmt in stmts:
            outer, self.setup = self.setup, []
            made = self.statement(stmt, facts, mask)
            result += (*self.setup, *made)
            self.setup = outer
        return tuple(result)

    def statement(self, stmt: Stmt, facts: Facts, mask: Mask) -> Body:
        match stmt:
            case Store(target, value) if target.buffer in self.uniform:
                return (Store(target, self.scalar(value, facts, mask)),)
            case Store() | Atomic():
                return self.store(stmt, facts, mask)
            case If(condition, yes, no) if self.lane not in condition.free:
                branches = (
                    self.body(yes, facts.assuming(condition), mask),
                    self.body(no, facts.assuming(negate(condition)), mask),
                )
                return (If(self.scalar(condition, facts, mask), *branches),)
            case If(condition, yes, no):
                if not is_static(condition):
                    condition = self.keep("taken", self.vector(condition, facts, mask))
                return self.masked(yes, facts, (*mask, condition)) + self.masked(no, facts, (*mask, negate(condition)))
            case For() | While() if breaks(stmt.body):
                self.running.append(running := self.keep("running", self.vector(all_of(mask), facts, ())))
                body = self.body(stmt.body, facts.along([stmt]), (running,))
                self.running.pop()
                return (replace(stmt, body=(If(negate(self.some((running,), facts)), (Break(),)), *body)),)
            case For() | While():
                return (replace(stmt, body=self.body(stmt.body, facts.along([stmt]), mask)),)
            case Break():
                return self.store(Store(self.running[-1], FALSE), facts, mask)
        return (stmt,)

    def masked(self, stmts: Body, facts: Facts, mask: Mask) -> Body:
        body = self.body(stmts, facts, mask)
        costly = any(isinstance(stmt, For | While) for stmt in statements(body))
        return guarded([self.some(mask, facts)] * costly, body)

    def some(self, mask: Mask, facts: Facts) -> Expr:
        return Op("any", (self.vector(all_of(mask), facts, ()),), BOOL)

    def only(self, value: Expr, facts: Facts, mask: Mask) -> Expr:
        return Op("masked", (value, self.vector(all_of(mask), facts, ())), value.dtype)

    def read_where(self, whole: Load, facts: Facts, mask: Mask) -> Expr:
        """Only 32-bit lanes have a quick masked load, so others read the whole vector if it lies in their tensor."""
        masked = self.only(whole, facts, mask)
        if whole.dtype.bits == 32 or whole.buffer not in self.inputs or not all(map(is_static, whole.indices)):
            return masked
        place, count = flat_form(whole, facts).expr, product(whole.buffer.shape)
        plain = replace(whole, indices=(*[ZERO] * (len(whole.indices) - 1), place))
        array = Buffer(whole.buffer.name, whole.dtype.scalar, (self.loop.stop,), "local")
        cell, inside = Load(array, (ZERO,), whole.dtype), simplify(within([place], [count - (self.count - 1)]), facts)
        self.setup += (Alloc(array), If(inside, (Store(cell, plain),), (Store(cell, masked),)))
        return cell

    def keep(self, name: str, value: Expr) -> Load:
        """Stores a vector, and gives one lane's element of it."""
        array = Buffer(name, value.dtype.scalar, (self.loop.stop,), "local")
        self.setup += (Alloc(array), Store(Load(array, (ZERO,), value.dtype), value))
        return array[self.lane]

    def each_lane(self, body: Body, mask: Mask) -> Body:
        lane = Var(self.lane.name)
        return loop_over(lane, self.count, substitute_in(guarded(mask, body), {self.lane: lane}), independent=False)

    def run(self, load: Load, facts: Facts) -> Load | None:
        """The vector access, if the lanes' elements are consecutive."""
        if flat_form(load, facts).stride(self.lane) != Linear({}, 1):
            return None
        indices = tuple(substitute(index, {self.lane: ZERO}) for index in load.indices)
        return Load(load.buffer, indices, load.dtype.vector(self.count))

    def gathered(self, load: Load, facts: Facts) -> tuple[Expr, ...]:
        """Each lane's element. Those that lie close together are picked from whole vectors."""
        lanes = tuple(simplify(substitute(load, {self.lane: Const(n)}), facts) for n in range(self.count))
        forms = [flat_form(lane, facts) for lane in lanes if isinstance(lane, Load)]
        low, high = (end(form.const for form in forms) for end in (min, max))
        near = all(form.terms == forms[0].terms for form in forms) and 4 <= high - low + 1 <= CLOSE * self.count
        if not near or load.buffer not in self.inputs:
            return lanes
        span = high - low + 1
        dtype = load.dtype.vector(min(self.count, 1 << span.bit_length() - 1))
        starts = [min(start, span - dtype.lanes) for start in range(0, span, dtype.lanes)]
        array = Buffer(f"{load.buffer.name}_near", load.dtype, (Const(len(starts)), Const(dtype.lanes)), "local")
        self.setup.append(Alloc(array))
        for n, start in enumerate(starts):
            place = *[ZERO] * (len(load.indices) - 1), Linear(forms[0].terms, low + start).expr
            self.setup.append(Store(Load(array, (Const(n), ZERO), dtype), Load(load.buffer, place, dtype)))
        rows = [(form.const - low) // dtype.lanes for form in forms]
        return tuple(array[Const(n), Const(form.const - low - starts[n])] for n, form in zip(rows, forms, strict=True))

    def steered(self, load: Load, facts: Facts) -> Load:
        """A lane that is switched off reads the start of an axis in place of leaving it, and so needs no branch."""

        def inside(index: Expr, extent: Expr) -> Expr:
            if holds(valid := within([index], [extent]), facts):
                return index
            index = select(valid, index, zero(index.dtype))
            return self.keep("at", self.vector(index, facts, ())) if self.lane in index.free else index

        return replace(load, indices=tuple(map(inside, load.indices, load.buffer.shape)))

    def safe(self, expr: Expr, facts: Facts, mask: Mask) -> bool:
        """Whether the lanes that are switched off can make an expression's reads too."""
        return not mask or all(holds(within(load.indices, load.buffer.shape), facts) for load in loads(expr))

    def scalar(self, expr: Expr, facts: Facts, mask: Mask) -> Expr:
        return expr if self.safe(expr, facts, mask) else select(self.some(mask, facts), expr, zero(expr.dtype))

    def store(self, stmt: Store | Atomic, facts: Facts, mask: Mask) -> Body:
        value, whole = self.vector(stmt.value, facts, mask), self.run(stmt.target, facts)
        if whole and isinstance(stmt, Store):
            if not mask:
                return (Store(whole, value),)
            if whole.buffer.scope == "local" and self.safe(stmt.target, facts, mask):
                return (Store(whole, select(self.vector(all_of(mask), facts, ()), value, whole)),)
            if whole.buffer in self.globals and all(self.safe(index, facts, mask) for index in stmt.target.indices):
                return (Store(whole, self.only(value, facts, mask)),)
        return self.each_lane((replace(stmt, value=self.keep("value", value)),), mask)

    def vector(self, expr: Expr, facts: Facts, mask: Mask) -> Expr:
        dtype = expr.dtype.vector(self.count)
        half = isinstance(expr, Op) and expr.op == "cast" and expr.args[0].dtype == F16  # one instruction in a vector
        if self.lane not in expr.free and not half:
            return Op("broadcast", (self.scalar(expr, facts, mask),), dtype)
        if expr.free == {self.lane} and (isinstance(expr, Var) or expr.dtype == BOOL):
            return Op(
                "pack", tuple(Const(evaluate(expr, {self.lane: n}), expr.dtype) for n in range(self.count)), dtype
            )
        match expr:
            case Load() if not self.safe(expr, facts, mask):
                steady = all(self.safe(index, facts, mask) for index in expr.indices)
                if steady and expr.buffer in self.globals and (whole := self.run(expr, facts)):
                    return self.read_where(whole, facts, mask)
                if steady and expr.buffer in self.inputs and all(holds(n > 0, facts) for n in expr.buffer.shape):
                    return Op("pack", self.gathered(self.steered(expr, facts), facts), dtype)
                cell = self.keep(expr.buffer.name, Op("broadcast", (zero(expr.dtype),), dtype))
                self.setup += self.each_lane((Store(cell, expr),), mask)
                return Load(cell.buffer, (ZERO,), dtype)
            case Load():
                return self.run(expr, facts) or Op("pack", self.gathered(expr, facts), dtype)
            case Op("select", (condition, yes, no)) if (
                self.lane not in condition.free and is_static(no) and not is_static(yes)
            ):
                cell = self.keep("chosen", self.vector(no, facts, mask))  # a branch spares the lanes a mask
                taken = self.body((If(condition, (Store(cell, yes),)),), facts, mask)
                self.setup += taken
                return Load(cell.buffer, (ZERO,), dtype)
            case Op("shuffle", (value, source)):
                sources = (Const(evaluate(source, {self.lane: n})) for n in range(self.count))
                return Op("lanes", (self.vector(value, facts, ()), *sources), dtype)
        assert isinstance(expr, Op)
        return Op(
            expr.op, tuple(self.vector(operand, facts, mask + path) for operand, path in operand_paths(expr)), dtype
        )
