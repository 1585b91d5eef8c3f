"""Schedule blocks, as records. What their directives mean is checked when they are applied."""

import re
from collections.abc import Callable, Collection

from tkc.ir.nodes import Const
from tkc.ir.schedule import Argument, Directive, Name, Schedule, Tune

from . import hints
from .statements import dotted
from .syntax import Node
from .values import Value

_PLACES = ("cpu", "gpu", "opencl", "glsl", "hip", "cuda")
_ARCH = re.compile(r"sm_\d+[a-z]?|gfx[\da-f]+")


def schedule(node: Node, kernel: Node, constants: Collection[str], fold: Callable[[Node], Value]) -> Schedule:
    """`fold` gives the value of a constant expression."""
    _, name, _, *place, block = node.children
    if place and place[0].text != "on":
        raise place[0].error(f"unexpected `{place[0].text}`", "write `schedule NAME for KERNEL on gpu:`")
    if place and place[1].text not in _PLACES and not _ARCH.fullmatch(place[1].text):
        hint = f"use {', '.join(_PLACES)}, or an architecture such as sm_90 or gfx1100"
        raise place[1].error(f"unknown target `{place[1].text}`", hints.nearest(place[1].text, _PLACES) or hint)
    if name.text == "auto":
        raise name.error("`auto` is the name of the automatic schedule", "choose another name")
    # The kernel's loops and tensors, and what directives make, hide constants of the same name.
    own = {word.text for part in kernel.walk() if part.kind in ("names", "parameter") for word in part.all("name")}
    own |= {part.children[0].text for part in kernel.walk() if part.kind == "declare"}

    def integer(arg: Node) -> int:
        expr = fold(arg).expr
        if not isinstance(expr, Const) or expr.dtype.is_float:
            raise arg.error("expected an integer")
        return int(expr.value)

    def number(arg: Node) -> int | Tune:
        if arg.kind != "call" or arg.children[0].text != "tune":
            return integer(arg)
        if len(arg.children) == 1:
            raise arg.error("`tune` needs at least one choice")
        return Tune(tuple(map(integer, arg.children[1:])))

    def is_word(arg: Node) -> bool:
        return (
            bool(dotted(arg)) and (arg.text in own or arg.text not in constants) and arg.text not in ("True", "False")
        )

    def argument(arg: Node) -> Argument:
        if is_word(arg):
            return Name(dotted(arg))
        if arg.kind == "index" and len(arg.children) == 2 and is_word(arg.children[0]):
            return Name(dotted(arg.children[0]), integer(arg.children[1]))
        return tuple(map(number, arg.children)) if arg.kind == "list" else number(arg)

    directives = []
    for stmt in block.children:
        if stmt.kind == "pass" or (stmt.kind == "expression" and stmt.children[0].kind == "string"):
            continue
        simple = stmt.kind == "expression" or (stmt.kind == "assign" and len(stmt.children) == 2)
        if not simple or (call := stmt.children[-1]).kind != "call" or call.children[0].kind != "name":
            raise stmt.error("a schedule is a list of directives", "write one as `io, ii = split(i, 8)`")
        results = [word for left in stmt.children[:-1] for word in (left.children if left.kind == "tuple" else [left])]
        if odd := next((word for word in results if word.kind != "name"), None):
            raise odd.error("expected a name")
        arguments = tuple(map(argument, call.children[1:]))
        directives.append(Directive(call.children[0].text, arguments, tuple(word.text for word in results), stmt.span))
        own |= {word.text for word in results}
    return Schedule(name.text, kernel.children[-3].text, place[1].text if place else None, tuple(directives), name.span)
