"""Expressions and type annotations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from itertools import product

from tkc.ir.errors import CompileError
from tkc.ir.nodes import FALSE, TRUE, ZERO, Alloc, Buffer, Const, Expr, Load, Require, Stmt, Store
from tkc.ir.printer import describe, show
from tkc.ir.types import BOOL, I64, DType

from . import hints, limits
from .flow import branch
from .scope import BUILTINS, LOOPS, Binding, Scope, Tensor, Variable
from .syntax import Node
from .values import FUNCTIONS, Value, fold, literal, negate

BINARY = {
    "+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod", "**": "pow",
    "&": "bitand", "|": "bitor", "^": "bitxor", "<<": "shl", ">>": "shr",
}  # fmt: skip
_UNARY = {"-": "neg", "+": "pos", "~": "invert"}

# An expression beyond these is computed in steps, so that later passes never meet a huge or deep one.
_NODES, _DEPTH = 1000, 48


class Expressions(Scope, ABC):
    @abstractmethod
    def inline(self, function: Node, call: Node) -> list[Value]:
        """Emits the body of a `def`, and gives what it returns."""

    def value(self, node: Node) -> Value:
        values = self.values(node)
        if len(values) != 1 or node.kind == "tuple":
            raise node.error("expected one value, not a tuple", "unpack it, as in `a, b = ...`")
        return values[0]

    def values(self, node: Node) -> list[Value]:
        """The value of an expression, or each value of a tuple."""
        self.steps += 1
        if self.steps > limits.STEPS:
            message = f"the kernel has more than {limits.STEPS:,} expressions once its `def`s are inlined"
            raise node.error(message, "use a loop in place of repeated calls")
        if node.kind == "tuple":
            return [self.value(child) for child in node.children]
        with node:
            values = self._call(node) if node.kind == "call" else [self._single(node)]
            return [self.bounded(value, node, n) for n, value in enumerate(values)]

    def bounded(self, value: Value, at: Node, position: int = 0) -> Value:
        unwieldy = value.expr.size > _NODES or value.expr.depth > _DEPTH
        return self.keep(value, f"part{position or ''}", at) if unwieldy else value

    def _single(self, node: Node) -> Value:
        match node.kind, node.children:
            case "number", _:
                if not isinstance(number := node.literal(), int | float):
                    raise node.error("there are no complex numbers", "keep the two parts in two variables")
                return literal(number)
            case "name", _:
                return self._read(node)
            case "index", _:
                return Value(_from_table(self.element(node)))
            case "unary", (symbol, operand):
                return self.rules.apply(_UNARY[symbol.text], self.value(operand))
            case "chain", (first, *rest):
                value = self.value(first)
                for symbol, operand in zip(rest[::2], rest[1::2], strict=True):
                    right = self.value(operand)
                    with symbol:
                        value = self.bounded(self.rules.apply(BINARY[symbol.text], value, right), symbol)
                return value
            case "compare", _:
                return Value(self._compare(node))
            case "not", (operand,):
                return Value(negate(self.condition(operand)))
            case "select", (yes, test, no):
                return self.choose(self.condition(test), partial(self.value, yes), partial(self.value, no), node)
            case "and" | "or", _:
                return self._logical(node, self.value)
            case "attribute", (owner, name):
                hint = f"write `{name.text}` alone" if name.text in BUILTINS else self.suggest(name.text)
                hint = hints.for_name(owner.text, ()) or hint
                hint = "write a cast, such as `f32(x)`" if name.text in ("astype", "to") else hint
                raise node.error(f"there are no modules or attributes, so no `{owner.source}.{name.text}`", hint)
            case "list", _:
                raise node.error("a list can only fill a table", "name it first, as in `T: f32[3] = [1, 2, 3]`")
        raise node.error("expected a number, not a string")

    def _read(self, name: Node) -> Value:
        match found := self.lookup(name):
            case Value():
                return found
            case Variable():
                return Value(found.load(name.span), found.weak)
            case Tensor(buffer) if not buffer.shape:
                return Value(Load(buffer, (), buffer.dtype, name.span))
            case Tensor(buffer):
                raise whole_tensor(name, buffer)
        what = "a type" if isinstance(found, DType) else "a function"
        raise name.error(f"`{name.text}` is {what}, not a value", f"call it, as in `{name.text}(x)`")

    def tensor(self, node: Node) -> Tensor | None:
        """The tensor that an expression names, if it has any axes."""
        found = self.lookup(node) if node.kind == "name" else None
        return found if isinstance(found, Tensor) and found.buffer.shape else None

    def element(self, node: Node) -> Load:
        owner, *indices = node.children
        if owner.kind == "index":
            joined = ", ".join(index.source for index in (*owner.children[1:], *indices))
            if owner.children[0].kind != "attribute":
                hint = f"write `{owner.children[0].source}[{joined}]`"
                raise node.error("all the indices go in one pair of brackets", hint)
        if not (tensor := self.tensor(owner)):
            self.value(owner)
            raise owner.error(f"`{owner.source}` is one value, so it takes no index")
        buffer = tensor.buffer
        if len(indices) != len(buffer.shape):
            rank = len(buffer.shape)
            message = f"`{owner.text}` takes {rank} {'index' if rank == 1 else 'indices'}, not {len(indices)}"
            raise node.error(message, f"it is `{describe(buffer)}`")
        exprs = tuple(self.integer(index, "an index") for index in indices)
        for index, expr, extent in zip(indices, exprs, buffer.shape, strict=True):
            if isinstance(expr, Const) and expr.value < 0 and index.kind == "unary":
                hint = f"write `{show(fold('sub', extent, Const(-expr.value)))}`"
                raise index.error("a negative index does not count from the end", hint)
        return Load(buffer, exprs, buffer.dtype, node.span)

    def integer(self, node: Node, what: str) -> Expr:
        value = self.value(node)
        if value.dtype.is_float:
            raise node.error(f"{what} must be an integer, not a float", "divide with `//`, or convert with `i64(...)`")
        with node:
            return self.rules.operand(value, I64)

    def condition(self, node: Node) -> Expr:
        if node.kind in ("and", "or"):
            return self._logical(node, lambda operand: Value(self.condition(operand))).expr
        return self.rules.truth(self.value(node))

    def choose(self, condition: Expr, yes: Callable[[], Value], no: Callable[[], Value], at: Node) -> Value:
        """`yes() if condition else no()`, where the statements that a side emits run only if it is taken."""
        with self.capture() as first:
            a = yes()
        with self.capture() as second:
            b = no()
        if not first and not second:
            if b.expr == FALSE and a.dtype == BOOL:
                return Value(fold("and", condition, a.expr))
            if a.expr == TRUE and b.dtype == BOOL:
                return Value(fold("or", condition, b.expr))
            return self.rules.select(condition, a, b)
        chosen = self.declare("chosen", at, self.rules.promote(a.type, b.type))
        for body, value in ((first, a), (second, b)):
            with self.capture() as stores:
                self.set(chosen, value, at.span)
            body += stores
        self.body += branch(condition, tuple(first), tuple(second))
        return Value(chosen.load(at.span), chosen.weak)

    def _logical(self, node: Node, translate: Callable[[Node], Value]) -> Value:
        """As in Python, the result is the operand that decides."""

        def step(left: Value, operand: Node) -> Value:
            decided = Value(TRUE if node.kind == "or" else FALSE) if left.dtype == BOOL else left
            sides = [lambda: decided, lambda: translate(operand)][:: 1 if node.kind == "or" else -1]
            return self.bounded(self.choose(self.rules.truth(left), sides[0], sides[1], operand), operand, 1)

        return reduce(step, node.children[1:], translate(node.children[0]))

    def _compare(self, node: Node) -> Expr:
        first, *rest = node.children
        left = self.value(first)

        def link(symbol: Node, operand: Node) -> Value:
            nonlocal left
            before, left = left, self.value(operand)
            with symbol:
                return Value(self.rules.compare(symbol.text, before, left))

        result = link(rest[0], rest[1])
        for symbol, operand in zip(rest[2::2], rest[3::2], strict=True):
            linked = partial(link, symbol, operand)
            if operand is not rest[-1]:
                linked = partial(self._surviving, linked, self.body)
            result = self.bounded(self.choose(result.expr, linked, lambda: Value(FALSE), symbol), symbol)
        return result.expr

    def _surviving(self, translate: Callable[[], Value], outer: list[Stmt]) -> Value:
        """Declares the variables of a lazy operand in the `outer` body, since the next comparison reads it too."""
        value = translate()
        outer += [stmt for stmt in self.body if isinstance(stmt, Alloc)]
        self.body[:] = [stmt for stmt in self.body if not isinstance(stmt, Alloc)]
        return value

    def _call(self, node: Node) -> list[Value]:
        callee, *args = node.children
        function: Binding = self.lookup(callee, local=False) if callee.kind == "name" else self.value(callee)
        if isinstance(function, Node):
            return self.inline(function, node)
        if not isinstance(function, str | DType):
            hint = "index with square brackets" if isinstance(function, Tensor) else "write `*` to multiply"
            raise callee.error(f"`{callee.source}` is not a function", hint)
        if function in LOOPS:
            raise node.error(f"`{function}` only goes after `for ... in`")
        count = FUNCTIONS[function] if isinstance(function, str) else 1
        if len(args) != count if count else len(args) < 2:
            wanted = {0: "2 or more arguments", 1: "1 argument"}.get(count, f"{count} arguments")
            raise node.error(f"`{callee.text}` takes {wanted}, not {len(args)}", "" if count else self.suggest("sum"))
        if isinstance(function, DType):
            return [Value(self.rules.convert(self.value(args[0]), function))]
        if function == "bitcast":
            return [self.rules.bitcast(self.value(args[0]), self.dtype(args[1]))]
        if count:
            return [self.rules.apply(function, *map(self.value, args))]
        result = self.value(args[0])
        for arg in args[1:]:
            result = self.bounded(self.rules.apply(function, result, self.value(arg)), arg, 1)
        return [result]

    def dtype(self, node: Node) -> DType:
        found = self.lookup(node, local=False) if node.kind == "name" else self.value(node)
        if not isinstance(found, DType):
            raise node.error(f"`{node.source}` is not a type", "the types are `f32`, `i32`, `f16`, `u8` and so on")
        return found

    def annotated(self, annotation: Node, scopes: tuple[str, ...] = ()) -> DType:
        """The element type of `[scope] type[shape]`."""
        *scope, name = annotation.all("name")
        if scope and scope[0].text not in scopes:
            hint = "a scratch tensor may be `shared` or `local`; `out` and `inout` go before a parameter's name"
            raise scope[0].error(f"unexpected `{scope[0].text}`", hint)
        return self.dtype(name)

    def shape(self, annotation: Node) -> tuple[Expr, ...]:
        axes = extents(annotation)
        if len(axes) > limits.RANK:
            raise annotation.error(f"a tensor has at most {limits.RANK} axes")
        return tuple(self.extent(axis) for axis in axes)

    def extent(self, node: Node) -> Expr:
        with self.capture() as steps:
            expr = self.integer(node, "an extent")
        if steps or not expr.free.issubset(self.sizes):
            hint = "write the expression out here, or use the largest extent that it can have"
            raise node.error("a shape can only depend on sizes and constants", hint)
        if isinstance(expr, Const) and expr.value < 0:
            raise node.error(f"the extent {expr.value} is negative")
        if not isinstance(expr, Const) and expr not in self.sizes:
            self.requires.append(Require(expr >= ZERO, f"the extent `{show(expr)}` is negative", node.span))
        return expr

    def constant(self, node: Node) -> Value:
        with self.capture() as steps:
            value = self.value(node)
        if steps or not isinstance(value.expr, Const):
            hint = "only a `def` made of `if` and `return` can be folded" if steps else ""
            raise node.error("this must be a constant", hint)
        return value

    def filled(self, name: Node, annotation: Node | None, rows: Node, constant: bool) -> Tensor:
        """A table, or else a scratch tensor that starts with the listed values."""
        shape, level = [], [rows]
        while level and level[0].kind == "list":
            shape.append(len(level[0].children))
            if odd := next((row for row in level if row.kind != "list" or len(row.children) != shape[-1]), None):
                raise odd.error(f"expected a list of {shape[-1]}, like the first at this depth")
            level = [item for row in level for item in row.children]
        if not level or len(shape) > limits.RANK:
            raise rows.error(f"a table needs at least one value, and at most {limits.RANK} axes")
        axes = tuple(map(Const, shape))
        if annotation and self.shape(annotation) != axes:
            raise rows.error(f"these values have the shape {shape}, which is not that of `{annotation.source}`")
        values = [self.value(item) for item in level]
        self.steps -= len(level)
        with rows:
            dtype = self.annotated(annotation) if annotation else self.rules.settled(self.rules.unify(values)[1])
        exprs = []
        for item, value in zip(level, values, strict=True):
            with item:
                exprs.append(self.rules.assign(value, dtype) if annotation else self.rules.operand(value, dtype))
        numbers = tuple(expr.value for expr in exprs if isinstance(expr, Const))
        if constant and len(numbers) == len(exprs):
            return Tensor(Buffer(name.text, dtype, axes, "constant", numbers), "table")
        buffer = Buffer(name.text, dtype, axes)
        self.body.append(Alloc(buffer, span=name.span))
        for at, expr in zip(product(*map(range, shape)), exprs, strict=True):
            self.body.append(Store(Load(buffer, tuple(map(Const, at)), dtype, name.span), expr))
        return Tensor(buffer, "scratch")


def extents(annotation: Node | None) -> tuple[Node, ...]:
    shape = annotation and annotation.find("shape")
    return shape.children if shape else ()


def whole_tensor(name: Node, buffer: Buffer) -> CompileError:
    indices = ", ".join("ijklmn"[: len(buffer.shape)])
    return name.error(f"`{name.text}` is a whole tensor", f"loop over its elements, `{name.text}[{indices}]`")


def _from_table(load: Load) -> Expr:
    if load.buffer.scope != "constant":
        return load
    offset = 0
    for index, extent in zip(load.indices, load.buffer.shape, strict=True):
        if not (isinstance(index, Const) and isinstance(extent, Const) and 0 <= index.value < extent.value):
            return load
        offset = offset * int(extent.value) + int(index.value)
    return Const(load.buffer.values[offset], load.dtype)
