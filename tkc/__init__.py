"""A small tensor compiler: plain loop nests in, fast GPU kernels out."""
