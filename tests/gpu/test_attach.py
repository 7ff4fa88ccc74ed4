"""Jobs that start untraced on a real GPU, and are attached to later."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from conftest import JOBS, VRAMSCOPE, MiB, Moment

TRAINING = """
import select, sys, torch
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
layers = [torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()) for _ in range(6)]
model = torch.nn.Sequential(*layers).cuda()
adam, losses = torch.optim.AdamW(model.parameters(), 1e-4), []

def step():
    rows = torch.randn(256 * (1 + len(losses) % 7), 1024, device="cuda")
    adam.zero_grad()
    loss = (model(rows) - rows).square().mean()
    loss.backward()
    adam.step()
    losses.append(loss.item().hex())
    if len(losses) % 20 == 0:
        torch.cuda.empty_cache()

step()
print("ready", flush=True)
while len(losses) < int(sys.argv[1]) and not select.select([sys.stdin], [], [], 0)[0]:
    step()
print(*losses)
"""

INSPECT = """
from truth import *
import json, os, subprocess

def inspect(**truth):
    report = subprocess.check_output([os.environ["VRAMSCOPE"], "inspect", "--json", str(os.getpid())])
    process = next(process for process in json.loads(report)["processes"] if process["pid"] == os.getpid())
    print(json.dumps([process, truth | {"gpu": gpu_used()}]), flush=True)
"""


def vramscope(*words):
    return subprocess.check_output([VRAMSCOPE, *map(str, words)], text=True, timeout=60)


def inspections(folder, source, env=None):
    """Each has NVML's total, with nothing unattributed."""
    (folder / "job.py").write_text(INSPECT + textwrap.dedent(source))
    env = os.environ | {"PYTHONPATH": str(JOBS), "VRAMSCOPE": VRAMSCOPE} | (env or {})
    lines = subprocess.check_output([sys.executable, folder / "job.py"], env=env, timeout=120).splitlines()
    moments = [Moment(*json.loads(line)) for line in lines if line.startswith(b"[")]
    for moment in moments:
        assert (moment.gpu["total"], moment.gpu["bands"]["unattributed"]) == (moment.truth["gpu"], 0)
    return moments


def test_ten_attaches_and_detaches_leave_the_losses_as_they_were():
    def start(steps):
        env, pipe = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}, subprocess.PIPE
        job = subprocess.Popen(
            [sys.executable, "-c", TRAINING, str(steps)], env=env, stdin=pipe, stdout=pipe, text=True
        )
        assert job.stdout.readline() == "ready\n"
        return job

    with start(10**6) as job:
        for _ in range(10):
            moment = Moment(json.loads(vramscope("inspect", "--json", job.pid))["processes"][0], None)
            assert moment.owner("model", "parameters") == 6 * 1025 * 1024 * 4
            assert vramscope("detach", job.pid).startswith("Detached")
        losses = job.communicate("stop\n")[0].split()
    with start(len(losses)) as alone:
        assert alone.stdout.read().split() == losses
    assert (job.returncode, alone.returncode) == (0, 0) and len(set(losses)) > 100


@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_an_older_pool_and_its_later_frees(tmp_path, allocator):
    source = """
        import torch
        cuda = torch.cuda
        model, kept, dropped = torch.nn.Linear(8192, 8192, bias=False).cuda(), raw(100), raw(300)
        del dropped
        cuda.synchronize()
        inspect(cached=cuda.memory_reserved() - cuda.memory_allocated())
        del kept
        cuda.synchronize()
        cuda.empty_cache()
        inspect(cached=cuda.memory_reserved() - cuda.memory_allocated())
    """
    before, after = inspections(tmp_path, source, {"PYTORCH_CUDA_ALLOC_CONF": allocator})
    for moment, workspace in ((before, 100 * MiB), (after, 0)):
        bands = moment.gpu["bands"]
        assert (bands["model"], bands["workspace"], bands["cached"]) == (256 * MiB, workspace, moment.truth["cached"])
    assert [entry["bytes"] for entry in before.gpu["references"] if entry["paths"] == ["kept"]] == [100 * MiB]


def test_memory_imported_from_another_process_is_not_counted(tmp_path):
    source = """
        import torch, torch.multiprocessing

        def use(shared):
            own = shared[: 64 * MiB].clone()
            torch.cuda.synchronize()
            inspect(own=own.nbytes)

        if __name__ == "__main__":
            child = torch.multiprocessing.get_context("spawn").Process(target=use, args=[shared := raw(300)])
            child.start()
            child.join()
    """
    (importer,) = inspections(tmp_path, source)
    assert importer.gpu["bands"]["workspace"] == importer.truth["own"]
