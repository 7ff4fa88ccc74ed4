"""Points the driver's functions that ctypes looked up before an attach, as Numba does, at the tracer's hooks.

The tracer finds such addresses in libraries, but not in Python's heap. Without this their buffers would go unseen.
"""

from __future__ import annotations

import ctypes
import gc
import os


def hook_ctypes() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return
    dladdr, base = ctypes.CDLL(None).dladdr, ctypes._CFuncPtr  # type: ignore[attr-defined]
    # Unlike a list of all objects, this search does not write to pages that forked workers share.
    for function in gc.get_referrers(*base.__subclasses__()):
        if not issubclass(type(function), base):
            continue
        target, found = ctypes.c_void_p.from_address(ctypes.addressof(function)), (ctypes.c_void_p * 4)()
        # These are an object's path and address, and a symbol's name and address.
        path, _, name, address = [word or 0 for word in found] if dladdr(target, found) else [0] * 4
        if name and address == target.value and b"/libcuda.so" in ctypes.string_at(path):
            target.value = ctypes.cast(driver[ctypes.string_at(name).decode()], ctypes.c_void_p).value
