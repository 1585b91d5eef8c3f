"""Names, lines and control flow, which device functions and exported host code have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

from tkc.ir.nodes import Body, Break, Expr, For, If, Stmt, While
from tkc.ir.target import Target
from tkc.ir.types import BOOL, I32, DType

from .expressions import SUM, Code, Expressions, apply
from .names import fresh


def passed(dtype: DType) -> DType:
    """The type in which a function receives a scalar."""
    return I32 if dtype == BOOL else dtype.widened


class Statements(Expressions):
    def __init__(self, target: Target, fast_math: bool) -> None:
        super().__init__(target, fast_math)
        self.lines: list[str] = []
        self.depth = 0
        self.taken: set[str] = set()

    def name(self, wanted: str) -> str:
        self.taken.add(name := fresh(wanted, self.taken))
        return name

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        """Braces, whose names are free again after them."""
        saved = set(self.taken), dict(self.values)
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")
        self.taken, self.values = saved

    def define(self, wanted: str, value: Expr, qualifier: str | None = None) -> Code:
        text, name = self.code(value), self.name(wanted)
        self.line(
            f"{self.dialect.constant if qualifier is None else qualifier}{self.type(value.dtype)} {name} = {text};"
        )
        return Code(name, value.dtype)

    def body(self, body: Body) -> None:
        for stmt in body:
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case For():
                self.loop(stmt)
            case While():
                with self.block("while (true)"):
                    self.body(stmt.body)
            case If(condition, (Break(),), ()):
                self.line(f"if ({self.code(condition)}) break;")
            case If():
                self.branch(stmt, "if")
            case Break():
                self.line("break;")
            case _:
                raise AssertionError(f"{type(stmt).__name__} is out of place")

    def loop(self, stmt: For) -> None:
        name, dtype = fresh(stmt.var.name, self.taken), stmt.var.dtype
        start, stop = self.code(stmt.start), self.code(stmt.stop).at(SUM)
        if stmt.kind == "unroll":
            self.line(self.dialect.unroll)
        with self.block(f"for ({self.type(dtype)} {name} = {start}; {name} < {stop}; ++{name})"):
            self.taken.add(name)
            self.values[stmt.var] = Code(name, dtype)
            self.body(stmt.body)

    def branch(self, stmt: If, keyword: str) -> None:
        if stmt.orelse and not stmt.body:
            stmt = If(apply("not", stmt.condition), stmt.orelse)
        with self.block(f"{keyword} ({self.code(stmt.condition)})"):
            self.body(stmt.body)
        if stmt.orelse:
            self.lines.pop()
            if len(stmt.orelse) == 1 and isinstance(stmt.orelse[0], If):
                self.branch(stmt.orelse[0], "} else if")
            else:
                with self.block("} else"):
                    self.body(stmt.orelse)
