"""Computing in 32 bits wherever the values fit.

With symbolic sizes a value is bounded by a polynomial in them. The plan requires the greatest of those
polynomials to stay below 2^31.
"""

from dataclasses import dataclass, field, replace
from functools import reduce
from math import ceil

from ..analysis.accesses import map_inside, operand_paths, placed
from ..analysis.reductions import Update, reduction_in
from ..build import cast, product
from ..facts import Facts, loops_on
from ..linear import linear
from ..nodes import (
    Alloc,
    Body,
    Buffer,
    Const,
    Expr,
    For,
    Kernel,
    Load,
    Op,
    Require,
    Stmt,
    Store,
    Var,
    While,
    scalars_of,
    tensors_of,
)
from ..plan import Let
from ..target import Target
from ..types import I32, I64, DType
from ..walk import declared, expressions, loops, map_own, reads, statements, transform, with_operands

Polynomial = dict[tuple[Var, ...], float]  # each product of sizes, with its coefficient
LIMIT = 2**31 - 1
WRAPPING = ("add", "sub", "mul", "neg")
BOUNDED = ("floordiv", "mod", "min", "max", "abs", "select", "broadcast", "pack", "bitand", "bitor", "bitxor")
COMPARISONS = ("lt", "le", "eq", "ne")


def _merge(a: Polynomial, b: Polynomial, how: str) -> Polynomial:
    if how == "mul":
        terms = ({tuple(sorted(x + y, key=lambda v: v.name)): c * d} for x, c in a.items() for y, d in b.items())
        return reduce(lambda total, term: _merge(total, term, "add"), terms, {})
    return {key: a.get(key, 0) + b.get(key, 0) if how == "add" else max(a.get(key, 0), b.get(key, 0)) for key in a | b}


@dataclass
class Widths:
    kernel: Kernel
    target: Target
    needed: Polynomial = field(default_factory=dict)
    variables: dict[Buffer, Polynomial | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.limited = set(self.kernel.sizes)
        if self.target.language == "glsl" and "shaderInt64" not in self.target.features:
            self.limited |= {var for var in scalars_of(self.kernel.params).values() if var.dtype == I32}
        tensors = [*tensors_of(self.kernel.params), *declared(self.kernel.body)]
        counts = [self.magnitude(product(tensor.shape), Facts.of(self.kernel)) or {} for tensor in tensors]
        self.products = [key for count in counts for key in count]

    def requirement(self) -> list[Require]:
        if not self.needed.keys() - {()}:
            return []
        terms = (
            product(v if v.dtype == I64 else Op("abs", (cast(v, I64),), I64) for v in key) * ceil(c)
            for key, c in self.needed.items()
        )
        total = linear(reduce(lambda a, b: a + b, terms)).expr
        return [
            Require(total <= LIMIT, "the sizes are too large for code with 32-bit indices", self.kernel.span, "limit")
        ]

    def magnitude(self, expr: Expr, facts: Facts) -> Polynomial | None:
        """A bound on the absolute value."""
        if isinstance(expr, Var) and expr in self.limited:
            return {(expr,): 1}
        if isinstance(expr, Load) and expr.buffer in self.variables:
            return self.variables[expr.buffer]
        low, high = facts.interval(expr)
        if max(-low, high) < LIMIT:
            return {(): max(-low, high)}
        parts: list[Expr] = []
        how = "max"
        match expr:
            case Var() if (span := facts.ranges.get(expr)) and span.high:
                parts = [span.low.expr, span.high.expr]
            case Op("floordiv", (a, Const(int(d)))) if d > 0:
                whole = self.magnitude(a, facts)
                return whole and _merge({key: c / d for key, c in whole.items()}, {(): 1}, "add")
            case Op("add" | "sub" | "mul" as op, args):
                parts, how = list(args), "mul" if op == "mul" else "add"
            case Op("floordiv" | "neg" | "abs" | "lanes" | "shuffle", (a, *_)) | Op("mod", (_, a)):
                parts = [a]
            case Op("cast", (a,)) if not a.dtype.is_float and expr.dtype.scalar == I64:
                parts = [a]
            case Op("min" | "max" | "broadcast" | "pack", args) | Op("select", (_, *args)):
                parts = list(args)
        found = [self.magnitude(part, facts) for part in parts]
        known = [bound for bound in found if bound is not None]
        return reduce(lambda a, b: _merge(a, b, how), known) if parts and len(known) == len(found) else None

    def allows(self, bound: Polynomial | None) -> bool:
        """Whether a bound is small for tensors of any usual size. If so, the plan will require that."""
        if bound is None or bound.get((), 0) > (LIMIT if len(bound) == 1 else 2**24):
            return False
        for key, coefficient in bound.items():
            divides = len(key) < 2 or any(all(key.count(v) <= whole.count(v) for v in key) for whole in self.products)
            if key and (coefficient > 2**16 or not divides):
                return False
        if bound.keys() - {()}:
            self.needed = _merge(self.needed, bound, "max")
        return True

    def fits(self, expr: Expr, facts: Facts) -> bool:
        low, high = facts.interval(expr)
        return (low >= -LIMIT - 1 and high <= LIMIT) or self.allows(self.magnitude(expr, facts))

    def narrow_variables(self, body: Body, facts: Facts) -> Body:
        """Keeps in `i32` the `i64` variables that only hold indices or count iterations."""
        stores = [(stmt, path) for stmt, path in placed(body) if isinstance(stmt, Store) and stmt.target.dtype == I64]
        candidates = [
            buffer for buffer in dict.fromkeys(s.target.buffer for s, _ in stores) if buffer in declared(body)
        ]
        for buffer in candidates:
            self.variables[buffer] = None
            start: Polynomial | None = {}
            steps: Polynomial | None = {}
            for stmt, path in ((stmt, path) for stmt, path in stores if stmt.target.buffer is buffer):
                here, update = facts.along(path), reduction_in(stmt)
                if isinstance(update, Update) and update.op == "add" and not any(isinstance(x, While) for x in path):
                    trips = product(loop.stop - loop.start for loop in loops_on(path))
                    bound = self.magnitude(trips * update.operands[0], here)
                    steps = None if bound is None or steps is None else _merge(steps, bound, "add")
                else:
                    extreme = isinstance(update, Update) and update.op in ("min", "max")
                    bound = self.magnitude(update.operands[0] if update and extreme else stmt.value, here)
                    start = None if bound is None or start is None else _merge(start, bound, "max")
            if start is not None and steps is not None and self.allows(total := _merge(start, steps, "add")):
                self.variables[buffer] = total
        narrow = {old: replace(old, dtype=I32) for old in candidates if self.variables[old] is not None}
        self.variables = {new: self.variables[old] for old, new in narrow.items()}
        stored = {stmt.value for stmt, _ in stores if stmt.target.buffer in narrow}

        def read(expr: Expr) -> Expr:
            if expr.free.isdisjoint(narrow):
                return expr
            if (
                isinstance(expr, Op)
                and expr.op in COMPARISONS
                and all(arg in stored or (isinstance(arg, Load) and arg.buffer in narrow) for arg in expr.args)
            ):
                return with_operands(expr, tuple(to_narrow(read(arg)) for arg in expr.args))
            expr = with_operands(expr, tuple(map(read, expr.operands)))
            return (
                cast(replace(expr, buffer=narrow[expr.buffer], dtype=I32), I64)
                if isinstance(expr, Load) and expr.buffer in narrow
                else expr
            )

        def to_narrow(expr: Expr) -> Expr:
            return (
                expr.args[0]
                if isinstance(expr, Op) and expr.op == "cast" and expr.args[0].dtype == I32
                else cast(expr, I32)
            )

        def statement(stmt: Stmt) -> Body:
            if isinstance(stmt, Alloc):
                return (replace(stmt, buffer=narrow.get(stmt.buffer, stmt.buffer)),)
            if isinstance(stmt, Store) and stmt.target.buffer in narrow:
                target = to_narrow(read(stmt.target))
                assert isinstance(target, Load)
                update = reduction_in(stmt)
                if isinstance(update, Update):
                    return update.merge([target], [to_narrow(read(update.operands[0]))])
                return (Store(target, to_narrow(read(stmt.value))),)
            return (map_own(stmt, read),)

        return transform(body, statement) if narrow else body

    def narrow(self, body: Body, facts: Facts) -> tuple[Body, dict[Var, Var]]:
        """Also gives the variables from outside the body, and what they are called in it now."""
        own = {loop.var for loop in loops(body)} | {s.var for s in statements(body) if isinstance(s, Let)}
        outside = [symbol for symbol in reads(body) if isinstance(symbol, Var) and symbol not in own]
        order = [*(p.symbol for p in self.kernel.params), *self.kernel.sizes]
        outside.sort(key=lambda var: (order.index(var) if var in order else len(order), var.name))
        names = {var: Var(var.name, I32) if var.dtype == I64 and self.fits(var, facts) else var for var in outside}
        scalars = dict(names)

        def small(dtype: DType) -> DType:
            return I32.vector(dtype.lanes)

        def value(expr: Expr, here: Facts, low_bits: bool = False) -> Expr:
            """The same value, as an `i32` if it is an `i64` that fits or if only its `low_bits` matter."""
            wide = expr.dtype.scalar == I64
            match expr:
                case Var():
                    return names.get(expr, expr)
                case Const(int(number)) if wide and (low_bits or abs(number) <= LIMIT):
                    return Const((number + 2**31) % 2**32 - 2**31, I32)
                case Load():
                    short = bool(expr.indices) and self.fits(product(expr.buffer.shape), here)
                    indices = (value(index, here, short) for index in expr.indices)
                    return with_operands(expr, tuple(cast(index, I32) if short else index for index in indices))
                case Op("lanes", (whole, *chosen)):
                    whole = value(whole, here)
                    return Op("lanes", (whole, *chosen), whole.dtype.vector(expr.dtype.lanes))
                case Op("cast", (operand,)):
                    operand = value(operand, here, expr.dtype.is_integer and expr.dtype.bits <= 32)
                    fitting = wide and not operand.dtype.is_float and operand.dtype.limits[1] <= LIMIT
                    return cast(operand, small(expr.dtype) if fitting else expr.dtype)
                case Op(op, args):
                    pass
                case _:
                    return expr
            integers = [n for n, arg in enumerate(args) if arg.dtype.scalar == I64]
            fitting = wide and op in WRAPPING + BOUNDED and self.fits(expr, here)
            wrapping = low_bits and wide and (op in WRAPPING or op == "select") and not fitting
            new = [value(operand, here.along(path), wrapping) for operand, path in operand_paths(expr)]
            narrow = wrapping or ((fitting or op in COMPARISONS) and all(new[n].dtype.bits == 32 for n in integers))
            for n in integers:
                new[n] = cast(new[n], small(args[n].dtype) if narrow else args[n].dtype)
            exact = wide and not wrapping and op in WRAPPING and (fitting or not here.may_wrap(expr))
            if wide and op in ("floordiv", "mod") and expr.dtype.lanes == 1 and not any(map(here.may_wrap, args)):
                exact = here.nonnegative(linear(args[0])) and here.nonnegative(linear(args[1]) - 1)
            result = Op(op, tuple(new), small(expr.dtype) if narrow and wide else expr.dtype, exact)
            return cast(result, small(expr.dtype)) if fitting else result

        def visit(stmts: Body, here: Facts) -> Body:
            result: list[Stmt] = []
            for stmt in stmts:
                if isinstance(stmt, For | Let):
                    short = isinstance(stmt, Let) and self.fits(stmt.var, here)
                    ends = [value(end, here, short) for end in expressions(stmt)]
                    short |= all(end.dtype == I32 for end in ends)
                    names[stmt.var] = var = Var(stmt.var.name, I32 if short else I64)
                    ends = [cast(end, var.dtype) for end in ends]
                    if isinstance(stmt, For):
                        stmt = For(var, ends[0], ends[1], visit(stmt.body, here.inside(stmt)), stmt.kind)
                    result.append(Let(var, ends[0]) if isinstance(stmt, Let) else stmt)
                else:
                    result.append(map_own(map_inside(stmt, here, visit), lambda e: cast(value(e, here), e.dtype)))
            return tuple(result)

        return visit(body, facts), scalars
