"""The kernels of examples/breadth against their float64 references."""

import pytest
from test_workloads import error

from benchmarks.catalogue import SUITES, WORKLOADS

pytestmark = [
    pytest.mark.parametrize(
        "name",
        [pytest.param(name, id=f"{suite}-{name}") for suite in ("breadth", "held-out") for name in SUITES[suite]],
    ),
    pytest.mark.filterwarnings("ignore::tkc.PerformanceWarning"),
]


@pytest.mark.devices("interp", "vulkan", "cuda")
def test_small(name, device):
    assert error(name, device, "small") < WORKLOADS[name].tolerance


@pytest.mark.devices("opencl", "vulkan", "hip", "cuda")
def test_odd(name, device):
    assert error(name, device, "odd") < WORKLOADS[name].tolerance
