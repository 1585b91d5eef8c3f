"""The reference: runs a kernel's statements in order, on Python numbers.

Each node becomes a closure, and each tensor a flat list. Nothing is shared with the lowering.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from tkc.ir.errors import BoundsError, Error
from tkc.ir.evaluate import converter, evaluate, meaning
from tkc.ir.nodes import (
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
    Stmt,
    Store,
    Var,
    While,
)
from tkc.ir.printer import show
from tkc.ir.types import BF16
from tkc.ir.walk import declared, writes

Thunk = Callable[[], Number]
Action = Callable[[], bool | None]  # true if it breaks out of the loop around it


def interpret(kernel: Kernel, values: Mapping[Var, Number], arrays: Mapping[Buffer, npt.NDArray[np.generic]]) -> None:
    """Runs `kernel` with these sizes and scalars, and leaves its results in `arrays`."""
    machine = _Machine(values)
    tensors = [(param.symbol, param.mode) for param in kernel.params if isinstance(param.symbol, Buffer)]
    for buffer, mode in tensors:
        array = arrays[buffer]
        if mode == "out":
            machine.memory[buffer] = [converter(buffer.dtype)(0)] * array.size
        else:
            machine.memory[buffer] = (array.astype(np.float32) if buffer.dtype == BF16 else array).ravel().tolist()
    machine.body(kernel.body)()
    for buffer, mode in tensors:
        if mode != "in":
            array = arrays[buffer]
            with np.errstate(invalid="ignore"):
                array[...] = np.array(machine.memory[buffer], array.dtype).reshape(array.shape)


@dataclass
class _Promise:
    """Watches a loop whose author says that no iteration touches what another writes."""

    loop: For
    watched: set[Buffer]
    iteration: Thunk
    seen: dict[tuple[Buffer, int, bool], tuple[Number, Load]] = field(default_factory=dict)  # the first such access

    def touch(self, load: Load, offset: int, writing: bool) -> None:
        now = self.iteration()
        for wrote in (True, False) if writing else (True,):
            then, other = self.seen.get((load.buffer, offset, wrote), (now, load))
            if then != now:
                name, verbs = self.loop.var.name, ("reads", "writes")
                raise Error(
                    f"{_place(self.loop)}the iterations of `{name}` are not independent: "
                    f"{name} = {then} {verbs[wrote]} `{show(other)}`, "
                    f"and {name} = {now} {verbs[writing]} the same element as `{show(load)}`"
                )
        self.seen.setdefault((load.buffer, offset, writing), (now, load))


def _place(node: For | Load) -> str:
    return f"{node.span.file}:{node.span.line}:{node.span.column}: " if node.span else ""


class _Machine:
    def __init__(self, values: Mapping[Var, Number]) -> None:
        self.values = {var: converter(var.dtype)(x if var.dtype.is_float else int(x)) for var, x in values.items()}
        self.memory: dict[Var | Buffer, list[Number]] = {var: [value] for var, value in self.values.items()}
        self.promises: list[_Promise] = []

    def cells(self, symbol: Var | Buffer) -> list[Number]:
        if symbol not in self.memory:
            table = isinstance(symbol, Buffer) and [converter(symbol.dtype)(value) for value in symbol.values]
            self.memory[symbol] = table or [0]
        return self.memory[symbol]

    def shape(self, buffer: Buffer) -> list[int]:
        return [int(evaluate(extent, self.values)) for extent in buffer.shape]

    def offset(self, load: Load, writing: bool) -> Callable[[], int]:
        shape, indices = self.shape(load.buffer), [self.expr(index) for index in load.indices]
        axes = list(zip(indices, shape, strict=True))
        promises = [promise for promise in self.promises if load.buffer in promise.watched]

        def locate() -> int:
            offset = 0
            for index, extent in axes:
                if not 0 <= (at := index()) < extent:
                    where = f"{load.buffer.name}{[index() for index in indices]}"
                    verb = "writes" if writing else "reads"
                    raise BoundsError(f"{_place(load)}`{show(load)}` {verb} {where}, outside the shape {shape}")
                offset = offset * extent + int(at)
            for promise in promises:
                promise.touch(load, offset, writing)
            return offset

        return locate

    def expr(self, expr: Expr) -> Thunk:
        if isinstance(expr, Const):
            value = evaluate(expr, {})
            return lambda: value
        if isinstance(expr, Var | Load):
            cells = self.cells(expr if isinstance(expr, Var) else expr.buffer)
            if isinstance(expr, Var) or not (expr.indices or self.promises):
                return lambda: cells[0]
            offset = self.offset(expr, writing=False)
            return lambda: cells[offset()]
        assert isinstance(expr, Op)
        args = [self.expr(arg) for arg in expr.args]
        match expr.op, args:
            case "and", (a, b):
                return lambda: a() and b()
            case "or", (a, b):
                return lambda: a() or b()
            case "select", (condition, a, b):
                return lambda: a() if condition() else b()
        function = meaning(expr.op, expr.args[0].dtype, expr.dtype)
        match args:
            case (a,):
                return lambda: function(a())
            case (a, b):
                return lambda: function(a(), b())
        return lambda: function(*[arg() for arg in args])

    def body(self, body: Body) -> Action:
        actions = [self.statement(stmt) for stmt in body]
        if len(actions) == 1:
            return actions[0]

        def run() -> bool:
            for action in actions:  # noqa: SIM110 - a generator would double the time
                if action():
                    return True
            return False

        return run

    def statement(self, stmt: Stmt) -> Action:
        match stmt:
            case Alloc(buffer, zeroed):
                # What is not zeroed starts as nonsense, so that a read before the first write shows.
                dtype, cells = buffer.dtype, self.cells(buffer)
                first = converter(dtype)(0 if zeroed else math.nan if dtype.is_float else 0x5A5A5A5A)
                contents = [first] * math.prod(self.shape(buffer))
                return lambda: cells.__setitem__(slice(None), contents)
            case Store(target, value):
                cells, offset, compute = self.cells(target.buffer), self.offset(target, True), self.expr(value)

                def store() -> None:
                    cells[offset()] = compute()

                return store
            case If():
                condition, yes, no = self.expr(stmt.condition), self.body(stmt.body), self.body(stmt.orelse)
                return lambda: yes() if condition() else no()
            case For():
                return self.loop(stmt)
            case While():
                iteration = self.body(stmt.body)

                def repeat() -> None:
                    while not iteration():
                        pass

                return repeat
        assert isinstance(stmt, Break), f"{type(stmt).__name__} has no sequential meaning"
        return lambda: True

    def loop(self, loop: For) -> Action:
        start, stop, cell = self.expr(loop.start), self.expr(loop.stop), self.cells(loop.var)
        outer, promise = self.promises, None
        if loop.promised:
            shown = loop.shown if loop.shown and loop.shown.free <= self.memory.keys() else loop.var
            promise = _Promise(loop, writes(loop.body) - declared(loop.body), self.expr(shown))
            self.promises = [*outer, promise]
        iteration = self.body(loop.body)
        self.promises = outer

        def run() -> None:
            if promise:
                promise.seen.clear()
            for cell[0] in range(int(start()), int(stop())):
                if iteration():
                    break

        return run
