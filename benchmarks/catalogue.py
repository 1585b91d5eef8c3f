"""The suites by name, and every workload by its own."""

from .breadth import BREADTH
from .suite import SUITE

SUITES = {"main": SUITE, "breadth": BREADTH}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
