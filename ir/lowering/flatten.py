"""Giving every buffer one axis, and a name to every value that a statement computes twice."""

from collections import Counter
from dataclasses import replace

from ..analysis.accesses import map_inside, operand_paths
from ..build import maximum, product
from ..facts import Facts
from ..nodes import Alloc, Body, Buffer, Const, Expr, Load, Op, Stmt, Store, Var
from ..plan import Let
from ..simplify import flat_form, simplify
from ..walk import is_static, map_own, transform, with_operands


def flatten(body: Body, facts: Facts) -> Body:
    """The buffers of the plan keep their shapes; the function's own get new ones."""
    flat: dict[Buffer, Buffer] = {}

    def expression(expr: Expr, here: Facts) -> Expr:
        if is_static(expr):
            return expr
        if not isinstance(expr, Load):
            return with_operands(expr, tuple(expression(operand, here) for operand in expr.operands))
        indices = (expression(flat_form(expr, here).expr, here),) if expr.indices else ()
        return Load(flat.get(expr.buffer, expr.buffer), indices, expr.dtype)

    def visit(stmts: Body, here: Facts) -> Body:
        result: list[Stmt] = []
        for stmt in stmts:
            if isinstance(stmt, Alloc):
                old = stmt.buffer
                shape = old.shape and (simplify(maximum(product(old.shape), 1), here),)
                stmt = Alloc(
                    flat.setdefault(
                        old, replace(old, shape=shape, scope="shared" if old.scope == "shared" else "local")
                    )
                )
            result.append(map_own(map_inside(stmt, here, visit), lambda expr: expression(expr, here)))
        return tuple(result)

    return visit(body, facts)


def name_repeats(body: Body) -> Body:
    def statement(stmt: Stmt) -> Body:
        if not isinstance(stmt, Store):
            return (stmt,)
        counts: Counter[Expr] = Counter()

        def count(expr: Expr) -> None:
            counts[expr] += 1
            if counts[expr] == 1 and not isinstance(expr, Load):
                for operand in (operand for operand, conditions in operand_paths(expr) if not conditions):
                    count(operand)

        count(stmt.value)
        names: dict[Expr, Var] = {}
        lets: list[Stmt] = []

        def visit(expr: Expr) -> Expr:
            if expr not in names and isinstance(expr, Op):
                value = with_operands(expr, tuple(map(visit, expr.args)))
                if counts[expr] < 2 or all(isinstance(arg, Const | Var) for arg in expr.args):
                    return value
                names[expr] = Var("t", expr.dtype)
                lets.append(Let(names[expr], value))
            return names.get(expr, expr)

        if max(counts.values()) < 2:
            return (stmt,)
        value = visit(stmt.value)
        return (*lets, Store(stmt.target, value))

    return transform(body, statement)
