"""Sparing the launch that only sets a tensor to a constant, by telling its next reader that constant."""

from dataclasses import replace
from math import prod

from ..analysis.accesses import Access, accesses_to, map_inside, nest
from ..analysis.fills import overwritten
from ..build import zero
from ..directives.bind import is_block
from ..facts import Facts, extent_of, size_of
from ..linear import linear
from ..nodes import Alloc, Body, Buffer, Const, Expr, For, If, Load, Stmt, Store, Var
from ..walk import breaks, declared, redirect, replace_loads, replace_statement, statements, uses, writes
from .blocks import has_blocks


def forward_constants(body: Body, facts: Facts) -> Body:
    """Takes the host's statements."""
    if not has_blocks(*body) or breaks(body):
        return body
    scratch = {stmt.buffer for stmt in body if isinstance(stmt, Alloc)}
    for n, stmt in reversed(list(enumerate(body))):
        if found := _constant(stmt):
            buffer, value = found
            rest = _told(body[n + 1 :], buffer, value, facts, buffer in scratch)
            if rest is not None and overwritten((stmt,), buffer, {}, facts):
                body = body[:n] + rest
    return tuple(s if isinstance(s, For) and is_block(s) else map_inside(s, facts, forward_constants) for s in body)


def _constant(stmt: Stmt) -> tuple[Buffer, Const] | None:
    """The one tensor that a statement writes, and the one value, which may pass through its own arrays."""
    own = declared((stmt,))
    work = [inner for inner in statements((stmt,)) if not isinstance(inner, For | If | Alloc)]
    stores = [inner for inner in work if isinstance(inner, Store) and not inner.target.checked]
    values = {s.value for s in stores if not (isinstance(s.value, Load) and s.value.buffer in own)}
    match list(writes((stmt,)) - own), list(values):
        case [Buffer() as buffer], [Const() as value] if len(stores) == len(work):
            return buffer, value
    return None


def _each_once(write: Access, facts: Facts) -> bool:
    """Whether a store meets every element once. Counting comes first, as isl is slow on digits."""
    if not all(isinstance(step, Expr) or (isinstance(step, For) and step.independent) for step in write.path):
        return False
    count = prod(extent_of(loop) or 0 for loop in write.loops)
    if not write.guards and count and count == size_of(write.buffer.shape):
        return True
    digits = sum(not isinstance(atom, Var) for index in write.load.indices for atom in linear(index).terms)
    store = nest(write.path, (Store(write.load, zero(write.load.dtype)),))
    return digits <= 2 and overwritten(store, write.buffer, {}, facts)


def _told(body: Body, buffer: Buffer, value: Expr, facts: Facts, scratch: bool) -> Body | None:
    """The body without its reads of the buffer's first contents, if it only reads them, or updates each once."""
    n, first = next(((n, stmt) for n, stmt in enumerate(body) if buffer in uses((stmt,))), (0, None))
    if first is None or any(access.load.checked for access in accesses_to(buffer, body)):
        return None
    if scratch and buffer not in writes(body):
        return redirect(body, {buffer}, lambda _: value)
    match found := accesses_to(buffer, (first,)):
        case [read, write, *_] if isinstance(update := write.stmt, Store) and read.stmt is update and write.write:
            alike = all(a.load == write.load and a.path[: len(write.path)] == write.path for a in found)
            told = (replace(update, value=replace_loads(update.value, {buffer}, lambda _: value)),)
            if alike and _each_once(write, facts):
                return body[:n] + replace_statement((first,), update, told) + body[n + 1 :]
    return None
