"""Turns a picture into an ink drawing, sketch.png: `python sketch.py [PICTURE]`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import tkc

here = Path(__file__).parent
if not sys.argv[1:]:
    Image.fromarray(tkc.load(here / "landscape.tk").landscape(H=720, W=1080)).save("landscape.png")
source = sys.argv[1] if sys.argv[1:] else "landscape.png"

photo = np.asarray(Image.open(source).convert("RGB"))
Image.fromarray(tkc.load(here / "sketch.tk").sketch(photo)).save("sketch.png")
print(f"wrote sketch.png from {source}")
