"""Runs each case of `references.py` in this module's globals, and prints what was said of it and what was freed."""

import asyncio  # noqa: F401
import collections  # noqa: F401
import dataclasses  # noqa: F401
import functools  # noqa: F401
import gc
import json
import sys
import threading  # noqa: F401
import traceback

import numpy  # noqa: F401
import torch
from promises import MiB, drop, freed_by, linear, references, tensor  # noqa: F401


def try_case(source):
    """A case that defines `release` is freed by that. Any other is freed by its largest entry's names."""
    exec(compile(source, "case.py", "exec"), globals())
    entries = [entry for entry in references() if entry["bytes"] >= 8 * MiB]
    release = globals().pop("release", None)
    freed = freed_by(release) if release else freed_by(drop, entries[0])
    return {"entries": entries, "freed": freed}


def main():
    gc.disable()
    linear()(torch.ones(8, 4096, device="cuda")).sum().backward()
    known = set(globals())
    results = {}
    for name, source in json.load(sys.stdin).items():
        try:
            results[name] = try_case(source)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        for added in set(globals()) - known:
            del globals()[added]
        gc.unfreeze()
        gc.collect()
    print(json.dumps(results))


main()
