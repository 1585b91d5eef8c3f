"""CUDA and HIP, for the run-time compilers: no headers."""

from collections.abc import Sequence
from dataclasses import replace

from tkc.ir.nodes import Buffer, Expr, Load, Op
from tkc.ir.plan import Atomic, Function, Sync, TensorMap
from tkc.ir.types import F32, I32, I64, U32, U64, DType
from tkc.ir.walk import statements

from .expressions import MATHS, UNARY, Code, Dialect, bitcast, stored
from .pointers import PointerPrinter
from .printer import extent, position

_NAMES = {op: op for op in f"{MATHS} fmod".split()} | {"abs": "fabs", "round": "rint"}
CUDA = Dialect(
    templates=("cuda", "ptx", "common", "matrix"),
    types={"bool": "bool", "f16": "unsigned short", "bf16": "unsigned short", "f32": "float", "f64": "double"}
    | {"i8": "signed char", "i16": "short", "i32": "int", "i64": "long long"}
    | {"u8": "unsigned char", "u16": "unsigned short", "u32": "unsigned", "u64": "unsigned long long"},
    suffixes={"u32": "u", "i64": "LL", "u64": "ULL", "f32": "f"},
    functions={f"{op}.f32": f"{name}f" for op, name in _NAMES.items()}
    | {f"{op}.f64": name for op, name in _NAMES.items()}
    | {"isnan.float": "isnan", "isinf.float": "isinf", "min.integer": "min", "max.integer": "max"},
    fast_functions={f"{op}.f32": f"__{op}f" for op in "exp log log2 sin cos tan".split()}
    | {"div.f32": "__fdividef", "min.f32": "fminf", "max.f32": "fmaxf", "min.f64": "fmin", "max.f64": "fmax"},
    block_id=("(int)blockIdx.x", "(int)blockIdx.y"),
    thread_id="(int)threadIdx.x",
    barriers=("__syncthreads();", "__syncthreads();"),
    inline="static __device__ inline ",
)
_VECTORS = {"f32": "float", "f64": "double", "i32": "int", "u32": "uint", "i64": "longlong", "u64": "ulonglong"}
_BITS = {"f32": "float", "f64": "double", "i32": "int", "u32": "uint", "i64": "longlong", "u64": "longlong"}


class Cuda(PointerPrinter):
    dialect = replace(CUDA, functions={key: name for key, name in CUDA.functions.items() if key != "exp.f32"})
    restrict = "__restrict__"
    unused: range  # the bytes of shared memory that no array has yet
    maps: dict[TensorMap, str]

    @property
    def swizzles(self) -> bool:
        return Sync("commit_products") in statements(self.running.body)

    def space(self, buffer: Buffer) -> str:
        return ""

    def type(self, dtype: DType) -> str:
        return f"{_VECTORS[dtype.name]}{dtype.lanes}" if dtype.lanes > 1 else super().type(dtype)

    def reinterpret(self, value: Code, dtype: DType) -> Code:
        result = self.call(f"__{_BITS[value.dtype.name]}_as_{_BITS[dtype.name]}", I64 if dtype == U64 else dtype, value)
        return self.code(bitcast(result, dtype))

    def pack(self, parts: Sequence[Expr], dtype: DType) -> Code:
        return self.call(f"make_{self.type(dtype)}", dtype, *parts)

    def kernel(self, function: Function, entry: str) -> dict[str, object]:
        self.unused = range(function.shared_bytes)
        return super().kernel(function, entry)

    def parameters(self, function: Function) -> list[str]:
        ordinary = super().parameters(function)
        self.maps = {tensor: self.name(f"{tensor.buffer.name}_map") for tensor in function.maps}
        return ordinary + [f"const __grid_constant__ tk_tensor_map {name}" for name in self.maps.values()]

    def operation(self, node: Op) -> Expr:
        if tensor := TensorMap.of(node):
            return Code(f"&{self.maps[tensor]}", node.dtype, UNARY)
        return super().operation(node)

    def array(self, buffer: Buffer, name: str) -> None:
        element, size = self.type(stored(buffer.dtype)), extent(buffer)
        nbytes = -(-size * buffer.dtype.bytes // 16) * 16
        tile = nbytes % 1024 == 0  # a matrix unit's swizzle starts on such a multiple
        if buffer.scope != "shared":
            self.line(f"{element} {name}[{size}];")
        elif self.running.dynamic_shared_bytes(self.target):
            assert nbytes <= len(self.unused), "shared_bytes rounds each array up to 16 bytes"
            start = self.unused.start if tile else self.unused.stop - nbytes
            self.unused = self.unused[nbytes:] if tile else self.unused[:-nbytes]
            self.line(f"{element}* const {name} = ({element}*)(tk_shared + {start});")
        else:
            alignment = 1024 if tile and self.swizzles else 16
            self.line(f"__shared__ {element} {name}[{size}] __attribute__((aligned({alignment})));")

    def atomic(self, stmt: Atomic) -> str | None:
        op, dtype = stmt.op, stmt.target.dtype
        if op == "mul" or (dtype.is_float and op != "add"):
            return None
        if dtype == I64 and op not in ("min", "max"):
            dtype = U64
        pointer = self.address(stmt.target.buffer, position(stmt.target), dtype)
        return self.call(
            f"atomic{op.removeprefix('bit').capitalize()}", dtype, pointer, bitcast(stmt.value, dtype)
        ).text

    def compare_and_swap(self, cell: Load, old: Code, new: Code) -> str:
        return f"atomicCAS({self.address(cell.buffer, position(cell), old.dtype)}, {old}, {new})"

    def cast(self, value: Expr, dtype: DType) -> Expr:
        if self.target.language == "cuda" and value.dtype == F32 and dtype in (I32, U32):  # saturates; NaN gives 0
            return self.call(f"__float2{_BITS[dtype.name]}_rz", dtype, value)
        return super().cast(value, dtype)

    def options(self) -> tuple[str, ...]:
        return ("--ftz=true", "--fmad=true", "--disable-warnings", *(["--prec-sqrt=false"] if self.fast_math else []))


class Hip(Cuda):
    dialect = replace(CUDA, templates=("cuda", "hip", "common", "matrix"))

    def type(self, dtype: DType) -> str:
        return f"tk_vector_{dtype}" if dtype.lanes > 1 else super().type(dtype)

    def pack(self, parts: Sequence[Expr], dtype: DType) -> Code:
        return Code(f"{self.type(dtype)}{{{', '.join(self.code(part).text for part in parts)}}}", dtype)

    def component(self, vector: Code, lane: int) -> Code:
        return Code(f"{vector}[{lane}]", vector.dtype.scalar)

    def options(self) -> tuple[str, ...]:
        return ("-O3", "-w", "-ffp-contract=fast", "-fgpu-flush-denormals-to-zero", "-munsafe-fp-atomics")
