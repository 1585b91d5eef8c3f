"""Computing in 32 bits wherever the values fit."""

from dataclasses import replace

from ..analysis.accesses import map_inside, operand_paths, placed
from ..analysis.reductions import Update, reduction_in
from ..build import cast, product
from ..facts import Facts, loops_on
from ..linear import linear
from ..nodes import Alloc, Body, Const, Expr, For, Load, Op, Stmt, Store, Var, While
from ..plan import Let
from ..types import I32, I64, DType
from ..walk import declared, expressions, loops, map_own, reads, statements, transform, with_operands
from .widths import LIMIT, Polynomial, Widths, combine

WRAPPING = ("add", "sub", "mul", "neg")
BOUNDED = ("floordiv", "mod", "min", "max", "abs", "select", "broadcast", "pack", "bitand", "bitor", "bitxor")
SHIFTS = ("shl", "shr")
COMPARISONS = ("lt", "le", "eq", "ne")


def narrow_variables(body: Body, facts: Facts, widths: Widths) -> Body:
    """Keeps in `i32` the `i64` variables that only hold indices or count iterations."""
    stores = [(stmt, path) for stmt, path in placed(body) if isinstance(stmt, Store) and stmt.target.dtype == I64]
    candidates = [buffer for buffer in dict.fromkeys(s.target.buffer for s, _ in stores) if buffer in declared(body)]
    for buffer in candidates:
        widths.variables[buffer] = None
        start: Polynomial | None = {}
        steps: Polynomial | None = {}
        for stmt, path in ((stmt, path) for stmt, path in stores if stmt.target.buffer is buffer):
            here, update = facts.along(path), reduction_in(stmt)
            if isinstance(update, Update) and update.op == "add" and not any(isinstance(x, While) for x in path):
                trips = product(loop.stop - loop.start for loop in loops_on(path))
                bound = widths.magnitude(trips * update.operands[0], here)
                steps = None if bound is None or steps is None else combine(steps, bound, "add")
            else:
                extreme = isinstance(update, Update) and update.op in ("min", "max")
                bound = widths.magnitude(update.operands[0] if update and extreme else stmt.value, here)
                start = None if bound is None or start is None else combine(start, bound, "max")
        if start is not None and steps is not None and widths.allows(total := combine(start, steps, "add")):
            widths.variables[buffer] = total
    narrow = {old: replace(old, dtype=I32) for old in candidates if widths.variables[old] is not None}
    widths.variables = {new: widths.variables[old] for old, new in narrow.items()}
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


def narrow(body: Body, facts: Facts, widths: Widths) -> tuple[Body, dict[Var, Var]]:
    """Also gives the variables from outside the body, and what they are called in it now."""
    own = {loop.var for loop in loops(body)} | {s.var for s in statements(body) if isinstance(s, Let)}
    outside = [symbol for symbol in reads(body) if isinstance(symbol, Var) and symbol not in own]
    order = [*(p.symbol for p in widths.kernel.params), *widths.kernel.sizes]
    outside.sort(key=lambda var: (order.index(var) if var in order else len(order), var.name))
    names = {var: Var(var.name, I32) if var.dtype == I64 and widths.fits(var, facts) else var for var in outside}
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
            case Load(buffer, (Op("add" | "sub" | "mul") as index,)) if (
                widths.target.kind == "cpu" and buffer.scope != "local" and index.dtype == I64
            ):
                return with_operands(expr, (offset(index, here),))
            case Load():
                short = bool(expr.indices) and widths.fits(product(expr.buffer.shape), here)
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
        fitting = wide and op in WRAPPING + BOUNDED + SHIFTS and widths.fits(expr, here)
        wrapping = low_bits and wide and (op in WRAPPING or op == "select") and not fitting
        new = [value(operand, here.along(path), wrapping) for operand, path in operand_paths(expr)]
        narrow = wrapping or ((fitting or op in COMPARISONS) and all(new[n].dtype.bits == 32 for n in integers))
        for n in integers:
            kept = args[n] if isinstance(args[n], Const) else cast(new[n], args[n].dtype)
            new[n] = cast(new[n], small(args[n].dtype)) if narrow else kept
        exact = wide and not wrapping and op in WRAPPING and (fitting or not here.may_wrap(expr))
        if wide and op in ("floordiv", "mod") and expr.dtype.lanes == 1 and not any(map(here.may_wrap, args)):
            exact = here.nonnegative(linear(args[0])) and here.nonnegative(linear(args[1]) - 1)
        result = Op(op, tuple(new), small(expr.dtype) if narrow and wide else expr.dtype, exact)
        return cast(result, small(expr.dtype)) if fitting else result

    def offset(index: Expr, here: Facts) -> Expr:
        """A CPU's addresses are summed in 64 bits, so that its compiler can step pointers through a loop."""
        if isinstance(index, Op) and index.op in WRAPPING:
            return Op(index.op, tuple(offset(arg, here) for arg in index.args), I64, not here.may_wrap(index))
        return index if isinstance(index, Const) else cast(value(index, here), I64)

    def visit(stmts: Body, here: Facts) -> Body:
        result: list[Stmt] = []
        for stmt in stmts:
            if isinstance(stmt, For | Let):
                short = isinstance(stmt, Let) and widths.fits(stmt.var, here)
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
