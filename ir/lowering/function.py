"""The passes that turn the body of a block into the code of one thread."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..build import guarded
from ..facts import Facts
from ..nodes import Body, Buffer, Expr, For, Var
from ..plan import Let
from ..simplify import remove_dead, renew_buffers, simplify, simplify_body
from ..target import Target
from ..walk import reads, transform
from .background import copy_in_background, meet_after_waits
from .barriers import place_barriers
from .bulk import group_bulk_copies
from .checks import Faults, expand_checks
from .flatten import flatten, name_repeats
from .idle import skip_idle_tiles
from .memory import assign_memory, hoist_shared
from .narrow import narrow
from .registers import hoist_invariants, regroup_sums, unroll_for_registers
from .runs import vector_runs
from .speculate import speculate
from .threads import Threads, fit_threads, per_thread
from .vector_copies import vector_copies
from .vector_math import vector_math
from .versions import clamps_in, version
from .widths import Widths


@dataclass(frozen=True)
class Lowered:
    body: Body
    threads: int
    shared_bytes: int
    scratch: list[Buffer]
    scalars: dict[Var, Var]  # the host's variables, and what they are called in the body


def lower_function(
    body: Body,
    facts: Facts,
    target: Target,
    widths: Widths,
    faults: Faults,
    ids: Sequence[tuple[Var, Expr]],
    active: Sequence[Expr],
) -> Lowered:
    """`ids` define the block's variables, and only blocks for which `active` holds do anything."""
    threads = Threads.of(body, target)
    body = fit_threads(skip_idle_tiles(renew_buffers(body), facts), facts, threads, target)
    body, scratch = assign_memory(body, facts, threads, target)
    body = per_thread(meet_after_waits(place_barriers(body, threads)), threads, target)
    shared, body, shared_bytes = hoist_shared(group_bulk_copies(body), target)
    facts = facts.along(threads.ranges)
    body = unroll_for_registers(simplify_body(expand_checks(body, faults, target.kind == "gpu"), facts))
    body = hoist_invariants(regroup_sums(body))
    body = version(speculate(body, facts), facts, target, clamps_in(body))
    body = (
        vector_math(body, facts)
        if target.kind == "cpu"
        else vector_copies(vector_runs(body, facts, target), facts, target)
    )
    body = copy_in_background(body)
    body = transform(body, lambda s: (replace(s, kind="unroll") if isinstance(s, For) and s.kind != "serial" else s,))
    body = flatten(shared + guarded(active, remove_dead(body)), facts)
    declarations, body = body[: len(shared)], body[len(shared) :]
    for var, value in reversed([*ids, *threads.ids]):
        if var in reads(body):
            body = (Let(var, simplify(value, facts)), *body)
    body, scalars = narrow(body, facts, widths)
    return Lowered(declarations + name_repeats(body), threads.count, shared_bytes, scratch, scalars)
