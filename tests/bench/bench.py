#!/usr/bin/env python3
"""Measures vramscope beside nvitop, gpustat, nvidia-smi and PyTorch's recorders on a real GPU, and prints the table.

    bench.py PATH/TO/vramscope [watching] [restless] [readings] [spikes] [steps] [start_up]
             [modules] [recording] [inspections] [attaching] [measuring] [prompt]

It needs PyTorch, nvitop and gpustat, an otherwise idle GPU, and about six minutes.
"""

import contextlib
import fcntl
import json
import os
import pty
import random
import re
import shutil
import signal
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
import urllib.request
from pathlib import Path

import nvitop
import psutil

MB, MiB = 10**6, 2**20
VRAMSCOPE = os.path.abspath(sys.argv[1])
NVITOP, GPUSTAT = ([sys.executable, "-m", name] for name in ("nvitop", "gpustat"))
TRACED = [VRAMSCOPE, "run", "--no-tui", "--"]
RECORDERS = {"snapshot": "python stacks", "with C++ stacks": "all stacks", "profiler": "profiler"}
WINDOW = 15
WAVES, PAIRS_A_WAVE, TURNS = 4, 4, 8


def row(figure, **results):
    print(f"| {figure} | " + "; ".join(f"{name} {value}" for name, value in results.items()) + " |", flush=True)


class Job:
    def __init__(self, name, prefix=()):
        command = [*prefix, sys.executable, Path(__file__).with_name("jobs.py"), name]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, text=True, bufsize=1, **streams)

    def ask(self, order=None):
        if order:
            print(order, file=self.process.stdin)
        return self.process.stdout.readline()

    def close(self):
        self.process.terminate()
        self.process.wait()


class Screen:
    """A program on a 160x48 terminal, with a count of what it writes there."""

    def __init__(self, command):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 48, 160, 0, 0))
        self.output, self.times, self.started = bytearray(), [], time.perf_counter()
        env = os.environ | {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
        self.process = subprocess.Popen(["setsid", "-c", *command], stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)
        threading.Thread(target=self.read, daemon=True).start()

    def read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self.master, 1 << 16):
                self.output += data
                self.times.append((time.perf_counter(), len(self.output)))

    def first(self, word):
        shown = self.output.index(word)
        return next(when for when, length in self.times if length > shown) - self.started

    def cpu(self):
        # The process's own clock, in nanoseconds, with that of threads that have ended.
        return time.clock_gettime((~self.process.pid << 3) | 2)

    def key_to_redraw(self, key):
        seen, start = len(self.times), time.perf_counter()
        os.write(self.master, key)
        time.sleep(0.1)
        return self.times[seen][0] - start

    def close(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()


def rates(screens, read, seconds):
    before = {name: read(screen) for name, screen in screens.items()}
    time.sleep(seconds)
    return {name: (read(screen) - before[name]) / seconds for name, screen in screens.items()}


def watch(job, commands):
    """All the watchers look at the same job over the same seconds. Gives their screens, and their shares of a core."""
    job.ask()
    screens = {}
    for name, command in commands.items():
        screens[name] = Screen(command)
        time.sleep(1.5)
    time.sleep(2)
    return screens, {name: f"{share:.2%}" for name, share in rates(screens, Screen.cpu, WINDOW).items()}


def restless():
    job = Job("restless")
    screens, cpu = watch(job, {"vramscope": [VRAMSCOPE], "nvitop": NVITOP})
    row("CPU, watching a job whose totals never stand still", **cpu)
    for thing in (job, *screens.values()):
        thing.close()


def watching():
    job = Job("train")
    commands = {
        "vramscope": [VRAMSCOPE],
        "vramscope at 1 s": [VRAMSCOPE, "--interval", "1s"],
        "nvitop": NVITOP,
        "gpustat": [*GPUSTAT, "--watch"],
    }
    screens, cpu = watch(job, commands)
    row("CPU, watching one training job", **cpu)
    rss = {name: psutil.Process(screen.process.pid).memory_info().rss for name, screen in screens.items()}
    row("RSS of the watcher", **{name: f"{size / MB:.0f} MB" for name, size in rss.items()})
    ours = screens["vramscope"]
    firsts = {"vramscope": ours.first(b"vramscope"), "with the job": ours.first(b"jobs.py")}
    firsts["nvitop"] = screens["nvitop"].first(b"NVITOP")
    row("First frame", **{name: f"{seconds * 1e3:.0f} ms" for name, seconds in firsts.items()})
    redraws = [ours.key_to_redraw(key) for key in [b"?", b"?"] * 5]
    row("Key to redraw", vramscope=f"{statistics.median(redraws) * 1e3:.1f} ms")
    job.process.send_signal(signal.SIGSTOP)
    time.sleep(7)
    output = rates(screens, lambda screen: len(screen.output), 10)
    row("Terminal output while nothing changes", **{name: f"{rate:.0f} B/s" for name, rate in output.items()})
    job.process.send_signal(signal.SIGCONT)
    for thing in (job, *screens.values()):
        thing.close()


def timed(command):
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def readings():
    job = Job("train")
    job.ask()
    commands = {"vramscope": [VRAMSCOPE, "-1"], "nvidia-smi": ["nvidia-smi"], "nvitop": [*NVITOP, "-1"]}
    commands["gpustat"] = GPUSTAT
    rounds = [{name: timed(command) for name, command in commands.items()} for _ in range(5)]
    row("One reading", **{name: f"{statistics.median(r[name] for r in rounds) * 1e3:.0f} ms" for name in commands})
    job.close()


def spikes():
    """Each spike is larger than the last, so a watcher has seen it if its peak has risen to it."""
    watched, sizes = Job("spikes"), range(1024, 1024 + 100 * 16, 16)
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
    seen = 0
    for size in sizes:
        watched.ask(f"{size} 0.05")
        # Longer than the quarter of a second in which `serve` gathers its readings, and in no step with the polls.
        time.sleep(random.uniform(0.35, 0.4))
        seen += peak() == size
    done.set()
    server.terminate()
    watched.close()
    row("50 ms spikes seen by watching, of 100", vramscope=seen, nvitop=len(by_nvitop & set(sizes)))

    traced = Job("spikes", TRACED)
    pid = int(traced.ask())
    for size in sizes[::-1]:
        traced.ask(f"{size} 0")
    traced.close()
    marks = json.loads(subprocess.check_output([VRAMSCOPE, "report", "--json"]))["marks"]
    usages = [(int(mark["name"]), p["gpu"][0]) for mark in marks for p in mark["processes"] if p["pid"] == pid]
    seen = sum(usage["peak_since_mark"]["total"] - usage["total"] == size * MiB for size, usage in usages)
    row("Spikes freed at once, seen by tracing, of 100", vramscope=seen)


def more(groups):
    """The median of the ratios, and its 95% interval from resampling whole groups of them."""
    medians = sorted(statistics.median(sum(random.choices(groups, k=len(groups)), [])) for _ in range(2000))
    return f"{statistics.median(sum(groups, [])) - 1:+.1%} ({medians[50] - 1:+.1%} to {medians[-50] - 1:+.1%})"


def take_turns(pair):
    """Seconds a step, untraced and traced, for each turn."""
    times = []
    for turn in range(TURNS):
        spent = {job: float(job.ask("8 plain")) for job in (pair if turn % 2 else pair[::-1])}
        times.append([spent[job] for job in pair])
    return times


def steps():
    """Pairs of processes take turns on the same cores. Many pairs, since each process has its own luck; but few at a
    time, since every run's collector also watches its neighbours."""
    every_core = sorted(os.sched_getaffinity(0))
    cores = every_core[-2:]
    # The collectors inherit this. A job that is pinned could not move out of their way, as one that is free does.
    os.sched_setaffinity(0, every_core[:-2] or cores)
    groups, host, gpu, recorded = [], [], [], {}
    for _ in range(WAVES):
        pairs = [(Job("steps"), Job("steps", TRACED)) for _ in range(PAIRS_A_WAVE)]
        pids = [[int(job.ask()) for job in pair] for pair in pairs]
        for pid in sum(pids, []):
            for thread in psutil.Process(pid).threads():
                os.sched_setaffinity(thread.id, cores)
        groups += map(take_turns, pairs)
        held = nvitop.Device(0).processes()
        host += [held[traced].host_memory() - held[bare].host_memory() for bare, traced in pids]
        gpu += [held[traced].gpu_memory() - held[bare].gpu_memory() for bare, traced in pids]
        for name, recorder in RECORDERS.items():
            plain, slowed = (float(pairs[0][0].ask(f"6 {how}")) for how in ("plain", recorder))
            recorded.setdefault(name, []).append(slowed / plain)
        for job in sum(pairs, ()):
            job.close()
    os.sched_setaffinity(0, every_core)
    untraced, traced = zip(*sum(groups, []), strict=True)
    results = {"vramscope": more([[slowed / plain for plain, slowed in group] for group in groups])}
    results["in total"] = f"{sum(traced) / sum(untraced) - 1:+.1%}"
    results |= {name: f"{statistics.median(ratios) - 1:+.0%}" for name, ratios in recorded.items()}
    row(f"Step time, against {statistics.median(untraced) * 1e3:.1f} ms untraced", **results)
    row("The tracer's own memory", host=f"{statistics.median(host) / MB:.1f} MB", GPU=f"{statistics.median(gpu):.0f} B")


def modules():
    """Each traced process takes turns with its modules seen and hidden."""
    jobs, groups = [Job("steps", TRACED) for _ in range(PAIRS_A_WAVE)], []
    for job in jobs:
        job.ask()
    for job in jobs:
        orders = [("plain", "modules hidden")[:: 1 if turn % 2 else -1] for turn in range(2 * TURNS)]
        turns = [{how: float(job.ask(f"4 {how}")) for how in order} for order in orders]
        groups.append([turn["plain"] / turn["modules hidden"] for turn in turns])
        job.close()
    row("Traced step time with modules, against the same without", vramscope=more(groups))


def recording():
    file = Path(os.environ["XDG_STATE_HOME"], "busy.vrs")
    job = Job("train", [*TRACED[:-1], "--record", file, "--"])
    job.ask()
    time.sleep(5)
    before = file.stat().st_size
    time.sleep(2 * WINDOW)
    row(
        "A busy job's recording",
        vramscope=f"{(file.stat().st_size - before) * 3600 / (2 * WINDOW) / MB:.1f} MB an hour",
    )
    job.close()


def start_up():
    def until_first_kernel(prefix):
        start, job = time.perf_counter(), Job("first_kernel", prefix)
        job.ask()
        spent = time.perf_counter() - start
        job.process.wait()
        return spent

    times = [(until_first_kernel(()), until_first_kernel(TRACED)) for _ in range(20)]
    figure = f"Start-up to the first kernel, against {statistics.median(bare for bare, _ in times):.2f} s untraced"
    row(figure, vramscope=more([[traced / bare] for bare, traced in times]))


def inspections():
    job = Job("inspected", TRACED)
    for millions, figure in ((0, "a job with transformers"), (10, "the same with 10 million more objects")):
        pids = list(map(int, job.ask(str(millions)).split()))
        time.sleep(1)
        pss, answers = [], []
        for _ in range(6):
            pss.append(sum(psutil.Process(pid).memory_full_info().pss for pid in pids))
            start = time.perf_counter()
            answer = json.loads(subprocess.check_output([VRAMSCOPE, "inspect", "--json", str(pids[0])]))
            answers.append(time.perf_counter() - start)
        largest = next(p for p in answer["processes"] if p["pid"] == pids[0])["gpu"][0]["references"][0]
        results = {"longest pause": f"{float(job.ask('done')):.2f} s", "answer": f"{statistics.median(answers):.2f} s"}
        results |= {"PSS": f"{pss[-1] / pss[0] - 1:+.2%}", "largest entry": f"{largest['kind']} {largest['paths']}"}
        row(f"Inspecting {figure}", **results)
    job.close()


def attaching():
    job, log, answers = Job("inspected"), Path(os.environ["XDG_STATE_HOME"], "attaching.log"), []
    pid = job.ask("0").split()[0]
    for _ in range(10):
        answers.append(timed(["env", f"VRAMSCOPE_LOG=debug:{log}", VRAMSCOPE, "inspect", pid]))
        timed([VRAMSCOPE, "detach", pid])
    pauses = map(float, re.findall(r"paused the job for (\S+) ms", log.read_text()))
    results = {"slowest answer": f"{max(answers):.2f} s", "longest pause by the loading": f"{max(pauses):.1f} ms"}
    row("Inspecting an untraced job with transformers, ten times", **results)
    job.ask("done")
    job.close()


def measuring():
    package = Path(__file__).resolve().parents[2] / "src/python"
    job = Job("measured", ["env", f"PYTHONPATH={package}", f"VRAMSCOPE_BINARY={VRAMSCOPE}"])
    first, *later = json.loads(job.ask())
    results = {"median": statistics.median(later), "longest": max(later), "the first": first}
    row(f"An empty measure(), {len(later)} times", **{name: f"{time * 1e3:.1f} ms" for name, time in results.items()})
    job.close()


def prompt():
    """From the last line typed at a traced prompt to the holder's name on another terminal's screen."""
    python = Screen([*TRACED, sys.executable, "-q"])
    made = "import gc, torch; model = torch.nn.Sequential(*[torch.nn.Linear(8192, 8192).cuda() for _ in range(8)])"
    os.write(python.master, f"{made}\nadam = torch.optim.AdamW(model.parameters()); print(6 * 7)\n".encode())
    while b"42" not in python.output:
        time.sleep(0.1)
    screen = Screen([VRAMSCOPE])
    time.sleep(3)
    for line in ("del model", "gc.collect()", "torch.cuda.empty_cache()"):
        time.sleep(0.5)
        typed = time.perf_counter()
        os.write(python.master, line.encode() + b"\n")
    time.sleep(4)
    row(
        "From the last line at a prompt to the answer",
        vramscope=f"{screen.first(b'deleted') + screen.started - typed:+.2f} s",
    )
    os.write(python.master, b"exit()\n")
    screen.close()


def main():
    folder = tempfile.mkdtemp()
    os.environ.update(XDG_STATE_HOME=folder, XDG_CACHE_HOME=folder)
    device = nvitop.Device(0)
    print(f"{device.name()}, driver {device.driver_version()}, nvitop {nvitop.__version__}, {os.cpu_count()} cores\n")
    print("| Figure | Measured |\n| --- | --- |")
    subprocess.run([VRAMSCOPE, "probe", "--context-only"], stdout=subprocess.DEVNULL, check=True)
    for part in sys.argv[2:] or [
        "watching",
        "restless",
        "readings",
        "spikes",
        "steps",
        "modules",
        "recording",
        "start_up",
        "inspections",
        "attaching",
        "measuring",
        "prompt",
    ]:
        globals()[part]()
    shutil.rmtree(folder)


main()
