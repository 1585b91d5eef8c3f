"""Kernels, and the `def`s that are inlined into them."""

import inspect
from itertools import takewhile

from tkc.ir.errors import CompileError
from tkc.ir.nodes import FALSE, TRUE, Alloc, Body, Buffer, Const, Expr, If, Kernel, Param, Require, Store, Var
from tkc.ir.printer import describe, show
from tkc.ir.types import BOOL, DType
from tkc.ir.walk import bodies, is_static

from . import flow, limits
from .expressions import extents
from .flow import Jump, land
from .scope import Frame, Key, Tensor
from .statements import FLATTEN, TOO_DEEP, Statements
from .sums import widen_sums
from .syntax import Node
from .values import Value, fold

_SUBSTITUTED = 16  # an argument with more nodes, if it reads memory, is computed once into a variable


class Functions(Statements):
    def kernel(self, node: Node) -> Kernel:
        name, parameters, block = node.children[-3:]
        for word in (decorator.children[0] for decorator in node.all("decorator")):
            if word.text != "fast_math":
                raise word.error(f"unknown decorator `{word.text}`", "the only one is `@fast_math`")
        self.frame = _frame((), None, parameters, block)
        scratch = [stmt.children[1] for stmt in flow.nested(block) if stmt.kind == "declare"]
        doc, rest = _docstring(block)
        asserts = tuple(takewhile(lambda stmt: stmt.kind == "assert", rest))
        params = self._enter(parameters, block, scratch, asserts)
        self.run(rest[len(asserts) :])
        body = tuple(self.body)
        _check_depth(body, name)
        if self.sums and not self.changed and not any(type.weak for type in self.types.values()):
            body = widen_sums(body, params, self.sums)
        requires = tuple({require.condition: require for require in self.requires}.values())
        return Kernel(
            name.text, params, tuple(self.sizes), requires, body, bool(node.find("decorator")), doc, name.span
        )

    def _enter(
        self, parameters: Node, block: Node, scratch: list[Node], asserts: tuple[Node, ...] = ()
    ) -> tuple[Param, ...]:
        """Binds the parameters, and the sizes that their shapes and those of `scratch` name."""
        for annotation in [*(parameter.find("annotation") for parameter in parameters.children), *scratch]:
            taken = self.frame.locals if annotation in scratch else ()
            for word in (word for extent in extents(annotation) for word in _variables(extent)):
                if word.text not in self.frame.names and word.text not in taken and self._is_size(word):
                    self.sizes.append(size := Var(word.text))
                    self.bind(word, Value(size))
        params = tuple(map(self._parameter, parameters.children))
        for node in asserts:
            self._assert(node)
        changed = flow.assigned(block)
        for param, name in zip(params, map(_name, parameters.children), strict=True):
            if isinstance(param.symbol, Var) and param.name in changed:
                self._copy(name, Value(param.symbol), stated=True)
        return params

    def _is_size(self, word: Node) -> bool:
        return word.text not in self.top.definitions and word.text not in ("True", "False")

    def _parameter(self, node: Node) -> Param:
        *modes, name = node.all("name")
        annotation, default = node.find("annotation"), node.find("default")
        if modes and modes[0].text not in ("out", "inout"):
            raise modes[0].error(f"unexpected `{modes[0].text}`", "a parameter is written `[out | inout] name: type`")
        if not annotation:
            raise name.error(f"`{name.text}` needs a type", f"write `{name.text}: f32[N]` or `{name.text}: f32`")
        if name.text in self.frame.names:
            hint = f"remove the parameter: any size can be passed by keyword, as in `{name.text}=8`"
            raise name.error(f"`{name.text}` is both a parameter and a size", hint)
        dtype = self.annotated(annotation)
        if not modes and not annotation.find("shape"):
            self.bind(name, Value(var := Var(name.text, dtype)))
            initial = None
            if default:
                with default:
                    initial = self.rules.assign(self.constant(default.children[0]), dtype)
            return Param(name.text, var, "scalar", initial.value if isinstance(initial, Const) else None)
        if default:
            raise default.error("only a scalar can have a default")
        buffer = Buffer(name.text, dtype, self.shape(annotation), "global")
        param = Param(name.text, buffer, "in" if not modes else "out" if modes[0].text == "out" else "inout")
        self.bind(name, Tensor(buffer, "argument" if self.frame.function else param.mode))
        return param

    def _assert(self, node: Node) -> None:
        test, *reason = node.children
        with self.capture() as steps:
            condition = self.condition(test)
        if steps or not is_static(condition):
            raise test.error("an `assert` can only speak of sizes and scalars", "it is checked before the kernel runs")
        message = str(reason[0].literal()) if reason else f"`assert {show(condition)}` fails"
        if condition == FALSE:
            raise test.error("this `assert` is never true", message if reason else "")
        if condition != TRUE:
            self.requires.append(Require(condition, message, test.span))

    def _copy(self, name: Node, value: Value, stated: bool) -> None:
        """Makes a variable of a parameter that the body assigns."""
        self.set(variable := self.declare(name.text, name, value.type, stated), value, name.span)
        self.bind(name, variable)

    def check(self, function: Node) -> None:
        """Translates a `def` by itself, so that its errors show even if nothing calls it."""
        parameters, block = function.children[1], function.children[-1]
        self.frame = _frame((function, function), function, parameters, block)
        annotations = [parameter.find("annotation") for parameter in parameters.children]
        declared = [stmt.children[1] for stmt in flow.nested(block) if stmt.kind == "declare"]
        shapes = {word.text for a in (*annotations, *declared) for axis in extents(a) for word in _variables(axis)}
        # What an untyped parameter is, or a shape that depends on a parameter, only a call can tell.
        if all(annotations) and shapes.isdisjoint(_name(parameter).text for parameter in parameters.children):
            self._enter(parameters, block, scratch=[])
            self._body(function)

    def inline(self, function: Node, call: Node) -> list[Value]:
        name, parameters, block = function.children[0], function.children[1], function.children[-1]
        caller, args = self.frame, call.children[1:]
        if function in caller.path:
            raise call.error(f"`{name.text}` calls itself", "a `def` is inlined, so write a loop instead")
        if len(caller.path) >= 2 * limits.CALLS:
            raise call.error(f"`def`s call each other more than {limits.CALLS} deep")
        omitted = parameters.children[len(args) :]
        if len(args) > len(parameters.children) or not all(parameter.find("default") for parameter in omitted):
            count = len(parameters.children)
            raise call.error(f"`{name.text}` takes {count} argument{'s' * (count != 1)}, not {len(args)}")
        given: list[Value | Tensor] = [self.tensor(arg) or self.value(arg) for arg in args]
        self.frame = _frame((*caller.path, function, call), function, parameters, block)
        given += [self.constant(parameter.children[-1].children[0]) for parameter in omitted]
        self._receive(parameters, given, (*args, *omitted), flow.assigned(block))
        try:
            results = self._body(function)
        except CompileError as error:  # the fault may lie in the types that this call passes
            hint = error.hint or f"`{name.text}` is called on line {call.span.line}"
            raise CompileError(error.message, error.span, hint) from None
        self.frame = caller
        return results

    def _receive(
        self, parameters: Node, given: list[Value | Tensor], args: tuple[Node, ...], changed: set[str]
    ) -> None:
        shaped: list[tuple[Node, Buffer, Node]] = []
        for parameter, actual, arg in zip(parameters.children, given, args, strict=True):
            name, annotation = _name(parameter), parameter.find("annotation")
            dtype = self.annotated(annotation) if annotation else None
            if isinstance(actual, Tensor):
                if annotation and (dtype, len(extents(annotation))) != (actual.buffer.dtype, len(actual.buffer.shape)):
                    raise arg.error(f"`{name.text}` is `{annotation.source}`, but this is `{describe(actual.buffer)}`")
                self.bind(name, Tensor(actual.buffer, "argument"))
                shaped += [(annotation, actual.buffer, arg)] if annotation else []
                continue
            if annotation and extents(annotation):
                raise arg.error(f"`{name.text}` is `{annotation.source}`, but this is one value", "pass a whole tensor")
            with arg:
                value = Value(self.rules.assign(actual, dtype)) if dtype else actual
                if name.text in changed:
                    self._copy(name, value, stated=dtype is not None)
                elif value.expr.size > _SUBSTITUTED and not is_static(value.expr):
                    self.bind(name, self.keep(value, name.text, name))
                else:
                    self.bind(name, value)
        axes = [(*pair, b, arg) for a, b, arg in shaped for pair in zip(extents(a), b.shape, strict=True)]
        for axis, extent, _, _ in axes:
            if axis.kind == "name" and axis.text not in self.frame.names and self._is_size(axis):
                self.bind(axis, Value(extent))
        for axis, extent, buffer, arg in axes:
            if (wanted := self.extent(axis)) != extent:
                message = f"`{describe(buffer)}` is passed where the extent `{show(extent)}` must be `{show(wanted)}`"
                if (same := fold("eq", extent, wanted, dtype=BOOL)) == FALSE:
                    raise arg.error(message)
                self.requires.append(Require(same, message, arg.span))

    def _body(self, function: Node) -> list[Value]:
        name, block = function.children[0], function.children[-1]
        returns = [stmt for stmt in flow.nested(block) if stmt.kind == "return"]
        if not returns or flow.certain(block) is not None:
            hint = "end every path with `return`; a function with `out` tensors is a `kernel`"
            raise name.error(f"`{name.text}` can end without returning a value", hint)
        if returns == [block.children[-1]]:
            self.run(block.children[:-1])
            return self._returned(returns[0])
        self.frame.exit = leave = Jump("returned", name.span)
        body, results = land(self.block(block), leave), self.frame.results
        if len(results) == 1 and not results[0].weak and (expr := _as_expression(body, results[0].buffer)):
            return [Value(expr)]
        self.body += [*(Alloc(result.buffer, span=name.span) for result in results), *body]
        return [Value(result.load(name.span), result.weak) for result in results]

    def _returned(self, node: Node) -> list[Value]:
        assert self.frame.function
        if not node.children:
            raise node.error("`return` needs a value")
        values, stated = self.values(node.children[0]), self.frame.function.find("returns")
        if not stated:
            return values
        types = self._result_types(stated)
        if len(types) != len(values):
            raise node.error(f"`{stated.source}` is {len(types)} values, but this returns {len(values)}")
        with node.children[0]:
            return [Value(self.rules.assign(value, dtype)) for value, dtype in zip(values, types, strict=True)]

    def _result_types(self, stated: Node) -> list[DType]:
        first = stated.children[0]
        if first.children[0].text == "tuple" and len(stated.children) == 1:
            return [self.dtype(part) for part in extents(first)]
        if any(map(extents, stated.children)):
            raise stated.error("a `def` returns values, not tensors", "return one element, or several as a tuple")
        return [self.annotated(annotation) for annotation in stated.children]

    def statement(self, node: Node) -> None:
        frame = self.frame
        if node.kind != "return" or not (frame.exit and frame.function):
            super().statement(node)
            return
        values, name = self._returned(node), frame.function.children[0]
        if not frame.results:
            with self.capture():  # they are declared ahead of the whole body
                for n, value in enumerate(values):
                    frame.results.append(self.declare(f"{name.text}_result{n or ''}", name, value.type))
        if len(values) != len(frame.results):
            raise node.error(f"this returns {len(values)} values, and an earlier `return` {len(frame.results)}")
        for result, value in zip(frame.results, values, strict=True):
            self.set(result, value, node.span)
        self.body.append(frame.exit)


def _name(parameter: Node) -> Node:
    return parameter.all("name")[-1]


def _frame(path: Key, function: Node | None, parameters: Node, block: Node) -> Frame:
    seen: set[str] = set()
    for parameter in parameters.children:
        if (name := _name(parameter)).text in seen:
            raise name.error(f"there are two parameters called `{name.text}`")
        if function and name is not parameter.children[0]:
            raise parameter.error("a `def` only reads its parameters", "return the results, or make this a `kernel`")
        seen.add(name.text)
    stmts = list(flow.nested(block))
    counters = {name.text for stmt in stmts if stmt.kind == "for" for name in stmt.children[0].children}
    updated = {t.children[0].text for stmt in stmts for t in flow.targets(stmt) if t.kind == "index"}
    return Frame(path, function, frozenset(flow.assigned(block) | counters), frozenset(updated))


def _variables(node: Node) -> list[Node]:
    """The names in an expression, other than those that it calls or indexes."""
    if node.kind == "name":
        return [node]
    return [name for child in node.children[node.kind in ("call", "index") :] for name in _variables(child)]


def _docstring(block: Node) -> tuple[str, tuple[Node, ...]]:
    first = block.children[0]
    if first.kind == "expression" and first.children[0].kind == "string":
        return inspect.cleandoc(str(first.children[0].literal())), block.children[1:]
    return "", block.children


def _as_expression(body: Body, result: Buffer) -> Expr | None:
    """A body that only chooses between results, as one `select`."""
    match body:
        case (Store(target, value),) if target.buffer is result:
            return value
        case (If(condition, yes, no),) if (a := _as_expression(yes, result)) and (b := _as_expression(no, result)):
            return fold("select", condition, a, b)
    return None


def _check_depth(body: Body, name: Node) -> None:
    level = [body]
    for _ in range(limits.BLOCKS + 2):
        level = [inner for stmts in level for stmt in stmts for inner in bodies(stmt)]
    if level:
        raise name.error(TOO_DEEP, FLATTEN)
