"""Sizes and random inputs for a kernel that its user has given none."""

import math
import random
from collections.abc import Iterator, Mapping

import numpy as np

from tkc.ir import walk
from tkc.ir.errors import ArgumentError
from tkc.ir.evaluate import evaluate
from tkc.ir.nodes import Buffer, Expr, For, Kernel, Load, Number, Op, Store, Var, tensors_of
from tkc.runtime.memory import HostArray, host_type
from tkc.runtime.runner import shape_of

from . import work

MOST_BYTES = 1 << 27  # of all arguments, where the sizes are ours to choose
POSITIVE = frozenset(["sqrt", "rsqrt", "log", "log2", "log1p", "asin", "acos", "pow"])  # defined on all of (0, 1)


def choose(
    kernel: Kernel, given: Mapping[str, Number], steps: float, below: Mapping[str, int] | None = None
) -> dict[str, Number]:
    """Every size and scalar: those `given`, defaults, and for the rest values that the kernel accepts.

    Sizes are the largest, and at most those `below`, at which it makes about `steps` assignments.
    """
    scalars = [p for p in kernel.params if p.mode == "scalar"]
    fixed = {**{p.name: p.default for p in scalars if p.default is not None}, **given}
    sizes = [size.name for size in kernel.sizes if size.name not in fixed]
    unset = [p for p in scalars if p.name not in fixed]
    tensors = tensors_of(kernel.params)
    extents = [extent for t in tensors for extent in t.shape if any(var.name in sizes for var in extent.free)]
    if not sizes and not unset:
        return fixed
    chance = random.Random(0)

    def proposals(side: int) -> Iterator[dict[str, Number]]:
        """All sizes equal and then, for kernels that assert otherwise, a scatter of smaller ones."""
        for attempt in range(200):
            drawn = {name: chance.randint(1, side) if attempt > 40 else max(side - attempt, 1) for name in sizes}
            values: dict[str, Number] = {name: min(n, (below or drawn)[name]) for name, n in drawn.items()}
            for param in unset:
                number = chance.randint(0, 9) if attempt else 3
                kind = param.symbol.dtype.kind
                values[param.name] = number / 4 if kind == "float" else number > 0 if kind == "bool" else number
            yield fixed | values

    def accepted(values: Mapping[str, Number]) -> bool:
        known = work.symbols(kernel, values)
        least = 0 if 0 in given.values() or 0 in (below or {}).values() else 1
        return all(evaluate(require.condition, known) for require in kernel.requires) and all(
            evaluate(extent, known) >= least for extent in extents
        )

    best = None
    for power in range(3, 25):
        if values := next(filter(accepted, proposals(1 << power)), None):
            counted = work.count(kernel, work.symbols(kernel, values))
            if best and (counted.steps > steps or counted.traffic > MOST_BYTES):
                break
            best = values
    if best is None:
        names = ", ".join([*sizes, *(p.name for p in unset)])
        raise ArgumentError(f"found no values of {names} that {kernel.name} accepts with the rest: give them")
    return best


def _index_uses(kernel: Kernel, known: Mapping[Var, Number]) -> tuple[dict[Buffer, int], set[Buffer]]:
    """For each tensor whose values reach an unproved index, the least extent indexed; and those that bound loops."""
    origins: dict[Var | Buffer, set[Buffer]] = {tensor: {tensor} for tensor in tensors_of(kernel.params)}
    limits: dict[Buffer, int] = {}
    bounds: set[Buffer] = set()

    def sources(expr: Expr) -> set[Buffer]:
        if isinstance(expr, Load | Var):
            return origins.get(expr.buffer if isinstance(expr, Load) else expr, set())
        return set().union(*map(sources, expr.operands))

    for stmt in 2 * list(walk.statements(kernel.body)):  # twice, for values that a loop carries backwards
        evaluated = walk.expressions(stmt)
        if isinstance(stmt, Store):
            origins.setdefault(stmt.target.buffer, set()).update(sources(stmt.value))
            evaluated = stmt.target, stmt.value
        elif isinstance(stmt, For):
            origins[stmt.var] = sources(stmt.start) | sources(stmt.stop)
            bounds |= sources(stmt.start) & sources(stmt.stop)
        for load in (load for expr in evaluated for load in walk.loads(expr) if load.checked):
            for index, extent in zip(load.indices, shape_of(load.buffer, known), strict=True):
                for source in sources(index):
                    limits[source] = min(limits.get(source, extent), extent)
    return limits, bounds


def generate(kernel: Kernel, values: Mapping[str, Number], reach: float = 1, seed: int = 0) -> dict[str, HostArray]:
    """Random contents for every tensor that the kernel reads.

    Numbers used as indices stay within the share `reach` of what they index, and differ if there is room.
    Those that loops run between, such as the row starts of a sparse matrix, are sorted.
    """
    known, chance = work.symbols(kernel, values), np.random.default_rng(seed)
    limits, bounds = _index_uses(kernel, known)
    positive = any(isinstance(e, Op) and e.op in POSITIVE for e in walk.evaluated(kernel.body))

    def draw(tensor: Buffer, count: int) -> HostArray:
        if tensor.dtype.is_float:
            uniform = chance.random(count, np.float64 if tensor.dtype.bits == 64 else np.float32)
            return 0.05 + 0.9 * uniform if positive or tensor in limits else 2 * uniform - 1
        least, most = tensor.dtype.limits
        if tensor not in limits:
            least, most = (least, most) if tensor.dtype.bits == 8 else (0, 99)
            return chance.integers(least, most, count, np.int16, endpoint=True)
        stop = max(1, min(int(limits[tensor] * reach), most + 1))
        return chance.choice(stop, count, replace=count > stop)

    arrays = {}
    for param in kernel.params:
        if isinstance(tensor := param.symbol, Buffer) and param.mode != "out":
            shape = shape_of(tensor, known)
            if min(shape, default=0) < 0:
                raise ArgumentError(f"at these sizes {param.name} would have the shape {list(shape)}")
            flat = draw(tensor, math.prod(shape))
            arrays[param.name] = (
                (np.sort(flat) if tensor in bounds else flat).astype(host_type(tensor.dtype), copy=False).reshape(shape)
            )
    return arrays
