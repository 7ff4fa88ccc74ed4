"""What watching costs and sees, beside nvitop, gpustat and nvidia-smi."""

import json
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
import urllib.request

import nvitop
import psutil
from rig import MB, VRAMSCOPE, Job, MiB, Screen, in_ms, recorded_in, row, scratch, timed

NVITOP, GPUSTAT = ([sys.executable, "-m", name] for name in ("nvitop", "gpustat"))
WINDOW = 10


def rates(screens, read, seconds):
    before = {name: read(screen) for name, screen in screens.items()}
    time.sleep(seconds)
    return {name: (read(screen) - before[name]) / seconds for name, screen in screens.items()}


def percent(cpu, *names):
    return {name: f"{cpu[name]:.2%}" for name in names}


def watching():
    """All the watchers look at the same job over the same seconds."""
    timed([VRAMSCOPE, "probe", "--context-only"])
    job, screens = Job("train"), {}
    job.ask()
    readings()
    commands = {"nvitop": NVITOP, "gpustat": [*GPUSTAT, "--watch"], "at 1 s": [VRAMSCOPE, "--interval", "1s"]}
    for name, command in (commands | {"vramscope": [VRAMSCOPE]}).items():
        screens[name] = Screen(command)
        time.sleep(0.7)
    time.sleep(2)
    steady(screens)
    job.ask("be restless")
    time.sleep(2.5)
    cpu = rates(screens, Screen.cpu, WINDOW)
    figure = "CPU, watching a job whose totals never stand still"
    row(figure, "nvitop's", cpu["vramscope"] <= cpu["nvitop"], **percent(cpu, "vramscope", "nvitop"))
    job.process.send_signal(signal.SIGSTOP)
    time.sleep(7)
    output = rates(screens, lambda screen: len(screen.output), 4)
    results = {name: f"{output[name]:.0f} B/s" for name in ("vramscope", "nvitop", "gpustat")}
    row("Terminal output while nothing changes", "200 B/s", output["vramscope"] <= 200, **results)
    job.process.send_signal(signal.SIGCONT)
    for thing in (job, *screens.values()):
        thing.close()


def steady(screens):
    cpu, names, ours = rates(screens, Screen.cpu, WINDOW), ("vramscope", "nvitop", "gpustat"), screens["vramscope"]
    is_met = cpu["vramscope"] <= cpu["nvitop"] / 2
    row("CPU, watching a steady job", "half of nvitop's", is_met, **percent(cpu, *names))
    is_met = cpu["at 1 s"] <= cpu["nvitop"] / 5
    row("The same at `--interval 1s`", "a fifth of nvitop's", is_met, vramscope=f"{cpu['at 1 s']:.2%}")
    rss = {name: psutil.Process(screens[name].process.pid).memory_info().rss / MB for name in names}
    row("RSS of the watcher", "35 MB", rss["vramscope"] <= 35, **{name: f"{rss[name]:.0f} MB" for name in rss})
    firsts = {"vramscope": ours.first(b"vramscope"), "with the job": ours.first(b"jobs.py")}
    firsts["nvitop"] = screens["nvitop"].first(b"NVITOP")
    row("First frame", "200 ms", firsts["with the job"] <= 0.2, **in_ms(firsts))
    redraw = statistics.median(ours.key_to_redraw(key) for key in [b"?", b"?"] * 5)
    row("Key to redraw", "16 ms", redraw <= 0.016, vramscope=f"{redraw * 1e3:.1f} ms")


def readings():
    commands = {"vramscope": [VRAMSCOPE, "-1"], "nvidia-smi": ["nvidia-smi"], "nvitop": [*NVITOP, "-1"]}
    rounds = [{name: timed(command) for name, command in commands.items()} for _ in range(3)]
    times = {name: statistics.median(round[name] for round in rounds) for name in commands}
    row("One reading", "twice nvidia-smi's", times["vramscope"] <= 2 * times["nvidia-smi"], **in_ms(times))


def spikes():
    """Each spike is larger than the last, so a watcher has seen it if its peak has risen to it. The job's RSS
    never stands still, so the watcher reads as seldom as it ever does while something moves."""
    file, sizes = scratch("spikes.vrs"), range(1024, 1024 + 100 * 16, 16)
    watched, traced = Job("restless_spikes"), Job("spikes", recorded_in(file))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen([VRAMSCOPE, "serve", "--listen", str(port)], stderr=subprocess.DEVNULL)
    pid, device, by_nvitop, done = int(watched.ask()), nvitop.Device(0), set(), threading.Event()
    base = device.processes()[pid].gpu_memory()

    def poll_as_nvitop_does():
        while not done.wait(2):
            by_nvitop.add((device.processes()[pid].gpu_memory() - base) // MiB)

    def peak():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            line = re.search(rf'process_gpu_memory_peak_bytes{{.*pid="{pid}".*}} (\S+)', page.read().decode())
        return (float(line[1]) - base) // MiB

    threading.Thread(target=poll_as_nvitop_does).start()
    time.sleep(2.5)
    seen = 0
    for size in sizes:
        watched.ask(f"{size} 0.05")
        # Longer than the quarter of a second in which `serve` gathers its readings, and in no step with the polls.
        time.sleep(random.uniform(0.31, 0.35))
        seen += peak() == size
    done.set()
    server.terminate()
    watched.close()
    row("50 ms spikes seen by watching, of 100", "99", seen >= 99, vramscope=seen, nvitop=len(by_nvitop & set(sizes)))

    pid = int(traced.ask())
    for size in sizes[::-1]:
        traced.ask(f"{size} 0")
    traced.close()
    marks = json.loads(subprocess.check_output([VRAMSCOPE, "report", "--json", file]))["marks"]
    usages = [(int(mark["name"]), p["gpu"][0]) for mark in marks for p in mark["processes"] if p["pid"] == pid]
    seen = sum(usage["peak_since_mark"]["total"] - usage["total"] == size * MiB for size, usage in usages)
    row("Spikes freed at once, seen by tracing, of 100", "all", seen == 100, vramscope=seen)
