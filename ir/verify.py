"""Checks the rules of `nodes.py`: types, scopes and ranks. A failure is a fault in tkc, not in the user's kernel."""

from .evaluate import COMPARISONS, FLOAT_OPERATORS, integer_operators
from .nodes import Alloc, Body, Break, Buffer, Const, Expr, For, If, Kernel, Load, Op, Stmt, Store, Var, While
from .printer import show
from .types import BOOL, I64
from .units import MATRIX_AXES
from .walk import writes

_BINARY = "add sub mul div floordiv mod pow min max fmin fmax atan2 bitand bitor bitxor shl shr and or".split()
_ARITY = {**dict.fromkeys([*_BINARY, *COMPARISONS], 2), "fma": 3, "select": 3}
_LOGICAL = {"and", "or", "not", "bitand", "bitor", "bitxor"}
_KINDS = {"serial", "parallel", "unroll", "vectorize", "vthread", "thread", *MATRIX_AXES}
_KINDS |= {f"{level}.{axis}" for level in ("block", "thread") for axis in "xyz"}

Symbols = frozenset[Var | Buffer]


def verify(kernel: Kernel) -> None:
    """Raises `AssertionError` at the first broken rule."""
    _Verifier(kernel).run()


def _expect(holds: object, problem: str, node: Expr | Stmt) -> None:
    if not holds:
        raise AssertionError(f"invalid IR: {problem} in `{show(node).splitlines()[0]}`")


class _Verifier:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.sizes: Symbols = frozenset(kernel.sizes)
        self.scalars: Symbols = frozenset(param.symbol for param in kernel.params if param.mode == "scalar")
        self.read_only = {param.symbol for param in kernel.params if param.mode == "in"}
        self.typed: set[Expr] = set()

    def run(self) -> None:
        symbols = [param.symbol for param in self.kernel.params]
        for buffer in symbols:
            if isinstance(buffer, Buffer):
                self.shape(buffer)
        for require in self.kernel.requires:
            self.expr(require.condition, self.sizes | self.scalars)
            _expect(require.condition.dtype == BOOL, "a condition that is no bool", require.condition)
        self.body(self.kernel.body, self.sizes | set(symbols), looping=False)

    def shape(self, buffer: Buffer, others: Symbols = frozenset()) -> None:
        for extent in buffer.shape:
            self.expr(extent, self.sizes | others)
            _expect(extent.dtype == I64, "an extent that is no i64", extent)

    def body(self, body: Body, visible: Symbols, looping: bool) -> None:
        for stmt in body:
            match stmt:
                case Alloc(buffer):
                    _expect(buffer not in visible, "a second declaration", stmt)
                    self.shape(buffer, self.scalars)
                    visible |= {buffer}
                case Store(target, value):
                    self.expr(target, visible)
                    self.expr(value, visible)
                    _expect(target.dtype == value.dtype, f"{value.dtype} stored to {target.dtype}", stmt)
                    writable = target.buffer not in self.read_only and target.buffer.scope != "constant"
                    _expect(writable, "a store to a read-only tensor", stmt)
                case For(var, start, stop, inner, kind):
                    self.expr(start, visible)
                    self.expr(stop, visible)
                    _expect(var.dtype == start.dtype == stop.dtype == I64, "a bound that is no i64", stmt)
                    _expect(var not in visible, "a variable that is already in scope", stmt)
                    _expect(kind in _KINDS, f"the unknown kind {kind}", stmt)
                    _expect(not (start.free | stop.free) & writes(inner), "a bound that the body writes", stmt)
                    self.body(inner, visible | {var}, True)
                case While(inner):
                    self.body(inner, visible, True)
                case If(condition, yes, no):
                    self.expr(condition, visible)
                    _expect(condition.dtype == BOOL, "a condition that is no bool", stmt)
                    self.body(yes, visible, looping)
                    self.body(no, visible, looping)
                case _:
                    _expect(isinstance(stmt, Break) and looping, "a statement out of place", stmt)

    def expr(self, expr: Expr, visible: Symbols) -> None:
        for symbol in expr.free - visible:
            _expect(isinstance(symbol, Buffer) and symbol.scope == "constant", f"{symbol.name} out of scope", expr)
        self.types(expr)

    def types(self, expr: Expr) -> None:
        if expr in self.typed:
            return
        self.typed.add(expr)
        for operand in expr.operands:
            self.types(operand)
        if isinstance(expr, Const) and not expr.dtype.is_float:
            low, high = expr.dtype.limits
            _expect(isinstance(expr.value, int) and low <= expr.value <= high, f"no value of {expr.dtype}", expr)
        elif isinstance(expr, Load):
            _expect(len(expr.indices) == len(expr.buffer.shape), "the wrong number of indices", expr)
            _expect(all(index.dtype == I64 for index in expr.indices), "an index that is no i64", expr)
            _expect(expr.dtype == expr.buffer.dtype, "a load of another type than its buffer", expr)
        elif isinstance(expr, Op):
            _expect(len(expr.args) == _ARITY.get(expr.op, 1), "the wrong number of operands", expr)
            signature = f"{expr.op}({', '.join(str(arg.dtype) for arg in expr.args)}) -> {expr.dtype}"
            _expect(_well_typed(expr), signature, expr)


def _well_typed(expr: Op) -> bool:
    op, types = expr.op, [arg.dtype for arg in expr.args]
    operand = types[0]
    if op in ("cast", "bitcast"):
        return op == "cast" or operand.bits == expr.dtype.bits
    if op == "select":
        return types == [BOOL, expr.dtype, expr.dtype]
    result = BOOL if op in COMPARISONS or op in ("isnan", "isinf") else operand
    if set(types) != {operand.widened} or expr.dtype != result:
        return False
    if op in COMPARISONS:
        return True
    if operand.is_float:
        return op in FLOAT_OPERATORS or op == "fma"
    return op in _LOGICAL if operand == BOOL else op in integer_operators(operand.bits) and op != "not"
