"""The wheel, installed in a clean environment: a script, pytest and a Jupyter kernel against PyTorch and NVML.

    WHEEL=target/wheels/vramscope-....whl python3 -m pytest tests/gpu/test_package.py

It also needs pip, pytest-xdist and ipykernel, which the environment borrows from this one with the frameworks.
"""

import json
import os
import re
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

MiB = 2**20
JOBS = Path(__file__).with_name("jobs")

WORK = """
import os, torch, vramscope
from truth import MiB, gpu_used, raw

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(2048, 8192), torch.nn.Linear(8192, 2048)

    def forward(self, batch):
        return self.down(torch.relu(self.up(batch)))

def step(net, rows=4096):
    net(torch.ones(rows, 2048, device="cuda")).sum().backward()
    net.zero_grad()

class Counters:
    def __enter__(self):
        torch.cuda.reset_peak_memory_stats()
        self.start = torch.cuda.memory_allocated()
        return self

    def __exit__(self, *_):
        self.needed = torch.cuda.max_memory_allocated() - self.start
        self.kept, self.total = torch.cuda.memory_allocated() - self.start, gpu_used()

    def agree_with(self, m):
        print(m, vars(self), m.as_dict(), sep="\\n")
        assert abs(m.gpu.needed - self.needed) <= 4 * MiB and abs(m.gpu.kept - self.kept) <= 4 * MiB
        assert m.gpu.peak == self.total and not m.gpu.caveat
"""


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    if "WHEEL" not in os.environ:
        pytest.skip("WHEEL names no wheel")
    folder = tmp_path_factory.mktemp("clean")
    venv.create(folder, symlinks=True)
    install = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-index"]
    subprocess.run([*install, os.environ["WHEEL"]], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join([str(JOBS.resolve()), *filter(os.path.isabs, sys.path)]))
    return folder / "bin/python"


@pytest.fixture
def job(python, tmp_path):
    """Saves a source as `name`, and runs Python with these words. The environment's bin/ is not on PATH."""

    def run(source, *words, name="job.py", status=0, **env):
        (tmp_path / "work.py").write_text(WORK)
        (tmp_path / name).write_text("from work import *\n" + textwrap.dedent(source).lstrip("\n"))
        env = os.environ | {"COLUMNS": "160", "VRAMSCOPE_BINARY": "", "XDG_STATE_HOME": str(tmp_path)} | env
        done = subprocess.run(
            [python, *words, name], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=100
        )
        print(done.stdout)
        assert done.returncode == status, done.stderr[-3000:]
        return done.stdout

    return run


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_a_script_agrees_with_pytorch_and_nvml(job, allocator):
    if "Async" in allocator and "STANDIN_DIR" in os.environ:
        pytest.skip("the stand-in driver has no stream-ordered pool")
    source = """
        net = Net().cuda()
        step(net)
        for rows in (4096, 16384, 1024):
            with Counters() as truth, vramscope.measure() as m:
                step(net, rows)
                left = torch.ones(rows, 1024, device="cuda")
            truth.agree_with(m)
            del left
        peak = torch.cuda.max_memory_allocated()
        with vramscope.measure():
            pass
        assert torch.cuda.max_memory_allocated() == peak > torch.cuda.memory_allocated()
    """
    job(source, PYTORCH_CUDA_ALLOC_CONF=allocator or "expandable_segments:False")


def test_what_pytorch_cannot_see_is_counted_as_nvml_counts_it(job):
    source = """
        import ctypes
        with vramscope.measure() as first:
            step(Net().cuda())
        print(first)
        assert first.gpu.peak == gpu_used()
        assert first.gpu.kept == gpu_used() - torch.cuda.memory_reserved() + torch.cuda.memory_allocated()
        cuda, address, before = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64(), gpu_used()
        with vramscope.measure() as m:
            assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(768 * MiB)) == 0
            during = gpu_used()
            cuda.cuMemFree_v2(address)
        assert (m.gpu.needed, m.gpu.kept, m.gpu.peak) == (during - before, 0, during), m
    """
    job(source)


def test_cupy_and_numba_from_before_the_attach(job):
    pytest.importorskip("cupy")
    source = """
        import cupy, gc, numba.cuda
        def spike(): cupy.empty(512 * MiB, "u1"); return cupy.empty(64 * MiB, "u1")
        def array():
            numba.cuda.device_array(256 * MiB, "u1")
            gc.collect()
        spike(), array()
        with vramscope.measure() as m, vramscope.measure():
            kept = spike()
        assert (m.gpu.needed, m.gpu.kept, m.gpu.peak) == (512 * MiB, 64 * MiB, gpu_used()), m
        with vramscope.measure() as m:
            array()
        # The deleted array waits in Numba's queue of frees, which is cached and so not kept.
        assert (m.gpu.needed, m.gpu.kept, m.gpu.peak) == (256 * MiB, 0, gpu_used()), m
    """
    job(source)


def test_jax_is_exact_at_a_new_peak_and_says_when_it_is_not(job):
    pytest.importorskip("jax")
    source = """
        import jax, numpy
        def spike(size): jax.device_put(numpy.zeros(size * MiB, "u1")).block_until_ready()
        spike(1)
        with vramscope.measure() as higher: spike(256)
        with vramscope.measure() as lower: spike(128)
        with vramscope.measure() as idle: pass
        print(higher, lower, idle, sep="\\n")
        assert abs(higher.gpu.needed - 256 * MiB) <= 4 * MiB and not higher.gpu.caveat
        assert "JAX" in lower.gpu.caveat and not idle.gpu.caveat
    """
    job(source, XLA_PYTHON_CLIENT_MEM_FRACTION="0.02")


@pytest.mark.parametrize("workers", ["0", "2"])
def test_pytest_agrees_with_pytorch_and_charges_no_first_use(job, tmp_path, workers):
    source = """
        import json, pytest
        LEAKED = []

        @pytest.mark.limit_gpu_memory("612 MiB")
        @pytest.mark.limit_gpu_leaks("1 MiB")
        @pytest.mark.limit_host_memory("200 MiB")
        def test_first(): step(Net().cuda())

        @pytest.fixture
        def warm():
            step(net := Net().cuda())
            return net

        @pytest.mark.limit_gpu_memory("600 MiB")
        def test_large(warm):
            with Counters() as truth: step(warm, 8192)
            json.dump(truth.needed, open("truth.json", "w"))

        @pytest.mark.limit_gpu_leaks("1 MiB")
        def test_leak(): LEAKED.append(torch.ones(24 * MiB, dtype=torch.uint8, device="cuda"))
    """
    said = job(source, "-m", "pytest", "--vramscope", "-n", workers, name="test_job.py", status=1)
    assert "2 failed, 1 passed" in said and "FAILED test_job.py::test_first" not in said
    needed = int(re.search(r"limit_gpu_memory: the test needed (\d+) MiB", said)[1])
    assert abs(needed * MiB - json.loads((tmp_path / "truth.json").read_text())) <= 4 * MiB
    assert re.search(rf"{needed} MiB +0 B .*::test_large", said)
    assert "the test kept 24 MiB" in said and "24 MiB  test_job.LEAKED" in said
    assert "MiB  work.py:11" in said and "320 MiB  Net.down" in said


def test_a_live_jupyter_kernel_measures_inspects_releases_and_parks(job):
    source = """
        from jupyter_client.manager import start_new_kernel
        manager, client = start_new_kernel()

        def cell(code):
            said = []
            hook = lambda message: said.append(message["content"].get("text", ""))
            reply = client.execute_interactive(code, timeout=50, output_hook=hook)["content"]
            print(">>>", code, "".join(said), sep="\\n", flush=True)
            assert reply["status"] == "ok", reply
            return " ".join("".join(said).split())

        try:
            cell("from work import *; net = Net().cuda(); step(net); older = [raw(300)]")
            cell("%load_ext vramscope")
            assert "300 MiB older[" in cell("%vramscope found")
            cell("assert found.as_dict()['processes'][0]['gpu'][0]['total'] == gpu_used()")
            assert "40 MiB In[5]:3" in cell("%%vramscope m\\nwith Counters() as truth:\\n"
                "    left = torch.empty(40 * MiB, dtype=torch.uint8, device='cuda'); step(net, 8192)")
            cell("truth.agree_with(m)")
            cell("before = gpu_used(); done = vramscope.release(); print(done)")
            cell("assert sum(it.returned for it in done.steps if it.memory == 'gpu') == before - gpu_used() > 0")
            if "STANDIN_DIR" not in os.environ:
                cell("import cupy; array = cupy.ones(1000); before = gpu_used(); assert vramscope.park() == before")
                assert "Parked" in cell("%vramscope")
                cell("%%vramscope\\npass")
                cell("assert vramscope.resume() == before == gpu_used(); step(net); assert array.sum() == 1000")
        finally:
            manager.shutdown_kernel(now=True)
    """
    job(source)
