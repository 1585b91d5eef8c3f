"""The front end on real-world files: overrides, editors' habits, limits and messages."""

import numpy as np
import pytest

import tkc
from tkc import dsl
from tkc.dsl import limits
from tkc.ir.nodes import Alloc
from tkc.ir.printer import show
from tkc.ir.schedule import Directive, Name, Tune
from tkc.ir.verify import verify
from tkc.ir.walk import statements

CLEAN = """\
# Größe: 大きさ
SCALE = 2

kernel größe(X: f32[N], out Y: f32[N]):
    '''Doubles.

    Twice.'''
    for i in range(N):  # each one
        if X[i] > 0:
            Y[i] = SCALE * \\
                X[i] + (1 +
                        2)
"""

SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace("    ", "\t"),
    "two spaces": CLEAN.replace("    ", "  "),
    "no final newline": CLEAN.rstrip(),
    "final comment": CLEAN + "      # the end",
    "blank lines with spaces": "  \n\n" + CLEAN.replace(":\n", ":  \n \t\n  # aside\n") + "    ",
    "form feed": CLEAN.replace("\nkernel", "\n\f\nkernel"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
}


@pytest.mark.parametrize("how", SAVED)
def test_files_as_editors_save_them(how, tmp_path):
    path = tmp_path / "my kernels" / "größe 1.tk"
    path.parent.mkdir()
    path.write_bytes(SAVED[how].encode())
    clean = show(dsl.parse(CLEAN).kernels["größe"])
    assert show(dsl.parse(SAVED[how]).kernels["größe"]) == clean
    assert tkc.load(path).größe.on("interp")(np.float32([1, -1])).tolist() == [5, 0]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_other_encodings_are_named_as_the_cause(encoding, tmp_path):
    (path := tmp_path / "k.tk").write_bytes("kernel k():\n    pass  # ö\n".encode(encoding))
    with pytest.raises(tkc.CompileError, match="UTF-8"):
        tkc.load(path)


def test_an_error_shows_its_line_a_caret_and_a_hint():
    with pytest.raises(tkc.CompileError) as caught:
        dsl.parse("kernel k(größe: f32[N], out y: f32):\r\n\ty = größe[0] + grösse[1]\r\n", "a.tk")
    assert str(caught.value).splitlines() == [
        "a.tk:2:17: error: unknown name `grösse`",
        "        y = größe[0] + grösse[1]",
        "                       ^^^^^^",
        "hint: did you mean `größe`?",
    ]


GENERIC = """
T = f32
GAIN = 2
TAPS: f32[2] = [1, 1]
kernel k(X: T[2], out y: f64):
    y = GAIN * (TAPS[0] * X[0] + TAPS[1] * X[1])
"""


@pytest.mark.parametrize("half", ["f16", np.float16, np.dtype("float16")])
def test_overrides(half):
    module = tkc.parse(GENERIC, T=half, GAIN=np.float32(-0.5), TAPS=np.array([2, 4]))
    assert module.k.on("interp")(np.float16([1, 10])) == -21


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"GAIM": 1}, "did you mean `GAIN`"),
        ({"T": "f17"}, "unknown name `f17`"),
        ({"GAIN": "1\nkernel other(): pass"}, "<value of GAIN>"),
        ({"GAIN": None}, "unknown name `None`"),
        ({"GAIN": ""}, "<value of GAIN>"),
        ({"GAIN": 10**5000}, "bits"),
        ({"TAPS": [1, 2, 3]}, "shape"),
    ],
    ids=range(7),
)
def test_bad_overrides(constants, message):
    with pytest.raises(tkc.CompileError, match=message):
        dsl.parse(GENERIC, constants=constants)


def test_schedules_become_records():
    (schedule,) = dsl.parse("""
TILE = 8
i = 3
kernel k(out Y: f32[N]):
    for i in range(N):
        Y[i] = 1
schedule s for k on sm_90:
    a, b = split(i[0], tune(TILE, 2 * TILE))
    bind(a, block.x); pipeline(i, [0, TILE])
""").schedules
    assert (schedule.name, schedule.kernel, schedule.on) == ("s", "k", "sm_90")
    assert schedule.directives == (
        Directive("split", (Name("i", 0), Tune((8, 16))), ("a", "b")),
        Directive("bind", (Name("a"), Name("block.x"))),
        Directive("pipeline", (Name("i"), (0, 8))),
    )
    assert [directive.span.line for directive in schedule.directives] == [8, 9, 9]


@pytest.mark.parametrize(
    ("loops", "target", "scratch"),
    [
        ("i, j in grid(M, N)", "C[i, j]", []),
        ("i, j in grid(M, N)", "F[i * N + j]", []),
        ("i, j in grid(M, 4)", "F[4 * i + j]", []),
        ("i, j, k in grid(M, N, K)", "C[i, j]", [0]),
        ("i, j, k in grid(M, N, K)", "F[i * N + j]", [0]),
        ("i, k, j in grid(M, K, N)", "C[i, j]", [2]),
        ("i, j in grid(M, 5)", "F[4 * i + j]", [1]),
        ("i, j in grid(M, N)", "F[i + j]", [1]),
    ],
)
def test_a_half_sum_gets_no_more_scratch_than_it_needs(loops, target, scratch):
    text = f"kernel k(X: f16[K], out C: f16[M, N], out F: f16[M * N]):\n for {loops}:\n  {target} += X[0]"
    body = dsl.parse(text).kernels["k"].body
    assert [len(s.buffer.shape) for s in statements(body) if isinstance(s, Alloc)] == scratch


def kernel_of(body, before=""):
    return f"{before}kernel k(X: f32[9], out y: f32):\n" + "".join(f" {line}\n" for line in body.split("\n"))


def defs(count, body):
    return "def g0(x):\n return x + 1\n" + "".join(
        f"def g{n + 1}(x):\n {body.format(f=f'g{n}')}\n" for n in range(count)
    )


TOO_MUCH = {
    "file": ("# comment\n" * (limits.CHARACTERS // 10 + 1), "longer than"),
    "brackets": (kernel_of("y = " + "(" * 9999 + "1" + ")" * 9999), "nested more than"),
    "signs": (kernel_of("y = " + "-" * 9999 + "1"), "nested more than"),
    "selects": (kernel_of("y = " + "1 if y else " * 2000 + "1"), "nested more than"),
    "blocks": (kernel_of("".join(" " * n + "if y:\n" for n in range(80)) + " " * 80 + "pass"), "nested more than"),
    "elifs": (kernel_of("if y: pass\n" + "elif y: y = 1\n" * 999), "nested more than"),
    "continues": (kernel_of("while y:\n" + " if y > 1: continue\n y += 1\n" * 999), "nested"),
    "grid": (kernel_of(f"for {'_, ' * 999} in grid({'2, ' * 999}): pass"), "nested more than"),
    "rank": (kernel_of(f"T: f32[{'1, ' * 99}]"), "at most 32 axes"),
    "power": ("X = 9 ** 9 ** 9", "more than 1024 bits"),
    "shift": ("X = 1 << 10 ** 12", "more than 1024 bits"),
    "squares": ("A0 = 3\n" + "".join(f"A{n + 1} = A{n} * A{n}\n" for n in range(99)), "more than 1024 bits"),
    "digits": ("X = " + "9" * 9999, "not a valid number"),
    "constants": ("".join(f"A{n} = A{n + 1}\n" for n in range(999)) + "A999 = 1", "wait for each other"),
    "calls": (kernel_of("y = g99(y)", defs(99, "return {f}(x)")), "call each other"),
    "expansion": (kernel_of("y = g30(y)", defs(30, "return {f}(x) + {f}(x + 1)")), "expressions once"),
    "types": (
        kernel_of(
            "".join(f"a{n} = 0\n" for n in range(99)) + "".join(f"a{n} = a{n + 1}\n" for n in range(98)) + "a98 = y"
        ),
        "not settled",
    ),
}


@pytest.mark.parametrize("what", TOO_MUCH)
def test_past_a_limit_the_line_is_named(what):
    text, message = TOO_MUCH[what]
    with pytest.raises(tkc.CompileError, match=message) as caught:
        dsl.parse(text)
    assert caught.value.line


LARGE = {
    "sum": (kernel_of("y = " + " + ".join(f"X[{n % 9}]" for n in range(900))), 900),
    "maximum": (kernel_of(f"y = max({', '.join(f'X[0] + {n}' for n in range(500))})"), 500),
    "conjunction": (kernel_of("y = " + " and ".join(["X[0] > 0"] * 500)), 1),
    "comparisons": (kernel_of("y = " + " <= ".join(["X[0]"] * 500)), 1),
    "powers": (kernel_of("y = " + "(" * 30 + "X[0]" + " ** 8)" * 30), 1),
    "repeated arguments": (kernel_of("y = g25(X[0])", defs(25, "return {f}(x * x * x)")), 2),
    "elifs": (kernel_of("if X[0] < 0: pass\n" + "".join(f"elif X[0] == {50 - n}: y = {n}\n" for n in range(50))), 49),
    "constants": (kernel_of("y = A999", "A0 = 0\n" + "".join(f"A{n + 1} = A{n} + 1\n" for n in range(999))), 999),
    "table": (kernel_of("y = T[i32(X[0])]", f"T: f32[4096] = {list(range(4096))}\n"), 1),
}


@pytest.mark.parametrize("what", LARGE)
def test_large_programs_below_the_limits_work(what):
    text, result = LARGE[what]
    verify(dsl.parse(text).kernels["k"])
    assert tkc.parse(text).k.on("interp")(np.ones(9, np.float32)) == result


def test_interp_verifies_a_promise():
    kernel = tkc.parse("""
kernel k(I: i32[N], out Y: i32[N]):
    for i in parallel(N):
        Y[I[i]] = i
""").k.on("interp")
    assert kernel(np.int32([2, 0, 1])).tolist() == [1, 2, 0]
    with pytest.raises(tkc.Error, match=r"i = 0 writes `Y\[I\[i\]\]`, and i = 2 writes"):
        kernel(np.int32([1, 0, 1]))
