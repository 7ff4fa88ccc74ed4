"""How long a job takes to answer, and how long it is held up: inspections, attaching, and the Python package."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from rig import TRACED, VRAMSCOPE, Job, Screen, in_ms, row, scratch, timed


def pss(pids, field):
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.search(rf"^{field}: +(\d+)", rollup, re.MULTILINE)[1]) for rollup in rollups)


def inspections():
    job = Job("inspected", TRACED)
    for millions, figure, most in ((0, "a job with transformers", 0.3), (10, "it with 10 million more objects", 1.5)):
        pids = list(map(int, job.ask(str(millions)).split()))
        time.sleep(1)
        # The share of files' pages moves whenever another job that maps them starts or ends.
        whole, anonymous, answers = pss(pids, "Pss"), pss(pids, "Pss_Anon"), []
        for _ in range(6):
            start = time.perf_counter()
            answer = json.loads(subprocess.check_output([VRAMSCOPE, "inspect", "--json", str(pids[0])]))
            answers.append(time.perf_counter() - start)
        largest = next(p for p in answer["processes"] if p["pid"] == pids[0])["gpu"][0]["references"][0]
        growth = (pss(pids, "Pss_Anon") - anonymous) / whole
        pause = float(job.ask("done"))
        results = {"longest pause": f"{pause:.2f} s", "answer": f"{statistics.median(answers):.2f} s"}
        is_met = pause <= most and growth < 0.01 and "model" in " ".join(largest["paths"])
        row(f"Inspecting {figure}", f"{most} s; +1%", is_met, **results, PSS=f"{growth:+.2%}")
    job.close()


def attaching():
    job, log, answers = Job("inspected"), scratch("attaching.log"), []
    pid = job.ask("0").split()[0]
    for _ in range(10):
        answers.append(timed(["env", f"VRAMSCOPE_LOG=debug:{log}", VRAMSCOPE, "inspect", pid]))
        timed([VRAMSCOPE, "detach", pid])
    pause = max(map(float, re.findall(r"paused the job for (\S+) ms", log.read_text())))
    results = {"slowest answer": f"{max(answers):.2f} s", "longest pause by the loading": f"{pause:.1f} ms"}
    job.ask("done")
    if shutil.which("gdb") and find_spec("memray"):
        pid = job.ask("0").split()[0]
        attached = timed([sys.executable, "-m", "memray", "attach", "--output", scratch("memray.bin"), pid])
        results["memray's attach"] = f"{attached:.2f} s, with a pause of {float(job.ask('done')) * 1e3:.0f} ms"
    row("Attaching to that job and inspecting it", "2 s; 10 ms", max(answers) <= 2 and pause <= 10, **results)
    job.close()


def measuring():
    package = Path(__file__).resolve().parents[2] / "src/python"
    job = Job("measured", ["env", f"PYTHONPATH={package}", f"VRAMSCOPE_BINARY={VRAMSCOPE}"])
    first, *later = json.loads(job.ask())
    # Python's own collections, and the routine inspections of an attached job, can fall inside one.
    usual = sorted(later)[len(later) * 99 // 100 - 1]
    times = {"median": statistics.median(later), "99th percentile": usual, "longest": max(later), "the first": first}
    row(f"An empty `measure()`, {len(later)} times", "20 ms, 99 times in 100", usual <= 0.02, **in_ms(times, 1))
    job.close()


def prompt():
    """From `del model` at a traced prompt to the holder's name on another terminal's screen."""
    python = Screen([*TRACED, sys.executable, "-q"])
    made = "import gc, torch; model = torch.nn.Sequential(*[torch.nn.Linear(8192, 8192).cuda() for _ in range(8)])"
    os.write(python.master, f"{made}\nadam = torch.optim.AdamW(model.parameters()); print(6 * 7)\n".encode())
    python.wait_for(b"\n42", 60)
    screen = Screen([VRAMSCOPE, "-p", str(python.process.pid)])
    time.sleep(3)
    typed = time.perf_counter()
    os.write(python.master, b"del model\ngc.collect()\ntorch.cuda.empty_cache()\n")
    # Only the cells that change are drawn, so a word is whole only after Ctrl-L.
    screen.wait_for(b"deleted", 10, keys=b"\x0c")
    waited = screen.first(b"deleted") + screen.started - typed
    row("From `del model` at a prompt to the holder's name", "3 s", waited <= 3, vramscope=f"{waited:.2f} s")
    os.write(python.master, b"exit()\n")
    screen.close()
