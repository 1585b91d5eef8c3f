"""Starting the copies of a loop that runs `ahead`, and waiting for them only when their turn comes."""

from dataclasses import replace

from ..build import zero
from ..nodes import OFF_CHIP, Alloc, Body, For, If, Load, Op, Stmt, Store
from ..plan import Atomic, Barrier, Sync, instruction, is_instruction
from ..walk import map_bodies, statements, transform, writes

START, COMMIT, PUBLISH = Sync("start_copies"), Sync("commit_copies"), Sync("publish")


def bracket_copies(body: Body) -> Body:
    """Marks where the copies start and end, which stays true however the loops are rewritten."""

    def visit(stmt: Stmt) -> Body:
        if not isinstance(stmt, For) or not stmt.ahead or not isinstance(first := stmt.body[0], If):
            return (stmt,)
        if any(buffer.scope != "shared" for buffer in writes([first])):
            return (stmt,)
        return (replace(stmt, body=(START, first, COMMIT, *stmt.body[1:], Sync("await_copies", stmt.ahead - 1))),)

    return transform(body, visit)


def meet_after_waits(body: Body) -> Body:
    """A thread only waits for its own copies, so a barrier must follow."""
    result: list[Stmt] = []
    for stmt, following in zip(body, (*body[1:], None), strict=False):
        result.append(map_bodies(stmt, meet_after_waits))
        if _awaits(stmt) and not isinstance(following, Barrier):
            result.append(Barrier())
    return tuple(result)


def copy_in_background(body: Body) -> Body:
    """Takes a thread's code, with its barriers and vectors in place."""
    names = {stmt.name for stmt in statements(body) if isinstance(stmt, Sync)}

    def visit(stmts: Body) -> Body:
        result: list[Stmt] = []
        copying = False
        for stmt in stmts:
            if stmt in (START, COMMIT):
                copying = stmt == START
            if stmt != START:
                result += transform((stmt,), _started) if copying else (map_bodies(stmt, visit),)
        return tuple(result)

    if not names:
        return body
    body = visit(body)
    if not any(is_instruction(stmt, "copy") for stmt in statements(body)):
        body = transform(body, lambda stmt: () if stmt == COMMIT or _awaits(stmt) else (stmt,))
    return _published(body) if "await_products" in names and any(map(_fills, statements(body))) else body


def _started(stmt: Stmt) -> Body:
    """A copy that pads with zeros takes its condition along, since a branch around each would be slow."""
    match stmt:
        case Store(to, Load() as source) if to.buffer.scope == "shared" and source.buffer.scope in OFF_CHIP:
            if (size := to.dtype.bytes * to.dtype.lanes) in (4, 8, 16):
                return (instruction(f"copy{size}", to, source),)
        case Store(to, Op("select", (inside, source, padding))) if padding == zero(to.dtype):
            if is_instruction(copy := _started(Store(to, source))[0], "copy"):
                return _started(If(inside, (copy,), (Store(to, padding),)))
        case If(inside, (Store(to, Op(op, (source,))) as copy,), padding) if is_instruction(copy, "copy"):
            if _clears(padding, to):
                return (instruction(f"{op[1:]}_if", to, source, inside),)
    return (stmt,)


def _clears(body: Body, place: Load) -> bool:
    """Whether all that a body does is to store zeros there, perhaps from an array of its own."""
    match body:
        case (Alloc(own), For(body=(Store(cell, value),)), Store(to, Load(source))):
            return to == place and cell.buffer is own is source and value == zero(value.dtype)
        case (Store(to, value),):
            return to == place and value == zero(value.dtype)
    return False


def _awaits(stmt: Stmt) -> bool:
    return isinstance(stmt, Sync) and stmt.name == "await_copies"


def _fills(stmt: Stmt) -> bool:
    """Whether a write of the thread's own reaches shared memory here."""
    stores = isinstance(stmt, Store | Atomic) and stmt.target.buffer.scope == "shared"
    return _awaits(stmt) or (stores and not is_instruction(stmt, "bulk"))


def _published(body: Body) -> Body:
    """An asynchronous unit only sees the writes that their threads have published before a barrier."""
    result: list[Stmt] = []
    for stmt in body:
        inner = list(statements([stmt]))
        if any(map(_fills, inner)):
            result.append(map_bodies(stmt, _published))
        else:
            result += (PUBLISH, stmt) if any(isinstance(each, Barrier) for each in inner) else (stmt,)
    return tuple(result)
