"""The cuda device without a GPU: the real cuda-bindings and NVRTC, over a stand-in for the driver."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import toolchains

STUB = Path(__file__).parent / "cuda_stub"


def test_against_a_stand_in_driver(tmp_path):
    if not (importlib.util.find_spec("cuda") and shutil.which("cc")):
        toolchains.missing("needs the `cuda` extra and a C compiler")
    flags = "-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1"
    subprocess.run(["cc", *flags, STUB / "driver.c", "-o", tmp_path / "libcuda.so.1", "-ldl"], check=True)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", STUB / "checks.py"]
    done = subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
