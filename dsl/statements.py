"""Assignments, branches and loops."""

from dataclasses import dataclass, replace

from tkc.ir.errors import CompileError
from tkc.ir.nodes import ONE, ZERO, Alloc, Body, Break, Buffer, Const, Expr, For, Load, Op, Stmt, Var, While
from tkc.ir.types import I64
from tkc.ir.units import MATRIX_AXES
from tkc.ir.walk import is_static, writes

from . import flow, hints, limits
from .expressions import BINARY, Expressions, extents, whole_tensor
from .flow import Jump, branch, land
from .scope import LOOPS, Tensor, Variable
from .syntax import Node
from .values import Type, Value, fold, literal, negate

AXES = ("vthread", "thread", *(f"{level}.{axis}" for level in ("block", "thread") for axis in "xyz"))
AXES += MATRIX_AXES
TOO_DEEP = f"loops and branches are nested more than {limits.BLOCKS} deep"
FLATTEN = "each `elif`, `grid` axis, `continue` and early `return` is a level; look values up in a table"

_WRAPPING = ("add", "sub", "mul", "bitand", "bitor", "bitxor")


@dataclass
class _Axis:
    """A loop's header. Where it has a step, `var` counts from zero and `shown` is the author's variable."""

    name: Node
    var: Var
    start: Expr
    stop: Expr
    kind: str
    shown: Expr | None = None


class Statements(Expressions):
    def run(self, statements: tuple[Node, ...]) -> None:
        for node in statements:
            with node:
                self.statement(node)

    def block(self, node: Node) -> Body:
        outer = self.frame.names
        self.frame.names = outer.new_child()
        with self.capture() as body:
            self.run(node.children)
        self.frame.names = outer
        return _reachable(body)

    def descend(self, node: Node, levels: int) -> None:
        self.depth += levels
        if self.depth > limits.BLOCKS:
            raise node.error(TOO_DEEP, FLATTEN)

    def statement(self, node: Node) -> None:
        match node.kind, node.children:
            case "assign", (name, rows) if name.kind == "name" and rows.kind == "list":
                self._declare(name, None, rows)
            case "assign", (*targets, source):
                self._assign(targets, source)
            case "augment", (target, symbol, source):
                self._augment(target, symbol, source)
            case "declare", (name, annotation, *initial):
                self._declare(name, annotation, initial[0] if initial else None)
            case "if", _:
                self._if(node)
            case "for", (names, iterator, block):
                self._for(names, iterator, block)
            case "while", (test, block):
                self.descend(node, 1)
                with self.capture() as body:
                    body += branch(negate(self.condition(test)), (Break(),))
                self.body.append(While(_reachable([*body, *self._iteration(block, Break())]), node.span))
                self.depth -= 1
            case "break" | "continue", _:
                if node.kind not in self.frame.jumps:
                    raise node.error(f"`{node.kind}` is outside a loop")
                self.body.append(self.frame.jumps[node.kind])
            case "expression", (expr,) if expr.kind != "string":
                self.values(expr)
                raise node.error("this value is never used", "assign it with `=`")
            case "return", _:
                raise node.error("a kernel has no `return`", "write results to `out` parameters, and skip work by `if`")
            case "assert", _:
                hint = "it is checked at the call, so it can only speak of sizes and scalars"
                raise node.error("an `assert` goes at the top of a kernel", hint)
            case "def" | "kernel" | "schedule", _:
                raise node.error(f"a `{node.kind}` goes at the top level of the file")

    def _assign(self, targets: list[Node], source: Node) -> None:
        values = self.values(source)
        pairs: list[tuple[Node, int]] = []
        for target in targets:
            names = target.children if target.kind == "tuple" else (target,)
            if len(names) != len(values):
                raise target.error(f"{len(values)} values cannot be assigned to {len(names)}", "give each one a name")
            pairs += zip(names, range(len(values)), strict=True)
        written: set[Buffer] = set()
        for target, n in pairs:
            if not values[n].expr.free.isdisjoint(written):
                values[n] = self.keep(values[n], "next", target)
            found = self.frame.names.get((target.children[0] if target.kind == "index" else target).text)
            written |= {found.buffer} if isinstance(found, Tensor | Variable) else set()
        for target, n in pairs:
            place = self._place(target)
            with source:
                self._write(place or self._introduce(target, values[n].type), values[n], target)

    def _augment(self, target: Node, symbol: Node, source: Node) -> None:
        place, op = self._place(target), BINARY[symbol.text[:-1]]
        if place is None:
            raise target.error(f"`{target.text}` has no value here", f"start it first, as in `{target.text} = 0`")
        old = Value(place) if isinstance(place, Load) else Value(place.load(target.span), place.weak)
        value = self.value(source)
        with symbol:
            new = self.rules.apply(op, old, value)
            narrows = new.dtype.is_integer and old.dtype.is_integer and new.dtype != old.dtype.widened
            if narrows and op in _WRAPPING and (isinstance(place, Load) or place.stated):
                new = self.rules.apply(op, old, Value(self.rules.convert(value, old.dtype.widened)))
            self._write(place, new, target)

    def _write(self, place: Load | Variable, value: Value, target: Node) -> None:
        if isinstance(place, Load):
            self.store(place, value)
        else:
            self.set(place, value, target.span)

    def _place(self, target: Node) -> Load | Variable | None:
        """What an assignment writes, or None if it declares a variable."""
        if target.kind not in ("name", "index"):
            raise target.error("only a variable or a tensor's element can be assigned")
        name = target.children[0] if target.kind == "index" else target
        if target.kind == "name" and name.text not in self.frame.names:
            return None
        element = self.element(target) if target.kind == "index" else None
        match found := self.lookup(name):
            case Variable():
                return found
            case Tensor(role="in"):
                hint = f"declare it as `out {name.text}`, or as `inout {name.text}` to update it in place"
                raise target.error(f"`{name.text}` is an input, so it is read-only", hint)
            case Tensor(role="table" | "argument"):
                what = "a constant table" if found.role == "table" else "a `def`'s parameter"
                raise target.error(f"`{name.text}` is {what}, so it is read-only", "copy it to a scratch tensor")
            case Tensor(buffer):
                if buffer.shape and not element:
                    raise whole_tensor(name, buffer)
                return element or Load(buffer, (), buffer.dtype, name.span)
        raise target.error(
            f"`{name.text}` is a size, so it cannot be assigned", "copy it to a variable of another name"
        )

    def _introduce(self, name: Node, type: Type, stated: bool = False) -> Variable:
        variable = self.frame.promised.get(name.text) or self.declare(name.text, name, type, stated)
        if stated and variable.stated and variable.buffer.dtype != type.dtype:
            raise name.error(f"`{name.text}` is `{variable.buffer.dtype}` in another branch")
        if stated:
            variable.stated = True
            self.stated.add(variable.key)
            self.retype(variable, type, name.span)
        self.bind(name, variable)
        return variable

    def _declare(self, name: Node, annotation: Node | None, initial: Node | None) -> None:
        known = self.frame.names.get(name.text)
        own = isinstance(known, Variable) or (isinstance(known, Tensor) and known.role in ("scratch", "table"))
        if known and not (own and name.text in self.frame.names.maps[0]):
            raise name.error(f"`{name.text}` is already declared", "choose another name, or assign without a type")
        if initial and initial.kind == "list":
            self.bind(name, self.filled(name, annotation, initial, name.text not in self.frame.updated))
            return
        assert annotation
        dtype, first = self.annotated(annotation, ("shared", "local")), annotation.children[0].text
        scoped = len(annotation.all("name")) == 2
        if initial and extents(annotation):
            raise initial.error("a scratch tensor starts as zeros, or from a list", "leave the value out")
        value = self.value(initial) if initial else literal(0)
        if len(annotation.children) > 1:
            buffer = Buffer(name.text, dtype, self.shape(annotation))
            buffer = replace(buffer, scope="shared" if first == "shared" else "local") if scoped else buffer
            self.body.append(Alloc(buffer, initial is None, name.span))
            self.bind(name, Tensor(buffer, "scratch"))
            if initial:
                self.store(Load(buffer, (), dtype, name.span), value)
        else:
            with initial or name:
                self.set(self._introduce(name, Type(dtype), stated=True), value, name.span)

    def _if(self, node: Node) -> None:
        frame, outer = self.frame, self.frame.promised
        lasting = sorted((flow.certain(node) or set()) - frame.names.keys())
        frame.promised = outer | {name: self.declare(name, node, None) for name in lasting if name not in outer}

        def chain(parts: tuple[Node, ...]) -> Body:
            if len(parts) < 2:
                return self.block(parts[0]) if parts else ()
            self.descend(parts[0], 1)
            with self.capture() as body:
                body += branch(self.condition(parts[0]), self.block(parts[1]), chain(parts[2:]))
            self.depth -= 1
            return tuple(body)

        self.body += chain(node.children)
        frame.names.update({name: frame.promised[name] for name in lasting})
        frame.promised = outer

    def _iteration(self, block: Node, leave: Stmt) -> Body:
        outer, skip = self.frame.jumps, Jump("skipped", block.span)
        self.frame.jumps = {"break": leave, "continue": skip}
        body = land(self.block(block), skip)
        self.frame.jumps = outer
        return body

    def _for(self, names: Node, iterator: Node, block: Node) -> None:
        frame = self.frame
        ranges = iterator.children[1:] if _callee(iterator) == "grid" else (iterator,)
        if _callee(iterator) not in LOOPS:
            hint = _callee(iterator) and hints.for_name(_callee(iterator), LOOPS)
            raise iterator.error("a loop runs over `range(...)` or `grid(...)`", hint or self.suggest("enumerate"))
        if len(ranges) != len(names.children):
            hint = "name one variable for each extent, as in `for i, j in grid(M, N):`"
            wanted = f"{len(ranges)} loop variable{'s' * (len(ranges) != 1)}"
            raise names.error(f"expected {wanted}, not {len(names.children)}", hint)
        self.descend(names, len(ranges))
        axes = [self._axis(name, node) for name, node in zip(names.children, ranges, strict=True)]
        outer, counters, changed = frame.names, frame.counters, flow.assigned(block)
        frame.names = outer.new_child()
        leave = Break() if len(axes) == 1 else Jump("found", iterator.span)
        with self.capture() as copies:
            for axis in axes:
                name, value = axis.name, Value(axis.shown or axis.var)
                if isinstance(outer.maps[0].get(name.text), Variable) and name.text not in frame.promised:
                    del outer[name.text]  # Python would overwrite it, so it must not be read after the loop
                if name.text in frame.names and name.text != "_":
                    what = "an enclosing loop's variable" if name.text in frame.counters else "already in use"
                    raise name.error(f"`{name.text}` is {what}", "give this loop's variable another name")
                frame.counters |= {name.text}
                self.bind(name, value)
                if name.text in changed:
                    self.set(variable := self.declare(name.text, name, value.type), value, name.span)
                    self.bind(name, variable)
        body = (*copies, *self._iteration(block, leave))
        frame.names, frame.counters = outer, counters
        self.depth -= len(axes)
        written = writes(body)
        for axis in reversed(axes):
            start, stop = (
                bound if bound.free.isdisjoint(written) else self.hold(bound, f"{axis.var.name}_{end}", axis.name.span)
                for bound, end in ((axis.start, "start"), (axis.stop, "stop"))
            )
            body = (For(axis.var, start, stop, body, axis.kind, axis.name.span, axis.shown),)
        self.body += land(body, leave) if isinstance(leave, Jump) else body

    def _axis(self, name: Node, node: Node) -> _Axis:
        """One range, which in a `grid` may be a bare extent."""
        kind = _callee(node)
        kind, args = (kind, node.children[1:]) if kind in LOOPS and kind != "grid" else ("range", (node,))
        if kind == "bind":
            kind = dotted(args[-1]) if args else ""
            if kind not in AXES:
                raise node.error("`bind` ends with an axis, as in `bind(16, thread.x)`", f"use {', '.join(AXES)}")
            args = args[:-1]
        if not 1 <= len(args) <= 3:
            raise node.error("a range takes `stop`, or `start, stop`, or `start, stop, step`")
        bounds = [self.integer(arg, "a loop's bound") for arg in args]
        start, stop, step = ([ZERO, *bounds, ONE] if len(bounds) == 1 else [*bounds, ONE])[:3]
        var, kind = Var(name.text), "serial" if kind == "range" else kind
        if step == ONE:
            return _Axis(name, var, start, stop, kind)
        if step == ZERO:
            raise CompileError("a loop's step cannot be zero", args[2].span)
        start = start if is_static(start) else self.hold(start, f"{name.text}_start", name.span)
        step = step if is_static(step) else self.hold(step, f"{name.text}_step", name.span)
        if not isinstance(step, Const):
            count = fold("neg", fold("floordiv", _sum(start, stop, -1), step))
            return _Axis(name, var, ZERO, count, kind, _sum(start, var * step))
        stride, sign = Const(abs(step.value)), 1 if step.value > 0 else -1
        count = _sum(_sum(stop, start, -1) if sign > 0 else _sum(start, stop, -1), Const(stride.value - 1))
        if stride == ONE:
            return _Axis(name, var, ZERO, count, kind, _sum(start, var, sign))
        return _Axis(name, var, ZERO, fold("floordiv", count, stride), kind, _sum(start, var * stride, sign))


def dotted(node: Node) -> str:
    """The text of `thread` or `thread.x`, and nothing for other expressions."""
    if node.kind == "attribute" and node.children[0].kind == "name":
        return ".".join(part.text for part in node.children)
    return node.text if node.kind == "name" else ""


def _reachable(body: list[Stmt]) -> Body:
    return tuple(body[: next((n + 1 for n, stmt in enumerate(body) if isinstance(stmt, Break | Jump)), None)])


def _callee(node: Node) -> str:
    return node.children[0].text if node.kind == "call" else ""


def _sum(a: Expr, b: Expr, sign: int = 1) -> Expr:
    """`a + sign * b`, with constant terms gathered."""
    if not isinstance(b, Const) or isinstance(a, Const):
        return b if a == ZERO and sign > 0 else fold("add" if sign > 0 else "sub", a, b)
    total = sign * b.value
    if isinstance(a, Op) and a.op in ("add", "sub") and isinstance(last := a.args[1], Const):
        total += last.value if a.op == "add" else -last.value
        a = a.args[0]
    amount = fold("cast", Const(abs(total)), dtype=I64)
    return a + amount if total > 0 else a - amount if total else a
