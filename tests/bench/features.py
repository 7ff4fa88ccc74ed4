"""Each feature through each way in, on a small job and a large one."""

import json
import signal
import statistics
import time
from pathlib import Path

from rig import MB, VRAMSCOPE, Job, Screen, in_ms, recorded_in, row, scratch, timed

# Layers, steps, and tensors that it keeps.
SIZES = {"small": "2 20 10", "large": "96 60 100000"}
PAGES = {"findings": b"2", "holders": b"3", "details": b"4", "steps": b"5", "modules": b"6", "charts": b"1"}


def command(*words, times=3):
    return statistics.median(timed([VRAMSCOPE, *map(str, words)]) for _ in range(times))


def features():
    for size, order in SIZES.items():
        file = scratch(f"{size}.vrs")
        for way, most, times in (*while_it_runs(file, order), *afterwards(file)):
            row(f"{way}, {size} job", f"{most * 1e3:.0f} ms", max(times.values()) <= most, **in_ms(times))


def while_it_runs(file, order):
    package = Path(__file__).resolve().parents[2] / "src/python"
    job = Job("sized", ["env", f"PYTHONPATH={package}", f"VRAMSCOPE_BINARY={VRAMSCOPE}", *recorded_in(file)])
    pid = job.ask(order).strip()
    yield "The package", 2, json.loads(job.ask("call"))
    yield "Commands on it", 2, {name: command(name, pid, times=1) for name in ("inspect", "release")}
    job.process.send_signal(signal.SIGTERM)
    job.process.wait()


def afterwards(file):
    page, two = file.with_suffix(".html"), (f"{file}:half", file)
    flags = {"report": [], "--json": ["--json"], "--folded": ["--folded"]}
    times = {name: command("report", file, *words) for name, words in flags.items()}
    yield "Commands on its recording", 1, times | {"diff": command("diff", *two)}

    times = {"diff": command("diff", *two, "--html", page, "--force")}
    times["report"] = command("report", file, "--html", page, "--force")
    yield f"HTML ({page.stat().st_size / MB:.1f} MB)", 1, times

    screen = Screen([VRAMSCOPE, "replay", file])
    screen.wait_for(b"jobs.py", 30)
    yield "Opening the screen", 1, {"replay": screen.first(b"jobs.py")}
    time.sleep(1)
    yield "Its pages", 0.016, {name: screen.key_to_redraw(key) for name, key in PAGES.items()}
    screen.close()
