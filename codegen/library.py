"""The templates, and the helper functions that a piece of code needs from them.

A template file is a list of sections, each opened by a line `=== name ...`, so that only those in use
are compiled. Code that mentions `tk_floordiv_i32` gets the section `floordiv`, rendered with `t = i32`.
"""

import re
from collections.abc import Callable
from functools import cache
from importlib.resources import files

import numpy as np
from jinja2 import Environment, FunctionLoader, StrictUndefined

from tkc.ir.build import cast
from tkc.ir.nodes import Const, Number, Op
from tkc.ir.types import BOOL, DTYPES, DType

from .expressions import Code, Expressions, bitcast, signed, unsigned
from .names import comment
from .series import coefficients, pieces, two_over_pi

_TYPE = rf"_({'|'.join(DTYPES)})(?:x(\d+))?"
_HELPER = re.compile(r"\btk_[a-z]\w*")
_PARTS = re.compile(rf"tk_(\w+?)(?:{_TYPE})?(?:{_TYPE})?")


@cache
def _sections(file: str) -> dict[str, str]:
    text = (files(__package__) / "templates" / f"{file}.j2").read_text("utf-8")
    _, *parts = re.split(r"\n+=== (.*)\n", text.rstrip())
    # Jinja would swallow a blank line that follows a line statement.
    texts = (part.replace("\n\n", '\n{{ "" }}\n') + "\n" for part in parts[1::2])
    return {name: text for names, text in zip(parts[::2], texts, strict=True) for name in names.split()}


_ENVIRONMENT = Environment(
    loader=FunctionLoader(lambda path: _sections(path.rpartition("/")[0]).get(path.rpartition("/")[2])),
    undefined=StrictUndefined,
    line_statement_prefix="%",
    line_comment_prefix="##",
    keep_trailing_newline=True,
    auto_reload=False,
)
_ENVIRONMENT.globals.update(DTYPES, signed=signed, unsigned=unsigned, pieces=pieces, two_over_pi=two_over_pi)
_ENVIRONMENT.filters["comment"] = comment

_RENDERED: dict[object, str] = {}


def render(path: str, **context: object) -> str:
    """The section `file/name`."""
    return _ENVIRONMENT.get_template(path).render(context)


def _tools(printer: Expressions, t: DType) -> dict[str, Callable[..., object]]:
    """What lets one helper serve every dialect, type and width. Operands are names or calls, of type `t` by default."""

    def op(name: str, *args: str, dtype: DType = t) -> Code:
        return printer.code(Op(name, tuple(Code(arg, dtype) for arg in args), dtype))

    def lit(value: Number | str, dtype: DType = t) -> Code:
        return printer.code(Const(float(value) if isinstance(value, str) else value, dtype))

    def horner(name: str, x: str) -> str:
        first, *others = (lit(c) for c in coefficients(name, t))
        return "\n    ".join([f"{printer.type(t)} p = {first};", *(f"p = p * {x} + {c};" for c in others)])

    return {
        "horner": horner,
        "op": op,
        "lit": lit,
        "type": printer.type,
        "cast": lambda text, source, to: printer.code(cast(Code(str(text), source), to)),
        "convert": lambda text, source, to: printer.convert(Code(str(text), source), to),
        "bitcast": lambda text, source, to: printer.code(bitcast(Code(str(text), source), to)),
        "mask": lambda text, source, to: printer.mask(Code(text, signed(source) if source.lanes > 1 else BOOL), to),
    }


def _helper(printer: Expressions, name: str) -> str:
    key = type(printer), printer.target, printer.fast_math, name
    if key not in _RENDERED:
        parts, dialect = _PARTS.fullmatch(name), printer.dialect
        assert parts
        section = parts[1]
        t, u = (DTYPES[parts[k] or "u32"].vector(int(parts[k + 1] or 1)) for k in (2, 4))
        floats = np.finfo("f8" if t.bits == 64 else "f4")
        text = render(
            next(f"{file}/{section}" for file in dialect.templates if section in _sections(file)),
            name=name,
            section=section,
            t=t,
            T=printer.type(t),
            u=u,
            U=printer.type(u),
            digits=floats.nmant + 1,
            tiny=float(floats.tiny),
            huge=float(floats.max),
            fn=dialect.inline,
            precise=dialect.precise,
            target=printer.target,
            **_tools(printer, t),
            fast_math=printer.fast_math,
        )
        _RENDERED[key] = "\n".join(filter(str.strip, text.splitlines()))
    return _RENDERED[key]


def helpers(printer: Expressions, code: str) -> list[str]:
    """The definition of every helper that `code` uses, each after those that it uses itself."""
    seen: set[str] = set()
    definitions: list[str] = []

    def visit(text: str) -> None:
        for name in _HELPER.findall(text):
            if name not in seen:
                seen.add(name)
                visit(definition := _helper(printer, name))
                definitions.append(definition)

    visit(code)
    return definitions
