"""Element types."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class DType:
    """A scalar type or, after lowering, a vector of `lanes` of them."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        return self.name if self.lanes == 1 else f"{self.name}x{self.lanes}"

    __repr__ = __str__

    def __hash__(self) -> int:
        return hash(self.name) + self.lanes

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, DType) and self.name == other.name and self.lanes == other.lanes)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def bytes(self) -> int:
        """The storage of one lane."""
        return self.bits // 8

    @property
    def scalar(self) -> "DType":
        return DTYPES[self.name]

    @property
    def widened(self) -> "DType":
        """The type that arithmetic on a stored value uses."""
        if self.bits >= 32 or self.kind == "bool":
            return self
        return (F32 if self.is_float else I32).vector(self.lanes)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or `bool`."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    def vector(self, lanes: int) -> "DType":
        return self.scalar if lanes == 1 else replace(self, lanes=lanes)


BOOL = DType("bool", "bool", 8)
I8, I16, I32, I64 = (DType(f"i{bits}", "int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"u{bits}", "uint", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (DType(f"f{bits}", "float", bits) for bits in (16, 32, 64))
BF16 = DType("bf16", "float", 16)

DTYPES = {t.name: t for t in (BOOL, I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64)}
