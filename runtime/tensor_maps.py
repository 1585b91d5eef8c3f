"""Describing a tensor to NVIDIA's bulk copy engine."""

import ctypes
from collections.abc import Callable
from itertools import accumulate
from operator import mul

from tkc.ir.plan import TensorMap

from .memory import Shape

BYTES, ALIGNMENT = 128, 64
UINT16, SWIZZLE_128, PROMOTE_128 = 1, 3, 2  # in the driver's enumerations


class EncodedMap:
    """A kernel's argument at `place`, which a call brings up to date with the address that `cell` holds."""

    def __init__(self, encode: Callable[..., int], tensor: TensorMap, shape: Shape, cell: ctypes.c_void_p) -> None:
        self._memory = ctypes.create_string_buffer(BYTES + ALIGNMENT)
        self.place = -(-ctypes.addressof(self._memory) // ALIGNMENT) * ALIGNMENT
        self._encode, self._cell = encode, cell
        self._address: int | None = None
        rank, extents = len(shape), shape[::-1]
        _, *strides = accumulate(extents, mul, initial=tensor.buffer.dtype.bytes)
        longs, words = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        layout = longs(*extents), longs(*strides), words(*tensor.box[::-1]), words(*[1] * rank)
        self._arguments = ctypes.c_void_p(self.place), UINT16, rank, cell, *layout, 0, SWIZZLE_128, PROMOTE_128, 0

    def __call__(self) -> int:
        """Gives the driver's status."""
        if self._cell.value == self._address:
            return 0
        status = self._encode(*self._arguments)
        self._address = None if status else self._cell.value
        return status
