"""Recognising `C += A * B`, which a matrix unit may run."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from ..build import all_of, conjuncts, select, within, zero
from ..facts import Facts, Path, guards_on
from ..nodes import Const, Expr, Load, Op, Stmt, Var
from ..simplify import holds, simplify
from ..types import DType
from ..walk import is_static
from .reductions import Update, reduction_in


@dataclass(frozen=True)
class Factor:
    """A value of the stored type, or zero unless all the guards hold."""

    value: Expr
    guards: tuple[Expr, ...] = ()

    @staticmethod
    def of(expr: Expr) -> Factor:
        match expr:
            case Op("cast", (inner,)) if inner.dtype.widened == expr.dtype:
                return Factor.of(inner)
            case Op("select", (condition, yes, Const(0))) if is_static(condition):
                found = Factor.of(yes)
                return Factor(found.value, (*conjuncts(condition), *found.guards))
        return Factor(expr)

    @property
    def expr(self) -> Expr:
        return select(all_of(self.guards), self.value, zero(self.value.dtype))

    def pads(self, guard: Expr, facts: Facts) -> bool:
        """Whether the guard only fails outside the tensor, where a staged copy holds zeros."""
        load = self.value
        if not isinstance(load, Load):
            return False
        return holds(guard, facts.assuming(simplify(within(load.indices, load.buffer.shape), facts)))


@dataclass(frozen=True)
class Product:
    """`cell += a * b`, where all the guards hold."""

    cell: Load
    factors: tuple[Factor, Factor]
    guards: tuple[Expr, ...]

    @staticmethod
    def of(stmt: Stmt, path: Path = ()) -> Product | None:
        match reduction_in(stmt):
            case Update("add", (cell,), (Op("mul", (a, b)),)):
                return Product(cell, (Factor.of(a), Factor.of(b)), tuple(guards_on(path)))
        return None

    def with_rows(self, rows: Collection[Var]) -> Self:
        """The same product, with the factor that moves with these loops first."""
        return self if self.factors[1].expr.free.isdisjoint(rows) else replace(self, factors=self.factors[::-1])

    @property
    def narrow(self) -> DType | None:
        """The type in which both factors are stored, if the sum has the wider one."""
        a, b = (factor.value.dtype for factor in self.factors)
        return a if a == b != self.cell.dtype else None
