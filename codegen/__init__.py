"""From a plan to source text: one printer, with a dialect and templates for each language."""

from tkc.ir.plan import Plan, Source

from .cpu import CpuOpenCL
from .cuda import Cuda, Hip
from .glsl import Glsl
from .opencl import OpenCL
from .printer import Printer

_PRINTERS: dict[str, type[Printer]] = {"opencl": OpenCL, "cuda": Cuda, "hip": Hip, "glsl": Glsl}


def emit(plan: Plan) -> Source:
    """The plan's functions, in the language of its target."""
    printer = CpuOpenCL if plan.target.kind == "cpu" else _PRINTERS[plan.target.language]
    return printer(plan).source()
