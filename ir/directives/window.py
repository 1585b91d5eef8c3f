"""The part of a tensor that a body touches, as a small dense array."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from math import gcd

from ..analysis.accesses import Access
from ..build import constant, within
from ..facts import Facts, extent_of, extreme
from ..linear import Linear, linear
from ..nodes import ZERO, Body, Buffer, Const, Expr, For, Var
from ..simplify import holds, simplify
from ..walk import declared, is_static, substitute, writes


@dataclass(frozen=True)
class Coordinate:
    var: Var
    extent: Expr
    positions: tuple[Expr, ...]  # of each access
    kind: str = "serial"  # of the loop that it stands for
    step: int = 0  # elements along the tensor's axis, where that is a constant


@dataclass
class Window:
    coordinates: list[Coordinate] = field(default_factory=list)  # in the tensor's order
    source: list[Expr] = field(default_factory=list)  # the tensor's indices, in terms of the coordinates


def window(found: list[Access], body: Body, facts: Facts, merged: bool, by_loops: bool = True) -> Window:
    """Has a coordinate for each loop that steps over the tensor, and one box for loops that overlap.

    With `merged`, loops that together cover a run without gaps share a coordinate too. With `by_loops`, an index
    that is not linear has a coordinate for each of its loops.
    """
    buffer = found[0].buffer
    changing: set[Var | Buffer] = {*writes(body), *declared(body), *(loop.var for a in found for loop in a.loops)}
    written, checked = any(a.write for a in found), any(a.load.checked for a in found)
    outer = _not_sizes(found, facts)
    result, by_variable, other_axes = Window(), dict[Var, Expr](), set(range(len(buffer.shape)))
    for axis, extent in enumerate(buffer.shape):
        indices = [access.load.indices[axis] for access in found]
        name = f"{buffer.name}{axis}"
        varying = [linear(index).depending_on(changing) for index in indices]
        bases = [Linear(linear(index).terms) - part for index, part in zip(indices, varying, strict=True)]
        safe = not checked or all(
            holds(within([x], [extent]), facts.along(a.path)) for x, a in zip(indices, found, strict=True)
        )
        plain = safe and all(map(is_static, indices)) and all(base == bases[0] for base in bases)
        if plain and (strided := _strided(found, indices, bases[0], facts, name, merged)):
            result.coordinates += strided[0]
            result.source.append(strided[1])
            continue
        loops = [loop for loop in found[0].loops if loop.var in indices[0].free]
        same = by_loops and plain and all(index == indices[0] for index in indices)
        one_to_one = all(loop.independent for loop in loops) and len({access.load for access in found}) == 1
        if same and all(_rectangular(loop, changing | outer) for loop in loops) and (one_to_one or not written):
            for loop in (loop for loop in loops if loop.var not in by_variable):
                by_variable[loop.var] = var = Var(loop.var.name)
                result.coordinates.append(Coordinate(var, loop.stop, (loop.var,) * len(found), loop.kind))
            result.source.append(substitute(indices[0], by_variable))
            other_axes.remove(axis)
            continue
        result.source.append(var := Var(name))
        result.coordinates.append(Coordinate(var, extent, tuple(indices), step=1))
    twice = any(not found[0].load.indices[axis].free.isdisjoint(by_variable) for axis in other_axes)
    return window(found, body, facts, merged, False) if written and twice else result  # or cells would share elements


def _not_sizes(found: list[Access], facts: Facts) -> set[Var | Buffer]:
    """What the lengths of the inner loops depend on, and the shape of a copy must not."""
    return {s for access in found for loop in access.loops for s in loop.stop.free} - facts.outermost.ranges.keys()


def _rectangular(loop: For, changing: Collection[Var | Buffer]) -> bool:
    return loop.start == ZERO and is_static(loop.stop) and loop.stop.free.isdisjoint(changing)


def _strided(
    found: list[Access], indices: list[Expr], base: Linear, facts: Facts, name: str, merged: bool
) -> tuple[list[Coordinate], Expr] | None:
    rests = [linear(index) - base for index in indices]
    loops = [{loop.var: loop for loop in access.loops} for access in found]
    if any(atom not in own for rest, own in zip(rests, loops, strict=True) for atom in rest.terms):
        return None
    outer = _not_sizes(found, facts)

    def span(forms: list[Linear]) -> tuple[int, int] | None:
        ends = [
            extreme(form.expr, a.loops, upper, facts)
            for form, a in zip(forms, found, strict=True)
            for upper in (False, True)
        ]
        values = [None if end is None else constant(end) for end in ends]
        known = [value for value in values if value is not None]
        return (min(known), max(known)) if len(known) == len(values) else None

    coordinates: list[Coordinate] = []
    source = base
    while all(rest.terms for rest in rests):
        tops = [max(rest.terms.items(), key=lambda term: abs(term[1])) for rest in rests]
        chosen = [own[var] for own, (var, _) in zip(loops, tops, strict=True) if isinstance(var, Var)]
        first, step = chosen[0], tops[0][1]
        lower = [rest - Linear(dict([top])) for rest, top in zip(rests, tops, strict=True)]
        agree = all(top[1] == step for top in tops) and all(
            loop.stop == first.stop and _rectangular(loop, outer | set(own))
            for loop, own in zip(chosen, loops, strict=True)
        )
        if not agree or not (below := span(lower)) or below[1] - below[0] >= abs(step):
            break
        kind = first.kind if all(loop.kind == first.kind for loop in chosen) else "serial"
        var = Var(first.var.name)
        if extent_of(first) != 1 or kind.startswith("thread"):
            coordinates.append(Coordinate(var, first.stop, tuple(loop.var for loop in chosen), kind, step))
            source += linear(var) * step
        rests = lower
    if not (box := span(rests)):
        return None
    source += box[0]
    if step := gcd(*((rest - box[0]).alignment for rest in rests)):
        positions = tuple((rest - box[0]).divided(step).expr for rest in rests)
        coordinates.append(Coordinate(Var(name), Const(max(box[1] - box[0], 0) // step + 1), positions, step=step))
        source += linear(coordinates[-1].var) * step
    for n in range(len(coordinates) - 1, 0, -1):
        high, low = coordinates[n - 1 : n + 1]
        if merged and high.step == low.step * (constant(low.extent) or 0):
            positions = tuple(
                linear(a * low.extent + b).expr for a, b in zip(high.positions, low.positions, strict=True)
            )
            joined = replace(low, var=Var(name), extent=simplify(high.extent * low.extent, facts), positions=positions)
            coordinates[n - 1 : n + 1] = [replace(joined, kind="serial")]
            source = linear(substitute(source.expr, {high.var: ZERO, low.var: joined.var}))
    return coordinates, source.expr
