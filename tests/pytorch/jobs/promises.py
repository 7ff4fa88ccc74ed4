"""For jobs that inspect themselves, drop the names that they are told, and measure what that frees."""

import gc
import json
import os
import re
import subprocess
import sys

import torch

MiB = 2**20


def tensor(mib=32, **options):
    return torch.ones(mib * 256, 1024, device="cuda", **options)


def linear():
    """Its one parameter takes 64 MiB."""
    return torch.nn.Linear(4096, 4096, bias=False, device="cuda")


def references():
    answer = subprocess.check_output([os.environ["VRAMSCOPE"], "inspect", "--json", str(os.getpid())])
    (process,) = json.loads(answer)["processes"]
    (gpu,) = process["gpu"]
    assert sum(entry["bytes"] for entry in gpu["references"]) == gpu["bands"]["model"] + gpu["bands"]["workspace"]
    return gpu["references"]


def targets(expression, namespace):
    """Each thing that an expression with `[*]` in it stands for, as an expression and the names that it needs."""
    before, star, after = expression.partition("[*]")
    if not star or not after:
        return [(expression, namespace)]
    try:
        container = eval(before, namespace)
        items = list(container.values() if isinstance(container, dict) else container)
    except (AttributeError, LookupError, TypeError):
        return []
    return [found for item in items for found in targets("item" + after, {"item": item})]


def drop(entry):
    """Does as the entry says, with no knowledge of the job."""
    main = vars(sys.modules["__main__"])
    paths = [path + ".cache_clear()" * (f"{path}.cache_clear()" in entry["remedy"]) for path in entry["paths"]]
    found = [target for path in paths if entry["kind"] != "garbage" for target in targets(path, main)]
    # A name that is inside another goes first.
    for expression, namespace in sorted(found, key=lambda target: (target[1] is main, -len(target[0]))):
        statement = re.sub(r"\[\*\]$", ".clear()", expression)
        try:
            exec(statement if statement.endswith(")") else "del " + statement, namespace)
        except (AttributeError, LookupError, TypeError):
            # Not every sibling has what the name goes on to.
            if namespace is main:
                raise
    found = namespace = None
    if "gc.unfreeze()" in entry["remedy"]:
        gc.unfreeze()
    if "gc.collect()" in entry["remedy"]:
        gc.collect()


def freed_by(work, *arguments):
    before = torch.cuda.memory_allocated()
    work(*arguments)
    return before - torch.cuda.memory_allocated()
