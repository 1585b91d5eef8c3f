"""The loop tree, its analyses, the directives, the automatic scheduler and the lowering to a plan."""
