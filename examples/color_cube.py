"""Finds the mix of red, green and blue behind a grey picture by trying 32,768 of them, and plots color_cube.png."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import tkc

SIDE = 32
here = Path(__file__).parent

photo = tkc.load(here / "landscape.tk").landscape(H=240, W=360).astype(np.float32) / 255
grey = photo @ np.array([0.30, 0.59, 0.11], np.float32)  # the mix to find

score = tkc.load(here / "founding.tk").color_cube(*photo.reshape(-1, 3).T, grey.ravel(), S=SIDE)
best = np.unravel_index(score.argmin(), score.shape)
mix = np.array(best) / SIDE

figure = Figure(figsize=(11, 2.8), layout="constrained")
colour, found, errors = figure.subplots(1, 3)
colour.imshow(photo)
colour.set(title="the picture", xticks=[], yticks=[])
found.imshow(photo @ mix, cmap="gray", vmin=0, vmax=1)
found.set(title="the best mix", xticks=[], yticks=[])
figure.colorbar(errors.imshow(score[:, :, best[2]].T, origin="lower", extent=(0, 1, 0, 1), norm="log"))
errors.set(title=f"error at blue = {mix[2]:.2f}", xlabel="red", ylabel="green")
figure.savefig("color_cube.png")
print(f"wrote color_cube.png; the best mix is {mix[0]:.2f} {mix[1]:.2f} {mix[2]:.2f}, off by {score.min():.4f}")
