"""Runs the programs under programs/ on every device. harness.py has their format."""

import re

import pytest
from harness import CASES, MISTAKES

import tkc
from tkc import dsl
from tkc.ir import driver
from tkc.ir.printer import show
from tkc.ir.target import Target
from tkc.ir.verify import verify

pytestmark = pytest.mark.filterwarnings("ignore::tkc.PerformanceWarning")


def cases(keep):
    return pytest.mark.parametrize("case", [case for case in CASES if keep(case)], ids=lambda case: case.id)


@cases(lambda case: case.stated("input") and not case.stated("front end"))
def test_results(case, device):
    case.check(case.kernel.on(device))


@cases(lambda case: case.stated("front end"))
def test_results_of_the_front_end(case):
    case.check(case.kernel.on("interp"))


@cases(lambda case: case.stated("input"))
def test_the_printed_kernel_means_the_same(case):
    kernel = dsl.parse(case.path.read_text("utf-8")).kernels[case.name]
    verify(kernel)
    text = show(kernel)
    assert show(dsl.parse(text).kernels[case.name]) == text
    case.check(tkc.parse(text)[case.name].on("interp"))


@pytest.mark.parametrize(
    "target", [Target("opencl", "cpu", units=2), Target("cuda", subgroup=32, max_threads=1024)], ids=["cpu", "gpu"]
)
@cases(lambda case: case.stated("input") and not case.stated("front end"))
def test_the_printed_scheduled_kernel_means_the_same(case, target):
    compiled = driver.build(case.kernel.ir, target, driver.Sizes(), case.kernel.choose(target)[1])
    verify(compiled.scheduled)
    case.check(tkc.parse(compiled.text())[case.name].on("interp"))


@cases(lambda case: case.stated("loops"))
def test_loop_classes(case):
    found = [f"{loop.name}={loop.kind}" for loop in driver.classify(case.kernel.ir)]
    assert found == " ".join(case.stated("loops")).split()


@cases(lambda case: case.stated("source"))
def test_generated_source(case):
    for note in case.stated("source"):
        language, lacks, pattern = re.fullmatch(r"(\w+)( lacks)?: (.*)", note).groups()
        assert bool(re.search(pattern, case.kernel.source(language))) != bool(lacks), note


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.id)
def test_errors(mistake):
    with pytest.raises(tkc.CompileError) as caught:
        tkc.parse(mistake.text)
    error = caught.value
    assert mistake.message in error.message
    assert mistake.hint in error.hint
    assert error.line == mistake.line
    assert 1 <= error.column <= len(mistake.text.split("\n")[mistake.line - 1]) + 1
