"""Draws the Mandelbrot set in mandelbrot.png."""

from pathlib import Path

from PIL import Image

import tkc

mandelbrot = tkc.load(Path(__file__).with_suffix(".tk")).mandelbrot
Image.fromarray(mandelbrot(H=1000, W=1400)).save("mandelbrot.png")
print(f"wrote mandelbrot.png, drawn on {mandelbrot.device}")
