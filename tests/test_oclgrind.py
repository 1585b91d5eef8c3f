"""Code for GPUs has no race, stray access or divergent barrier, at sizes that fit no tile."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import oclgrind
import pytest
import toolchains
from suite_sizes import kernel_of, sizes_of

from benchmarks.suite import EXAMPLES, SUITE
from tkc import inputs, work
from tkc.ir import driver
from tkc.ir.target import Target

MATMUL = {"M": 67, "K": 19, "N": 70}
FOUNDING = {
    "vec4": ("sgemm", MATMUL),
    "staged": ("sgemm_tn", MATMUL),
    "wmma": ("hgemm", {"M": 19, "K": 18, "N": 35}),
    "pipelined": ("three_stage", {"N": 5}),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    if not oclgrind.DRIVER.exists():
        toolchains.missing("Oclgrind is not installed (Debian: apt install oclgrind)")
    context, folder = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("oclgrind")
    with ProcessPoolExecutor(1, context, oclgrind.start, (folder,)) as pool:
        yield lambda *arguments: pool.submit(oclgrind.run, *arguments).result()


@pytest.mark.parametrize("schedule", FOUNDING)
def test_a_founding_schedule_is_clean(report, schedule):
    kernel, sizes = FOUNDING[schedule]
    assert report(EXAMPLES / "schedules" / f"{schedule}.tk", kernel, schedule, sizes) == ""


def test_annotations_in_place_are_clean(report):
    assert report(EXAMPLES / "schedules" / "loop_kinds.tk", "loop_kinds", None, {"L": 2, "M": 3}) == ""


def affordable(name):
    """The workload's odd sizes, each cut to the largest prime at which Oclgrind takes about a second."""
    kernel, odd = kernel_of(name).ir, sizes_of(name, "odd")
    for most in 9001, 1031, 131, 67, 37, 19, 11, 7, 5:
        sizes = {size: min(value, most) for size, value in odd.items()}
        if work.count(kernel, work.symbols(kernel, inputs.choose(kernel, sizes, 1e4))).steps <= 2e4:
            break
    return sizes


@pytest.mark.parametrize("made_for", ["odd", "gpu"])
@pytest.mark.parametrize("name", SUITE)
def test_an_automatic_schedule_is_clean(report, name, made_for):
    """The schedule made for full sizes has the tiles and stages that small ones might not get."""
    schedule = "auto"
    if made_for == "gpu":
        sizes = driver.Sizes(hints=sizes_of(name, "gpu"))
        schedule = driver.build(kernel_of(name).ir, Target("opencl"), sizes, None).directives
    assert report(SUITE[name].path, SUITE[name].name, schedule, affordable(name)) == ""


def test_a_removed_barrier_is_noticed(report):
    found = report(
        EXAMPLES / "schedules" / "staged.tk",
        "sgemm_tn",
        "staged",
        {"M": 9, "K": 2, "N": 9},
        "barrier(CLK_LOCAL_MEM_FENCE);",
    )
    assert "data race" in found
