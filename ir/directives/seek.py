"""`seek`: a first pass finds the iteration that breaks, so that those before it need no order."""

from dataclasses import replace

from ..analysis.accesses import has_checks
from ..analysis.classes import needed_for
from ..build import loop_over, minimum, variable
from ..nodes import Body, Break, For, If, Store, Var
from ..simplify import remove_dead, renew, without
from ..walk import breaks, by_name, declared, ends_soon, map_bodies, substitute_in, writes
from .refusal import Refusal


def seek(loop: For) -> Body:
    """The search, the iterations that run to their end, and the one that does not."""
    if not breaks(loop.body) or loop.kind != "serial":
        raise Refusal(f"cannot seek in {loop.var.name}: it has no `break`, or is bound already")
    first, setup = variable(f"{loop.var.name}_first", loop.stop)
    search = needed_for(_breaking(loop.body, (Store(first[()], minimum(first[()], loop.var)),)), {first})
    if changed := by_name(writes(search) - declared(search) - {first}):
        raise Refusal(f"cannot seek in {loop.var.name}: its `break` depends on {changed[0].name}, which it changes")
    if has_checks(search) or not ends_soon(search):
        raise Refusal(f"cannot seek in {loop.var.name}: past its `break`, it could meet a bad index or never end")
    whole = replace(loop, body=(If(loop.var < first[()], _breaking(loop.body, ())),))
    once = loop_over(Var("once"), 1, substitute_in(renew(loop.body), {loop.var: first[()]}), independent=False)
    last = If(first[()] < loop.stop, once)
    return (*setup, *renew((replace(loop, body=search),)), *without(remove_dead((whole,)), set()), last)


def _breaking(body: Body, instead: Body) -> Body:
    """Replaces each branch that leaves the loop."""
    if any(isinstance(stmt, Break) for stmt in body):
        return instead
    return tuple(map_bodies(s, lambda inner: _breaking(inner, instead)) if isinstance(s, If) else s for s in body)
