"""Jobs that start untraced, and are attached to by `vramscope inspect` once they have their memory."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from conftest import JOBS, VRAMSCOPE, MiB, Moment, check_ending

PRELUDE = """
from truth import *
import subprocess

def vramscope(*words):
    return subprocess.check_output([os.environ["VRAMSCOPE"], *words, str(os.getpid())])

def inspect():
    truth = {"gpu": gpu_used(), "allocated": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
    print(json.dumps([json.loads(vramscope("inspect", "--json")), truth]))

def raw(mib):
    return torch.empty(mib * MiB, dtype=torch.uint8, device="cuda")

model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, bias=False) for _ in range(4)]).cuda()
adam = torch.optim.AdamW(model.parameters())

def step():
    adam.zero_grad()
    model(torch.ones(512, 2048, device="cuda")).sum().backward()
    adam.step()
"""


def inspections(source, allocator="", all_mapped=True):
    env = os.environ | {"PYTHONPATH": str(JOBS), "VRAMSCOPE": VRAMSCOPE}
    env |= {"PYTORCH_CUDA_ALLOC_CONF": allocator} if allocator else {}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    check_ending(job)
    assert "vramscope" not in job.stderr, job.stderr[-3000:]
    moments = []
    for report, truth in map(json.loads, job.stdout.splitlines()):
        moments.append(Moment(report["processes"][0], truth))
        assert not [notice for notice in report["notices"] if "In process" in notice]
        assert (moments[-1].gpu["total"], moments[-1].gpu["bands"]["unattributed"]) == (truth["gpu"], 0)
        assert not all_mapped or moments[-1].gpu["bands"]["cached"] == truth["reserved"] - truth["allocated"]
    return moments


def held_by(moment, name):
    return sum(entry["bytes"] for entry in moment.gpu["references"] if name in entry["paths"])


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_older_pool_roles_and_names_are_exact_and_so_are_later_frees(allocator):
    source = """
        step()
        kept, dropped = raw(100), raw(300)
        del dropped
        inspect()
        torch.cuda.empty_cache()
        del kept
        later = raw(40)
        inspect()
    """
    before, after = inspections(source, allocator)
    roles = [before.owner("model", name) for name in ("parameters", "gradients", "optimizer state")]
    assert roles == [64 * MiB, 64 * MiB, 128 * MiB]
    assert "context" in before.gpu["estimated"] and not {"model", "cached"} & set(before.gpu["estimated"])
    assert (held_by(before, "kept"), held_by(after, "kept"), held_by(after, "later")) == (100 * MiB, 0, 40 * MiB)
    assert before.finding("allocator-cache")["bytes"] == before.truth["gpu"] - after.truth["gpu"]
    assert after.gpu["bands"]["context"] == before.gpu["bands"]["context"] == 500 * MiB
    # The cache was never in use while we looked.
    assert after.gpu["peak_in_use"] == before.gpu["total"] - before.gpu["bands"]["cached"]
    assert [line["bytes"] for line in after.gpu["lines"]] == [40 * MiB]


def test_a_job_in_the_middle_of_its_steps_is_counted_right_at_every_attach():
    source = """
        import threading
        def attach(): vramscope("attach")
        for _ in range(5):
            thread = threading.Thread(target=attach)
            thread.start()
            while thread.is_alive():
                step()
            step()
            inspect()
            vramscope("detach")
    """
    assert [moment.gpu["bands"]["model"] for moment in inspections(source)] == [256 * MiB] * 5


@pytest.mark.parametrize("first", ["awake", "asleep"])
def test_a_pool_with_its_own_allocator_is_followed_from_either_state(sleeping_allocator, first):
    source = f"""
        library = ctypes.CDLL(os.environ["ALLOCATOR"])
        allocator = torch.cuda.memory.CUDAPluggableAllocator(library._name, "take", "give")
        pool = torch.cuda.MemPool(allocator.allocator())
        with torch.cuda.use_mem_pool(pool):
            sleeper = torch.nn.Linear(4096, 8192, bias=False, device="cuda")
        if {first == "awake"}:
            inspect()
        library.go_to_sleep()
        inspect()
        library.wake_up()
        inspect()
        print(end="", flush=True)
        os._exit(0)
    """
    moments = inspections(source, all_mapped=False)
    wanted = [192, 64, 192] if first == "awake" else [64, 192]
    assert [moment.gpu["bands"]["model"] for moment in moments] == [size * MiB for size in wanted]
    assert {moment.gpu["bands"]["context"] for moment in moments} == {500 * MiB}
