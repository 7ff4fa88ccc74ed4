"""What the package's test jobs have in common."""

import contextlib
import os
import signal
import time

MiB = 2**20


def mib(figures):
    return tuple(size / MiB for size in (figures.needed, figures.kept, figures.peak_in_use, figures.peak))


def equal(found, wanted):
    assert found == wanted, f"{found} is not {wanted}"


@contextlib.contextmanager
def raises(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def own_collector():
    """The PID of the collector that this process has started."""
    import socket
    import struct

    from vramscope._collector import attached

    with socket.socket(socket.AF_UNIX) as line:
        line.connect(attached().address)
        return struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def kill_own_collector():
    from vramscope._collector import attached

    collector = attached()
    os.kill(own_collector(), signal.SIGKILL)
    while collector.is_alive():
        time.sleep(0.01)


@contextlib.contextmanager
def collector_stopped():
    os.kill(pid := own_collector(), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
