"""`tensorize`: a contraction for the target's matrix unit."""

from collections.abc import Collection, Sequence

from ..analysis.accesses import placed
from ..analysis.reductions import Update, reduction_in
from ..facts import extent_of
from ..nodes import Body, For, Op, Var
from .refusal import Refusal


def check_contraction(body: Body, axes: Sequence[Collection[Var]]) -> None:
    """Refuses unless the loops (rows, columns, depth) surround one sum of products, and only that."""
    nests = [
        (stmt, [step for step in path if isinstance(step, For) and any(step.var in axis for axis in axes)])
        for stmt, path in placed(body)
        if not isinstance(stmt, For) and not hasattr(stmt, "body")
    ]
    nests = [(stmt, around) for stmt, around in nests if len(around) == 3]
    if len(nests) != 1:
        raise Refusal("these loops do not surround one statement")
    ((stmt, around),) = nests
    row, column, depth = (next(loop.var for loop in around if loop.var in axis) for axis in axes)
    match reduction_in(stmt):
        case Update("add", (cell,), (Op("mul", factors),)) if depth not in cell.free:
            if {frozenset(f.free & {row, column, depth}) for f in factors} != {
                frozenset({row, depth}),
                frozenset({column, depth}),
            }:
                raise Refusal("one factor must vary with the first and third loop, and one with the second and third")
        case _:
            raise Refusal("the statement in these loops is not `C += A * B`, summed over the third")
    if any(extent_of(loop) is None for loop in around):
        raise Refusal("a matrix unit works on tiles of constant extents", "split the loops first")
