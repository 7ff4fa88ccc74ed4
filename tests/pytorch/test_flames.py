"""Whole stacks, as `report --folded` gives them."""

import subprocess

from conftest import VRAMSCOPE, MiB


def test_folded_stacks_tell_two_callers_of_one_line_apart_at_the_peak_in_use(run):
    job = run("""
        def make(size):
            return torch.empty(size * MiB, dtype=torch.uint8, device="cuda")
        def train():
            return make(512)
        def evaluate():
            return make(128)
        kept = train()
        evaluate()
        mark("done")
    """)
    folded = subprocess.check_output([VRAMSCOPE, "report", "--folded", job.recording], text=True)
    assert folded.splitlines() == [
        f"<module> (job.py:8);train (job.py:5);make (job.py:3) {512 * MiB}",
        f"<module> (job.py:9);evaluate (job.py:7);make (job.py:3) {128 * MiB}",
    ]
