"""The suites by name, and every workload by its own."""

from .breadth import BREADTH
from .held_out import HELD_OUT
from .matrices import MATRICES
from .suite import SUITE

SUITES = {"main": SUITE, "breadth": BREADTH, "held-out": HELD_OUT, "matrices": MATRICES}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
