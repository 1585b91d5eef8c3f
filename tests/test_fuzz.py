"""Seeded random programs. Any text compiles or gives a CompileError, and what compiles means what Python says."""

import random
import re

import numpy as np
import pytest
from harness import MISTAKES, NUMPY, PROGRAMS, as_python, call

import tkc
from tkc import dsl
from tkc.dsl.syntax import _parser
from tkc.dsl.values import FUNCTIONS
from tkc.ir.printer import show
from tkc.ir.types import DTYPES
from tkc.ir.verify import verify
from tkc.runtime.interp import interpret

NAMES = [*"X X Y Y N N x x y i j f T K".split(), *"f32 i32 u8 f16 range grid bind min abs out shared thread".split()]
NUMBERS = "0 1 2 3 0.5 1e40 255 0x80000000 9223372036854775808".split()
PRELUDE = """K = 3
T: i32[2] = [1, 2]
def f(x, y=2):
    if x > y:
        return y
    return x
kernel k(X: f16[N], out Y: f32[N], x: i32):
    y = 0
    for i in range(N):
"""


def survives(text):
    """Whether the text compiles. If it does, its IR is sound and prints as a kernel that compiles to the same."""
    try:
        tkc.parse(text)
    except tkc.CompileError as error:
        assert error.line and str(error)
        return False
    for name, kernel in dsl.parse(text).kernels.items():
        verify(kernel)
        verify(dsl.parse(show(kernel)).kernels[name])
    return True


def derive(rng, rules, symbol, budget):
    """A random sentence of the grammar, as words. With no budget left it takes the shortest rules."""
    if symbol not in rules:
        words = {"NAME": NAMES, "NUMBER": NUMBERS, "STRING": ['"s"'], "_NEWLINE": "\n", "_INDENT": ">", "_DEDENT": "<"}
        spelling = words.get(symbol) or [_parser().get_terminal(symbol).pattern.value]
        return [symbol if symbol.endswith("DENT") else rng.choice(spelling)]
    shortest = min(map(len, rules[symbol]))
    simple = [rule for rule in rules[symbol] if len(rule) == shortest and symbol not in rule]
    rule = rng.choice(rules[symbol] if budget > 0 and rng.random() < 0.25 else simple)
    return [word for part in rule for word in derive(rng, rules, part, budget - (len(rule) > shortest))]


def laid_out(words, depth):
    text = ""
    for word in words:
        depth += (word == "_INDENT") - (word == "_DEDENT")
        if not word.endswith("DENT"):
            text += ("    " * depth if not text or text[-1] == "\n" else " ") + word
    return text


def test_sentences_of_the_grammar(count=600):
    rules = {}
    for rule in _parser().rules:
        rules.setdefault(str(rule.origin.name), []).append([str(symbol.name) for symbol in rule.expansion])
    compiled = 0
    for seed in range(count):
        rng = random.Random(seed)
        symbol = rng.choice(["_statement", "assign", "augment", "declare", "test", "test", "test"])
        words = derive(rng, rules, symbol, 2)
        words = ["Y[i] =", *words] if symbol == "test" else words
        compiled += survives(PRELUDE + laid_out(words, rng.choice([0, 2, 2, 2, 2, 2])))
    assert compiled > count // 50


def sample_programs():
    texts = [mistake.text for mistake in MISTAKES]
    texts += [part for path in sorted(PROGRAMS.glob("*.tk")) for part in path.read_text("utf-8").split("\n\n#")]
    return [re.sub(r"(?m)^( input.*|#.*)\n", "", text) for text in texts]


def mutated(rng, text):
    words = re.findall(r"\w+|\s+|.", text) or [""]
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(words))
        alike = [word for word in (*words, *NAMES, *NUMBERS) if word[:1].isalnum() == words[at][:1].isalnum()]
        words[at] = rng.choice([*alike, "", chr(rng.randrange(256))])
    return "".join(words)


def test_mutated_programs(count=300):
    samples = sample_programs()
    compiled = sum(survives(mutated(rng, rng.choice(samples))) for rng in map(random.Random, range(count)))
    assert compiled > count // 50


def typed_expression(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([*(f"{name}_" for name in DTYPES), "1", "3", "-2", "0.1", "True", "x", "N"])
    a, b, c = (typed_expression(rng, depth - 1) for _ in range(3))
    name = rng.choice([name for name in FUNCTIONS if name != "bitcast"])
    return rng.choice(
        [f"({a} {rng.choice('+ - * / // % ** & | ^ << >> < >= == != and or'.split())} {b})"] * 4
        + [f"({rng.choice(['-', '~', 'not '])}{a})", f"({a} if {b} else {c})", f"{rng.choice(list(DTYPES))}({a})"]
        + [f"{name}({', '.join([a, b, c][: FUNCTIONS[name] or 2])})", f"bitcast({a}, {rng.choice(list(DTYPES))})"]
    )


def test_printing_keeps_every_type(count=400):
    params = ", ".join(f"{name}_: {name}" for name in DTYPES)
    compiled = 0
    for seed in range(count):
        rng = random.Random(seed)
        a, b = typed_expression(rng, 1), typed_expression(rng, 3)
        update = rng.choice(["=", "=", "+=", "*="])
        text = f"kernel k({params}, out Y: {rng.choice(list(DTYPES))}[N]):\n x = 1\n x = {a}\n Y[0] {update} {b}"
        try:
            kernel = dsl.parse(text).kernels["k"]
        except tkc.CompileError:
            continue
        compiled += 1
        verify(kernel)
        again = dsl.parse(show(kernel)).kernels["k"]
        for _ in range(3):
            scalars = [
                rng.choice([0.1, -2.7, 1e4] if t.is_float else [0, 1, 3, -1, -77, 2**40 + 5]) for t in DTYPES.values()
            ]
            assert result_of(again, scalars) == result_of(kernel, scalars), show(kernel)
    assert compiled > count // 4


def result_of(kernel, scalars):
    *symbols, output = (param.symbol for param in kernel.params)
    array = np.zeros(1, NUMPY[output.dtype.name])
    interpret(kernel, {**dict(zip(symbols, scalars)), kernel.sizes[0]: 1}, {output: array})
    return str(array.tolist())


class Flow:
    """Writes random control flow over integers, which Python can run too."""

    def __init__(self, seed):
        self.rng, self.fresh = random.Random(seed), iter(range(999))

    def value(self, names, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.3:
            return rng.choice([*names, *names, "1", "2", "5"])
        a, b = self.value(names, depth - 1), self.value(names, depth - 1)
        forms = [f"({a} {rng.choice('+-^')} {b})", f"X[{a} % N]", f"({a} if {self.test(names, 0)} else {b})"]
        return rng.choice(forms + [f"g(X, {a}, {b})"] * self.calls)

    def test(self, names, depth=1):
        a, b, c = (self.value(names, depth) for _ in range(3))
        return self.rng.choice([f"{a} % 3 == 0", f"{a} < {b}", f"{a} <= {b} < {c}", f"{a} % 2 and {b} > 2 or not {c}"])

    def block(self, names, depth, jumps):
        rng, lines = self.rng, []
        for _ in range(rng.randint(1, 3)):
            i, j = f"i{next(self.fresh)}", f"i{next(self.fresh)}"
            kind = rng.choice(["set", "swap", "jump", *["if", "if", "range", "grid", "while"] * (depth > 0)])
            inner = lambda *more, jumps=(*jumps, "break", "continue"): self.block([*names, *more], depth - 1, jumps)  # noqa: E731
            if kind == "swap":
                lines += [f"a, b = b, (a + {self.value(names)}) % 101"]
            elif kind == "jump" and jumps:
                lines += [f"if {self.test(names)}:", f"    {rng.choice(jumps)}"]
            elif kind == "if":
                lines += [
                    f"if {self.test(names)}:",
                    *inner(jumps=jumps),
                    *[f"    {j}" for j in jumps[-1:]] * rng.randint(0, 1),
                ]
                lines += rng.choice(
                    [[], ["else:", *inner(jumps=jumps)], [f"elif {self.test(names)}:", *inner(jumps=jumps)]]
                )
            elif kind == "range":
                step = rng.choice(["1", "2", "-1", "-3", "a % 2 * 3 - 1"])
                lines += [f"for {i} in range({self.value(names)} % 5, {self.value(names)} % 5, {step}):", *inner(i)]
            elif kind == "grid":
                lines += [f"for {i}, {j} in grid(a % 3, b % 3 + 1):", *inner(i, j)]
            elif kind == "while":
                lines += [f"{i} = 0", f"while {i} < 3 and ({self.test(names)}):", f"    {i} += 1", *inner(i)]
            else:
                lines += [f"a = (a * 7 + {self.value(names)}) % 103"]
        return [f"    {line}" for line in lines]

    def program(self):
        self.calls = 0
        function = [
            "def g(X: i64[N], a: i64, b: i64) -> i64:",
            *self.block(["a", "b"], 2, ("return a", "return b + 1")),
        ]
        self.calls = 1
        head = [
            "    return a - b",
            "kernel k(X: i64[N], out Y: i64[N, 2]):",
            "  for n in range(N):",
            "    a, b = n, X[n]",
        ]
        return "\n".join([*function, *head, *self.block(["a", "b"], 2, ()), "    Y[n, 0], Y[n, 1] = a, b", ""])


def test_control_flow_is_pythons(count=30):
    arguments = {"X": np.array([3, 0, -4, 9, 2, 7])}
    for seed in range(count):
        text = Flow(seed).program()
        kernel = tkc.parse(text).k.on("interp")
        verify(kernel.ir)
        want = as_python(text, kernel, arguments)["Y"].tolist()
        assert call(kernel, arguments)["Y"].tolist() == want, text
        if seed % 4 == 0:
            assert call(tkc.parse(show(kernel.ir)).k.on("interp"), arguments)["Y"].tolist() == want, text


@pytest.mark.filterwarnings("ignore::tkc.PerformanceWarning")
def test_control_flow_on_devices(device, seeds=range(3)):
    arguments = {"X": np.arange(40) * 37 % 23 - 5}
    for seed in seeds:
        text = Flow(seed).program()
        kernel = tkc.parse(text).k.on(device)
        assert call(kernel, arguments)["Y"].tolist() == as_python(text, kernel, arguments)["Y"].tolist(), text
