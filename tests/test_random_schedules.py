"""A random schedule of a random kernel is refused, or changes nothing. `random_cases.py` runs any number more."""

import pytest
from random_cases import Case


@pytest.mark.parametrize("first", range(0, 300, 75))
def test_a_schedule_is_refused_or_changes_nothing(first):
    assert sum(Case(seed).check() == "accepted" for seed in range(first, first + 75)) >= 50


@pytest.mark.devices("opencl", "vulkan", "hip", "cuda")
def test_a_device_gives_the_same(device):
    count = 20 if device.target.language == "glsl" else 6
    assert sum(Case(seed, device).check() == "accepted" for seed in range(1000, 1000 + count * 3, 3)) >= count // 2


@pytest.mark.parametrize(
    "seed",
    [
        2477,
        4208,
        5512,
        5843,
        6469,
        8184,
        8683,
        9857,
        72091,
        72599,
        301336,
        301645,
        301991,
        302371,
        402541,
        501643,
        503557,
        702507,
        800368,
        810784,
    ],
)
def test_rare_cases(seed):
    assert Case(seed).check() == "accepted"
