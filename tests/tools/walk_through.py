#!/usr/bin/env python3
"""Plays what a new user does, on real jobs, and captures the screen at three sizes: first with no key, then after one.

    walk_through.py PATH/TO/vramscope FOLDER [running] [no_rights] [failure] [prompt] [server] [workers] [probe]

It needs tmux and PyTorch, and root for `running` and `no_rights`. `screenshot.py` draws the captures.
With no GPU, run it through `with-pytorch.sh`.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = [(80, 24), (120, 35), (160, 48)]
JOBS = Path(__file__).resolve().with_name("walk_through_jobs.py")


class Stage:
    """A folder, a tmux server and a job, all of one scene's own."""

    def __init__(self, name, stack):
        self.name, self.stack = name, stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.folder.chmod(0o755)
        self.program = shutil.copy(sys.argv[1], self.folder / "vramscope")
        self.env = os.environ | {"LANG": "C.UTF-8", "COLORTERM": "truecolor", "SHELL": "/bin/sh"}
        self.env |= {f"XDG_{kind}_HOME": str(self.folder / kind) for kind in ("STATE", "CACHE")}

    def start(self, *arguments, traced=False):
        """Returns the job's first line, which it prints once it is worth a look."""
        shutil.copy(JOBS, self.folder / "job.py")
        prefix = [self.program, "run", "--no-tui", "--"] if traced else []
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [*prefix, sys.executable, *arguments]
        self.job = subprocess.Popen(command, cwd=self.folder, env=self.env, text=True, bufsize=1, **streams)
        self.stack.callback(self.job.wait)
        self.stack.callback(self.job.terminate)
        return self.job.stdout.readline().strip()

    def tmux(self, *words):
        command = ["tmux", "-u", "-f", os.devnull, "-S", self.folder / "tmux", *words]
        return subprocess.check_output(command, env=self.env, cwd=self.folder, text=True)

    def open(self, *arguments, prefix=()):
        command = shlex.join(map(str, [*prefix, self.program, *arguments]))
        self.tmux("new-session", "-d", "-s", "screen", command, ";", "set", "status", "off")
        self.stack.callback(self.tmux, "kill-server")

    def press(self, key):
        self.tmux("send-keys", key)

    def capture(self, moment, after):
        time.sleep(after)
        for width, height in SIZES:
            self.tmux("resize-window", "-x", str(width), "-y", str(height))
            time.sleep(0.5)
            file = Path(sys.argv[2], f"{self.name}-{moment}-{width}x{height}.ansi")
            file.write_text(self.tmux("capture-pane", "-e", "-p"))


def running(stage):
    stage.open("-p", stage.start("job.py", "train"))
    stage.capture("1-opened", 7)
    stage.press("i")
    stage.capture("2-asked", 0.5)
    stage.press("y")
    stage.capture("3-inspected", 4)


def no_rights(stage):
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    stage.open("-p", stage.start("job.py", "train"), prefix=nobody)
    stage.capture("1-opened", 3)
    stage.press("i")
    stage.capture("2-asked", 1)


def failure(stage):
    stage.open("-p", stage.start("job.py", "fail", traced=True))
    stage.capture("1-opened", 3)
    stage.press("M")
    stage.capture("2-modules", 0.5)


def prompt(stage):
    stage.open("-p", stage.start("-i", "-c", "import os; print(os.getpid(), flush=True)", traced=True))
    typed = """import gc, torch
model = torch.nn.Sequential(*[torch.nn.Linear(8192, 8192, device="cuda") for _ in range(8)])
optimizer = torch.optim.Adam(model.parameters()); print("made", flush=True)"""
    print(typed, file=stage.job.stdin)
    stage.job.stdout.readline()
    time.sleep(2)
    print("del model; gc.collect(); torch.cuda.empty_cache()", file=stage.job.stdin)
    stage.capture("1-deleted", 3)
    stage.press("i")
    stage.capture("2-holders", 1.5)


def server(stage):
    stage.open("-p", stage.start("job.py", "serve", traced=True))
    stage.capture("1-opened", 45)
    stage.press("i")
    stage.capture("2-holders", 1.5)


def workers(stage):
    stage.open("-p", stage.start("job.py", "load"))
    stage.capture("1-opened", 20)
    stage.press("w")
    stage.capture("2-findings", 0.5)


def probe(stage):
    stage.open("-p", stage.start("job.py", "train"))
    time.sleep(3)
    stage.press("p")
    stage.capture("1-asked", 1.5)
    stage.press("y")
    stage.capture("2-probed", 30)
    stage.press("Escape")
    stage.capture("3-after", 1.5)


SCENES = {scene.__name__: scene for scene in (running, no_rights, failure, prompt, server, workers, probe)}
if len(sys.argv) < 3 or not set(sys.argv[3:]) <= set(SCENES):
    sys.exit(__doc__)
os.makedirs(sys.argv[2], exist_ok=True)
for name in sys.argv[3:] or SCENES:
    with contextlib.ExitStack() as stack:
        SCENES[name](Stage(name, stack))
