"""`unfuse`: a loop over `H * W` that divides its variable by `W` becomes the two loops that it stands for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ..build import product
from ..facts import Facts
from ..linear import factors, linear
from ..nodes import ONE, ZERO, Const, Expr, For, Op, Var
from ..simplify import simplify
from ..walk import breaks, evaluated, replace_expressions, substitute_in
from .refusal import Refusal


def divisors(loop: For, facts: Facts) -> list[Expr]:
    """The factors of a loop's extent that its body divides the variable by. Inside it, they are positive."""
    parts = (node for node in evaluated(loop.body) if isinstance(node, Op) and node.op in ("floordiv", "mod"))
    found = dict.fromkeys(part.args[1] for part in parts if part.args[0] is loop.var)
    return [d for d in found if _quotient(loop.stop, d) and facts.nonnegative(linear(d))]


def unfuse(loop: For, facts: Facts, names: Sequence[Var]) -> For:
    (outer, inner), found = names, divisors(loop, facts)
    width = next((d for d in found if all(_quotient(other, d) for other in found)), None)
    if width is None or loop.start != ZERO or loop.kind != "serial" or breaks(loop.body):
        raise Refusal(f"{loop.var.name} must count from zero to a product, and be divided by one of its factors")
    values: dict[Expr, Expr] = {}
    for by in found:
        rest = _quotient(by, width) or ONE
        values[loop.var // by] = outer if rest == ONE else outer // rest
        values[loop.var % by] = inner if rest == ONE else outer % rest * width + inner
    body = replace_expressions(loop.body, values)
    body = substitute_in(body, {loop.var: outer * width + inner})
    row = replace(loop, var=inner, stop=width, body=body, shown=None)
    return replace(row, var=outer, stop=simplify(_quotient(loop.stop, width) or ONE, facts), body=(row,))


def _quotient(whole: Expr, part: Expr) -> Expr | None:
    """Of two products, if the first has every factor of the second."""
    a, b = (prod(int(f.value) for f in factors(x) if isinstance(f, Const)) for x in (whole, part))
    many, few = (Counter(f for f in factors(x) if not isinstance(f, Const)) for x in (whole, part))
    if b <= 0 or a % b or not few <= many:
        return None
    return product([*(many - few).elements(), *[Const(a // b)] * (a != b)])
