"""What the dialects with pointers share: one file, in which a kernel takes its buffers as parameters."""

from abc import abstractmethod
from collections.abc import Sequence

from tkc.ir.nodes import Buffer, Expr, Load
from tkc.ir.plan import Function, Source
from tkc.ir.types import DType

from .expressions import PRODUCT, UNARY, Code, constant, stored
from .library import helpers, render
from .names import fresh
from .printer import Printer, position


class PointerPrinter(Printer):
    restrict: str
    running: Function

    @abstractmethod
    def space(self, buffer: Buffer) -> str:
        """The address-space qualifier of a pointer into the buffer."""

    @abstractmethod
    def options(self) -> tuple[str, ...]: ...

    def features(self, code: str) -> frozenset[str]:
        return frozenset()

    def pointee(self, dtype: DType) -> str:
        return self.type(dtype)

    def qualifiers(self, buffer: Buffer) -> str:
        return self.space(buffer) + ("const " if buffer in self.globals and buffer not in self.running.written else "")

    def address(self, buffer: Buffer, index: Expr, dtype: DType | None = None) -> Code:
        """A pointer to an element, cast if it is to point at another type."""
        pointer = Code(self.label(buffer), buffer.dtype)
        if constant(index) != 0:
            pointer = Code(f"&{pointer}[{self.code(index)}]", buffer.dtype, UNARY)
        if dtype is None or dtype == stored(buffer.dtype):
            return pointer
        return Code(f"({self.qualifiers(buffer)}{self.pointee(dtype)}*){pointer.at(PRODUCT)}", dtype, UNARY)

    def place(self, buffer: Buffer, index: Expr, dtype: DType) -> Code:
        if dtype == stored(buffer.dtype):
            return self.element(buffer, index)
        return Code(f"*{self.address(buffer, index, dtype)}", dtype, UNARY)

    def instruction(self, name: str, target: Load, inputs: Sequence[Expr]) -> None:
        places = (self.address(x.buffer, position(x)) if isinstance(x, Load) else x for x in (target, *inputs))
        self.line(f"{self.call(f'tk_{name}', target.dtype, *places)};")

    def watch(self, cell: Load) -> Code:
        pointer = self.address(cell.buffer, position(cell)).at(PRODUCT)
        return Code(f"*({self.space(cell.buffer)}volatile {self.type(cell.dtype)}*){pointer}", cell.dtype, UNARY)

    def parameters(self, function: Function) -> list[str]:
        scalars = [f"const {self.type(code.dtype)} {code}" for code in self.enter(function)]
        buffers = []
        for buffer in function.buffers:
            # Compilers move the accesses of a restricted pointer across barriers.
            restrict = "" if self.fenced and buffer in function.written else f" {self.restrict}"
            buffers.append(
                f"{self.qualifiers(buffer)}{self.type(stored(buffer.dtype))}*{restrict} {self.names[buffer]}"
            )
        return buffers + scalars

    def kernel(self, function: Function, entry: str) -> dict[str, object]:
        self.running, self.depth = function, 1
        params = self.parameters(function)
        self.body(function.body)
        return {"name": entry, "threads": function.threads, "params": params, "body": "\n".join(self.lines)}

    def source(self) -> Source:
        entries: list[str] = []
        for function in self.plan.functions:  # the suffix keeps them apart from every library's functions
            entries.append(fresh(f"{function.name[:48]}_kernel", entries))
        kernels = [self.kernel(*pair) for pair in zip(self.plan.functions, entries, strict=True)]
        tables = self.table_rows()
        code = "\n".join(f"{kernel['params']} {kernel['body']}" for kernel in kernels)
        definitions = helpers(self, code)
        code = "\n".join([code, *definitions, *(dtype for dtype, _, _ in tables)])
        features = self.features(code)
        context = {"plan": self.plan, "features": sorted(features), "helpers": definitions, "tables": tables}
        text = render(f"{self.dialect.templates[0]}/file", kernels=kernels, **context)
        return Source((text,), tuple(entries), self.options(), features)
