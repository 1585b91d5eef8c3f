"""The `tkc` command."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from tkc import commands, compare
from tkc.cli import main

EXAMPLES = Path(__file__).parent.parent / "examples"
FILES = {
    "scale.tk": """
T = f32
kernel scale(x: T[N + 1], w: T[K], out y: T[N], out z: T[K], gain: f32 = 2.0):
    for i in range(N):
        y[i] = gain * x[i + 1]
    for k in range(K):
        z[k] = w[k]
""",
    "scatter.tk": """
kernel scatter(to: i32[N], out y: i32[N]):
    for i in parallel(N):
        y[to[i]] = i32(i)
""",
    "bad.tk": "kernel k(x: f32[N], out y: f32[N]):\n    for i in range(N):\n        y[i] = z[i]\n",
    "empty.tk": "",
    "text.npy": "not an array",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TKC_DEVICE", "opencl")
    for name, text in FILES.items():
        Path(name).write_text(text)
    for name in "matmul.tk", "library.tk", "custom.tk":
        Path(name).write_text((EXAMPLES / name).read_text())
    np.save("x.npy", np.arange(4, dtype=">f4"))
    np.save("twice.npy", np.array([0, 1, 1], np.int32))
    np.save("outside.npy", np.array([0, 1, 3], np.int32))


def tkc(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def test_run_takes_files_and_scalars_and_makes_up_the_rest():
    printed = tkc("run scale.tk --input x=x.npy --input gain=10 --size K=2 --output y=result --check")
    assert "scale(N=3, K=2, gain=10.0)" in printed and "check: matches the unscheduled kernel on interp" in printed
    assert list(np.load("result")) == [10, 20, 30]


def test_run_shows_a_scalar_as_it_was_given():
    assert "gain=0.1)" in tkc("run scale.tk -d interp --size N=1,K=1 -i gain=0.1")


def test_run_picks_sizes_when_a_given_one_empties_a_tensor():
    Path("halve.tk").write_text("kernel halve(x: f32[N, W], out y: f32[N, W // 2]):\n    pass\n")
    assert re.search(r"y: f32\[\d+, 0\]", tkc("run halve.tk -d interp --size W=1"))


def test_bf16_results_can_be_inputs():
    tkc("run scale.tk -d interp -D T=bf16 --size N=3,K=4 -o z=z.npy")
    tkc("run scale.tk -d interp -D T=bf16 --size N=3 -i w=z.npy -o z=again.npy")
    assert Path("z.npy").read_bytes() == Path("again.npy").read_bytes()


@pytest.mark.parametrize("line", ["library.tk -k spmv --size R=99,Z=999,C=9", "custom.tk -k jacobi --size H=9,W=9"])
def test_run_invents_usable_indices_and_counts(line):
    assert "check: matches" in tkc(f"run {line} --check")


def test_check_says_how_it_copes_with_large_sizes(monkeypatch):
    monkeypatch.setattr(compare, "CPU_STEPS", 4e4)
    printed = tkc("run matmul.tk --size M=200,K=200,N=200 --check")
    assert "too large to run in order" in printed and "at M=32, K=32, N=32" in printed
    assert "matches a second schedule, at full size" in printed


def test_check_tests_promises():
    assert "promise of `parallel` holds" in tkc("run scatter.tk --size N=50 --check")
    assert "`i` are not independent" in tkc("run scatter.tk -i to=twice.npy --check", 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check bad.tk", "bad.tk:3:16: error:"),
        ("check missing.tk", "missing.tk: No such file"),
        ("run .", "Is a directory"),
        ("run x.npy", "not UTF-8"),
        ("run empty.tk", "has no kernel"),
        ("run library.tk", "choose with -k from matmul, conv2d"),
        ("run library.tk -k mm", "has no kernel 'mm'"),
        ("run scale.tk --size Q=1", "the sizes are: N, K"),
        ("run scale.tk --size N=99999999999999", "at most"),
        ("run scale.tk --size N=9 -i x=x.npy", "x has the shape (4,)"),
        ("run scale.tk -i x=twice.npy", "holds int32"),
        ("run scale.tk -i x=text.npy", "text.npy is not a .npy file"),
        ("run scale.tk -i gain=much", "not a number"),
        ("run scale.tk -i y=x.npy", "there is no input y"),
        ("run scale.tk -o x=x.npy", "there is no result x"),
        ("run scale.tk -D U=f32", "no constant `U`"),
        ("run scale.tk --schedule fast", "no schedule 'fast'"),
        ("run scale.tk --device tpu", "no device is called"),
        ("run scatter.tk -i to=outside.npy", "y"),
        ("tune scale.tk --size N=1,K=1 --device interp", "nothing to tune"),
        ("tune scale.tk --size N=1,K=1 --seconds nan", "cannot tune"),
        ("explain scale.tk --device interp", "no generated code"),
        ("compile scale.tk -t hip --arch gfx1", "unknown architecture"),
        ("compile scale.tk -t opencl --emit binary -o out", "no binary"),
        ("compile scale.tk -t cuda -o no/such.cu", "no/such.cu: No such file"),
        ("compile custom.tk -k blur -t cuda --size H=2,W=2", "`H - 6` is negative"),
    ],
)
def test_mistakes_get_a_message(line, message):
    printed = tkc(line, 1)
    assert "error:" in printed and message in printed


@pytest.mark.parametrize("size", ["N", "N=-1", "N=1.5", "=3"])
def test_malformed_sizes_are_usage_errors(size):
    assert "--size" in tkc(f"run scale.tk --size {size}", 2)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_inputs_are_never_unpickled():
    np.save("trap.npy", np.array([Trap()]), allow_pickle=True)
    assert "not a .npy file of numbers" in tkc("run scale.tk -i x=trap.npy", 1)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("line", ["compile bad.tk -t glsl -o kept", "run scale.tk -d interp -o y=kept -o z=no/such"])
def test_a_failed_command_leaves_outputs_alone(line):
    Path("kept").write_text("precious")
    before = set(Path().iterdir())
    tkc(line, 1)
    assert Path("kept").read_text() == "precious" and set(Path().iterdir()) == before


def test_an_output_keeps_its_link_and_permissions():
    Path("real").touch(0o640)
    Path("link").symlink_to("real")
    tkc("compile matmul.tk -t cuda -o link")
    assert Path("real").read_text().strip() == tkc("compile matmul.tk -t cuda").strip()
    assert Path("real").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("place", ["-t cuda --arch sm_90", "-t glsl", ""])
def test_explain_pastes_back(place):
    options = f"matmul.tk --size M=256,K=256,N=256 {place}"
    printed, before = tkc(f"explain {options}"), tkc(f"compile {options}")
    assert re.search(r"k \(line 2\) +reduction", printed) and "launch matmul" in printed and "256 KiB" in printed
    Path("matmul.tk").write_text(Path("matmul.tk").read_text() + printed)
    assert "schedule: explained" in tkc(f"explain {options}")
    assert tkc(f"compile {options}") == before


def test_explain_lists_the_checks_that_remain():
    assert "on the device: " in tkc("explain library.tk -k spmv")


def test_the_scheduled_kernel_runs():
    tkc("compile matmul.tk -t opencl --arch cpu --size M=20,K=20,N=20 --emit tk -o scheduled.tk")
    for name in "matmul", "scheduled":
        np.save("a.npy", np.arange(400, dtype="f4").reshape(20, 20) % 7)
        tkc(f"run {name}.tk -d interp -i A=a.npy -i B=a.npy -o C={name}.npy")
    np.testing.assert_array_equal(np.load("matmul.npy"), np.load("scheduled.npy"))


@pytest.mark.devices("vulkan")
def test_binaries_are_spir_v(device):
    tkc("compile custom.tk -k jacobi -t glsl --emit binary -o jacobi.spv")
    assert {path.read_bytes()[:4] for path in Path().glob("jacobi*.spv")} == {b"\x03\x02\x23\x07"}


def test_export_writes_every_kernel():
    tkc("export library.tk -t opencl -o out/c")
    assert all(name in Path("out/c/library.h").read_text() for name in ("matmul", "spmv"))
    assert json.loads(Path("out/c/library.json").read_text())["version"] == 1


def test_bench_reports_rates_that_follow_from_the_time(monkeypatch):
    monkeypatch.setattr(commands.timing, "measure", lambda *_: 1e-4)
    printed = tkc("bench matmul.tk --size M=100,K=100,N=100")
    assert all(part in printed for part in ("100.0 us", " 1.2 GB/s", " 20.0 GFLOP/s", "% of the bound"))


def test_tune_stores_what_explain_then_shows():
    assert "stored in" in tkc("tune scale.tk --size N=99,K=9 --seconds 0.1")
    assert "schedule: tuned" in tkc("explain scale.tk --size N=99,K=9")


def test_devices_marks_the_default():
    assert re.search(r"^opencl:0 .*\(default\)$", tkc("devices"), re.MULTILINE)


def test_completion_knows_the_kernels():
    words = {"_TKC_COMPLETE": "bash_complete", "COMP_WORDS": "tkc run library.tk -k s", "COMP_CWORD": "4"}
    assert CliRunner().invoke(main, env=words).stdout.split() == ["plain,saxpy", "plain,softmax", "plain,spmv"]


def test_it_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "tkc", "check", "bad.tk", "scale.tk"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "scale.tk: ok, 1 kernel and 0 schedules\n")
    assert "Traceback" not in done.stderr
