"""The largest kernels that analysis and scheduling take on."""

from .errors import CompileError, Span
from .nodes import Body, For
from .walk import summary

MOST_LOOPS = 400  # in a kernel as it is written
MOST_STATEMENTS = 3_000  # likewise
MOST_DIRECTIVES = 4_000
LARGEST_FACTOR = 1 << 24  # in a split, a skew or a padding
DEEPEST = 96  # loops and branches inside each other, at any point of a schedule
MOST_NODES = 200_000  # statements and operators, likewise
MOST_COPIES = 1 << 16  # that unrolling makes of one statement
MOST_PAIRS = 2_000  # of accesses to one tensor that are compared; beyond it the loop is taken to be ordered


def check(what: str, count: int, limit: int, span: Span | None, hint: str = "") -> None:
    if count > limit:
        raise CompileError(f"{what.format(f'{count:,}')}, and the limit is {limit:,}", span, hint)


def check_source(body: Body, span: Span | None) -> None:
    hint = "cut it into several kernels, or write repeated statements as a loop"
    check(
        "the kernel has {} loops", sum(len(summary(s).loops) + isinstance(s, For) for s in body), MOST_LOOPS, span, hint
    )
    check("the kernel has {} statements", sum(summary(s).statements for s in body), MOST_STATEMENTS, span, hint)


def check_growth(body: Body, span: Span | None) -> None:
    check("this nests {} loops and branches", max((summary(s).depth for s in body), default=0), DEEPEST, span)
    check("this makes {} statements and operators", sum(summary(s).nodes for s in body), MOST_NODES, span)
