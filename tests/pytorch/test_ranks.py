"""Why one rank is heavier than the others, from a folder with a recording for each."""

import json
import os
import subprocess
import sys

from conftest import VRAMSCOPE, MiB

JOB = """
import copy, os, time, torch
rank = int(os.environ["RANK"])
net = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, device="cuda") for _ in range(8)])
ema = copy.deepcopy(net).requires_grad_(False) if rank == 0 else None
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(20):
    net(torch.empty(8, 1024 if rank == 2 else 512, 2048, device="cuda")).sum().backward()
    optimizer.step(); optimizer.zero_grad()
    time.sleep(0.1)
"""


def test_an_extra_copy_and_a_longer_input_are_named_and_like_ranks_are_not(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    command = [VRAMSCOPE, "run", "--no-tui", "--record", "job/", "--", sys.executable, "job.py"]
    env = os.environ | {"WORLD_SIZE": "5", "MASTER_PORT": "1"}
    tasks = [subprocess.Popen(command, cwd=tmp_path, env=env | {"RANK": str(rank)}) for rank in range(5)]
    assert [task.wait(240) for task in tasks] == [0] * 5
    report = json.loads(subprocess.check_output([VRAMSCOPE, "report", "--json", tmp_path / "job"]))
    found = {it["rank"]: f for it in report["processes"] for f in it["findings"] if f["kind"] == "imbalance"}
    assert sorted(found) == [0, 2], found
    assert "held by ema" in found[0]["text"] and found[0]["bytes"] // MiB == 128
    assert "[8, 1024, 2048], not [8, 512, 2048]" in found[2]["text"] and "held by" not in found[2]["text"]
    assert report["answer"].startswith("Rank 2")
