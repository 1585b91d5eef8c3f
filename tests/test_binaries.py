"""The real compilers build the generated code for GPUs that are not here."""

import pytest
from code_object import resources
from harness import CASES
from suite_sizes import kernel_of, sizes_of
from toolchains import binary

from benchmarks.suite import SUITE
from tkc.codegen.targets import target_for
from tkc.ir.driver import Sizes


def source_of(kernel, target, sizes):
    return kernel.lower(target, sizes, kernel.choose(target)[1])[1]


def build_together(target, sources):
    """Starting a compiler costs more than most kernels do. Entry points become `LABEL__entry`."""
    parts, entries = [], []
    for label, source in sources.items():
        entries += [f"{label}__{entry}" for entry in source.entries]
        parts += [f"#define {entry} {label}__{entry}" for entry in source.entries]
        parts += [f"namespace in_{label} {{", f'#line 1 "{label}"', source.units[0], "}"]
        parts += [f"#undef {entry}" for entry in source.entries]
    options = dict.fromkeys(option for source in sources.values() for option in source.options)
    return binary(target.language, "\n".join(parts), tuple(options), target.arch), entries


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201", "gfx90a", "gfx942", "sm_90"])
def test_every_conformance_kernel_builds(arch):
    target = target_for("cuda" if arch.startswith("sm") else "hip", arch)
    labels = (f"case{n}_{case.id.encode('ascii', 'ignore').decode().replace('-', '_')}" for n, case in enumerate(CASES))
    built, entries = build_together(target, dict(zip(labels, (source_of(c.kernel, target, Sizes()) for c in CASES))))
    assert len(entries) > len(CASES) / 2
    assert [entry for entry in entries if entry.encode() + b"\0" not in built] == []


@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
def test_no_automatic_schedule_spills(arch):
    target = target_for("hip", arch)
    kernels = {name: kernel_of(name).on(schedule="auto") for name in SUITE}
    sources = {name: source_of(kernel, target, Sizes(sizes_of(name, "gpu"))) for name, kernel in kernels.items()}
    built, entries = build_together(target, sources)
    used = resources(built)
    assert sorted(used) == sorted(entries)
    assert {name: found for name, found in used.items() if found.spills or found.private_bytes} == {}
