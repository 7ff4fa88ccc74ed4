"""The watcher reads each real version's counters from outside, and they are PyTorch's own."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from conftest import JOBS, VRAMSCOPE, MiB, Moment

PRELUDE = """
from truth import *
import subprocess

# Where Yama is on, a child may not otherwise read its parent.
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)

def look():
    report = subprocess.check_output([os.environ["VRAMSCOPE"], "--once", "--json", "-p", str(os.getpid())])
    print(json.dumps([json.loads(report), torch.cuda.memory_stats()]))

def raw(mib):
    return torch.empty(mib * MiB, dtype=torch.uint8, device="cuda")
"""


def looks(source, allocator=""):
    env = os.environ | {"PYTHONPATH": str(JOBS), "VRAMSCOPE": VRAMSCOPE, "PYTORCH_CUDA_ALLOC_CONF": allocator}
    said = subprocess.check_output([sys.executable, "-c", PRELUDE + textwrap.dedent(source)], env=env, timeout=240)
    for report, truth in map(json.loads, said.splitlines()):
        assert not [notice for notice in report["notices"] if "lays out" in notice]
        yield Moment(report["processes"][0], truth)


def test_the_cache_and_its_fragmentation_are_pytorchs_own():
    source = """
        raw(400)
        kept = raw(100)
        raw(500)
        look()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            private = raw(64).zero_()
        raw(500)
        torch.cuda.reset_accumulated_memory_stats()
        torch.cuda.reset_peak_memory_stats()
        look()
    """
    first, later = looks(source)
    assert first.finding("fragmentation")["bytes"] == 300 * MiB
    for moment in first, later:
        reserved, allocated, split = (
            moment.truth[f"{name}_bytes.all.current"] for name in ("reserved", "allocated", "inactive_split")
        )
        assert moment.gpu["bands"]["cached"] == reserved - allocated
        assert moment.finding("fragmentation")["bytes"] == split
        assert moment.finding("allocator-cache")["bytes"] == reserved - allocated - split


def test_expandable_segments_have_their_cache():
    (moment,) = looks("kept = raw(100); raw(400); look()", "expandable_segments:True")
    assert moment.gpu["bands"]["cached"] == 400 * MiB == moment.finding("allocator-cache")["bytes"]


@pytest.mark.parametrize("allocator", ["", "backend:cudaMallocAsync"])
def test_a_job_with_no_counters_yet_is_not_taken_for_an_unknown_layout(allocator):
    (moment,) = looks("torch.cuda.init(); torch.cuda.synchronize(); torch.cuda.mem_get_info(); look()", allocator)
    assert moment.gpu["total"] > 0 == moment.gpu["bands"]["cached"]
