"""Proving that indices stay inside their tensors, or arranging for them to be tested."""

from dataclasses import replace
from itertools import product

from ..build import all_of, any_of, negate, within
from ..errors import CompileError
from ..facts import Facts
from ..linear import linear
from ..nodes import Body, Const, Expr, For, Kernel, Load, Require, Stmt, Store, Var
from ..printer import show
from ..simplify import holds, simplify
from ..walk import breaks, is_static, map_own, substitute, with_operands
from .accesses import map_inside, operand_paths
from .polyhedra import System, sizes_in, too_hard


def prove_bounds(kernel: Kernel) -> Kernel:
    """Refuses an access that always fails, requires the sizes that others need, and marks the rest `checked`."""
    requires: dict[Expr, Require] = {}
    top = Facts.of(kernel)

    def expression(expr: Expr, facts: Facts, verb: str = "reads") -> Expr:
        if is_static(expr):
            return expr
        expr = with_operands(expr, tuple(expression(e, facts.along(path)) for e, path in operand_paths(expr)))
        if isinstance(expr, Load):
            safe = [_prove(expr, verb, axis, facts, requires, len(top.path)) for axis in range(len(expr.indices))]
            return expr if all(safe) else replace(expr, checked=True)
        return expr

    def body(stmts: Body, facts: Facts) -> Body:
        return tuple(map_inside(statement(stmt, facts), facts, body) for stmt in stmts)

    def statement(stmt: Stmt, facts: Facts) -> Stmt:
        written = stmt.target if isinstance(stmt, Store) else None
        return map_own(stmt, lambda expr: expression(expr, facts, "writes" if expr is written else "reads"))

    proved = body(kernel.body, top)
    return replace(kernel, body=proved, requires=(*kernel.requires, *requires.values()))


def _prove(load: Load, verb: str, axis: int, facts: Facts, requires: dict[Expr, Require], asserted: int) -> bool:
    """The first `asserted` steps of the path are the kernel's assertions."""
    index, extent = load.indices[axis], load.buffer.shape[axis]
    if holds(index >= 0, facts) and holds(index < extent, facts):
        return True
    system = System(facts)
    names = system.enter(facts.path)
    position, limit = system.term(index, names), system.term(extent, names)
    try:
        outside = system.points(f"({position} < 0 or {position} >= {limit})")
        if outside.is_empty():
            return True
        if system.exact:
            running, failing = system.points().params(), outside.params()
            if running.is_subset(failing) and all(isinstance(atom, Var) for atom in system.parameters):
                raise _refusal(load, verb, axis, facts, system, names, system.example(outside))
            condition = simplify(negate(system.expression(failing.coalesce())), Facts())
        elif (at_corners := _corners(index, extent, facts, asserted)) is None:
            return False
        else:
            condition = at_corners
    except too_hard():
        return False
    message = f"{show(load)} would leave {load.buffer.name}: this call needs {show(condition)}"
    requires.setdefault(condition, Require(condition, message, load.span, "bounds"))
    return True


def _corners(index: Expr, extent: Expr, facts: Facts, asserted: int) -> Expr | None:
    """The condition for `first + i * stride + j`, which is furthest out at the corners of a box that is run in full."""
    loops, variables = facts.loops, {loop.var for loop in facts.loops}
    moving = [loop for loop in loops if loop.var in index.free]
    ends = [end for loop in loops for end in (loop.start, loop.stop)]
    box = all(isinstance(step, For) and not breaks(step.body) for step in facts.path[asserted:])
    if not box or len(moving) > 4 or not all(is_static(x) and variables.isdisjoint(x.free) for x in ends):
        return None
    if not is_static(index) or facts.may_wrap(index) or not all(linear(index).stride(x.var) for x in moving):
        return None
    corners = product(*(((x.var, x.start), (x.var, x.stop - 1)) for x in moving))
    places = [substitute(index, dict(corner)) for corner in corners]
    if any(map(facts.may_wrap, places)):  # a loop up to a scalar may go further than any size
        return None
    inside = all_of(within([place], [extent]) for place in places)
    return simplify(any_of([*(x.stop <= x.start for x in loops), inside]), facts.outermost)


def _refusal(
    load: Load, verb: str, axis: int, facts: Facts, system: System, names: dict[Expr, str], values: dict[str, int]
) -> CompileError:
    """Names an iteration that fails: the last or first of each loop if that does, else isl's example."""
    loops = facts.loops
    index, extent = load.indices[axis], load.buffer.shape[axis]
    example: dict[Var, Expr] = {var: Const(values[name]) for var, name in names.items() if isinstance(var, Var)}
    example |= {size: Const(value) for size, value in sizes_in(system, values).items()}
    negative = holds(substitute(index, example) < 0, Facts())
    corner: dict[Var, Expr] = {}
    for loop in loops:
        stride = linear(index).stride(loop.var)
        last = stride is not None and stride.const != 0 and (stride.const < 0) == negative
        corner[loop.var] = simplify(substitute(loop.stop - 1 if last else loop.start, corner), facts)
    guards = [step for step in facts.path if isinstance(step, Expr)]
    if all(holds(substitute(test, corner), facts) for test in (*guards, index < 0 if negative else index >= extent)):
        example = corner
    where = [
        f"{loop.var.name} = {show(simplify(substitute(loop.shown or loop.var, example), facts))}"
        for loop in loops
        if loop.var in load.free
    ]
    where += [f"{size.name} = {show(value)}" for size, value in example.items() if size not in corner]
    element = show(simplify(substitute(load, example), facts))
    shape = f"{load.buffer.name} has shape [{', '.join(map(show, load.buffer.shape))}]"
    return CompileError(
        f"index out of bounds: {', '.join(where) or 'this'} {verb} {element}, but {shape}",
        load.span,
        "an index is never negative and never wraps; guard the access with an `if`, or shorten the loop",
    )
