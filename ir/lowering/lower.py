"""The passes over the whole kernel, in order."""

from ..analysis.accesses import has_checks, map_loops
from ..directives.bind import BLOCK_AXES, thread_axes
from ..facts import Facts
from ..nodes import Body, Kernel
from ..plan import Plan
from ..simplify import remove_dead, renew_buffers, simplify_body
from ..target import Target
from ..walk import declared, writes
from .background import bracket_copies
from .blocks import conditions_inside_blocks, gather_blocks, threads_inside_blocks
from .collectives import across_lanes
from .constants import forward_constants
from .host import Host
from .matrices import use_matrix_units
from .narrow import narrow_variables
from .partials import privatise
from .rough import roughen
from .widths import Widths


def _without_tail(body: Body) -> Body:
    """Drops the last statements while all they write is scratch, which nothing can read any more."""
    own = declared(body)
    while body and writes(body[-1:]) <= own and not has_checks(body[-1:]):
        body = body[:-1]
    return body


def lower(kernel: Kernel, target: Target) -> Plan:
    facts, widths = Facts.of(kernel), Widths(kernel, target)
    body = forward_constants(kernel.body, facts)  # also here, since a matrix unit's indices are too hard to follow
    body = bracket_copies(use_matrix_units(body, facts, target, widths))
    body = roughen(body) if target.vendor == "nvidia" and not kernel.fast_math else body
    crowded = thread_axes(body)["thread"] > target.max_threads  # or nests of one block can share a launch
    body = remove_dead(simplify_body(renew_buffers(body), facts, kept=BLOCK_AXES if crowded else ()))
    body = narrow_variables(body, facts, widths)
    body = privatise(threads_inside_blocks(body, facts), facts, target)
    if target.kind == "cpu":
        body = map_loops(
            body,
            facts,
            lambda loop: loop.kind == "vectorize" and not loop.independent,
            lambda loop, _: across_lanes(loop),
        )
    body = gather_blocks(remove_dead(renew_buffers(_without_tail(body))), facts)
    body = conditions_inside_blocks(body)
    body = remove_dead(forward_constants(body, facts))
    host = Host(kernel, target, widths)
    steps = host.steps(body, facts)
    return Plan(
        kernel.name,
        target,
        kernel.params,
        kernel.sizes,
        (*kernel.requires, *widths.requirement()),
        tuple(host.scratch),
        host.faults.flag if host.faults.messages else None,
        tuple(host.faults.messages.values()),
        tuple(host.functions),
        steps,
        kernel.fast_math,
        kernel.doc,
    )
