"""CUDA without an NVIDIA GPU: the host shim runs the generated source, with a model of each PTX instruction."""

import ctypes
import re
from dataclasses import replace
from functools import cache

import hip_shim
from tkc.codegen.targets import target_for

ASM = re.compile(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);$', re.DOTALL | re.MULTILINE)


def modelled(text):
    def call(match):
        operands = re.sub(r'"[=+]?[a-z]+"|^[\s:]+', "", match[2])
        return f"ptx({match[1]}, {{{', '.join(filter(str.strip, operands.split(':')))}}});"

    text = text.replace("extern __shared__", "__shared__").replace("tk_shared[]", "tk_shared[227 << 10]")
    return '#include "ptx.h"\n' + ASM.sub(call, text)


class ModelDevice(hip_shim.ShimDevice):
    def compile(self, plan, code):
        return (hip_shim.image(modelled(code.units[0]), code.entries),)

    def map_encoder(self):
        return ctypes.CDLL(hip_shim.library()).cuTensorMapEncodeTiled


@cache
def device(arch):
    hip_shim.device()
    model = ModelDevice(0, len(hip_shim.ARCHITECTURES), f"model of {arch}")
    model.target = replace(target_for("cuda", arch), units=2)
    model.identity += arch
    return model
