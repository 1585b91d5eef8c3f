"""The suites by name, and every workload by its own."""

from .breadth import BREADTH
from .matrices import MATRICES
from .suite import SUITE

SUITES = {"main": SUITE, "breadth": BREADTH, "matrices": MATRICES}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
