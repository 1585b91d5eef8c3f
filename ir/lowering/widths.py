"""Which values fit in 32 bits.

With symbolic sizes a value is bounded by a polynomial in them. The plan requires the greatest of those
polynomials to stay below 2^31.
"""

from dataclasses import dataclass, field
from functools import reduce
from math import ceil

from ..build import cast, product
from ..facts import Facts
from ..linear import linear
from ..nodes import Buffer, Const, Expr, Kernel, Load, Op, Require, Var, scalars_of, tensors_of
from ..target import Target
from ..types import I32, I64
from ..walk import declared

Polynomial = dict[tuple[Var, ...], float]  # each product of sizes, with its coefficient
LIMIT = 2**31 - 1


def combine(a: Polynomial, b: Polynomial, how: str) -> Polynomial:
    if how == "mul":
        terms = ({tuple(sorted(x + y, key=lambda v: v.name)): c * d} for x, c in a.items() for y, d in b.items())
        return reduce(lambda total, term: combine(total, term, "add"), terms, {})
    return {key: a.get(key, 0) + b.get(key, 0) if how == "add" else max(a.get(key, 0), b.get(key, 0)) for key in a | b}


@dataclass
class Widths:
    kernel: Kernel
    target: Target
    needed: Polynomial = field(default_factory=dict)
    variables: dict[Buffer, Polynomial | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.limited = set(self.kernel.sizes)
        if self.target.language == "glsl" and "shaderInt64" not in self.target.features:
            self.limited |= {var for var in scalars_of(self.kernel.params).values() if var.dtype == I32}
        tensors = [*tensors_of(self.kernel.params), *declared(self.kernel.body)]
        counts = [self.magnitude(product(tensor.shape), Facts.of(self.kernel)) or {} for tensor in tensors]
        self.products = [key for count in counts for key in count]

    def requirement(self) -> list[Require]:
        if not self.needed.keys() - {()}:
            return []
        terms = (
            product(v if v.dtype == I64 else Op("abs", (cast(v, I64),), I64) for v in key) * ceil(c)
            for key, c in self.needed.items()
        )
        total = linear(reduce(lambda a, b: a + b, terms)).expr
        return [
            Require(total <= LIMIT, "the sizes are too large for code with 32-bit indices", self.kernel.span, "limit")
        ]

    def magnitude(self, expr: Expr, facts: Facts) -> Polynomial | None:
        """A bound on the absolute value."""
        if isinstance(expr, Var) and expr in self.limited:
            return {(expr,): 1}
        if isinstance(expr, Load) and expr.buffer in self.variables:
            return self.variables[expr.buffer]
        low, high = facts.interval(expr)
        if max(-low, high) < LIMIT:
            return {(): max(-low, high)}
        parts: list[Expr] = []
        how = "max"
        match expr:
            case Var() if (span := facts.ranges.get(expr)) and span.high:
                parts = [span.low.expr, span.high.expr]
            case Op("floordiv", (a, Const(int(d)))) if d > 0:
                whole = self.magnitude(a, facts)
                return whole and combine({key: c / d for key, c in whole.items()}, {(): 1}, "add")
            case Op("add" | "sub" | "mul" as op, args):
                parts, how = list(args), "mul" if op == "mul" else "add"
            case Op("floordiv" | "neg" | "abs" | "lanes" | "shuffle", (a, *_)) | Op("mod", (_, a)):
                parts = [a]
            case Op("cast", (a,)) if not a.dtype.is_float and expr.dtype.scalar == I64:
                parts = [a]
            case Op("min" | "max" | "broadcast" | "pack", args) | Op("select", (_, *args)):
                parts = list(args)
        found = [self.magnitude(part, facts) for part in parts]
        known = [bound for bound in found if bound is not None]
        return reduce(lambda a, b: combine(a, b, how), known) if parts and len(known) == len(found) else None

    def allows(self, bound: Polynomial | None) -> bool:
        """Whether a bound is small for tensors of any usual size. If so, the plan will require that."""
        if bound is None or bound.get((), 0) > (LIMIT if len(bound) == 1 else 2**24):
            return False
        for key, coefficient in bound.items():
            divides = len(key) < 2 or any(all(key.count(v) <= whole.count(v) for v in key) for whole in self.products)
            if key and (coefficient > 2**16 or not divides):
                return False
        if bound.keys() - {()}:
            self.needed = combine(self.needed, bound, "max")
        return True

    def fits(self, expr: Expr, facts: Facts) -> bool:
        low, high = facts.interval(expr)
        return (low >= -LIMIT - 1 and high <= LIMIT) or self.allows(self.magnitude(expr, facts))
