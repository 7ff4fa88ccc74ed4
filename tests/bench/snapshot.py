"""Times `vramscope report` of a large snapshot against Python's `pickle.load` of it. It needs PyTorch, but no real GPU:

tests/tools/with-pytorch.sh 2.11.0 python tests/bench/snapshot.py target/release/vramscope
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Trains a small transformer with PyTorch's default stacks, until a dump of its history has the size that is asked.
DUMP = """
import os, sys, torch
path, wanted = sys.argv[1], int(sys.argv[2])
torch.cuda.memory._record_memory_history(max_entries=1 << 30)
layer = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 12).cuda()
optimizer, steps, size = torch.optim.AdamW(model.parameters()), 0, 0
while size < wanted:
    for _ in range(int(steps * (wanted / size - 1)) + 2 if steps else 20):
        steps += 1
        optimizer.zero_grad()
        model(torch.ones(8, 32, 64, device="cuda")).sum().backward()
        optimizer.step()
    torch.cuda.memory._dump_snapshot(path)
    size = os.path.getsize(path)
print(torch.cuda.memory_stats()["requested_bytes.all.peak"])
"""
# It leaves without freeing the objects, which would add to its time.
LOAD = "import os, pickle, sys; kept = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"


def measure(command):
    """Its seconds, and its highest RSS in MB."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def compare(vramscope, path, turns):
    commands = {"vramscope report": [vramscope, "report", path], "pickle.load": [sys.executable, "-c", LOAD, path]}
    results = [[measure(command) for command in commands.values()] for _ in range(turns)]
    print(f"{path.stat().st_size / 1e6:.0f} MB, medians of {turns} turns")
    for name, figures in zip(commands, zip(*results)):
        seconds, megabytes = map(statistics.median, zip(*figures))
        print(f"{name}: {seconds:.2f} s, {megabytes:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vramscope")
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--snapshot", type=Path, help="time this file, and dump it first if it is not there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = args.snapshot or Path(folder, "large.pickle")
        if not path.exists():
            peak = int(subprocess.check_output([sys.executable, "-c", DUMP, path, str(args.megabytes * 10**6)]))
            report = json.loads(subprocess.check_output([args.vramscope, "report", "--json", path]))
            assert report["processes"][0]["gpu"][0]["peak_in_use"] == peak
        compare(args.vramscope, path, args.turns)


if __name__ == "__main__":
    main()
