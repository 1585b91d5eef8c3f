"""Letting quotients and roots be a unit or two off, where no cast, rounding or comparison can tell."""

from dataclasses import replace

from ..evaluate import COMPARISONS
from ..nodes import Body, Buffer, Expr, Load, Op, Stmt, Store
from ..types import F32
from ..walk import evaluated, map_own, statements, transform, with_operands

ROUGH = {"div": "rough_div", "sqrt": "rough_sqrt"}
SHARP = {*COMPARISONS, "cast", "bitcast", "floor", "ceil", "round", "floordiv", "mod"}
INEXACT = set("rsqrt exp expm1 sin cos tan asin acos atan2 tanh erf log log1p".split())  # whatever they are given


def roughen(body: Body) -> Body:
    """NVIDIA's correctly rounded forms branch, and no load is moved ahead of a branch."""
    watched: set[Buffer] = set()

    def visit(expr: Expr, sharp: bool) -> Expr:
        if isinstance(expr, Load) and sharp:
            watched.add(expr.buffer)
        op = expr.op if isinstance(expr, Op) else ""
        expr = with_operands(expr, tuple(visit(x, op in SHARP or (sharp and op not in INEXACT)) for x in expr.operands))
        return replace(expr, op=ROUGH[op]) if isinstance(expr, Op) and _has_rough(expr) and not sharp else expr

    def change(stmt: Stmt) -> Body:
        return (map_own(stmt, lambda expr: visit(expr, isinstance(stmt, Store) and stmt.target.buffer in watched)),)

    if not any(map(_has_rough, evaluated(body))):
        return body
    while True:
        known = len(watched)
        for stmt in reversed(list(statements(body))):
            change(stmt)
        if len(watched) == known:
            return transform(body, change)


def _has_rough(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.op in ROUGH and expr.dtype == F32
