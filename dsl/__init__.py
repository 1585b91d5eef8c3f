"""The front end: `.tk` text to typed kernels and schedule records."""

from .program import Program, parse

__all__ = ["Program", "parse"]
