"""This process's collector: starting one if there is none, and asking it things."""

from __future__ import annotations

# Not `socket`, which tests and green threads replace.
import _socket
import ctypes
import json
import os
import threading
from pathlib import Path
from typing import Any

from . import _program
from ._foreign import hook_ctypes
from ._program import Error

# A collector answers well within this many seconds, if only to say that it cannot.
PATIENCE = 15


class Collector:
    def __init__(self, socket: str, recording: Path, tracer: ctypes.CDLL) -> None:
        self.address = "\0" + socket
        self.recording = recording
        self.tracer = tracer

    def is_alive(self) -> bool:
        line = _socket.socket(_socket.AF_UNIX)
        try:
            line.settimeout(PATIENCE)
            return line.connect_ex(self.address) == 0
        finally:
            line.close()

    def ask(self, request: str, **fields: int | bool) -> Any:
        """One of the requests in src/collector/requests.rs. The caller lets go of Python's lock while it waits."""
        line, received = _socket.socket(_socket.AF_UNIX), b""
        try:
            line.settimeout(PATIENCE)
            line.connect(self.address)
            line.sendall(json.dumps({request: {"pid": os.getpid(), **fields}}).encode() + b"\n", _socket.MSG_NOSIGNAL)
            while not received.endswith(b"\n") and (more := line.recv(1 << 16)):
                received += more
        except (ConnectionError, _socket.timeout) as error:
            raise Error(f"vramscope's collector has ended, or is stopped ({error})") from error
        finally:
            line.close()
        if not received.endswith(b"\n"):
            raise Error("vramscope's collector did not answer: it has ended, is another user's, or is an older version")
        answer = json.loads(received)
        if answer["failures"]:
            raise Error("vramscope cannot measure this process: " + "; ".join(answer["failures"]))
        return answer


# A forked child inherits this, rightly: it has the tracer, and a ring of its own with the same collector.
_current: Collector | None = None
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def attached(*flags: str) -> Collector:
    """Starts a collector unless this process has a live one. `flags` are for `vramscope package attach`."""
    global _current
    with _lock:
        if flags or _current is None or not _current.is_alive():
            answer, tracer = _program.run("attach", *flags), _program.tracer()
            if answer["socket"] is None or tracer is None:
                raise Error("vramscope cannot attach: this process is being detached from; try again")
            hook_ctypes()
            _current = Collector(answer["socket"], Path(_program.decode(answer["recording"])), tracer)
        return _current
