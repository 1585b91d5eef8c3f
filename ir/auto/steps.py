"""What CPUs and GPUs have in common where each point of a band is a problem that is solved step by step."""

from collections.abc import Collection
from functools import cached_property
from math import prod

from ..analysis.accesses import accesses, placed
from ..directives.settle import MOST_WRITTEN_OUT, is_exponent
from ..nodes import OFF_CHIP, Buffer, Expr, For, Stmt, Var, While
from ..target import Target
from ..walk import bodies, declared, loops, statements
from .estimates import TYPICAL_TRIPS
from .nest import Nest
from .script import Script

REUSE = 3  # accesses to each element that pay for a copy
MOST_COPIES = 128  # of a statement in nested loops over exponents, which bounds the time to compile them


class Steps:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target = nest, target
        self.kinds = {var: nest.loop_class(loop).kind for var, loop in nest.inner.items()}
        stepping = (
            s
            for s in statements(nest.body)
            if isinstance(s, While) or (isinstance(s, For) and self.kinds[s.var] == "ordered")
        )
        self.ordered = list(stepping) if not nest.fused and all(loop.independent for loop in nest.band) else []

    def trips(self, stmt: Stmt | Expr) -> int:
        return self.nest.trips(stmt) if isinstance(stmt, For) else TYPICAL_TRIPS if isinstance(stmt, While) else 1

    def share(self, chosen: Collection[Stmt]) -> float:
        """Of the work that lies inside some loops."""
        marked = set(map(id, chosen))
        runs = [
            (prod(map(self.trips, path)), not marked.isdisjoint(map(id, path)))
            for stmt, path in placed(self.nest.body)
            if not bodies(stmt)
        ]
        return sum(count for count, inside in runs if inside) / max(sum(count for count, _ in runs), 1)

    @cached_property
    def slices(self) -> dict[Buffer, float]:
        """The tensors that a point comes back to, from the most to the least often, with the bytes of their slices."""
        own, visits = declared(self.nest.body), dict[Buffer, int]()
        for access in accesses(self.nest.body, lambda b: bool(b.shape) and b not in own and b.scope in OFF_CHIP):
            visits[access.buffer] = visits.get(access.buffer, 0) + prod(map(self.trips, access.path))
        sizes = {buffer: self.nest.slice_bytes(buffer) for buffer in visits}
        reuse = {buffer: visits[buffer] * buffer.dtype.bytes / size for buffer, size in sizes.items()}
        return {buffer: sizes[buffer] for buffer in sorted(reuse, key=lambda b: -reuse[b]) if reuse[buffer] >= REUSE}

    @cached_property
    def arrays(self) -> list[float]:
        """The bytes of each array that the body declares."""
        return [self.nest.slice_bytes(buffer) for buffer in declared(self.nest.body) if buffer.shape]

    def unroll_exponents(self, script: Script, taken: Collection[Var] = ()) -> None:
        copies: dict[Var, int] = {}  # that unrolling makes of the innermost statements of each loop
        for loop in (loop for loop in self.ordered[::-1] if isinstance(loop, For) and loop.var not in taken):
            extent = self.nest.exact(loop) or 0
            made = extent * max((copies.get(inner.var, 1) for inner in loops(loop.body)), default=1)
            if loop.kind == "serial" and 0 < extent <= MOST_WRITTEN_OUT and made <= MOST_COPIES and is_exponent(loop):
                copies[loop.var] = made
        for var in reversed(copies):
            script.add("unroll", var)
