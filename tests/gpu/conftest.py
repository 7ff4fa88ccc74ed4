"""Runs jobs under vramscope on a real GPU, several at a time, and hands each test its job's report.

    VRAMSCOPE=target/release/vramscope python3 -m pytest tests/gpu

It needs pytest, psutil, nvidia-ml-py, PyTorch, transformers, CuPy, JAX, Numba and IPython.
A test names its job with `@pytest.mark.job(source)`. The job's own figures come from NVML and the
frameworks (`jobs/truth.py`), never from vramscope. With CAPTURES set, the raw events are kept there.
"""

import json
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs")
VRAMSCOPE = os.path.abspath(os.environ.get("VRAMSCOPE", "target/release/vramscope"))
MiB = 2**20


class Moment:
    """One process at one mark: what vramscope said, and what the job measured."""

    def __init__(self, process, truth):
        self.process, self.truth = process, truth
        self.gpu, self.host = next(iter(process["gpu"]), None), process["host"]

    def owner(self, band, name, memory="gpu"):
        return sum(o["bytes"] for o in getattr(self, memory)["owners"] if o["band"] == band and name in o["name"])

    def finding(self, kind, memory="gpu"):
        found = [f for f in self.process["findings"] if (f["kind"], f["memory"]) == (kind, memory)]
        return found[0] if found else {"bytes": 0, "text": "", "remedy": ""}


class Run:
    def __init__(self, name, folder, source, env=None, launcher=(), status=0):
        script, truths = folder / "job.py", folder / "truth"
        script.write_text("from truth import *\n" + textwrap.dedent(source))
        kept = Path(os.environ.get("CAPTURES", folder))
        self.recording = kept / f"{name}.vrs"
        files = ["--force", "--record", self.recording, "--events", kept / f"{name}.events.zst"]
        path = os.pathsep.join(filter(None, [str(JOBS), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"TRUTH": str(truths), "PYTHONPATH": path, "VRAMSCOPE": VRAMSCOPE} | (env or {})
        command = [VRAMSCOPE, "run", "--no-tui", *files, "--", sys.executable, *launcher, script]
        self.job = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=240)
        assert "Exception in thread" not in self.job.stderr, self.job.stderr
        assert self.job.returncode == status, self.job.stderr[-3000:]
        self.report = json.loads(subprocess.check_output([VRAMSCOPE, "report", "--json", self.recording]))
        self.truths = [json.loads(line) for line in truths.read_text().splitlines()]

    def at(self, name):
        truth = next(truth for truth in self.truths if truth["mark"] == name)
        mark = next(mark for mark in self.report["marks"] if mark["name"] == name)
        return Moment(next(process for process in mark["processes"] if process["pid"] == truth["pid"]), truth)

    def check_totals(self):
        for truth in self.truths:
            gpu = self.at(truth["mark"]).gpu
            assert (gpu["total"] if gpu else 0) == truth["gpu"], truth["mark"]
            assert not gpu or gpu["bands"]["unattributed"] == 0, truth["mark"]
        assert not [notice for notice in self.report["notices"] if "In process" in notice]


def pytest_configure(config):
    config.addinivalue_line("markers", "job(source, env, launcher, status): the job that the test looks at")


@pytest.fixture(scope="session")
def runs(request, tmp_path_factory):
    with ThreadPoolExecutor(int(os.environ.get("JOBS_AT_ONCE", 8))) as pool:
        jobs = {item.name: job for item in request.session.items if (job := item.get_closest_marker("job"))}
        folder = tmp_path_factory.mktemp
        yield {name: pool.submit(Run, name[5:], folder("job"), *job.args, **job.kwargs) for name, job in jobs.items()}


@pytest.fixture
def run(request, runs):
    """Every job's total is NVML's at each of its marks, with nothing unattributed."""
    finished = runs[request.node.name].result()
    finished.check_totals()
    return finished
