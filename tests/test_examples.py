"""The example programs, run as a user would, and judged by what they draw and print."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(EXAMPLES / f"{name}.py")), np.asarray(Image.open(f"{name}.png"))

    monkeypatch.chdir(tmp_path)
    return run


def test_mandelbrot_has_the_area_of_the_set(run):
    _, picture = run("mandelbrot")
    assert (picture == 0).all(2).sum() * (3.2 / 1400) ** 2 == pytest.approx(1.507, abs=0.03)


def test_sketch_inks_edges_only(run):
    assert run("sketch")[1].shape == (714, 1074, 3)
    halves = np.zeros((26, 46), np.uint8)
    halves[:, 23:] = 255
    Image.fromarray(halves).save("halves.png")
    row = run("sketch", "halves.png")[1][10, :, 0]
    assert list(row[[0, 19, 20, 39]]) == [140, 0, 0, 254]


def test_heat_passes_the_gaps_and_not_the_wall(run):
    plate = run("heat")[0]["plate"].numpy()
    assert (plate[:, 0] == 100).all() and (plate[50:70, 28:33] == 0).all()
    assert 100 > plate[90, 20] > plate[90, 40] > plate[62, 34] > 0


def test_color_cube_finds_the_mix(run):
    np.testing.assert_allclose(run("color_cube")[0]["mix"], [0.30, 0.59, 0.11], atol=0.05)
