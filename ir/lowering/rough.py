"""Letting quotients and roots be a unit or two off, where no cast, rounding, comparison or domain can tell."""

from dataclasses import replace
from typing import TypeGuard

from ..evaluate import COMPARISONS
from ..nodes import Body, Buffer, Const, Expr, Load, Op, Stmt, Store
from ..types import F32
from ..walk import evaluated, map_own, statements, transform, with_operands

ROUGH = {"div": "rough_div", "sqrt": "rough_sqrt"}
NOTHING, SIGN, EVERY_BIT = range(3)  # what matters of a value, beyond its being close
NEEDS = dict.fromkeys([*COMPARISONS, *"cast bitcast floor ceil round floordiv mod asin acos pow".split()], EVERY_BIT)
NEEDS |= dict.fromkeys("rsqrt log log2 log1p".split(), SIGN)
NEEDS |= dict.fromkeys("exp expm1 sin cos tan atan2 tanh erf".split(), NOTHING)  # inexact, whatever they are given


def roughen(body: Body) -> Body:
    """NVIDIA's correctly rounded forms branch, and no load is moved ahead of a branch."""
    needs: dict[Buffer, int] = {}

    def visit(expr: Expr, need: int) -> Expr:
        if isinstance(expr, Load):
            needs[expr.buffer] = max(need, needs.get(expr.buffer, NOTHING))
        inner = _of_operands(expr, need) if isinstance(expr, Op) else NOTHING
        expr = with_operands(expr, tuple(visit(operand, inner) for operand in expr.operands))
        return replace(expr, op=ROUGH[expr.op]) if need < EVERY_BIT and _has_rough(expr) else expr

    def change(stmt: Stmt) -> Body:
        need = needs.get(stmt.target.buffer, NOTHING) if isinstance(stmt, Store) else NOTHING
        return (map_own(stmt, lambda expr: visit(expr, need)),)

    if not any(map(_has_rough, evaluated(body))):
        return body
    while True:
        known = dict(needs)
        for stmt in reversed(list(statements(body))):
            change(stmt)
        if needs == known:
            return transform(body, change)


def _of_operands(node: Op, need: int) -> int:
    """The sign of a difference can hang on a last bit, and with it whether a root is NaN."""
    if node.op in NEEDS:
        return NEEDS[node.op]
    if node.op == "sqrt":
        return max(need, SIGN)
    if need == SIGN and (node.op == "abs" or (node.op == "mul" and node.args[0] == node.args[1])):
        return NOTHING
    subtracts = node.op in ("sub", "neg") or any(isinstance(arg, Const) and arg.value < 0 for arg in node.args)
    return EVERY_BIT if need == SIGN and subtracts else need


def _has_rough(expr: Expr) -> TypeGuard[Op]:
    return isinstance(expr, Op) and expr.op in ROUGH and expr.dtype == F32
