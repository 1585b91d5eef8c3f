"""Runs a plan in Python, and fails on what a device would hide: races, stray or misaligned accesses, divergence.

A function becomes a generator that yields at each barrier and shuffle. Memory that nothing wrote holds nonsense.
"""

import itertools
import math
from collections import deque
from functools import cache, partial

import numpy as np

from tkc.ir.errors import BoundsError
from tkc.ir.evaluate import converter, evaluate, meaning
from tkc.ir.nodes import Alloc, Break, Buffer, Const, For, If, Load, Op, Store, Var, While
from tkc.ir.plan import Atomic, Barrier, Fill, Launch, Let, Read, Sync
from tkc.ir.types import BOOL
from tkc.ir.walk import expressions, statements

SEVERAL = -1
INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def nonsense(dtype):
    return converter(dtype)(math.nan if dtype.is_float else 0x5A5A5A5A)


class Memory:
    """A buffer that threads share. It remembers who touched each element, and between which barriers."""

    def __init__(self, buffer, cells, machine, watched=True):
        self.buffer, self.cells, self.machine = buffer, cells, machine
        self.seen = {} if watched else None

    def touch(self, index, lanes, how):
        name, machine = self.buffer.name, self.machine
        assert 0 <= index <= len(self.cells) - lanes, f"{how} of {name}[{index}] is outside {len(self.cells)} elements"
        assert machine.plan.target.kind == "cpu" or index % lanes == 0, f"misaligned vector at {name}[{index}]"
        if self.seen is None:
            return
        me = block, phase, thread = machine.block, machine.phases[self.buffer.scope == "shared"], machine.thread
        for element in range(index, index + lanes):
            record = self.seen.setdefault(element, {})
            for other, (b, p, t) in record.items():
                concurrent = b != block or (p == phase and t != thread)
                assert not concurrent or how == other != "write", f"race: {other} and {how} of {name}[{element}]"
            b, p, t = record.get(how, me)
            record[how] = block if b == block else SEVERAL, phase, SEVERAL if p == phase and t != thread else thread

    def load(self, index, lanes):
        self.touch(index, lanes, "read")
        return self.cells[index] if lanes == 1 else self.cells[index : index + lanes]

    def store(self, index, lanes, value):
        self.touch(index, lanes, "write")
        self.cells[index : index + lanes] = [value] if lanes == 1 else value

    def atomic(self, index, op, value):
        self.touch(index, 1, f"atomic {op}")
        self.cells[index] = meaning(op, self.buffer.dtype, self.buffer.dtype)(self.cells[index], value)

    def watch(self, index):
        """Blocks run in order, so a word that is not there yet would never come."""
        self.touch(index, 1, "atomic add")
        assert self.cells[index], f"a block waits for {self.buffer.name}[{index}], which no earlier one wrote"
        return self.cells[index]

    def load_where(self, index, mask):
        return [self.load(index + lane, 1) if on else nonsense(self.buffer.dtype) for lane, on in enumerate(mask)]

    def store_where(self, index, value, mask):
        for lane in itertools.compress(range(len(mask)), mask):
            self.store(index + lane, 1, value[lane])


class Copies:
    """One thread's background copies. Each spoils its destination at once, and arrives as late as it may."""

    def __init__(self):
        self.open, self.closed = [], deque()

    def start(self, memory, index, lanes, value):
        memory.store(
            index, lanes, nonsense(memory.buffer.dtype) if lanes == 1 else [nonsense(memory.buffer.dtype)] * lanes
        )
        self.open.append(partial(memory.store, index, lanes, value))

    def commit_copies(self, _):
        self.closed.append(self.open)
        self.open = []

    def await_copies(self, pending):
        while len(self.closed) > pending:
            for arrive in self.closed.popleft():
                arrive()


def within(index, lanes, size):
    assert 0 <= index <= size - lanes, f"index {index} is outside a local array of {size} elements"
    return index if lanes == 1 else slice(index, index + lanes)


@cache
def operator(op, operand, result, exact):
    lazy = {"and": min, "or": max, "select": lambda condition, yes, no: yes if condition else no}
    function = lazy.get(op) or meaning(op, operand, result)
    if not exact or op not in ("floordiv", "mod"):
        return function

    def checked(a, b):
        assert a >= 0 and b > 0, f"{op} of {a} and {b} is marked exact"
        return function(a, b)

    return checked


class Translation:
    """The Python source of one function."""

    def __init__(self, function, target):
        self.target, self.names, self.lines = target, {}, []
        self.globals = {"within": within, "Copies": Copies}
        self.shared = [s.buffer for s in function.body if isinstance(s, Alloc) and s.buffer.scope == "shared"]
        self.common = [*function.buffers, *self.shared]
        parameters = ["grid", "thread", *map(self.name, [*self.common, *function.scalars])]
        self.body(function.body, 1)
        exec(
            "\n".join([f"def run({', '.join(parameters)}):", " copies = Copies(); yield from ()", *self.lines]),
            self.globals,
        )
        self.run = self.globals["run"]

    def name(self, symbol):
        return self.names.setdefault(symbol, f"v{len(self.names)}")

    def constant(self, value):
        self.globals[name := f"c{len(self.globals)}"] = value
        return name

    def element(self, load):
        buffer, lanes = load.buffer, load.dtype.lanes
        if not load.indices:
            return self.name(buffer)
        cells = self.constant(list(map(converter(buffer.dtype), buffer.values))) if buffer.values else self.name(buffer)
        return f"{cells}[within({self.expr(*load.indices)}, {lanes}, len({cells}))]"

    def call(self, load, method, *arguments):
        index = self.expr(*load.indices) if load.indices else 0
        return f"{self.name(load.buffer)}.{method}({', '.join(map(str, [index, *arguments]))})"

    def expr(self, expr):
        lanes = expr.dtype.lanes
        match expr:
            case Const(value):
                value = converter(expr.dtype.scalar)(value)
                return self.constant(value if lanes == 1 else [value] * lanes)
            case Var():
                return self.name(expr)
            case Load():
                assert self.target.kind == "cpu" or lanes * expr.dtype.bytes <= 16
                return self.call(expr, "load", lanes) if expr.buffer in self.common else self.element(expr)
            case Op("watch", (load,)):
                return self.call(load, "watch")
            case Op("masked", (load, mask)):
                return self.call(load, "load_where", self.expr(mask))
        args = [self.expr(arg) for arg in expr.args]
        match expr.op:
            case "thread_id":
                return "thread"
            case "block_id":
                return f"grid[{args[0]}]"
            case "shuffle":
                return f"(yield {id(expr)}, {args[0]}, {args[1]})"
            case "broadcast" | "pack":
                assert {arg.dtype for arg in expr.args} == {expr.dtype.scalar}
                return f"[{', '.join(args)}] * {lanes // len(args)}"
            case "lanes":
                return f"[{', '.join(f'({args[0]})[{lane}]' for lane in args[1:])}]" + "[0]" * (lanes == 1)
            case "any":
                return f"any({args[0]})"
        types = [arg.dtype for arg in expr.args[expr.op == "select" :]]
        assert len(set(types)) == 1 and {arg.dtype.lanes for arg in expr.args} == {lanes}, f"{expr.op} of {types}"
        if lanes == 1 and expr.op in ("and", "or", "select"):
            return "({1} if {0} else {2})".format(*args) if expr.op == "select" else f"({f' {expr.op} '.join(args)})"
        if lanes == 1 and expr.op in INFIX and (expr.exact or expr.dtype == BOOL):
            return f"({args[0]} {INFIX[expr.op]} {args[1]})"
        function = self.constant(operator(expr.op, types[0].scalar, expr.dtype.scalar, expr.exact))
        return f"{function}({', '.join(args)})" if lanes == 1 else f"list(map({function}, {', '.join(args)}))"

    def body(self, body, depth):
        def line(text):
            self.lines.append(" " * depth + text)

        line("pass")
        for stmt in body:
            match stmt:
                case Alloc(buffer) if buffer not in self.shared:
                    first = converter(buffer.dtype)(0) if stmt.zeroed else nonsense(buffer.dtype)
                    cells = [first] * buffer.shape[0].value if buffer.shape else first
                    line(f"{self.name(buffer)} = {self.constant(cells)}{'[:]' * len(buffer.shape)}")
                case Let(var, value):
                    line(f"{self.name(var)} = {self.expr(value)}")
                case Store(target, Op("masked", (value, mask))) if target.buffer in self.common:
                    line(self.call(target, "store_where", self.expr(value), self.expr(mask)))
                case Store(target, Op(op, (source, *inside))) if op.startswith("@copy"):
                    place = f"{self.name(target.buffer)}, {self.expr(*target.indices)}, {target.dtype.lanes}"
                    zeros = f"[0] * {target.dtype.lanes}" if target.dtype.lanes > 1 else "0"
                    padding = f" if {self.expr(*inside)} else {zeros}" if inside else ""
                    line(f"copies.start({place}, {self.expr(source)}{padding})")
                case Sync(name, pending):
                    line(f"copies.{name}({pending})")
                case Store(target, value):
                    assert target.dtype == value.dtype
                    if target.buffer in self.common:
                        line(self.call(target, "store", value.dtype.lanes, self.expr(value)))
                    else:
                        line(f"{self.element(target)} = {self.expr(value)}")
                case Atomic(target, op, value):
                    assert target.buffer in self.common and target.dtype.bits >= 32
                    line(self.call(target, "atomic", repr(op), self.expr(value)))
                case Barrier():
                    line(f"yield {id(stmt)}, {stmt.fences_global}, None")
                case For() | While():
                    bounds = ", ".join(map(self.expr, expressions(stmt)))
                    line(f"for {self.name(stmt.var)} in range({bounds}):" if bounds else "while True:")
                    self.body(stmt.body, depth + 1)
                case If():
                    assert stmt.condition.dtype == BOOL
                    line(f"if {self.expr(stmt.condition)}:")
                    self.body(stmt.body, depth + 1)
                    line("else:")
                    self.body(stmt.orelse, depth + 1)
                case Break():
                    line("break")


class Machine:
    def __init__(self, plan, values):
        self.plan, self.values, self.cells = plan, dict(values), {}
        self.block, self.thread, self.phases = 0, 0, [0, 0]  # the barriers that ordered global, and shared, memory
        self.translation = cache(partial(Translation, target=plan.target))

    def allocate(self, buffer):
        return [nonsense(buffer.dtype)] * math.prod(max(evaluate(n, self.values), 0) for n in buffer.shape)

    def steps(self, body):
        """True if the steps leave the loop around them."""
        for step in body:
            match step:
                case Fill(buffer):
                    self.cells[buffer][:] = [converter(buffer.dtype)(0)] * len(self.cells[buffer])
                case Read(var, buffer):
                    (self.values[var],) = self.cells[buffer]
                case Launch():
                    self.launch(step)
                case For(var, start, stop):
                    for value in range(evaluate(start, self.values), evaluate(stop, self.values)):
                        self.values[var] = value
                        if self.steps(step.body):
                            break
                case While():
                    while not self.steps(step.body):
                        pass
                case If(condition, yes, no) if self.steps(yes if evaluate(condition, self.values) else no):
                    return True
                case Break():
                    return True
        return False

    def launch(self, step):
        function, target, code = step.function, self.plan.target, self.translation(step.function)
        columns, rows = (evaluate(extent, self.values) for extent in step.grid)
        assert function.threads <= target.max_threads and function.shared_bytes <= target.shared_bytes
        assert columns <= target.max_blocks
        memories = [Memory(b, self.cells[b], self, b in function.written) for b in function.buffers]
        scalars = [converter(var.dtype)(evaluate(x, self.values)) for var, x in zip(function.scalars, step.arguments)]
        for self.block, (y, x) in enumerate(itertools.product(range(rows), range(columns))):
            shared = [Memory(buffer, self.allocate(buffer), self) for buffer in code.shared]
            self.run([code.run((x, y), thread, *memories, *shared, *scalars) for thread in range(function.threads)])

    def run(self, threads):
        width, waiting = self.plan.target.subgroup, set()
        for first in itertools.cycle(range(0, len(threads), width)):
            group, replies = range(first, min(first + width, len(threads))), [None] * width
            while True:
                stops = []
                for self.thread, reply in zip(group, replies):
                    try:
                        stops.append(threads[self.thread].send(reply))
                    except StopIteration:
                        stops.append((None, False, None))
                assert len({stop[0] for stop in stops}) == 1, "a sub-group diverges at a barrier or shuffle"
                if stops[0][2] is None:
                    break
                replies = [stops[lane][1] for _, _, lane in stops]
            waiting.add(stops[0])
            if group.stop == len(threads):
                assert len(waiting) == 1, "not every thread reaches a barrier"
                place, fences_global, _ = waiting.pop()
                if place is None:
                    return
                self.phases = [self.phases[0] + fences_global, self.phases[1] + 1]


def uses_matrix_units(plan):
    """Their instructions are modelled in `hip_shim`, and not here."""
    values = (s.value for function in plan.functions for s in statements(function.body) if isinstance(s, Store))
    return any(isinstance(value, Op) and value.op[0] == "@" and "copy" not in value.op for value in values)


def simulate(plan, numbers, arrays):
    """Takes sizes, scalars and arrays by name, and gives the tensors that the plan writes."""
    variables = [*plan.sizes, *(p.symbol for p in plan.params if p.mode == "scalar")]
    machine = Machine(plan, {var: numbers[var.name] for var in variables})
    assert all(evaluate(require.condition, machine.values) for require in plan.requires)
    tensors = [p for p in plan.params if isinstance(p.symbol, Buffer)]
    machine.cells = {buffer: machine.allocate(buffer) for buffer in plan.scratch} | {plan.error: [0]}
    for p in tensors:
        machine.cells[p.symbol] = machine.allocate(p.symbol) if p.mode == "out" else arrays[p.name].ravel().tolist()
    machine.steps(plan.steps)
    if fault := machine.cells[plan.error][0]:
        raise BoundsError(plan.faults[fault - 1])
    return {
        p.name: np.array(machine.cells[p.symbol], arrays[p.name].dtype).reshape(arrays[p.name].shape)
        for p in tensors
        if p.mode != "in"
    }
