"""tkc against PyTorch, Halide and Numba: `python -m benchmarks --help`."""
