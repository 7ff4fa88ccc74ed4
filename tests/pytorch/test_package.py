"""The Python package in jobs that `run` did not start. tests/gpu/test_package.py checks the wheel."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from conftest import JOBS, VRAMSCOPE

PACKAGE = Path(__file__).parents[2] / "src/python"

# Its second line is the module's `forward`.
PRELUDE = """class Net(__import__("torch").nn.Sequential):
    def forward(self, batch): return super().forward(batch).sum()
from truth import *
import vramscope

def net():
    return Net(torch.nn.Linear(2048, 8192), torch.nn.ReLU(), torch.nn.Linear(8192, 2048)).cuda()

def step(model, rows):
    model(torch.ones(rows, 2048, device="cuda")).backward()
    model.zero_grad()
"""


@pytest.fixture
def job(tmp_path):
    def run(source, *words, prelude=PRELUDE, status=0, **env):
        (tmp_path / "test_job.py").write_text(prelude + textwrap.dedent(source))
        env = os.environ | {"PYTHONPATH": f"{JOBS}:{PACKAGE}", "VRAMSCOPE_BINARY": VRAMSCOPE, "COLUMNS": "160"} | env
        command = [sys.executable, "-B", *words, "test_job.py"]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=240)
        assert done.returncode == status, done.stdout + done.stderr[-3000:]
        return " ".join(done.stdout.split())

    return run


@pytest.mark.parametrize("expandable", [False, True])
def test_needed_is_the_rise_of_pytorchs_peak_which_is_left_alone(job, expandable):
    source = """
        model = net()
        step(model, 64)
        for rows in (4096, 16384, 1024):
            torch.cuda.reset_peak_memory_stats()
            start = torch.cuda.memory_allocated()
            with vramscope.measure() as m:
                step(model, rows)
                left = torch.ones(rows, 1024, device="cuda")
            assert m.gpu.needed == torch.cuda.max_memory_allocated() - start, m
            assert (m.gpu.kept, m.gpu.peak) == (torch.cuda.memory_allocated() - start, gpu_used()), m
            del left
    """
    job(source, PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}")


def test_pytorch_may_be_imported_after_the_attach(job):
    source = """
        import vramscope
        with vramscope.measure() as m:
            from truth import *
            torch.empty(100 * MiB, dtype=torch.uint8, device="cuda")
        assert (m.gpu.needed, m.gpu.kept, m.gpu.peak) == (600 * MiB, 500 * MiB, gpu_used()), m
        done = vramscope.release()
        assert [it.returned for it in done.steps if it.memory == "gpu"] == [100 * MiB] and gpu_used() == 500 * MiB, done
    """
    job(source, prelude="")


def test_markers_leave_out_first_use_and_a_failure_says_where_and_who(job):
    source = """
        import pytest

        # The product is smaller than cuBLAS's workspace, and the real peak is before it.
        @pytest.mark.limit_gpu_memory("3 MiB")
        @pytest.mark.limit_gpu_leaks(0)
        def test_first():
            torch.empty(2 * MiB, dtype=torch.uint8, device="cuda")
            torch.ones(256, 256, device="cuda") @ torch.ones(256, 256, device="cuda")

        @pytest.mark.limit_gpu_memory("1 MiB")
        def test_an_earlier_peak_outlasts_a_new_workspace():
            torch.empty(6 * MiB, dtype=torch.uint8, device="cuda")
            torch._C._cuda_clearCublasWorkspaces()
            torch.ones(256, 256, device="cuda") @ torch.ones(256, 256, device="cuda")

        @pytest.mark.limit_gpu_memory("200 MiB")
        def test_large():
            model = net()
            loss = model(torch.ones(8192, 2048, device="cuda"))
    """
    said = job(source, "-m", "pytest", "-p", "vramscope.pytest_plugin", "-p", "no:cacheprovider", status=1)
    assert "2 failed, 1 passed" in said and "the test needed 6.0 MiB" in said, said
    assert "Needed, by module: 640 MiB Net 320 MiB Net.0 Linear 256 MiB Net.1 ReLU" in said, said
    assert "MiB test_job.py:2 forward" in said and "MiB loss (autograd)" in said, said
