"""What tracing costs a job, beside PyTorch's own recorders."""

import os
import statistics
import time

import nvitop
import psutil
from rig import MB, TRACED, Job, median_ratio, recorded_in, row, scratch

RECORDERS = {"snapshot": "python stacks", "with C++ stacks": "all stacks", "MemTracker": "tracker"}
WAVES, PAIRS_A_WAVE, TURNS, START_UPS = 2, 6, 8, 6


def take_turns(orders):
    """Seconds a step for each (job, order), at each turn. They go in the other order at every second turn."""
    turns = [{order: float(order[0].ask(order[1])) for order in orders[:: (-1) ** turn]} for turn in range(TURNS)]
    return [[turn[order] for order in orders] for turn in turns]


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
        for bare, traced in pairs:
            groups.append(take_turns([(bare, "3 plain"), (traced, "3 plain"), (traced, "3 modules hidden")]))
        held = nvitop.Device(0).processes()
        host += [held[traced].host_memory() - held[bare].host_memory() for bare, traced in pids]
        gpu += [held[traced].gpu_memory() - held[bare].gpu_memory() for bare, traced in pids]
        # One turn differs from the next by as much as a recorder costs, so each gets several.
        for (name, recorder), (bare, _) in zip(RECORDERS.items(), pairs):
            count, turns = (1, 1) if recorder == "tracker" else (3, 4)
            for _ in range(turns):
                plain, slowed = (float(bare.ask(f"{count} {how}")) for how in ("plain", recorder))
                recorded.setdefault(name, []).append(slowed / plain)
        for job in sum(pairs, ()):
            job.process.terminate()
        for job in sum(pairs, ()):
            job.close()
    os.sched_setaffinity(0, every_core)

    untraced = statistics.median(bare for group in groups for bare, _, _ in group)
    ratio, words = median_ratio([[traced / bare for bare, traced, _ in group] for group in groups])
    others = {name: f"{statistics.median(ratios) - 1:+.0%}" for name, ratios in recorded.items()}
    row(f"Traced step, modules on, against {untraced * 1e3:.1f} ms", "+2%", ratio <= 1.02, vramscope=words, **others)
    ratio, words = median_ratio([[traced / hidden for _, traced, hidden in group] for group in groups])
    row("The modules' part of that", "+1%", ratio <= 1.01, vramscope=words)
    host, gpu = statistics.median(host) / MB, statistics.median(gpu)
    row("The tracer's own memory", "16 MB; 0", host <= 16 and gpu == 0, host=f"{host:.1f} MB", GPU=f"{gpu:.0f} B")


def recording():
    file, seconds = scratch("busy.vrs"), 25
    job = Job("train", recorded_in(file))
    job.ask()
    time.sleep(5)
    before = file.stat().st_size
    time.sleep(seconds)
    hourly = (file.stat().st_size - before) * 3600 / seconds / MB
    row("A busy job's recording", "10 MB an hour", hourly <= 10, vramscope=f"{hourly:.1f} MB an hour")
    job.close()


def start_up():
    def until_first_kernel(prefix):
        start, job = time.perf_counter(), Job("first_kernel", prefix)
        job.ask()
        spent = time.perf_counter() - start
        job.process.wait()
        return spent

    times = [(until_first_kernel(()), until_first_kernel(TRACED)) for _ in range(START_UPS)]
    figure = f"Start-up to the first kernel, against {statistics.median(bare for bare, _ in times):.2f} s untraced"
    ratio, words = median_ratio([[traced / bare] for bare, traced in times])
    row(figure, "+5%", ratio <= 1.05, vramscope=words)
