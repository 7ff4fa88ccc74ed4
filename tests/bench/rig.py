"""What every part of the benchmark uses: jobs, terminals, and the table's rows."""

import contextlib
import fcntl
import os
import pty
import random
import signal
import statistics
import struct
import subprocess
import sys
import termios
import threading
import time
from pathlib import Path

MB, MiB = 10**6, 2**20
VRAMSCOPE = os.path.abspath(sys.argv[1])
TRACED = [VRAMSCOPE, "run", "--no-tui", "--"]
VERDICTS = []


def row(figure, target, is_met, **results):
    VERDICTS.append(is_met)
    measured = "; ".join(f"{name} {value}" for name, value in results.items())
    print(f"| {figure} | {measured} | {target}: {'met' if is_met else '**missed**'} |\n", end="", flush=True)


def in_ms(seconds, decimals=0):
    return {name: f"{time * 1e3:.{decimals}f} ms" for name, time in seconds.items()}


def scratch(name):
    return Path(os.environ["XDG_STATE_HOME"], name)


def recorded_in(file):
    return [*TRACED[:-1], "--record", file, "--"]


def median_ratio(groups):
    """The median of the ratios, and that in words, with its 95% interval from resampling whole groups of them."""
    medians = sorted(statistics.median(sum(random.choices(groups, k=len(groups)), [])) for _ in range(2000))
    median = statistics.median(sum(groups, []))
    return median, f"{median - 1:+.1%} ({medians[50] - 1:+.1%} to {medians[-50] - 1:+.1%})"


def timed(command):
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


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

    def wait_for(self, word, seconds, keys=b""):
        deadline = time.monotonic() + seconds
        while word not in self.output:
            assert time.monotonic() < deadline, f"{word} never came"
            os.write(self.master, keys)
            time.sleep(0.05)

    def key_to_redraw(self, key):
        seen, start = len(self.times), time.perf_counter()
        os.write(self.master, key)
        time.sleep(0.1)
        return self.times[seen][0] - start

    def close(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
