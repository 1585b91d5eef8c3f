"""Integer expressions as sums of atoms with constant coefficients."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from .build import joined_by, product
from .nodes import Buffer, Const, Expr, Load, Op, Var

MOST_TERMS = 24  # a product is multiplied out only up to this many


@lru_cache(maxsize=1 << 14)
def _order(atom: Expr) -> str:
    match atom:
        case Var(name) | Load(Buffer(name)):
            head = name
        case Const(value):
            head = str(value)
        case _:
            head = atom.op if isinstance(atom, Op) else ""
    return head + "".join(f" {_order(operand)}" for operand in atom.operands)


def factors(atom: Expr) -> list[Expr]:
    return joined_by("mul", atom)


@dataclass(frozen=True, slots=True)
class Linear:
    """An atom is anything but a sum or a constant: a variable, a quotient, a load, a product of these."""

    terms: dict[Expr, int]
    const: int = 0

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.const + other)
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            if total := terms.pop(atom, 0) + coefficient:
                terms[atom] = total
        return Linear(terms, self.const + other.const)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def __mul__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear({atom: c * other for atom, c in self.terms.items()} if other else {}, self.const * other)
        if len(self.terms) * len(other.terms) > MOST_TERMS:
            return Linear({self.expr * other.expr: 1})
        total = self * other.const + Linear(other.terms) * self.const
        for a, c in self.terms.items():
            for b, d in other.terms.items():
                total += Linear({product(sorted(factors(a) + factors(b), key=_order)): c * d})
        return total

    def where(self, keep: Callable[[Expr, int], bool]) -> Linear:
        """The chosen terms, without the constant."""
        return Linear({atom: c for atom, c in self.terms.items() if keep(atom, c)})

    def depending_on(self, symbols: Collection[Var | Buffer]) -> Linear:
        return self.where(lambda atom, _: not atom.free.isdisjoint(symbols))

    def divided(self, divisor: int) -> Linear:
        return Linear({atom: c // divisor for atom, c in self.terms.items()}, self.const // divisor)

    def stride(self, var: Expr) -> Linear | None:
        """How much the value grows when `var` grows by one, unless that depends on `var`."""
        total = Linear({})
        for atom, coefficient in self.terms.items():
            if var in atom.free:
                others = factors(atom)
                if var in others:
                    others.remove(var)
                if any(var in factor.free for factor in others):
                    return None
                total += linear(product(others)) * coefficient
        return total

    @property
    def alignment(self) -> int:
        """The greatest known divisor, or 0 for zero."""
        return gcd(self.const, *self.terms.values())

    @property
    def expr(self) -> Expr:
        ranked = sorted(self.terms.items(), key=lambda term: (term[1] < 0, -abs(term[1]), _order(term[0])))
        total: Expr | None = None
        const = wrap(self.const)
        if not ranked or ranked[0][1] < 0 < const:
            total, const = Const(const), 0
        for atom, coefficient in ranked:
            size = wrap(coefficient if total is None else abs(coefficient))
            term = atom if size == 1 else atom * size
            total = term if total is None else total + term if coefficient > 0 else total - term
        assert total is not None
        return total if not const else total - -const if -(2**63) < const < 0 else total + const


def wrap(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


@lru_cache(maxsize=1 << 16)
def linear(expr: Expr) -> Linear:
    """The linear form of an `i64` expression."""
    match expr:
        case Const(value):
            return Linear({}, int(value))
        case Op("add", (a, b)):
            return linear(a) + linear(b)
        case Op("sub", (a, b)):
            return linear(a) - linear(b)
        case Op("mul", (a, b)):
            return linear(a) * linear(b)
        case Op("neg", (a,)):
            return linear(a) * -1
    return Linear({expr: 1})
