#!/usr/bin/env python3
"""Measures a large job's report and the screen of many nodes, on simulated recordings and streams. It needs no GPU.

BENCH_FOLDER=FOLDER cargo test --release --lib bench_write_cluster -- --ignored
cluster.py PATH/TO/vramscope FOLDER
"""

import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

from rig import MB, VERDICTS, VRAMSCOPE, Screen, row

FOLDER = Path(sys.argv[2])
# Stands in for a launcher and its node: it sends a stream at the pace of a real one.
PLAYER = """
import sys, time
due = time.monotonic()
for line in open(sys.argv[1]):
    print(line, end="", flush=True)
    if line.startswith("vramscope="):
        due += 0.25
        time.sleep(max(0, due - time.monotonic()))
"""


def report():
    start = time.perf_counter()
    process = subprocess.Popen([VRAMSCOPE, "report", FOLDER / "job"], stdout=subprocess.PIPE)
    text = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    seconds, memory = time.perf_counter() - start, usage.ru_maxrss * 1024
    assert status == 0 and b"1024 ranks" in text.replace(b",", b""), text
    is_met = seconds <= 10 and memory <= 1000 * MB
    row(
        "`report` of 1,024 ranks of ten minutes",
        "10 s and 1 GB",
        is_met,
        time=f"{seconds:.1f} s",
        memory=f"{memory / MB:.0f} MB",
    )


def live():
    nodes = sorted(path.name for path in FOLDER.glob("node-*"))
    via = shlex.join([sys.executable, "-S", "-c", PLAYER, f"{FOLDER}/{{node}}"])
    screen = Screen([VRAMSCOPE, "--nodes", ",".join(nodes), "--via", via])
    time.sleep(10)
    start, before = time.perf_counter(), screen.cpu()
    time.sleep(20)
    share = (screen.cpu() - before) / (time.perf_counter() - start)
    keys = sorted(screen.key_to_redraw(key) for key in [b"j", b"k"] * 50)
    screen.close()
    assert b"node-000" in screen.output
    row("CPU for 64 live nodes of 8 ranks", "25% of a core", share <= 0.25, vramscope=f"{share:.0%}")
    times = {"median": f"{statistics.median(keys) * 1e3:.1f} ms", "95th percentile": f"{keys[94] * 1e3:.1f} ms"}
    row("A key to its redraw, with those nodes", "16 ms", keys[94] <= 0.016, **times)


print(f"{os.cpu_count()} cores\n\n| Figure | Measured | Target |\n| --- | --- | --- |")
report()
live()
sys.exit(not all(VERDICTS))
