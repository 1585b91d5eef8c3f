"""Fixtures for every test: the devices of this machine, and a cache that is not the user's."""

import os
import tempfile
from dataclasses import replace
from functools import cache

import pytest
import toolchains

toolchains.activate()  # before anything loads an older C++ library

from tkc.ir.errors import DeviceError  # noqa: E402
from tkc.ir.target import Target  # noqa: E402
from tkc.runtime import registry  # noqa: E402

USUAL = ("interp", "opencl", "vulkan", "hip")


def pytest_addoption(parser):
    parser.addoption("--device", metavar="NAME[,NAME]", help="the devices to test, in place of all that are here")


def pytest_configure(config):
    config.addinivalue_line("markers", "devices(*names): run a test that takes `device` on these back ends only")
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the cache, and so share it
        folder = tempfile.TemporaryDirectory(prefix="tkc-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["TKC_CACHE_DIR"] = folder.name
    os.environ.pop("TKC_DEVICE", None)
    # PyTorch's references would spend most of their time in page faults, and its idle threads would spin.
    os.environ.update(THP_MEM_ALLOC_ENABLE="1", OMP_WAIT_POLICY="passive")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("device")
        names = chosen.split(",") if chosen else [*USUAL, *(["cuda"] if opens("cuda") else [])]
        if marker := metafunc.definition.get_closest_marker("devices"):
            names = [name for name in names if name.partition(":")[0] in marker.args]
        metafunc.parametrize("device", names, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """Vulkan's validation layer prints what it finds, which then fails the test."""
    report = yield
    printed = "".join(text for _, text in report.get_sections(f"Captured stdout {call.when}"))
    if report.passed and "Validation Error" in printed:
        report.outcome, report.longrepr = "failed", "Vulkan's validation layer reported an error"
    return report


def pytest_terminal_summary(terminalreporter):
    if not toolchains.PREFIX.exists():
        terminalreporter.write_line(toolchains.HINT)


@cache
def opens(name):
    try:
        registry.device(name)
    except DeviceError:
        return False
    return True


def open_device(name):
    """Where there is no AMD GPU, `hip` is the host shim, which never becomes the default device."""
    if name == "hip" and not opens("hip"):
        import hip_shim

        registry.device()  # settles the default first
        registry._opened["hip:0"] = hip_shim.device()
    return registry.device(name)


@pytest.fixture
def device(request):
    try:
        return open_device(request.param)
    except (DeviceError, ImportError) as error:
        if request.config.getoption("device"):
            pytest.fail(str(error), pytrace=False)
        toolchains.missing(str(error))


@pytest.fixture(scope="session")
def gpu_like():
    """The OpenCL device, presenting itself as a small GPU so that schedules for one run anywhere."""
    from tkc.runtime import opencl

    device = opencl.find()[0]("opencl:0")
    if device.target.kind != "gpu":
        device.target = replace(Target("opencl", units=4), features=device.target.features)
    return device
