"""Kernels for programs without Python: their device code, a manifest, and C that runs them."""

import json
import struct
from collections.abc import Callable, Sequence

from tkc.ir.nodes import Buffer
from tkc.ir.plan import Function, Plan
from tkc.ir.printer import show
from tkc.ir.types import I64

from . import emit
from .host import Host, c_string, map_extents, without_strings
from .library import helpers, render
from .manifest import Describer, scalar_offsets, version
from .names import fresh, identifier
from .statements import passed

Compiler = Callable[[str, Sequence[str]], bytes]  # from a unit's text and options

_SUFFIXES = {"opencl": "cl", "glsl": "comp", "cuda": "cu", "hip": "hip"}
_TEMPLATES = {"opencl": "export_opencl", "glsl": "export_vulkan", "cuda": "export_cuda", "hip": "export_cuda"}
_HANDLES = {"opencl": "cl_mem", "glsl": "VkBuffer", "cuda": "CUdeviceptr", "hip": "hipDeviceptr_t"}


def export(plans: Sequence[Plan], name: str, compile_unit: Compiler) -> dict[str, bytes | str]:
    """The files, by name, for plans of one target. The C source holds the device code, compiled unless it is OpenCL."""
    target, name = plans[0].target, identifier(name).rstrip("_")
    language = target.language
    files: dict[str, bytes | str] = {}
    taken = [f"{name}_{word}" for word in ("module", "status", "create", "destroy", "finish", "message")]
    numbers = {function: n for n, function in enumerate(f for plan in plans for f in plan.functions)}
    slots = max(len(plan.scratch) for plan in plans)  # which the kernels share; each error flag has one more
    units: list[dict[str, object]] = []
    functions, kernels, described, features = [], [], [], set[str]()

    def embed(text: str, options: Sequence[str]) -> dict[str, object]:
        if language == "opencl":
            return {"lines": [c_string(line) for line in text.splitlines(True)], "options": c_string(" ".join(options))}
        binary = compile_unit(text, options)
        words = struct.iter_unpack("<Q", binary + bytes(-len(binary) % 8))
        return {"words": [f"{word:#x}" for (word,) in words], "bytes": len(binary)}

    for plan in plans:
        source, symbol = emit(plan), fresh(f"{name[:24]}_{plan.name}", taken)
        taken.append(symbol)
        features |= source.features
        texts = source.units if plan.functions else ()
        paths = [f"{symbol}{f'.{n}' * (language == 'glsl')}.{_SUFFIXES[language]}" for n in range(len(texts))]
        files.update(zip(paths, texts, strict=True))
        homes = [n if language == "glsl" else 0 for n in range(len(plan.functions))]
        described.append({"symbol": symbol, **Describer(plan).kernel(source, [paths[home] for home in homes])})
        functions += [
            {
                "unit": len(units) + home,
                "entry": entry,
                "threads": function.threads,
                "shared": function.dynamic_shared_bytes(target),
                "bindings": [plan.buffers.index(buffer) for buffer in function.buffers],
                "scalars": len(function.scalars),
                "sizes": _scalar_sizes(function),
                "maps": [(function.buffers.index(tensor.buffer), tensor.box) for tensor in function.maps],
                "offsets": scalar_offsets(function),
            }
            for function, entry, home in zip(plan.functions, source.entries, homes, strict=True)
        ]
        units += [embed(text, source.options) for text in texts]
        host = Host(plan, numbers, slots)
        kernel = {"symbol": symbol, "doc": _documentation(host), "parameters": host.parameters(_HANDLES[language])}
        faults = [c_string(fault) for fault in plan.faults] if plan.error else []
        kernels.append(kernel | {"body": host.function_body(), "flag": slots, "faults": faults})
        slots += plan.error is not None

    context = {
        "name": name,
        "target": target,
        "api": _TEMPLATES[language],
        "handle": _HANDLES[language],
        "features": sorted(features),
        "units": units,
        "functions": functions,
        "kernels": kernels,
        "slots": slots,
        "most_bindings": max(1, *(len(plan.buffers) for plan in plans)),
        "most_scalars": max((len(_scalar_sizes(function)) for function in numbers), default=0),
        "most_threads": max([1, *(function.threads for function in numbers)]),
        "most_shared": max([1, *(function.shared_bytes for function in numbers)]),
        "push_bytes": max([4, *(scalar_offsets(function)[-1] for function in numbers)]),
        "helpers": helpers(host, without_strings("\n".join(str(kernel["body"]) for kernel in kernels))),
        "probe": embed(render("export_vulkan/probe"), ()) if language == "glsl" else None,
    }
    manifest = {"format": "tkc-export", "version": version(plans), "language": language, "arch": target.arch}
    return {
        f"{name}.h": render("export/header", **context),
        f"{name}.c": render("export/source", **context),
        f"{name}.json": json.dumps(manifest | {"kernels": described}, indent=1, allow_nan=False) + "\n",
        **files,
    }


def _scalar_sizes(function: Function) -> list[int]:
    """The bytes of each value that the host works out for a launch."""
    return [passed(var.dtype).bytes for var in function.scalars] + [I64.bytes] * len(map_extents(function))


def _documentation(host: Host) -> str:
    """The kernel's own, and what each tensor is."""
    lines = [host.plan.doc] if host.plan.doc else []
    for param in host.plan.params:
        if isinstance(tensor := param.symbol, Buffer):
            shape = f"[{', '.join(map(show, tensor.shape))}]" if tensor.shape else ""
            lines.append(f"  {param.mode:5} {host.labels[tensor]}: {tensor.dtype}{shape}")
    return "\n".join(lines)
