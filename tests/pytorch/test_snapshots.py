"""The report of a snapshot that PyTorch has dumped agrees with PyTorch's own counters."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from conftest import JOBS, TORCH, VRAMSCOPE, MiB

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
EITHER_ALLOCATOR = pytest.mark.parametrize("env", [{}, EXPANDABLE], ids=["native", "expandable"])


class Dump:
    def __init__(self, folder, source, env=None):
        command = [sys.executable, JOBS / "dump_snapshot.py", textwrap.dedent(source).lstrip("\n")]
        said = subprocess.check_output(command, cwd=folder, env=os.environ | (env or {}), timeout=240)
        (folder / "truth.json").write_bytes(said)
        self.truth = json.loads(said)
        self.report = json.loads(subprocess.check_output([VRAMSCOPE, "report", "--json", folder / "job.pickle"]))
        (process,) = self.report["processes"]
        (self.gpu,) = process["gpu"]
        self.findings = {finding["kind"]: finding for finding in process["findings"]}
        self.notices = " ".join(self.report["notices"])
        assert self.gpu["total"] == self.truth["reserved_bytes.all.current"]
        assert self.gpu["total"] - self.gpu["bands"]["cached"] == self.truth["requested_bytes.all.current"]
        assert "left out" not in self.notices

    def check_peaks(self):
        assert self.gpu["peak_in_use"] == self.truth["requested_bytes.all.peak"]
        assert self.gpu["peak"]["total"] == self.truth["reserved_bytes.all.peak"]

    def lines(self, usage):
        return {line["line"]: line["bytes"] for line in usage["lines"] if line["file"] == "job.py"}


@pytest.mark.parametrize("stacks", ["python", "all"])
def test_training_has_its_peaks_and_roles(tmp_path, stacks):
    dump = Dump(tmp_path, f"record(stacks={stacks!r}); kept = train()")
    dump.check_peaks()
    owners = {owner["name"]: owner["bytes"] for owner in dump.gpu["owners"]}
    weights = 3 * (1024 * 1024 + 1024) * 4
    assert (owners["parameters"], owners["optimizer state"]) == (weights, 2 * weights)
    assert owners["backward and gradients"] >= weights
    assert all(line["file"].endswith(".py") for line in dump.gpu["lines"])
    assert "older than the history" not in dump.notices


@EITHER_ALLOCATOR
def test_the_cache_that_is_promised_comes_back(tmp_path, env):
    dump = Dump(tmp_path, "record(stacks='python'); kept = churn(1); take(300 * MiB + 1)", env)
    dump.check_peaks()
    assert dump.findings["allocator-cache"]["bytes"] == dump.truth["returned"]
    if not env:
        assert dump.findings["fragmentation"]["bytes"] == dump.truth["inactive_split_bytes.all.current"]


def test_the_peak_in_use_has_its_own_lines(tmp_path):
    source = """
        record(stacks="python")
        kept = torch.empty(100 * MiB + 3, dtype=torch.uint8, device="cuda")
        spike = [torch.empty(15 * MiB, device="cuda") for _ in range(5)]
        del spike
        later = torch.empty(50 * MiB, device="cuda")
    """
    dump = Dump(tmp_path, source)
    dump.check_peaks()
    assert dump.lines(dump.gpu["at_peak_in_use"]) == {2: 100 * MiB + 3, 3: 300 * MiB}
    assert dump.lines(dump.gpu["peak"]) == dump.lines(dump.gpu) == {2: 100 * MiB + 3, 5: 200 * MiB}


@EITHER_ALLOCATOR
def test_a_refusal_has_its_size_line_and_cause(tmp_path, env):
    source = """
        record(stacks="python")
        torch.cuda.set_per_process_memory_fraction(1024 * MiB / torch.cuda.mem_get_info()[1])
        kept = take(700 * MiB)
        try:
            torch.empty(600 * MiB, dtype=torch.uint8, device="cuda")
        except torch.cuda.OutOfMemoryError:
            pass
    """
    dump = Dump(tmp_path, source, env)
    dump.check_peaks()
    (failure,) = dump.report["failures"]
    assert (failure["asked"], failure["place"]["line"], failure["retried"]) == (600 * MiB, 5, None)
    assert "set_per_process_memory_fraction" in dump.findings["failed-allocation"]["remedy"]


@EITHER_ALLOCATOR
def test_a_history_that_starts_late_counts_what_was_there(tmp_path, env):
    source = """
        old, passing = take(150 * MiB), churn(2)
        torch.cuda.reset_peak_memory_stats()
        record(stacks="python")
        new = churn(3)
        del passing
    """
    dump = Dump(tmp_path, source, env)
    dump.check_peaks()
    assert dump.gpu["bands"]["model"] == 150 * MiB and "model" in dump.gpu["estimated"]
    assert "older than the history" in dump.notices


@EITHER_ALLOCATOR
def test_a_history_that_kept_only_its_end_has_the_peak_there(tmp_path, env):
    dump = Dump(
        tmp_path, "record(stacks='python', max_entries=150); kept = churn(4); take(999 * MiB); churn(5, 20)", env
    )
    dump.check_peaks()
    assert "older than the history" in dump.notices


def test_a_history_with_no_stacks_still_has_its_peaks(tmp_path):
    source = """
        record(context=None)
        [take(20 * MiB) for _ in range(5)]
        take(60 * MiB)
    """
    dump = Dump(tmp_path, source)
    dump.check_peaks()
    assert dump.gpu["at_peak_in_use"]["lines"] == []


def test_a_block_that_waits_for_a_stream_is_in_use(tmp_path):
    source = """
        record(stacks="python")
        first = take(64 * MiB)
        first.record_stream(torch.cuda.Stream())
        del first
        torch.cuda.synchronize()
        second = take(80 * MiB)
        second.record_stream(torch.cuda.Stream())
        del second
    """
    dump = Dump(tmp_path, source)
    dump.check_peaks()
    assert dump.truth["requested_bytes.all.current"] == 80 * MiB


def test_a_live_graphs_pool_is_not_promised(tmp_path):
    source = """
        record(stacks="python")
        graph, x = torch.cuda.CUDAGraph(), torch.ones(16 * MiB, device="cuda")
        with torch.cuda.graph(graph):
            y = (x + 1) * 2
        take(200 * MiB)
    """
    dump = Dump(tmp_path, source)
    dump.check_peaks()
    assert dump.findings["allocator-cache"]["bytes"] == dump.truth["returned"]


@pytest.mark.skipif(TORCH < (2, 11), reason="it has no skip_actions")
@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_either_event_of_a_free_is_enough(tmp_path, skipped):
    Dump(tmp_path, f"record(stacks='python', skip_actions=[{skipped!r}]); kept = churn(6)").check_peaks()


def test_with_no_history_the_pool_is_still_explained(tmp_path):
    dump = Dump(tmp_path, "kept = churn(1); take(300 * MiB)")
    assert dump.findings["allocator-cache"]["bytes"] == dump.truth["returned"]
    assert "no history" in dump.notices
