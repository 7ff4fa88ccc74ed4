"""Runs the `vramscope` binary on this process, and makes the calls into the tracer that it asks for."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any


class Error(RuntimeError):
    """vramscope could not do what was asked. The message says why."""

    __module__ = "vramscope"


# The tracer that this process has loaded by itself. It is never unloaded.
_loaded: ctypes.CDLL | None = None


def tracer() -> ctypes.CDLL | None:
    """The one that `vramscope run` or `vramscope attach` put here, or else our own."""
    everything = ctypes.CDLL(None)
    return everything if hasattr(everything, "vramscope_attach") else _loaded


def binary() -> str:
    """The one that was installed with this package, also where its folder is not on PATH, as in many kernels."""
    if named := os.environ.get("VRAMSCOPE_BINARY"):
        return named
    # `pip install --target` puts bin/ beside the package. Elsewhere it is beside lib/python3.x/site-packages.
    above = Path(__file__).resolve().parents
    beside = [str(above[level] / "bin") for level in (1, 4) if level < len(above)]
    found = shutil.which("vramscope", path=os.pathsep.join([*beside, *os.get_exec_path()]))
    if found is None:
        raise Error("the `vramscope` program is neither beside this package nor on PATH; name it in VRAMSCOPE_BINARY")
    return found


def decode(name: dict[str, list[int]]) -> str:
    """A path as the binary writes it, which need not be UTF-8."""
    return os.fsdecode(bytes(name["Unix"]))


def run(verb: str, *flags: str) -> Any:
    """The result of one verb of `vramscope package`, which is in src/commands/package.rs."""
    command = [binary(), "package", verb, str(os.getpid()), *flags]
    # Under `vramscope run`, the helper would otherwise be traced as a part of the job.
    environment = {name: value for name, value in os.environ.items() if name != "VRAMSCOPE_COLLECTOR"}
    pipe = subprocess.PIPE
    try:
        helper = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environment, start_new_session=True
        )
    except OSError as error:
        raise Error(f"cannot run {command[0]}: {error.strerror}") from error
    with helper:
        try:
            return _converse(verb, helper)
        except BaseException:
            helper.kill()
            raise


def _converse(verb: str, helper: subprocess.Popen[bytes]) -> Any:
    assert helper.stdin is not None and helper.stdout is not None
    noise = []
    for line in helper.stdout:
        if not line.startswith(b'{"'):
            noise.append(line.decode(errors="replace").strip())
            continue
        message = json.loads(line)
        if "done" in message:
            return message["done"]
        if "error" in message:
            raise Error(f"vramscope cannot {verb}: {message['error']}")
        with contextlib.suppress(BrokenPipeError):
            os.write(helper.stdin.fileno(), b"%d\n" % _call(**message["call"]))
    said = " ".join(filter(None, noise)) or "nothing"
    raise Error(f"vramscope cannot {verb}: {binary()} is of another version, or was killed. It said {said}")


def _call(library: dict[str, list[int]], entry: str, argument: str) -> int:
    global _loaded
    try:
        if (found := tracer()) is None:
            found = _loaded = ctypes.CDLL(decode(library))
        return int(found[entry](argument.encode()))
    except (OSError, AttributeError) as error:
        raise Error(f"cannot load vramscope's tracer: {error}") from error
