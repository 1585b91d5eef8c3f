"""`expand`: a short loop is written out, so that what it looks up in tables becomes constants."""

from ..analysis.variables import forward_variables
from ..facts import Facts, extent_of
from ..nodes import Body, For
from ..simplify import renew, simplify_body
from ..walk import breaks, substitute_in
from .refusal import Refusal

MOST_EXPANDED = 64  # iterations


def expand(loop: For, facts: Facts) -> Body:
    count = extent_of(loop)
    if count is None or count > MOST_EXPANDED or breaks(loop.body):
        raise Refusal(f"to be expanded, {loop.var.name} needs a constant extent up to {MOST_EXPANDED}, and no `break`")
    result: Body = ()
    for n in range(count):
        copy = simplify_body(renew(substitute_in(loop.body, {loop.var: loop.start + n})), facts, unwrap=False)
        result += simplify_body(forward_variables(copy), facts, unwrap=False)
    return result
