"""Text to a syntax tree with source spans."""

import ast
import unicodedata
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from tkc.ir.errors import CompileError, Span

from . import hints, limits

_CHAINS = {"bitor", "bitxor", "bitand", "shift", "sum", "product", "power"}
_LEAVES = {"NAME": "name", "NUMBER": "number", "STRING": "string"}
_BRACKETS = {"(": ")", "[": "]"}


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A rule of the grammar, or a `name`, `number`, `string` or `operator` with its text.

    A run of binary operators is one `chain`, whose children are operands and operators in turn.
    """

    kind: str
    children: tuple["Node", ...]
    span: Span
    text: str = ""

    def all(self, kind: str) -> list["Node"]:
        return [child for child in self.children if child.kind == kind]

    def find(self, kind: str) -> "Node | None":
        return next(iter(self.all(kind)), None)

    def walk(self) -> Iterator["Node"]:
        stack = [self]
        while stack:
            yield (top := stack.pop())
            stack += top.children[::-1]

    @property
    def source(self) -> str:
        """What the author wrote, as far as its first line goes."""
        return self.span.text[self.span.column - 1 :][: self.span.width]

    def error(self, message: str, hint: str = "") -> CompileError:
        return CompileError(message, self.span, hint)

    def __enter__(self) -> None:
        """`with node:` points the errors that have no place yet at this node."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CompileError) and not error.span:
            raise self.error(error.message, error.hint) from None

    def literal(self) -> object:
        """The value of a number or string, by Python's rules."""
        if self.text.isdecimal() and len(self.text) < 20 and self.text[0] != "0":
            return int(self.text)
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(self.text)
        except (SyntaxError, ValueError):
            raise self.error(f"this is not a valid {self.kind}", hints.for_literal(self.text)) from None


class _LayoutError(Exception):
    """Carries a message, the token that it is about, and a hint."""


class _Layout(PostLex):
    """Python's rules for indentation and for lines inside brackets."""

    always_accept = ("_NEWLINE",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        indents, brackets, newline = [""], list[Token](), None
        for token in stream:
            if token.type == "_NEWLINE":
                if not brackets:
                    newline = token
                    yield token
                continue
            if newline is not None:
                yield from self._indent(newline.rpartition("\n")[2].rpartition("\f")[2], indents, token)
                newline = None
            if token in _BRACKETS:
                brackets.append(token)
            elif brackets and token == _BRACKETS[brackets[-1]]:
                brackets.pop()
            if len(brackets) + len(indents) > limits.NESTING:
                raise _LayoutError(_TOO_DEEP, token, _FLATTEN)
            yield token
        if brackets:
            raise _LayoutError(f"this `{brackets[-1]}` is never closed", brackets[-1], "")
        yield from (Token.new_borrow_pos("_DEDENT", "", token) for _ in indents[1:])

    def _indent(self, indent: str, indents: list[str], token: Token) -> Iterator[Token]:
        if indent != indents[-1] and indent.startswith(indents[-1]):
            indents.append(indent)
            yield Token.new_borrow_pos("_INDENT", "", token)
        if indent not in indents:
            mixed = len(set(indent + indents[-1])) > 1
            hint = "indent with tabs or with spaces, not both" if mixed else "line it up with the block it belongs to"
            raise _LayoutError("this line's indentation matches no enclosing block", token, hint)
        while indents[-1] != indent:
            indents.pop()
            yield Token.new_borrow_pos("_DEDENT", "", token)


_TOO_DEEP = f"this is nested more than {limits.NESTING} deep"
_FLATTEN = "give the inner parts names of their own"


@cache
def _parser() -> Lark:
    """The tables are kept beside Python's own bytecode, and rebuilt where that cannot be written."""
    here = Path(__file__).parent
    return Lark(
        (here / "grammar.lark").read_text(encoding="utf-8"),
        parser="lalr",
        lexer="basic",
        start=["file", "value"],
        postlex=_Layout(),
        propagate_positions=True,
        cache=str(here / "__pycache__" / "grammar.tables"),
    )


def _parse(text: str, start: str) -> Tree[Token]:
    try:
        return _parser().parse(text, start=start)
    except UnexpectedToken as unexpected:
        try:  # the cause may be a bracket left open on an earlier line
            deque(_parser().lex(text), maxlen=0)
        except _LayoutError as error:
            if error.args[1].line < unexpected.line:
                raise
        except UnexpectedCharacters:
            pass
        raise


def read(text: str, file: str, start: str = "file") -> Node:
    """Parses a whole `file`, or one `value`."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if len(text) > limits.CHARACTERS:
        where = Span(file, text.count("\n", 0, limits.CHARACTERS) + 1, 1)
        raise CompileError(f"the file is longer than {limits.CHARACTERS:,} characters", where, "pass data as tensors")
    lines = text.split("\n")
    lead = "\n" if start == "file" else ""  # so that the first line's indentation is seen too

    def span(line: int | None, column: int | None, end_line: int | None = None, end: int | None = None) -> Span:
        number = min(max((line or 1) - len(lead), 1), len(lines))
        column, whole = column or 1, lines[number - 1]
        stop = end if end and end_line == line else len(whole.rstrip()) + 1
        return Span(file, number, column, max(stop - column, 1), whole)

    def at(token: Token) -> Span:
        return span(token.line, token.column, token.end_line, token.end_column)

    def convert(tree: Tree[Token] | Token, depth: int) -> Node:
        if isinstance(tree, Token):
            kind = _LEAVES.get(tree.type, "operator")
            return Node(kind, (), at(tree), _identifier(tree, at(tree)) if kind == "name" else str(tree))
        meta = tree.meta
        where = span(1, 1) if meta.empty else span(meta.line, meta.column, meta.end_line, meta.end_column)
        if depth > limits.NESTING:
            raise CompileError(_TOO_DEEP, where, _FLATTEN)
        children = tuple([convert(child, depth + (tree.data != "block")) for child in tree.children])
        return Node("chain" if tree.data in _CHAINS else str(tree.data), children, where)

    try:
        return convert(_parse(f"{lead}{text}\n", start), 0)
    except _LayoutError as error:
        raise CompileError(error.args[0], at(error.args[1]), error.args[2]) from None
    except UnexpectedCharacters as error:
        where = span(error.line, error.column, error.line, error.column + 1)
        message = "this string is never closed" if error.char in "'\"" else _unexpected(error.char)
        raise CompileError(message, where, hints.for_syntax(where)) from None
    except UnexpectedToken as error:
        where = at(error.token)
        raise CompileError(_mismatch(error), where, hints.for_syntax(where)) from None


def _identifier(text: str, span: Span) -> str:
    if not text.isidentifier():
        offset = next(n for n in range(len(text)) if not (f"_{text[n]}" if n else text[n]).isidentifier())
        raise CompileError(_unexpected(text[offset]), Span(span.file, span.line, span.column + offset, 1, span.text))
    return unicodedata.normalize("NFKC", str(text))


def _unexpected(character: str) -> str:
    if character.isascii() and character.isprintable():
        return f"unexpected `{character}`"
    return f"unexpected character U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()


def _mismatch(error: UnexpectedToken) -> str:
    token, expected = error.token, error.accepts or error.expected
    if expected == {"_INDENT"}:
        return "expected an indented block"
    if token.type == "_INDENT":
        return "unexpected indentation"
    if token.type == "_NEWLINE" and "COLON" in expected:
        return "expected `:` at the end of this line"
    if token.type == "NAME" and not token.isidentifier():
        return _unexpected(next(c for c in token if not c.isascii()))
    ends = {"_NEWLINE": "end of line", "_DEDENT": "end of block", "$END": "end of file", "STRING": "string"}
    return f"unexpected {ends.get(token.type, f'`{token}`')}"
