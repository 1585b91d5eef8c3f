"""Smooths a chunked array on a Dask cluster. The kernel is pickled, and each worker runs it on its own device."""

import dask.array
import numpy as np
from distributed import Client, LocalCluster

import tkc

smooth = tkc.parse("""
kernel smooth(X: f32[H, W], out Y: f32[H, W]):
    for y, x in grid(H - 2, W - 2):
        Y[y + 1, x + 1] = (X[y, x + 1] + X[y + 1, x] + X[y + 1, x + 1] + X[y + 1, x + 2] + X[y + 2, x + 1]) / 5
""").smooth


def on_a_cluster(image: np.ndarray, chunk: int) -> np.ndarray:
    """For several machines, give `Client` the address of their scheduler."""
    chunks = dask.array.from_array(image, chunks=chunk)
    result = chunks.map_overlap(smooth, depth=1, boundary="periodic", meta=np.empty((0, 0), "f4"))
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=2, **local) as cluster, Client(cluster):
        return result.compute()


def with_numpy(image: np.ndarray) -> np.ndarray:
    return (image + sum(np.roll(image, shift, axis) for shift in (-1, 1) for axis in (0, 1))) / 5


if __name__ == "__main__":
    image = np.random.default_rng(0).random((1024, 1024), "f4")
    error = abs(on_a_cluster(image, chunk=256) - with_numpy(image)).max()
    print(f"16 chunks on 2 workers; the largest difference from NumPy is {error:.1e}")
