"""The IR as `.tk` text.

A kernel prints as a file that parses back to the same meaning. Anything less prints for people: with the author's
names, and without the conversions that the language makes by itself.
"""

import keyword
import math
import unicodedata
from collections.abc import Iterator

from .evaluate import converter
from .nodes import (
    FALSE,
    ZERO,
    Alloc,
    Body,
    Break,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Kernel,
    Load,
    Number,
    Op,
    Param,
    Stmt,
    Store,
    Var,
    While,
)
from .plan import Atomic, Barrier, Fill, Launch, Let, Read
from .types import BOOL, DTYPES, I64, DType
from .walk import expressions, statements, subexpressions

_SELECT, _OR, _AND, _NOT, _COMPARE, _BITOR, _BITXOR, _BITAND, _SHIFT, _SUM, _PRODUCT, _UNARY, _POWER, _ATOM = range(14)

_INFIX = {
    "or": ("or", _OR), "and": ("and", _AND), "pow": ("**", _POWER),
    "lt": ("<", _COMPARE), "le": ("<=", _COMPARE), "eq": ("==", _COMPARE), "ne": ("!=", _COMPARE),
    "bitor": ("|", _BITOR), "bitxor": ("^", _BITXOR), "bitand": ("&", _BITAND),
    "shl": ("<<", _SHIFT), "shr": (">>", _SHIFT), "add": ("+", _SUM), "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT), "div": ("/", _PRODUCT), "floordiv": ("//", _PRODUCT), "mod": ("%", _PRODUCT),
}  # fmt: skip
_PREFIX = {"neg": ("-", _UNARY), "invert": ("~", _UNARY), "not": ("not ", _NOT)}

Text = tuple[str, int]  # with the precedence of its outermost operator


def show(node: Expr | Stmt | Body | Kernel) -> str:
    printer = _Printer(exact=isinstance(node, Kernel))
    if isinstance(node, Kernel):
        return "\n".join(printer.kernel(node)) + "\n"
    if isinstance(node, Expr):
        return printer.free(node)
    return "\n".join(printer.body((node,) if isinstance(node, Stmt) else node))


def describe(buffer: Buffer) -> str:
    """A buffer's type, such as `f32[M, N]`."""
    return _Printer(exact=False).annotation(buffer)


def _number(value: Number, dtype: DType) -> str:
    """The shortest literal that gives this value of the type."""
    if not dtype.is_float:
        return str(bool(value) if dtype.kind == "bool" else int(value))
    fit = converter(dtype.scalar)
    value = fit(value)
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10) if dtype.bits < 64 and math.isfinite(value))
    return repr(next((short for short in shorter if fit(short) == value), value))


def _is_cast(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.op == "cast"


def _promotes(source: DType, to: DType) -> bool:
    """Whether an operand of the type `source` becomes `to` beside one of that type."""
    if to.widened != to or to == BOOL:
        return False
    source = source.widened
    return (
        source == BOOL or (to.is_float and not source.is_float) or (source.kind == to.kind and source.bits <= to.bits)
    )


class _Printer:
    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self.names: dict[Var | Buffer, str] = {}
        self.taken: set[str] = set()
        self.visible: list[str] = []  # the names that the open blocks declare

    def declare(self, symbol: Var | Buffer, name: str = "") -> str:
        """Names a symbol unlike any other that is visible."""
        if not self.exact:
            return symbol.name
        name = unicodedata.normalize("NFKC", name or symbol.name)
        stem = "".join(c if f"_{c}".isidentifier() else "_" for c in name)
        name = stem = stem if stem.isidentifier() else f"_{stem}"
        count = 1
        while name in self.taken or keyword.iskeyword(name):
            name = f"{stem}_{(count := count + 1)}"
        self.names[symbol] = name
        self.taken.add(name)
        self.visible.append(name)
        return name

    def name(self, symbol: Var | Buffer) -> str:
        return self.names.get(symbol, symbol.name)

    def free(self, expr: Expr) -> str:
        """An expression in a place that converts it to its own type, so a literal needs no cast."""
        return self.text(expr, bare=True)[0]

    def index(self, expr: Expr) -> str:
        while _is_cast(expr) and expr.dtype.widened == expr.dtype and not expr.operands[0].dtype.is_float:
            if expr.dtype != I64 and expr.operands[0].dtype.widened != expr.dtype:
                break
            expr = expr.operands[0]
        return self.free(expr)

    def within(self, text: Text, precedence: int) -> str:
        return text[0] if text[1] >= precedence else f"({text[0]})"

    def text(self, expr: Expr, bare: bool = False) -> Text:
        if isinstance(expr, Const):
            number = _number(expr.value, expr.dtype)
            if self.exact and not bare and expr.dtype != BOOL:
                return f"{expr.dtype}({number})", _ATOM
            return number, _UNARY if number[0] == "-" else _ATOM
        if isinstance(expr, Var):
            return self.name(expr), _ATOM
        if isinstance(expr, Load):
            indices = ", ".join(map(self.index, expr.indices))
            lanes = f" :+ {expr.dtype.lanes}" if expr.dtype.lanes > 1 else ""
            return self.name(expr.buffer) + (f"[{indices}{lanes}]" if indices else ""), _ATOM
        assert isinstance(expr, Op)
        op, args = expr.op, expr.args
        if op == "cast":
            inner = self.widened(args[0])
            return (f"{expr.dtype}({self.text(inner)[0]})", _ATOM) if self.widened(expr) is expr else self.text(inner)
        if op == "bitcast":
            source = self.text(args[0])[0]
            chosen = isinstance(args[0], Op) and args[0].op == "select"  # which the language would widen
            return f"bitcast({f'{args[0].dtype}({source})' if chosen else source}, {expr.dtype})", _ATOM
        if op == "select":
            yes, no = (self.within(text, at) for text, at in zip(self.operands(args[1:]), (_OR, _SELECT), strict=True))
            return f"{yes} if {self.within(self.text(args[0]), _OR)} else {no}", _SELECT
        texts = self.operands(args)
        if op in _PREFIX:
            symbol, level = _PREFIX[op]
            return symbol + self.within(texts[0], level), level
        if op not in _INFIX:
            return f"{op}({', '.join(text for text, _ in texts)})", _ATOM
        symbol, level = _INFIX[op]
        if op in ("lt", "le") and isinstance(args[0], Const):
            symbol, texts = symbol.replace("<", ">"), texts[::-1]
        left, right = {_POWER: (_ATOM, _UNARY), _COMPARE: (level + 1, level + 1)}.get(level, (level, level + 1))
        parts = [self.within(texts[0], left), *(self.within(text, right) for text in texts[1:])]
        return f" {symbol} ".join(parts), level

    def widened(self, expr: Expr) -> Expr:
        """The operand of the cast that every read of a narrow value implies."""
        return expr.operands[0] if _is_cast(expr) and expr.operands[0].dtype.widened == expr.dtype else expr

    def operands(self, args: tuple[Expr, ...]) -> list[Text]:
        """Operands of one type. If one shows that type, the others need not."""
        plain = [
            arg.operands[0] if _is_cast(arg) and _promotes(arg.operands[0].dtype, arg.dtype) else arg for arg in args
        ]
        typed = [p.dtype.widened == a.dtype and not isinstance(p, Const) for p, a in zip(plain, args, strict=True)]
        if any(typed) or not self.exact:
            return [self.text(arg, bare=True) for arg in plain]
        anchor = next((arg for arg in args if not isinstance(arg, Const)), args[0] if args else None)
        narrow = bool(args) and args[0].dtype.widened != args[0].dtype
        pairs = zip(plain, args, strict=True)
        return [self.text(arg) if arg is anchor or narrow else self.text(p, bare=True) for p, arg in pairs]

    def stored(self, target: Load, value: Expr) -> Expr:
        """The value without the conversion that assignment makes."""
        if not _is_cast(value) or (value.operands[0].dtype.is_float and target.dtype.is_integer):
            return value
        if self.exact and target.dtype.is_float and target.dtype.bits == 16 and target.buffer in value.free:
            return value  # without its cast it could read as a running sum, which is rounded only once
        return value.operands[0] if not isinstance(value.operands[0], Const) else value

    def store(self, stmt: Store) -> str:
        target, value = self.free(stmt.target), self.stored(stmt.target, stmt.value)
        if isinstance(value, Op) and value.op in _INFIX:
            symbol, level = _INFIX[value.op]
            if level > _COMPARE and self.widened(value.args[0]) == stmt.target:
                return f"{target} {symbol}= {self.operands(value.args)[1][0]}"
        return f"{target} = {self.free(value)}"

    def annotation(self, buffer: Buffer) -> str:
        scope = f"{buffer.scope} " if buffer.scope in ("shared", "local") else ""
        return f"{scope}{buffer.dtype}" + (f"[{', '.join(map(self.index, buffer.shape))}]" if buffer.shape else "")

    def block(self, body: Body) -> list[str]:
        return [f"    {line}" for line in self.body(body)] or ["    pass"]

    def body(self, body: Body) -> Iterator[str]:
        merged = False
        for stmt, following in zip(body, (*body[1:], None), strict=False):
            if merged:
                merged = False
            elif isinstance(stmt, Alloc):
                line = f"{self.declare(stmt.buffer)}: {self.annotation(stmt.buffer)}"
                match following:
                    case Store(target, value) if target == stmt.buffer[()] and stmt.buffer not in value.free:
                        merged = True
                        line += f" = {self.free(self.stored(target, value))}"
                    case _ if not stmt.buffer.shape and stmt.buffer.scope == "auto":
                        line += f" = {_number(0, stmt.buffer.dtype)}"
                yield line
            else:
                yield from self.statement(stmt)

    def statement(self, stmt: Stmt) -> Iterator[str]:
        match stmt:
            case Store():
                yield self.store(stmt)
            case For(var, start, stop, body, kind):
                args = [self.index(bound) for bound in ([stop] if start == ZERO else [start, stop])]
                if stmt.promised:
                    kind = "parallel"
                elif kind not in ("serial", "parallel", "unroll", "vectorize"):
                    kind, args = "bind", [*args, kind]
                mark = len(self.visible)
                yield f"for {self.declare(var)} in {kind.replace('serial', 'range')}({', '.join(args)}):"
                yield from self.block(body)
                self.taken.difference_update(self.visible[mark:])  # a later loop may use these names again
                del self.visible[mark:]
            case While((If(condition, (Break(),), ()), *rest)):
                negated = isinstance(condition, Op) and condition.op == "not"
                yield f"while {self.free(condition.operands[0] if negated else Op('not', (condition,), BOOL))}:"
                yield from self.block(tuple(rest))
            case While(body):
                yield "while True:"
                yield from self.block(body)
            case If():
                yield from self.branches(stmt, "if")
            case Break():
                yield "break"
            case Let(var, value):
                yield f"{self.declare(var)}: {var.dtype} = {self.free(value)}"
            case Barrier(fences_global):
                yield "barrier(global)" if fences_global else "barrier()"
            case Atomic(target, op, value):
                yield f"atomic_{op}({self.free(target)}, {self.free(value)})"
            case Fill(buffer):
                yield f"fill({self.name(buffer)}, 0)"
            case Read(var, buffer):
                yield f"{self.declare(var)} = read({self.name(buffer)})"
            case Launch(function, grid, arguments):
                values = [*map(self.name, function.buffers), *map(self.free, arguments)]
                blocks = " x ".join(self.within(self.text(extent), _UNARY) for extent in grid)
                yield f"launch {function.name}({', '.join(values)}) on {blocks} blocks of {function.threads}:"
                yield from self.block(function.body)
            case _:
                yield repr(stmt)

    def branches(self, stmt: If, word: str) -> Iterator[str]:
        yield f"{word} {self.free(stmt.condition)}:"
        yield from self.block(() if stmt.condition == FALSE else stmt.body)  # which could hold a certain bad index
        if len(stmt.orelse) == 1 and isinstance(stmt.orelse[0], If):
            yield from self.branches(stmt.orelse[0], "elif")
        elif stmt.orelse:
            yield "else:"
            yield from self.block(stmt.orelse)

    def table(self, buffer: Buffer) -> str:
        items = [_number(value, buffer.dtype) for value in buffer.values]
        for extent in reversed(buffer.shape):
            assert isinstance(extent, Const)
            width = int(extent.value)
            items = [f"[{', '.join(items[n : n + width])}]" for n in range(0, len(items), width)]
        return f"{self.declare(buffer)}: {self.annotation(buffer)} = {items[0]}"

    def parameter(self, param: Param) -> str:
        symbol = param.symbol
        if isinstance(symbol, Var):
            default = "" if param.default is None else f" = {_number(param.default, symbol.dtype)}"
            return f"{self.name(symbol)}: {symbol.dtype}{default}"
        if param.mode == "in":
            return f"{self.name(symbol)}: {self.annotation(symbol)}{'' if symbol.shape else '[]'}"
        return f"{param.mode} {self.name(symbol)}: {self.annotation(symbol)}"

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        stmts = list(statements(kernel.body))
        roots = [*(require.condition for require in kernel.requires), *(e for s in stmts for e in expressions(s))]
        exprs = [expr for root in roots for expr in subexpressions(root)]
        if any(isinstance(expr, Const) and not math.isfinite(expr.value) for expr in exprs):
            self.taken |= {"inf", "nan"}
        for param in kernel.params:
            self.declare(param.symbol, param.name)
        for size in kernel.sizes:
            self.declare(size)
        # A table is global, so it would hide a function or type of its name.
        self.taken |= {kernel.name, *DTYPES, *(expr.op for expr in exprs if isinstance(expr, Op))}
        for table in dict.fromkeys(e.buffer for e in exprs if isinstance(e, Load) and e.buffer.scope == "constant"):
            yield from (self.table(table), "")
        if kernel.fast_math:
            yield "@fast_math"
        yield f"kernel {kernel.name}({', '.join(map(self.parameter, kernel.params))}):"
        if kernel.doc:
            yield f"    {kernel.doc!r}"
        tensors = [p.symbol for p in kernel.params] + [s.buffer for s in stmts if isinstance(s, Alloc)]
        implied = {extent >= ZERO for tensor in tensors if isinstance(tensor, Buffer) for extent in tensor.shape}
        for require in kernel.requires:
            if require.error == "argument" and require.condition not in implied:
                plain = require.message == f"`assert {show(require.condition)}` fails"
                yield f"    assert {self.free(require.condition)}" + ("" if plain else f", {require.message!r}")
        yield from self.block(kernel.body)
