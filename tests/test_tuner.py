"""The search, its workers and the file that it writes."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from itertools import count

import numpy as np
import pytest

import tkc
from tkc import timing, tuner, tunings
from tkc.workers import Worker, WorkerError

TEXT = """
kernel double(inout Y: f32[N]):
    for i in range(N):
        Y[i] *= 2

schedule chunks for double:
    outer, inner = split(i, tune(16, 0, 32))
    parallel(outer)
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "double.tk").write_text(TEXT)
    return tmp_path / "double.tk"


@pytest.fixture
def ever_faster(monkeypatch):
    """Every timing beats the one before, so every candidate would become the best."""
    ticks = count(1)
    for name in "batch", "measure":
        monkeypatch.setattr(timing, name, lambda *_: 0.5 ** next(ticks))


def tune(path, data=None):
    data = np.ones(1000, np.float32) if data is None else data
    return tkc.load(path).double.on("opencl", schedule="chunks").tune(data, seconds=600)


def test_variants_start_at_the_defaults_and_miss_none():
    found = [
        "; ".join(map(str, directives))
        for directives in tuner.variants(tunings.directives("a, b = split(i, tune(1, 2, 3))\nf([0, tune(4, 5)])"))
    ]
    assert found[0] == "a, b = split(i, 1); f([0, 4])" and found[-1] == "a, b = split(i, 3); f([0, 5])"
    assert len(found) == len(set(found)) == 6


def test_the_best_is_stored_and_used_and_the_arguments_are_untouched(path, ever_faster):
    data = np.ones(1000, np.float32)
    tuning = tune(path, data)
    assert (data == 1).all()
    assert sorted(trial.failure is None for trial in tuning.trials) == [False, True, True]
    assert all(trial.checked for trial in tuning.trials if not trial.failure)
    assert tuning.verdict.startswith("matches the unscheduled kernel")
    stored = json.loads(path.with_suffix(".tuned.json").read_text())
    assert stored["version"] == 1
    assert stored["tunings"][0]["schedule"] == ["outer, inner = split(i, 32)", "parallel(outer)"]

    kernel = tkc.load(path).double.on("opencl")
    assert "split(i, 32)" in kernel.tuned({"N": 1000}) and kernel.tuned({"N": 999}) is None
    kernel(data)
    assert (data == 2).all()
    path.write_text(f"# only a comment\n{TEXT}")
    assert tkc.load(path).double.on("opencl").tuned({"N": 1000})
    path.write_text(TEXT.replace("*= 2", "*= 3"))
    assert tkc.load(path).double.on("opencl").tuned({"N": 1000}) is None


def test_a_fast_but_wrong_candidate_is_dropped(path, ever_faster, monkeypatch):
    scheduled, wrong = tuner._Search.scheduled, tkc.parse(TEXT.replace("range(N)", "range(N - 1)")).double.on("opencl")
    monkeypatch.setattr(tuner._Search, "scheduled", lambda s, d: wrong if "32" in str(d[0]) else scheduled(s, d))
    with pytest.warns(RuntimeWarning, match="wrong in 1 of the 1,000"):
        assert "split(i, 16)" in str(tune(path).best.directives[0])


def test_ctrl_c_keeps_the_best(path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(tuner, "wait", interrupt)
    assert tune(path).interrupted
    assert "split(i, 16)" in tkc.load(path).double.on("opencl").tuned({"N": 1000})


def test_a_script_needs_no_main_guard(path):
    script = path.with_name("script.py")
    script.write_text(
        "import numpy, tkc\nprint('started')\n"
        "tkc.load('double.tk').double.on('opencl').tune(numpy.ones(8, 'f4'), seconds=0.1)\n"
    )
    done = subprocess.run([sys.executable, script], cwd=path.parent, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("started\n", "")
    assert path.with_suffix(".tuned.json").exists()


VERSION_1 = """{"version": 1, "tunings": [{"kernel": "k", "digest": "abc", "device": "cuda: Card", "sizes": {"N": 8},
    "microseconds": 1.5, "schedule": ["parallel(i)"]}]}"""


def test_version_1_opens_and_other_entries_survive(path):
    file = path.with_suffix(".tuned.json")
    file.write_text(VERSION_1)
    tunings.store(file, tunings.Entry("k", "abc", "cuda: Card", {"N": 9}, 2.0, []))
    assert [tunings.lookup(path, "abc", "cuda: Card", {"N": n}) for n in (8, 9, 10)] == ["parallel(i)", "", None]


@pytest.mark.parametrize("content", ["<<<<<<< ours", "[]", VERSION_1.replace('"version": 1', '"version": 2')])
def test_an_unreadable_file_is_passed_over_and_never_replaced(path, content):
    file = path.with_suffix(".tuned.json")
    file.write_text(content)
    with pytest.warns(tkc.PerformanceWarning, match="double.tuned.json"):
        tkc.load(path).double.on("opencl")(data := np.ones(4, np.float32))
    assert (data == 2).all()
    with pytest.raises(tkc.Error, match="double.tuned.json"):
        tune(path)
    assert file.read_text() == content


def test_a_worker_comes_back_after_a_crash_or_a_hang():
    with Worker() as worker:
        first = worker.call(os.getpid, 60)
        with pytest.raises(WorkerError, match="ValueError"):
            worker.call(partial(int, "x"), 60)
        assert worker.call(partial(print, "noise"), 60) is None and worker.call(os.getpid, 60) == first
        with pytest.raises(WorkerError, match="crashed with status 3"):
            worker.call(partial(os._exit, 3), 60)
        with pytest.raises(WorkerError, match="out of time"):
            worker.call(partial(time.sleep, 600), 0.2)
        last = worker.call(os.getpid, 60)
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)
