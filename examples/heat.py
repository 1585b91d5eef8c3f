"""Heat creeping from a hot edge through two gaps in a wall, plotted in heat.png. The plate stays on the device."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import tkc

device = tkc.device()
diffuse = tkc.load(Path(__file__).with_suffix(".tk")).diffuse.on(device)

start, material = np.zeros((128, 128), np.float32), np.full((128, 128), 0.24, np.float32)
start[:, 0] = 100
material[:, 28:33] = 0
material[34:46, 28:33] = material[78:102, 28:33] = 0.24
plate, conductivity = device.array(start), device.array(material)

figure, done = Figure(figsize=(11, 3), layout="constrained"), 0
for axes, steps in zip(figure.subplots(1, 4), [200, 1000, 3000, 10000]):
    diffuse(plate, conductivity, steps - done)
    done = steps
    image = axes.imshow(plate.numpy(), cmap="inferno", vmin=0, vmax=100)
    axes.set(title=f"{steps:,} steps", xticks=[], yticks=[])
figure.colorbar(image, label="degrees")
figure.savefig("heat.png")
print(f"wrote heat.png; behind the wider gap the plate is at {plate.numpy()[90, 40]:.1f} degrees")
