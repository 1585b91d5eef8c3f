"""Making an arg-min independent of the order of its candidates, by recording each one's position."""

from dataclasses import replace

from ..analysis.accesses import map_inside, placed
from ..analysis.classes import classify
from ..analysis.reductions import Selection, reduction_in
from ..build import all_of, flat_index, variable
from ..facts import Facts, loops_on
from ..nodes import Body, Const, For, If, Stmt, Store
from ..walk import is_static, transform


def record_positions(body: Body, facts: Facts) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For) and (found := classify(stmt, facts)).ties and not found.ordered:
            *before, stmt = _record(stmt)
            result += before
        result.append(map_inside(stmt, facts, record_positions))
    return tuple(result)


def _record(loop: For) -> Body:
    found = [(stmt, path, r) for stmt, path in placed((loop,)) if isinstance(r := reduction_in(stmt), Selection)]
    setup: Body = ()
    changes: dict[Stmt, Stmt] = {}
    for stmt, path, old in found:
        around = loops_on(path)
        inner = {step.var for step in around}
        extents = [step.stop - step.start for step in around]
        alone = sum(other.cells[0].buffer is old.cells[0].buffer for *_, other in found) == 1
        regular = all(is_static(extent) and extent.free.isdisjoint(inner) for extent in extents[1:])
        if (
            old.in_order
            and not old.ties
            and alone
            and regular
            and all(cell.free.isdisjoint(inner) for cell in old.cells)
        ):
            at, declaration = variable(f"{old.cells[0].buffer.name}_at", Const(-1))
            position = flat_index([step.var - step.start for step in around], extents)
            cells, values = (old.cells[0], at[()], *old.cells[1:]), (old.operands[0], position, *old.operands[1:])
            new = replace(old, ties="lt" if old.strict else "gt")
            changes[stmt] = If(all_of([*old.provided, new.condition(cells, values)]), tuple(map(Store, cells, values)))
            setup += declaration
    return setup + transform((loop,), lambda stmt: (changes.get(stmt, stmt) if isinstance(stmt, If) else stmt,))
