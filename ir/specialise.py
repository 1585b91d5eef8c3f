"""Putting what is known of the sizes into a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from .facts import Facts
from .nodes import TRUE, Buffer, Const, Expr, Kernel, Require, Var, tensors_of
from .simplify import simplify, simplify_body
from .walk import declared, rebuffer, substitute, substitute_in


@dataclass(frozen=True)
class Sizes:
    """What is known of a kernel's sizes, by name. Those not `fixed` stay symbolic."""

    fixed: Mapping[str, int] = field(default_factory=dict)
    multiples: Mapping[str, int] = field(default_factory=dict)  # promised divisors, which the plan requires
    hints: Mapping[str, int] = field(default_factory=dict)  # typical values, which only steer the scheduler


def specialise(kernel: Kernel, sizes: Sizes) -> Kernel:
    values: dict[Var, Expr] = {size: Const(sizes.fixed[size.name]) for size in kernel.sizes if size.name in sizes.fixed}
    left = tuple(size for size in kernel.sizes if size not in values)
    steps = {size: step for size in left if (step := sizes.multiples.get(size.name, 1)) > 1}
    values |= {size: size // step * step for size, step in steps.items()}
    if not values:
        return kernel
    facts = Facts.of(replace(kernel, sizes=left, requires=()))

    def known(expr: Expr) -> Expr:
        return simplify(substitute(expr, values), facts)

    tensors = [*tensors_of(kernel.params), *declared(kernel.body)]
    buffers = {old: replace(old, shape=tuple(map(known, old.shape))) for old in tensors if old.shape}
    params = tuple(
        replace(p, symbol=buffers.get(p.symbol, p.symbol)) if isinstance(p.symbol, Buffer) else p for p in kernel.params
    )
    requires = [
        Require((size % step).equals(0), f"{size.name} must be a multiple of {step}", kernel.span, "limit")
        for size, step in steps.items()
    ]
    requires += [replace(r, condition=test) for r in kernel.requires if (test := known(r.condition)) != TRUE]
    body = simplify_body(rebuffer(substitute_in(kernel.body, values), buffers), facts, unwrap=False)
    return replace(kernel, params=params, sizes=left, requires=tuple(requires), body=body)


def assuming(kernel: Kernel, sizes: Sizes) -> Kernel:
    """The kernel as it is, but asserting what is known of its sizes."""
    fixed = [size.equals(sizes.fixed[size.name]) for size in kernel.sizes if size.name in sizes.fixed]
    even = [(size % sizes.multiples[size.name]).equals(0) for size in kernel.sizes if size.name in sizes.multiples]
    return replace(kernel, requires=(*kernel.requires, *(Require(test, "known") for test in fixed + even)))
