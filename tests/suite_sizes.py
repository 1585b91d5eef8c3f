"""The suite's kernels and their sizes, without making any input."""

import numpy as np
import torch

import tkc
from benchmarks.suite import SUITE


def kernel_of(name):
    return tkc.load(SUITE[name].path)[SUITE[name].name]


def sizes_of(name, scale):
    def stand_in(argument):
        if not isinstance(argument, torch.Tensor):
            return argument
        return np.broadcast_to(torch.zeros((), dtype=argument.dtype).numpy(), argument.shape)

    arguments = map(stand_in, SUITE[name].arguments(scale, "meta"))
    return kernel_of(name).on("interp").solve(*arguments, **SUITE[name].sizes(scale))
