"""GLSL 4.50 for Vulkan: one compute shader for each function."""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from tkc.ir.build import cast
from tkc.ir.nodes import Buffer, Const, Expr, Load, Op
from tkc.ir.plan import Atomic, Fragment, Function, Plan, Source
from tkc.ir.types import F32, F64, I32, U32, DType
from tkc.ir.walk import expressions, loads, statements

from .expressions import Code, Dialect, apply, bitcast, constant, stored, unsigned
from .library import helpers, render
from .printer import Printer, carrier, extent, position

GLSL = Dialect(
    templates=("glsl", "precise", "maths", "common"),
    types={"bool": "bool", "f16": "uint", "bf16": "uint", "f32": "float", "f64": "double"}
    | {"i8": "int", "i16": "int", "i32": "int", "i64": "int64_t"}
    | {"u8": "uint", "u16": "uint", "u32": "uint", "u64": "uint64_t"},
    suffixes={"u8": "u", "u16": "u", "u32": "u", "i64": "L", "u64": "UL", "f64": "LF"},
    functions={f"{op}.float": op for op in "abs floor ceil isnan isinf".split()}
    | {f"{op}.integer": op for op in "abs min max".split()}
    | {"round.f32": "roundEven", "rsqrt.f32": "inversesqrt", "sqrt.f32": "sqrt", "sqrt.f64": "sqrt"}
    | {"rough_sqrt.f32": "sqrt"}
    | {"div.f32": "tk_div_f32", "div.f64": "tk_div_f64"},
    fast_functions={f"{op}.f32": op for op in "exp exp2 log log2 sin cos tan asin acos".split()}
    | {"min.float": "min", "max.float": "max", "fmin.float": "min", "fmax.float": "max", "fma.float": "fma"}
    | {"div.float": ""},
    block_id=("int(gl_WorkGroupID.x)", "int(gl_WorkGroupID.y)"),
    thread_id="int(gl_LocalInvocationID.x)",
    barriers=("barrier();", "memoryBarrierBuffer(); barrier();"),
    inline="",
    unroll="[[unroll]]",
    constant="",  # `const` would make glslang fold the value, and it does not fold as the device computes
    precise="precise ",
    wraps=True,
)
_VECTORS = {"f32": "vec", "f64": "dvec", "i32": "ivec", "u32": "uvec", "i64": "i64vec", "u64": "u64vec"}
_NARROW = {"i8": "int8_t", "u8": "uint8_t", "i16": "int16_t", "u16": "uint16_t"}
_BITS = {"f32": "float", "f64": "double", "i32": "int", "u32": "uint", "i64": "int64", "u64": "uint64"}

# What in a shader's text calls for which extension of GLSL, and which feature of the device.
_USES = [
    (re.compile(r"\[\[unroll"), "GL_EXT_control_flow_attributes", ""),
    (re.compile(r"\b(u?int64_t|[iu]64vec\d|\d\w*L)\b"), "GL_ARB_gpu_shader_int64", "shaderInt64"),
    (re.compile(r"\b(double|dvec\d)\b|\dLF\b"), "", "shaderFloat64"),
    (re.compile(r"\bu?int8_t\b"), "GL_EXT_shader_8bit_storage", "storageBuffer8BitAccess"),
    (re.compile(r"\bu?int16_t\b"), "GL_EXT_shader_16bit_storage", "storageBuffer16BitAccess"),
    (re.compile(r"\bsubgroupShuffle\("), "GL_KHR_shader_subgroup_shuffle", ""),
    (re.compile(r"\bcoopmat<"), "GL_KHR_cooperative_matrix", "cooperativeMatrix"),
    (re.compile(r"\bcoopmat<"), "GL_KHR_memory_scope_semantics", "vulkanMemoryModel"),
    (re.compile(r"<float16_t"), "GL_EXT_shader_explicit_arithmetic_types_float16", "shaderFloat16"),
    (re.compile(r"<int8_t"), "GL_EXT_shader_explicit_arithmetic_types_int8", "shaderInt8"),
]


def _terms(index: Expr, scale: int = 1) -> Iterator[tuple[Expr | None, int]]:
    """An index as a sum of multiples. Its constants are multiples of `None`."""
    match index:
        case Const(value):
            yield None, scale * int(value)
        case Op("add" | "sub", (left, right), exact=True):
            yield from _terms(left, scale)
            yield from _terms(right, scale if index.op == "add" else -scale)
        case Op("mul", (left, Const(value)), exact=True):
            yield from _terms(left, scale * int(value))
        case _:
            yield index, scale


def _total(terms: Iterable[tuple[Expr | None, int]]) -> Expr:
    parts = [Const(n, I32) if term is None else term if n == 1 else term * n for term, n in terms if n]
    return reduce(operator.add, parts) if parts else Const(0, I32)


def _divmod(index: Expr, by: int) -> tuple[Expr, Expr]:
    """Divides by a power of two term by term, so that drivers can still fold constants into addresses."""
    if by == 1:
        return index, Const(0, I32)
    terms = list(_terms(index))
    whole = [(term, n // by) for term, n in terms if n % by == 0]
    rest = _total((term, n) for term, n in terms if n % by)
    if isinstance(rest, Const):
        return _total([*whole, (None, int(rest.value) // by)]), Const(int(rest.value) % by, I32)
    return _total([*whole, (rest // by, 1)]), rest % by


class Glsl(Printer):
    """GLSL has no pointers, so each type that memory is accessed as needs a declaration: a view.

    Narrow values are held in 32 bits. A binding may have many views, but a shared array only one.
    """

    dialect = GLSL

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.views: dict[tuple[Buffer, DType], str] = {}
        self.layouts: dict[Buffer, DType] = {}  # the one view of each shared array
        self.shared: list[str] = []
        self.extensions: set[str] = set()
        self.features: set[str] = set()

    def type(self, dtype: DType) -> str:
        return f"{_VECTORS[dtype.name]}{dtype.lanes}" if dtype.lanes > 1 else super().type(dtype)

    def convert(self, value: Code, dtype: DType) -> Code:
        source = value.dtype
        result = (
            value.typed(dtype) if self.type(source) == self.type(dtype) else self.call(self.type(dtype), dtype, value)
        )
        if dtype.bits >= 32 or (dtype.limits[0] <= source.limits[0] and source.limits[1] <= dtype.limits[1]):
            return result
        if dtype.kind == "int":
            return Code(f"bitfieldExtract({result}, 0, {dtype.bits})", dtype)
        return self.binary("bitand", result, Code(f"{dtype.limits[1]:#x}u", dtype))

    def reinterpret(self, value: Code, dtype: DType) -> Code:
        if dtype.bits == 64:  # through two words, which needs no 64-bit integers of its own
            return self.call(f"tk_bits_{value.dtype}_{dtype}", dtype, value)
        return self.call(f"{_BITS[value.dtype.name]}BitsTo{_BITS[dtype.name].capitalize()}", dtype, value)

    def pack(self, parts: Sequence[Expr], dtype: DType) -> Code:
        return self.call(self.type(dtype), dtype, *parts)

    def operation(self, node: Op) -> Expr:
        if not node.dtype.is_float or self.fast_math:
            return super().operation(node)
        if node.op == "sub" and node.args[0] == node.args[1]:  # drivers fold this to zero, even for NaN
            return apply("abs", apply("mul", node.args[0], 0))
        if node.op == "mul" and 0 in map(constant, node.args):
            zero, other = node.args if constant(node.args[0]) == 0 else node.args[::-1]
            other = apply("neg", other) if self.code(zero).text.startswith("-") else other
            return self.call(f"tk_times_zero_{node.dtype}", node.dtype, other)
        return super().operation(node)

    # Memory

    def has_float_add(self, buffer: Buffer) -> str | None:
        feature = f"shader{'Buffer' if buffer in self.globals else 'Shared'}Float{buffer.dtype.bits}AtomicAdd"
        return feature if feature in self.target.features else None

    def is_native(self, stmt: Atomic) -> bool:
        if stmt.target.dtype.is_float:
            return stmt.op == "add" and bool(self.has_float_add(stmt.target.buffer))
        return stmt.op != "mul"

    def lay_out(self, function: Function) -> None:
        """Declares each shared array as its widest access, and as bits if it is compared and swapped."""
        self.layouts = {}
        swapped = set()
        for stmt in statements(function.body):
            written = [target] if isinstance(target := getattr(stmt, "target", None), Load) else []
            for access in (*written, *(load for expr in expressions(stmt) for load in loads(expr))):
                if access.buffer.scope == "shared":
                    dtype = stored(access.dtype)
                    view = carrier(dtype) if dtype.lanes * dtype.bits >= 32 else U32
                    self.layouts[access.buffer] = max(
                        view, self.layouts.get(access.buffer, view), key=lambda t: t.lanes
                    )
            if isinstance(stmt, Atomic) and not self.is_native(stmt):
                swapped.add(stmt.target.buffer)
        self.layouts.update({b: unsigned(b.dtype) for b in swapped if b in self.layouts})

    def matrix_type(self, t: Fragment) -> str:
        element = {"f16": "float16_t", "i8": "int8_t"}.get(t.name) or self.type(t)
        return f"coopmat<{element}, gl_ScopeSubgroup, {t.rows}, {t.columns}, gl_MatrixUse{t.use}>"

    def array(self, buffer: Buffer, name: str) -> None:
        if isinstance(t := buffer.dtype, Fragment):
            self.line(f"{self.matrix_type(t)} {name}[{extent(buffer)}];")
        elif buffer.scope != "shared":
            self.line(f"{self.type(stored(buffer.dtype))} {name}[{extent(buffer)}];")
        elif view := self.layouts.get(buffer):
            size = -(-extent(buffer) * buffer.dtype.bits // (view.bits * view.lanes))
            self.shared.append(f"shared {self.type(view)} {name}[{size}];")

    def moves_whole(self, access: Load) -> bool:
        if not super().moves_whole(access):
            return False
        whole = carrier(stored(access.dtype))
        view = self.layouts.get(access.buffer, whole)
        return view.scalar == whole.scalar and view.lanes >= whole.lanes and (view == whole or whole.lanes == 1)

    def view(self, buffer: Buffer, dtype: DType) -> str:
        if (buffer, dtype) not in self.views:
            name = self.names[buffer]
            self.views[buffer, dtype] = name if dtype == self.plain(buffer) else f"{name.rstrip('_')}_as_{dtype}"
        return self.views[buffer, dtype]

    def plain(self, buffer: Buffer) -> DType:
        """What holds one element of global or shared memory: its own type, or a word of several."""
        dtype = stored(buffer.dtype)
        if buffer in self.layouts:
            return self.layouts[buffer].scalar
        return dtype if dtype.bits >= 32 or f"storageBuffer{dtype.bits}BitAccess" in self.target.features else U32

    def place(self, buffer: Buffer, index: Expr, dtype: DType) -> Code:
        view = self.layouts.get(buffer, dtype)
        name = self.names[buffer] if buffer in self.layouts else self.view(buffer, dtype)
        each = max(view.bits // buffer.dtype.bits, 1)
        whole, rest = _divmod(cast(index, I32), view.lanes * each)
        lane = f"[{self.code(_divmod(rest, each)[0])}]" if view.lanes > dtype.lanes else ""
        return Code(f"{name}[{self.code(whole)}]{lane}", dtype)

    def element(self, buffer: Buffer, index: Expr) -> Code:
        return super().element(buffer, cast(index, I32))

    def field(self, buffer: Buffer, index: Expr) -> Expr:
        """The first bit of a narrow element within its word."""
        return apply("mul", _divmod(cast(index, I32), 32 // buffer.dtype.bits)[1], buffer.dtype.bits)

    def read(self, buffer: Buffer, index: Expr, dtype: DType) -> Expr:
        if self.is_private(buffer):
            return self.element(buffer, index)
        place = self.place(buffer, index, self.plain(buffer))
        if dtype.bits >= 32:
            return bitcast(place, dtype) if place.dtype != dtype else place
        if place.dtype == dtype:
            return self.call(self.type(dtype), dtype, place)
        word = cast(place, I32) if dtype.kind == "int" else place
        return self.call("bitfieldExtract", dtype, word, self.field(buffer, index), Code(str(dtype.bits), I32))

    def write(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        if self.is_private(buffer):
            return super().write(buffer, index, value)
        dtype, holder = value.dtype, self.plain(buffer)
        if dtype.bits >= 32 or holder == dtype:
            value = bitcast(value, holder) if dtype.bits >= 32 else self.call(_NARROW[dtype.name], dtype, value)
            return self.line(f"{self.place(buffer, index, holder)} = {self.code(value)};")
        with self.block():  # the word's other elements may belong to other threads
            index = self.define("at", index)
            bits = self.define("bits", cast(bitcast(value, unsigned(dtype)), U32))
            word, first = self.place(buffer, index, U32), self.define("first", self.field(buffer, index))
            self.line(f"atomicAnd({word}, ~({unsigned(dtype).limits[1]:#x}u << {first}) | ({bits} << {first}));")
            return self.line(f"atomicOr({word}, {bits} << {first});")

    def instruction(self, name: str, target: Load, inputs: Sequence[Expr]) -> None:
        first, *others = (self.element(x.buffer, position(x)) if isinstance(x, Load) else x for x in (target, *inputs))
        if name == "fill" and isinstance(t := target.buffer.dtype, Fragment):
            return self.line(f"{first} = {self.call(self.matrix_type(t), t, *others)};")
        if name not in ("load", "store"):
            return self.line(f"{first} = {self.call('coopMatMulAdd', target.dtype, *others, first)};")
        (source, pitch, turned), loading = inputs, name == "load"
        assert isinstance(source, Load)
        memory = source if loading else target
        view = self.layouts[memory.buffer]
        each = view.lanes * view.bits // memory.dtype.bits
        start, stride = (self.code(_divmod(value, each)[0]) for value in (cast(position(memory), I32), pitch))
        order = f"gl_CooperativeMatrixLayout{'Column' if constant(turned) else 'Row'}Major"
        matrix, array = first if loading else others[0], self.names[memory.buffer]
        return self.line(f"coopMat{name.capitalize()}({matrix}, {array}, {start}, {stride}, {order});")

    def atomic_place(self, cell: Load, dtype: DType) -> Code:
        if dtype.bits == 64 and dtype.is_integer:
            self.extensions.add("GL_EXT_shader_atomic_int64")
            self.features.add(f"shader{'Buffer' if cell.buffer in self.globals else 'Shared'}Int64Atomics")
        return self.place(cell.buffer, position(cell), dtype)

    def atomic(self, stmt: Atomic) -> str | None:
        buffer, dtype = stmt.target.buffer, stmt.target.dtype
        if not self.is_native(stmt) or self.plain(buffer) != dtype:
            return None
        if dtype.is_float:
            self.extensions.add("GL_EXT_shader_atomic_float")
            self.features.add(self.has_float_add(buffer) or "")
        function = f"atomic{stmt.op.removeprefix('bit').capitalize()}"
        return self.call(function, dtype, self.atomic_place(stmt.target, dtype), stmt.value).text

    def watch(self, cell: Load) -> Code:
        return self.call("atomicAdd", cell.dtype, self.atomic_place(cell, cell.dtype), Const(0, cell.dtype))

    def compare_and_swap(self, cell: Load, old: Code, new: Code) -> str:
        return f"atomicCompSwap({self.atomic_place(cell, old.dtype)}, {old}, {new})"

    # Shaders

    def declarations(self, function: Function) -> list[str]:
        lines = []
        for buffer in function.buffers:
            views = {dtype: name for (viewed, dtype), name in self.views.items() if viewed is buffer}
            number = self.plan.buffers.index(buffer)
            if buffer not in function.written:
                qualifiers = "restrict readonly "
            else:
                qualifiers = "coherent " if self.fenced else "restrict " if len(views) == 1 else ""
            for dtype, name in views.items():
                element, block = _NARROW.get(dtype.name) or self.type(dtype), f"tk_Binding{number}_{dtype}"
                lines.append(
                    f"layout(std430, binding = {number}) {qualifiers}buffer {block} {{ {element} {name}[]; }};"
                )
        return lines

    def shader(self, function: Function) -> str:
        scalars = [f"{self.type(code.dtype)} {code};" for code in self.enter(function)]
        self.views, self.shared, self.tables, self.extensions, self.depth = {}, [], {}, set(), 1
        self.lay_out(function)
        self.body(function.body)
        body, buffers, tables = "\n".join(self.lines), self.declarations(function), self.table_rows()
        definitions = helpers(self, body)
        code = "\n".join([body, *scalars, *buffers, *self.shared, *definitions, *(dtype for dtype, _, _ in tables)])
        for use, extension, feature in _USES:
            if use.search(code):
                self.extensions.add(extension)
                self.features.add(feature)
        preserved = []  # float widths for which the driver must not assume finite values
        for dtype in () if self.fast_math else (F32, F64):
            feature = f"shaderSignedZeroInfNanPreserveFloat{dtype.bits}"
            if feature in self.target.features and re.search(
                rf"\b({self.type(dtype)}|{_VECTORS[dtype.name]}\d)\b", code
            ):
                self.extensions.add("GL_EXT_spirv_intrinsics")
                self.features.add(feature)
                preserved.append(dtype.bits)
        context = {"buffers": buffers, "scalars": scalars, "shared": self.shared, "tables": tables, "body": body}
        header = {"plan": self.plan, "function": function, "extensions": sorted(self.extensions - {""})}
        return render("glsl/file", helpers=definitions, preserved=preserved, **context, **header)

    def source(self) -> Source:
        units = tuple(map(self.shader, self.plan.functions))
        return Source(units, ("main",) * len(units), (), frozenset(self.features - {""}))
