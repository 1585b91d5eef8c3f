"""A tile's tail loses its guards only where the reads that stray past it race with nothing."""

import numpy as np
import pytest
from simulator import simulate

from tkc import dsl
from tkc.ir import driver
from tkc.ir.analysis.accesses import accesses
from tkc.ir.target import Target

TAIL = """
kernel f(X: f32[5], out Y: f32[5]):
    for b in bind(1, block.x):
        S: shared f32[3, 2]
        for n in range(5):
            S[n // 2, n % 2] = X[n]
        for t in bind(4, thread.x):
            T: f32[2]
            for v in unroll(2):
                if 2 * t + v < 5:
                    T[v] = S[t, v]
            for w in unroll(2):
                if 2 * t + w < 5:
                    {}
                    Y[2 * t + w] = T[w] + S[t, w]
"""


@pytest.mark.parametrize(("update", "factor", "guarded"), [("pass", 2, False), ("S[t, w] += T[w]", 3, True)])
def test_reads_stray_only_into_shared_memory_that_no_thread_updates(update, factor, guarded):
    kernel = driver.prove(dsl.parse(TAIL.format(update)).kernels["f"])
    plan, x = driver.build(kernel, Target("opencl"), driver.Sizes(), ()).plan, np.arange(5, dtype=np.float32)
    first = next(a for a in accesses(plan.functions[-1].body) if a.buffer.name == "S" and not a.write)
    assert bool(first.guards) == guarded
    np.testing.assert_array_equal(simulate(plan, {}, {"X": x, "Y": np.zeros_like(x)})["Y"], factor * x)
