"""Names, variables and the state of one pass over a kernel.

A variable's type is the promotion of all that is assigned to it, which is not known at its first use. So a
kernel is translated again with the types that the last pass found, until they stop changing.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from tkc.ir.errors import CompileError, Span
from tkc.ir.nodes import Alloc, Buffer, Expr, Load, Require, Stmt, Store, Var
from tkc.ir.types import BOOL, DTYPES, DType

from . import hints, limits
from .flow import Jump
from .syntax import Node
from .values import FUNCTIONS, Rules, Type, Value, literal

Key = tuple[object, ...]

LOOPS = ("range", "grid", "parallel", "unroll", "vectorize", "bind")


@dataclass(frozen=True)
class Tensor:
    buffer: Buffer
    role: str  # `in`, `out`, `inout`, `scratch`, `table`, or `argument` of a `def`


@dataclass(eq=False)
class Variable:
    key: Key
    buffer: Buffer
    weak: bool = False  # nothing but literals has been assigned to it so far
    stated: bool = False

    def load(self, span: Span) -> Load:
        return Load(self.buffer, (), self.buffer.dtype, span)


# A `Node` is a `def`, and a `str` names a built-in function.
Binding = Value | Tensor | Variable | DType | Node | str

BUILTINS: dict[str, Binding] = {
    **DTYPES,
    **{name: name for name in (*FUNCTIONS, *LOOPS)},
    "inf": literal(math.inf), "nan": literal(math.nan), "pi": literal(math.pi),
    "True": literal(True), "False": literal(False),
}  # fmt: skip


class Globals(Protocol):
    """The top level of a file."""

    definitions: dict[str, Node]
    notes: dict[Span, Expr | Buffer]  # what each name in the text turned out to be

    def resolve(self, name: Node, real: DType) -> Binding | None: ...


@dataclass
class Frame:
    """The kernel, or one call of a `def`."""

    path: Key = ()  # the calls that led here
    function: Node | None = None
    locals: frozenset[str] = frozenset()  # as in Python, a name assigned anywhere in a body is local to all of it
    updated: frozenset[str] = frozenset()  # the tensors whose elements are assigned
    names: ChainMap[str, Binding] = field(default_factory=ChainMap)
    promised: dict[str, Variable] = field(default_factory=dict)  # declared ahead of an `if` that assigns them
    counters: frozenset[str] = frozenset()  # the variables of the enclosing loops
    jumps: dict[str, Stmt] = field(default_factory=dict)  # what `break` and `continue` become
    exit: Jump | None = None
    results: list[Variable] = field(default_factory=list)


class Scope:
    def __init__(self, top: Globals, real: DType) -> None:
        self.top, self.rules = top, Rules(real)
        self.types: dict[Key, Type] = {}
        self.stated: set[Key] = set()
        self.restart()

    def restart(self) -> None:
        self.frame = Frame()
        self.body: list[Stmt] = []
        self.requires: list[Require] = []
        self.sizes: list[Var] = []
        self.sums: list[Store] = []  # the stores that round to a half-precision type without being told to
        self.changed: Span | None = None
        self.steps = self.depth = 0

    def solve[Result](self, translate: Callable[[], Result]) -> Result:
        """Repeats a translation until the types of its variables are settled."""
        for _ in range(limits.PASSES):
            self.restart()
            try:
                result = translate()
            except CompileError:
                if not self.changed or self.steps > limits.STEPS:
                    raise
            if not self.changed:
                weak = {key: Type(self.rules.settled(type)) for key, type in self.types.items() if type.weak}
                if not weak:
                    return result
                self.types |= weak
        message = f"the types of the variables are not settled after {limits.PASSES} passes"
        raise CompileError(message, self.changed, "state the type of this one, as in `x: f32 = 0`")

    @contextmanager
    def capture(self) -> Iterator[list[Stmt]]:
        """Collects the statements that are emitted meanwhile."""
        outer, self.body = self.body, []
        yield self.body
        self.body = outer

    def lookup(self, name: Node, *, local: bool = True) -> Binding:
        """Types and functions are looked up with `local=False`: a variable called `max` hides no function."""
        text, frame = name.text, self.frame
        found = frame.names.get(text) if local else None
        if found is None and local and text in frame.locals:
            hint = "a variable ends with its block: assign it before the loop, or in every branch of the `if`"
            raise name.error(f"`{text}` has no value here", hint)
        found = found or self.top.resolve(name, self.rules.real) or BUILTINS.get(text) or frame.names.get(text)
        if found is None:
            raise name.error(f"unknown name `{text}`", self.suggest(text))
        self.note(name, found)
        return found

    def suggest(self, name: str) -> str:
        return hints.for_name(name, {*self.frame.names, *self.top.definitions, *BUILTINS})

    def bind(self, name: Node, binding: Binding) -> None:
        if name.text in ("True", "False"):
            raise name.error(f"`{name.text}` cannot be given another meaning")
        self.frame.names[name.text] = binding
        self.note(name, binding)

    def note(self, name: Node, binding: Binding) -> None:
        if isinstance(binding, Value | Tensor | Variable):
            self.top.notes[name.span] = binding.expr if isinstance(binding, Value) else binding.buffer

    def declare(self, name: str, at: Node, type: Type | None, stated: bool = False) -> Variable:
        """A new variable, whose type is at least `type`."""
        key = (*self.frame.path, at, name)
        if type is not None and (stated or key not in self.types):
            self.types[key] = type if stated else Type(type.dtype.widened, type.weak)
        if key not in self.types:
            self.changed = at.span
        dtype, weak = self.types.get(key, Type(BOOL))
        variable = Variable(key, Buffer(name, dtype), weak, stated or key in self.stated)
        self.body.append(Alloc(variable.buffer, span=at.span))
        return variable

    def retype(self, variable: Variable, type: Type, span: Span) -> None:
        self.types[variable.key] = type
        if type != (variable.buffer.dtype, variable.weak):
            variable.buffer, variable.weak, self.changed = Buffer(variable.buffer.name, type.dtype), type.weak, span

    def set(self, variable: Variable, value: Value, span: Span) -> None:
        if variable.stated:
            self.store(variable.load(span), value)
            return
        self.retype(variable, self.rules.promote(Type(variable.buffer.dtype, variable.weak), value.type), span)
        expr = value.expr if variable.weak else self.rules.operand(value, variable.buffer.dtype)
        self.body.append(Store(variable.load(span), expr))

    def store(self, target: Load, value: Value) -> None:
        self.body.append(store := Store(target, self.rules.assign(value, target.dtype)))
        if target.dtype.is_float and target.dtype.bits == 16 and value.dtype != target.dtype:
            self.sums.append(store)

    def hold(self, expr: Expr, name: str, span: Span) -> Load:
        """Evaluates an expression now, into a fresh variable."""
        held = Load(Buffer(name, expr.dtype), (), expr.dtype, span)
        self.body += [Alloc(held.buffer, span=span), Store(held, expr)]
        return held

    def keep(self, value: Value, name: str, at: Node) -> Value:
        """Like `hold`, for a value whose type may not be settled yet."""
        if not value.weak:
            return Value(self.hold(value.expr, name, at.span))
        self.set(variable := self.declare(name, at, value.type), value, at.span)
        return Value(variable.load(at.span), variable.weak)
