#!/usr/bin/env python3
"""Measures vramscope beside other tools on a real GPU, and prints the table with a verdict on each target.

    bench.py PATH/TO/vramscope [watching] [steps] [spikes] [recording] [inspections] [attaching] [measuring] [prompt]
                               [start_up] [features]

It needs PyTorch, transformers, nvitop and gpustat, 16 cores and an otherwise idle GPU. With memray and gdb, it times
memray's attach too.
"""

import os
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor

import nvitop
from asking import attaching, inspections, measuring, prompt
from features import features
from rig import VERDICTS, row
from tracing import recording, start_up, steps
from watching import spikes, watching

# The parts of a round run at once. They mostly wait, compare nothing, and can only make each other's figures worse.
ROUNDS = [[steps], [spikes, recording, inspections, attaching, measuring, prompt], [watching], [start_up], [features]]


def run(part):
    try:
        part()
    except Exception as error:
        traceback.print_exc()
        row(part.__name__, "runs to its end", False, stopped=f"with {error!r}")


def main():
    wanted = set(sys.argv[2:])
    if unknown := wanted - {part.__name__ for parts in ROUNDS for part in parts}:
        sys.exit(f"there is no part called {unknown.pop()}\n\n{__doc__}")
    device = nvitop.Device(0)
    print(f"{device.name()}, driver {device.driver_version()}, nvitop {nvitop.__version__}, {os.cpu_count()} cores\n")
    print("| Figure | Measured | Target |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(XDG_STATE_HOME=folder, XDG_CACHE_HOME=folder)
        for parts in ROUNDS:
            with ThreadPoolExecutor(len(parts)) as pool:
                pool.map(run, [part for part in parts if not wanted or part.__name__ in wanted])
    print(f"\n{sum(VERDICTS)} passed, {len(VERDICTS) - sum(VERDICTS)} failed")
    sys.exit(not all(VERDICTS))


main()
