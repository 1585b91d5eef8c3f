"""Reads the `.tk` files under programs/, which state in comments what they must do.

Comments above a kernel apply to it. Their arguments are Python, with NumPy as `np`:

    # input X=[1, 2], N=4        starts a run; `floats(3, 4)` and `ints(0, 9, 5)` make seeded random arrays
    # output Y=X * 2             the exact results of that run
    # close Y=np.exp(X)          results up to rounding
    # as python                  every result is, up to rounding, what Python gets from the same text
    # raises BoundsError: text   the run fails so
    # loops i=parallel k=ordered the class of each loop, in the order written
    # source glsl: pattern       the generated code matches; `source glsl lacks: pattern` for the opposite
    # front end                  run on `interp` only, since the back ends have no part in what is tested

A kernel runs under each of its schedules, or automatically if it has none.

A file under programs/errors/ is a series of programs, separated by `# ---`. Each has one line that ends in
`# error: text`, which must be in the message for that line, and perhaps `| hint: text`.
"""

import ast
import math
import re
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np

import tkc
from tkc.ir.evaluate import evaluate
from tkc.ir.nodes import Buffer
from tkc.ir.types import DTYPES

PROGRAMS = Path(__file__).parent / "programs"

NUMPY = {name: np.dtype(f"{t.kind}{t.bits}") for name, t in DTYPES.items() if name not in ("bool", "bf16")}
NUMPY |= {"bool": np.dtype(bool), "bf16": np.dtype(ml_dtypes.bfloat16)}

_WORDS = "input", "output", "close", "as python", "raises", "loops", "source", "front end"


@dataclass
class Case:
    """One kernel under one schedule."""

    path: Path
    name: str
    schedule: str | None
    notes: list[tuple[str, str]] = field(repr=False)

    @property
    def id(self):
        return "-".join(filter(None, [self.path.stem, self.name, self.schedule]))

    @property
    def kernel(self):
        return _load(self.path)[self.name].on(schedule=self.schedule)

    def stated(self, word):
        return [text for note, text in self.notes if note == word]

    def runs(self):
        """Each run's arguments, and what is stated of it."""
        starts = [n for n, (word, _) in enumerate(self.notes) if word == "input"]
        for start, stop in zip(starts, [*starts[1:], None]):
            yield self._arguments(self.notes[start][1]), self.notes[start + 1 : stop]

    def _arguments(self, text):
        random = np.random.default_rng(0)
        given = _keywords(text, floats=lambda *shape: random.uniform(-1, 1, shape), ints=random.integers)
        tensors = {p.name: p.symbol for p in self.kernel.ir.params if isinstance(p.symbol, Buffer)}
        return {k: np.array(v, NUMPY[tensors[k].dtype.name]) if k in tensors else v for k, v in given.items()}

    def check(self, kernel):
        """Makes every run with `kernel`, which is this case's or one that should mean the same."""
        for arguments, notes in self.runs():
            assert notes, f"a run of {self.id} expects nothing"
            if raised := dict(notes).get("raises"):
                kind, _, text = raised.partition(": ")
                assert text in str(_raised(getattr(tkc, kind), kernel, arguments))
                continue
            results = call(kernel, arguments)
            for word, text in notes:
                if word in ("output", "close"):
                    compare(results, _keywords(text, **arguments), exact=word == "output")
                elif word == "as python":
                    compare(results, as_python(self.path.read_text("utf-8"), self.kernel, arguments), exact=False)


@cache
def _load(path):
    return tkc.load(path)


def _keywords(text, /, **names):
    return eval(f"dict({text})", {"np": np, "inf": math.inf, "nan": math.nan, **names})


def _raised(kind, kernel, arguments):
    try:
        call(kernel, arguments)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__} was raised")


def call(kernel, arguments):
    """The `out` and `inout` tensors of a call, by name. The arguments are left as they were."""
    arguments = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    returned = kernel(**arguments)
    names = [param.name for param in kernel.ir.params if param.mode == "out"]
    results = dict(zip(names, returned if len(names) > 1 else [returned]))
    return results | {param.name: arguments[param.name] for param in kernel.ir.params if param.mode == "inout"}


def compare(results, expected, exact):
    for name, value in expected.items():
        got = np.asarray(results[name])
        want = np.broadcast_to(np.array(value, got.dtype), got.shape)
        assert np.ndim(value) == 0 or np.shape(value) == got.shape, name
        if got.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want, name)
            continue
        tolerance = 0 if exact else {2: 1e-2, 4: 1e-4, 8: 1e-11}[got.dtype.itemsize]
        np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance, err_msg=name)


class _Declarations(ast.NodeTransformer):
    """Turns `T: f32[N]` into an array of zeros, and a table into an array of its values."""

    def visit_AnnAssign(self, node):
        if not isinstance(node.annotation, ast.Subscript):
            return node
        dtype, shape = ast.unparse(node.annotation.value), ast.unparse(node.annotation.slice)
        made = f"array({ast.unparse(node.value)}" if node.value else f"zeros({shape}"
        return ast.parse(f"{node.target.id} = np.{made}, NUMPY['{dtype}'])").body[0]


def as_python(text, kernel, arguments):
    """Runs a kernel's own text as Python, on NumPy arrays: an oracle that shares nothing with the compiler."""
    text = re.sub(r"(?m)^schedule .*\n(?: .*\n)*", "", text)
    text = re.sub(r"\b(?:inout|out) (?=\w+:)|(?<=: )(?:shared|local) ", "", re.sub(r"(?m)^kernel ", "def ", text))
    tree = _Declarations().visit(ast.parse(f"from __future__ import annotations\n{text}"))
    sizes = kernel.on("interp").solve(**arguments)
    names = {name: getattr(np, name) for name in "sqrt exp log sin cos tanh floor isnan inf nan pi".split()}
    names |= dict.fromkeys(["parallel", "unroll", "vectorize"], range) | {k: t.type for k, t in NUMPY.items()}
    names |= {"np": np, "NUMPY": NUMPY, "grid": lambda *extents: product(*map(range, extents)), **sizes}
    exec(compile(ast.fix_missing_locations(tree), "<kernel>", "exec"), names)
    values = {
        name: np.array(v) if isinstance(v, np.ndarray) else v for name, v in arguments.items() if name not in sizes
    }
    for param in kernel.ir.params:
        if param.mode == "out":
            shape = [
                evaluate(extent, {var: sizes[var.name] for var in kernel.ir.sizes}) for extent in param.symbol.shape
            ]
            values[param.name] = np.zeros(shape, NUMPY[param.symbol.dtype.name])
    with np.errstate(all="ignore"):
        names[kernel.name](**values)
    return {param.name: values[param.name] for param in kernel.ir.params if param.mode in ("out", "inout")}


def _cases(path):
    text, notes = path.read_text("utf-8"), []
    for line in text.splitlines():
        if match := re.fullmatch(rf"# ({'|'.join(_WORDS)})\b ?(.*)", line):
            notes.append(match.groups())
        elif match := re.match(r"kernel (\w+)", line):
            for schedule in re.findall(rf"(?m)^schedule (\w+) for {match[1]}\b", text) or [None]:
                yield Case(path, match[1], schedule, notes)
            notes = []


@dataclass
class Mistake:
    """A program that must be refused."""

    id: str
    text: str
    line: int
    message: str
    hint: str


def _mistakes(path):
    offset = 0
    for text in path.read_text("utf-8").split("# ---\n"):
        (match,) = re.finditer(r"(?m) *# error: (.*?)(?: \| hint: (.*))?$", text)
        line = text.count("\n", 0, match.start()) + 1
        yield Mistake(f"{path.stem}:{offset + line}", text.replace(match[0], ""), line, match[1], match[2] or "")
        offset += text.count("\n") + 1


CASES = [case for path in sorted(PROGRAMS.glob("*.tk")) for case in _cases(path)]  # every one compiles
MISTAKES = [mistake for path in sorted(PROGRAMS.glob("errors/*.tk")) for mistake in _mistakes(path)]
