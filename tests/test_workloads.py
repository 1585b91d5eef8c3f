"""Every workload of the benchmark suite against its float64 reference, and the benchmark command itself."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tkc
from benchmarks import report, staged
from benchmarks.catalogue import WORKLOADS
from benchmarks.suite import SUITE

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")


def error(name, device, scale):
    workload = WORKLOADS[name]
    arguments = workload.arguments(scale)
    reference = workload.reference(arguments)
    ours = [a.numpy().copy() if isinstance(a, torch.Tensor) else a for a in arguments]
    result = tkc.load(workload.path)[workload.name].on(device)(*ours, **workload.sizes(scale))
    result = result if workload.updates is None else ours[workload.updates]
    return workload.error(torch.from_numpy(result), reference, arguments)


@pytest.mark.parametrize("name", SUITE)
def test_small(name, device):
    assert error(name, device, "small") < 1e-5


@pytest.mark.devices("opencl", "vulkan", "hip", "cuda")
@pytest.mark.parametrize("name", SUITE)
def test_odd(name, device):
    assert error(name, device, "odd") < 2e-5


@pytest.mark.devices("opencl")
@pytest.mark.parametrize("name", SUITE)
def test_full(name, device):
    assert error(name, device, "cpu") < SUITE[name].tolerance


@pytest.mark.parametrize("name", SUITE)
def test_one_wrong_element_is_noticed(name):
    workload = SUITE[name]
    arguments = workload.arguments("small")
    reference = workload.reference(arguments)
    wrong = reference.clone().contiguous()
    wrong.view(-1)[-1] += 1
    assert workload.error(reference, reference, arguments) == 0
    assert workload.error(wrong, reference, arguments) > workload.tolerance


def test_the_hand_written_staged_kernel_agrees(gpu_like):
    assert min(staged.compare(gpu_like, 128, seconds=0).values()) > 0


def test_the_command_goes_on_past_a_missing_device(tmp_path):
    options = ["--device", "opencl,opencl:99", "--only", "saxpy,histogram", "--scale", "odd", "--peers", "eager"]
    command = [sys.executable, "-m", "benchmarks", *options, "--tune", "0.5", "--out", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 1 and "FAILED device opencl:99" in done.stdout, done.stderr
    run = json.loads((tmp_path / "results.json").read_text())
    assert len(run["failures"]) == 1
    for row in run["workloads"].values():
        assert list(row["tkc"]) == ["opencl", "opencl tuned"] and list(row["peers"]) == ["torch"]
        assert sum(trial["best"] for trial in row["trials"]["opencl"]) == 1
    assert "mean of custom.tk" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


def test_means_leave_out_hgemm_on_a_gpu_and_admit_gaps():
    def row(peer, ours):
        return {"file": "library.tk", "peers": {"slow": 99, "fast": peer}, "tkc": {"cuda": ours} if ours else {}}

    rows = {"a": row(8, 1), "b": row(1, 2), "c": row(1, None), "hgemm": row(1, 32)}
    means = {s: report.mean(report.groups({"workloads": rows, "scale": s})["suite"], "cuda") for s in ("gpu", "cpu")}
    assert means == {"gpu": "2.00x (2 of 3)", "cpu": "0.50x (3 of 4)"}
    assert np.isclose(report.ratio(rows["a"], "cuda"), 8)
