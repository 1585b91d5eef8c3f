"""The top level of a file: its constants, `def`s, kernels and schedules, in any order."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from tkc.ir.errors import CompileError, Span
from tkc.ir.nodes import Buffer, Expr, Kernel
from tkc.ir.schedule import Schedule
from tkc.ir.types import F32, F64, DType

from . import hints, limits
from .expressions import extents
from .functions import Functions
from .schedules import schedule
from .scope import Binding, Tensor
from .syntax import Node, read
from .values import Value


@dataclass(frozen=True)
class Program:
    kernels: dict[str, Kernel]
    schedules: tuple[Schedule, ...]
    notes: Mapping[Span, Expr | Buffer] = field(default_factory=dict, repr=False)  # what each name in the text is


def parse(text: str, file: str = "<string>", constants: Mapping[str, object] = {}) -> Program:
    """Translates a file to typed kernels. `constants` replace the values that it gives to its own."""
    top = _File(read(text, file), constants)
    top.resolve_all(F32)
    kernels = {name: top.translate(Functions.kernel, node) for name, node in top.kernels.items()}
    for node in top.definitions.values():
        if node.kind == "def" and node not in top.called:
            top.translate(Functions.check, node)
    return Program(kernels, top.schedules(), top.notes)


class _File:
    def __init__(self, tree: Node, overrides: Mapping[str, object]) -> None:
        self.tree = tree
        self.definitions: dict[str, Node] = {}
        self.kernels: dict[str, Node] = {}
        self.notes: dict[Span, Expr | Buffer] = {}
        self.resolved: dict[tuple[str, DType], Binding] = {}
        self.reals: set[DType] = set()  # the default float types for which the constants are resolved
        self.called: set[Node] = set()
        self.waiting: list[str] = []
        for node in tree.children:
            self._collect(node)
        self.constants = {name: node for name, node in self.definitions.items() if node.kind != "def"}
        for name in overrides.keys() - self.constants:
            known = f"it has {', '.join(sorted(self.constants)) or 'none'}"
            message = f"{tree.span.file} has no constant `{name}`"
            raise CompileError(message, hint=hints.nearest(name, self.constants) or known)
        self.overrides = {
            name: read(_spell(value).strip(), f"<value of {name}>", "value").children[0]
            for name, value in overrides.items()
        }

    def _collect(self, node: Node) -> None:
        match node.kind, node.children:
            case "expression", (doc,) if doc.kind == "string":
                return
            case "kernel" | "schedule", _:
                keyword, name = node.all("name")[:2]
                if keyword.text != node.kind:
                    raise keyword.error(f"expected `{node.kind}`, not `{keyword.text}`")
                if node.kind == "schedule":
                    return
            case ("def", (name, *_)) | ("declare", (name, _, _)):
                pass
            case "assign", (names, values) if names.kind == values.kind == "tuple":
                if len(names.children) != len(values.children):
                    raise node.error(f"{len(values.children)} values cannot be assigned to {len(names.children)}")
                for pair in zip(names.children, values.children, strict=True):
                    self._collect(Node("assign", pair, node.span))
                return
            case "assign", (name, _) if name.kind == "name":
                pass
            case _:
                hint = "statements go inside `kernel name(...):`, and a constant is written `NAME = value`"
                raise node.error("expected a constant, a `def`, a `kernel` or a `schedule`", hint)
        if earlier := self.definitions.get(name.text) or self.kernels.get(name.text):
            raise name.error(f"`{name.text}` is already defined, on line {earlier.span.line}")
        if name.text in ("True", "False"):
            raise name.error(f"`{name.text}` cannot be given another meaning")
        (self.kernels if node.kind == "kernel" else self.definitions)[name.text] = node

    def resolve_all(self, real: DType) -> None:
        """In the order written, so that a long chain of constants needs no deep recursion."""
        if real not in self.reals:
            self.reals.add(real)
            for constant in self.constants.values():
                with _shallow(constant):
                    self.resolve(constant.children[0], real)

    def resolve(self, name: Node, real: DType) -> Binding | None:
        node, key = self.definitions.get(name.text), (name.text, real)
        if node is None:
            return None
        if node.kind == "def":
            self.called.add(node)
            return node
        if key not in self.resolved:
            if name.text in self.waiting:
                raise name.error(f"`{name.text}` is defined in terms of itself")
            if len(self.waiting) >= limits.CALLS:
                message = f"more than {limits.CALLS} constants wait for each other"
                raise name.error(message, "define each one above those that use it")
            self.waiting.append(name.text)
            scope = Functions(self, real)
            try:
                self.resolved[key] = scope.solve(partial(self._constant, node, scope))
            finally:
                self.waiting.pop()
            scope.note(node.children[0], self.resolved[key])
        return self.resolved[key]

    def _constant(self, node: Node, scope: Functions) -> Binding:
        name, annotation = node.children[0], node.find("annotation")
        source = self.overrides.get(name.text, node.children[-1])
        if source.kind == "list":
            table = scope.filled(name, annotation, source, constant=True)
            if scope.body:
                raise source.error("the values of a table must be constants")
            return table
        if annotation and extents(annotation):
            raise source.error("expected a list of the table's values")
        if source.kind == "name" and not annotation and isinstance(found := scope.lookup(source), DType | Tensor):
            return found
        value = scope.constant(source)
        with source:
            return Value(scope.rules.assign(value, scope.annotated(annotation))) if annotation else value

    def translate[Result](self, how: Callable[[Functions, Node], Result], node: Node) -> Result:
        """Translates a kernel, or a `def` by itself."""
        annotations = (parameter.find("annotation") for parameter in node.all("parameters")[0].children)
        types = {Functions(self, F32).annotated(annotation) for annotation in annotations if annotation}
        real = F64 if F64 in types else F32
        self.resolve_all(real)
        scope = Functions(self, real)
        with _shallow(node.all("name")[-1]):
            return scope.solve(partial(how, scope, node))

    def schedules(self) -> tuple[Schedule, ...]:
        found: dict[tuple[str, str], Schedule] = {}

        def fold(arg: Node) -> Value:
            scope = Functions(self, F32)
            return scope.solve(partial(scope.constant, arg))

        for node in self.tree.all("schedule"):
            name, kernel = node.children[1:3]
            if kernel.text not in self.kernels:
                raise kernel.error(f"there is no kernel `{kernel.text}`", hints.nearest(kernel.text, self.kernels))
            if (kernel.text, name.text) in found:
                raise name.error(f"`{kernel.text}` already has a schedule called `{name.text}`")
            with _shallow(name):
                found[kernel.text, name.text] = schedule(node, self.kernels[kernel.text], self.constants, fold)
        return tuple(found.values())


@contextmanager
def _shallow(node: Node) -> Iterator[None]:
    """Each kind of nesting has its limit, but together they can still pass Python's."""
    try:
        yield
    except RecursionError:
        message = "this is nested too deeply once its `def`s are inlined"
        raise node.error(message, "give the inner parts names of their own") from None


def _spell(value: object) -> str:
    """A Python value as `.tk` text: a number, an array, a type of tkc, NumPy or PyTorch, or such text itself."""
    if isinstance(value, type):
        value = value.__name__
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spell, value))}]"
    text = hex(value) if type(value) is int else str(value)
    return hints.TYPE_NAMES.get(text.removeprefix("torch."), text)
