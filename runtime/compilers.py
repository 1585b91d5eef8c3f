"""Source to binary with no GPU: SPIR-V by shaderc or glslang, AMD code by hiprtc, cubins by NVRTC."""

__lazy_modules__ = ["pathlib", "shutil", "tempfile"]  # a warm cache needs none of them

import ctypes
import importlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path

from tkc.ir.errors import DeviceError


def compile_binary(language: str, text: str, options: Sequence[str] = (), arch: str = "") -> bytes:
    """Compiles one unit of generated source, or raises `DeviceError`."""
    if language == "glsl":
        if library := _shaderc():
            return _with_shaderc(library, text)
        return _with_program("glslang", [_glslang(), "--stdin", "-S", "comp", "--target-env", "vulkan1.1", "-o"], text)
    if language == "hip":
        if not re.fullmatch(r"gfx[0-9a-f]+", arch):
            raise DeviceError(f"unknown AMD architecture {arch!r}; they are written like gfx1100")
        # hiprtc ends its process on an architecture that it does not know, and its LLVM can clash with a driver's.
        command = [sys.executable, "-P", "-m", __name__, f"--offload-arch={arch}", *options]
        return _with_program(f"hiprtc for {arch}", command, text, PYTHONPATH=os.pathsep.join(sys.path))
    if language == "cuda":
        if not re.fullmatch(r"sm_\d+[af]?", arch):
            raise DeviceError(f"unknown NVIDIA architecture {arch!r}; they are written like sm_90")
        arch += "a" * (arch == "sm_90" and "wgmma." in text)  # instructions that later GPUs lack
        return _with_rtc("cuda", text, [f"--gpu-architecture={arch}", *options])
    raise DeviceError(f"{language} has no binary that is independent of a device; use glsl, hip or cuda")


def require_glsl_compiler() -> None:
    if not _shaderc():
        _glslang()


@cache
def _shaderc() -> ctypes.CDLL | None:
    for name in ("libshaderc.so.1", "libshaderc_shared.so.1", "libshaderc_shared.dylib", "shaderc_shared.dll"):
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        for function, result, arguments in (
            ("compiler_initialize", c_void_p, []),
            ("compile_options_initialize", c_void_p, []),
            ("compile_options_set_target_env", None, [c_void_p, c_int, c_uint32]),
            ("compile_into_spv", c_void_p, [c_void_p, c_char_p, c_size_t, c_int, c_char_p, c_char_p, c_void_p]),
            ("result_get_compilation_status", c_int, [c_void_p]),
            ("result_get_error_message", c_char_p, [c_void_p]),
            ("result_get_bytes", c_void_p, [c_void_p]),
            ("result_get_length", c_size_t, [c_void_p]),
            ("result_release", None, [c_void_p]),
        ):
            entry = getattr(library, f"shaderc_{function}")
            entry.restype, entry.argtypes = result, arguments
        return library
    return None


@cache
def _shaderc_compiler(library: ctypes.CDLL) -> tuple[int, int]:
    """One compiler and its options, which threads may share. Making one parses all of GLSL's built-ins."""
    options = library.shaderc_compile_options_initialize()
    library.shaderc_compile_options_set_target_env(options, 0, 1 << 22 | 1 << 12)  # Vulkan, 1.1
    return library.shaderc_compiler_initialize(), options


def _with_shaderc(library: ctypes.CDLL, text: str) -> bytes:
    compiler, options = _shaderc_compiler(library)
    source, compute_shader = text.encode(), 2
    result = library.shaderc_compile_into_spv(compiler, source, len(source), compute_shader, b"tkc", b"main", options)
    try:
        if library.shaderc_result_get_compilation_status(result):
            log = library.shaderc_result_get_error_message(result).decode(errors="replace")
            raise DeviceError(f"shaderc could not compile the shader:\n{log}")
        return ctypes.string_at(library.shaderc_result_get_bytes(result), library.shaderc_result_get_length(result))
    finally:
        library.shaderc_result_release(result)


def _glslang() -> str:
    if path := shutil.which("glslang") or shutil.which("glslangValidator"):
        return path
    raise DeviceError("no GLSL compiler: install libshaderc or glslang (Debian: apt install libshaderc1)")


def _with_program(name: str, command: list[str], text: str, **environment: str) -> bytes:
    """Runs a compiler that reads its standard input and writes the file named last."""
    import subprocess

    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "binary")
        done = subprocess.run(
            [*command, output], input=text.encode(), capture_output=True, env={**os.environ, **environment}
        )
        if done.returncode:
            log = (done.stdout + done.stderr).decode(errors="replace").strip()
            crash = "it crashed, as it does on an architecture that it does not know\n" * (done.returncode < 0)
            raise DeviceError(f"{name} failed: {crash}{log}".strip())
        return output.read_bytes()


def _with_rtc(language: str, text: str, options: list[str]) -> bytes:
    """hiprtc copies NVRTC's interface, but for the prefix and the name of what it makes."""
    package, prefix, product = {"hip": ("rocm", "hiprtc", "Code"), "cuda": ("cuda", "nvrtc", "CUBIN")}[language]
    try:
        rtc = importlib.import_module(f"{package}.bindings.{prefix}")
        getattr(rtc, f"{prefix}Version")()
    except ImportError:
        raise DeviceError(f"{prefix} is missing: install tkc with its `{language}` extra") from None
    except RuntimeError as error:
        cure = "install ROCm, or set ROCM_PATH" if language == "hip" else "install tkc with its `cuda` extra"
        raise DeviceError(f"the {prefix} library did not load ({error}): {cure}") from None

    def call(name: str, *arguments: object) -> list[object]:
        status, *results = getattr(rtc, prefix + name)(*arguments)
        if int(status):
            raise DeviceError(f"{prefix}{name} failed: {status.name}")
        return list(results)

    def fetch(what: str) -> bytes:
        (size,) = call(f"Get{what}Size", program)
        assert isinstance(size, int)
        data = bytearray(size)
        if size:
            call(f"Get{what}", program, data)
        return bytes(data)

    (program,) = call("CreateProgram", text.encode(), b"tkc", 0, [], [])
    try:
        try:
            call("CompileProgram", program, len(options), [option.encode() for option in options])
        except DeviceError:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"{prefix} could not compile the kernel:\n{log}") from None
        return fetch(product)
    finally:
        call("DestroyProgram", program.createRef() if prefix == "hiprtc" else program)  # type: ignore[attr-defined]


if __name__ == "__main__":
    try:
        Path(sys.argv[-1]).write_bytes(_with_rtc("hip", sys.stdin.buffer.read().decode(), sys.argv[1:-1]))
    except DeviceError as failure:
        sys.exit(str(failure))
