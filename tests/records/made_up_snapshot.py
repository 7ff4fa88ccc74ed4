"""Defines `snapshot`, laid out as PyTorch's are. Its pool peaks at 362 MiB, and has at most 300 MiB + 5 in use."""

import pickle

MiB = 2**20
BASE = 0x7F00_0000_0000
START = 1_767_225_600_000_000


def stack(line, inner="forward"):
    return [
        {"filename": "??", "line": 0, "name": "at::native::empty_cuda(c10::ArrayRef<long>)"},
        {"filename": "/venv/site-packages/torch/nn/modules/module.py", "line": 7, "name": inner},
        {"filename": "/src/trén.py", "line": line, "name": "main"},
    ]


def event(action, at, size, frames=()):
    return {"action": action, "addr": BASE + at * MiB, "size": size, "stream": 0, "frames": list(frames)}


def block(at, size, requested=0, frames=()):
    state = "active_allocated" if requested else "inactive"
    return {
        "address": BASE + at * MiB,
        "size": size * MiB,
        "requested_size": requested,
        "state": state,
        "frames": frames,
    }


def segment(*blocks):
    place = {"address": blocks[0]["address"], "total_size": sum(block["size"] for block in blocks)}
    kind = {"segment_type": "large", "segment_pool_id": (0, 0), "is_expandable": False}
    return {"device": 0, "stream": 0, **place, **kind, "blocks": list(blocks)}


def free(at, size):
    return [event("free_requested", at, size), event("free_completed", at, size)]


events = [
    event("segment_alloc", 0, 100 * MiB),
    event("alloc", 0, 100 * MiB, stack(3, "_apply")),
    event("segment_alloc", 100, 202 * MiB),
    event("alloc", 100, 200 * MiB + 5, stack(8)),
    *free(100, 200 * MiB + 5),
    event("alloc", 100, 150 * MiB, stack(9)),
    event("segment_alloc", 400, 60 * MiB),
    event("alloc", 400, 40 * MiB, stack(10)),
    *free(400, 40 * MiB),
    {"action": "oom", "size": 110 * MiB, "device_free": 8 * MiB, "stream": 0, "frames": stack(11)},
    event("snapshot", 0, 0),
]
for index, entry in enumerate(events):
    entry["time_us"] = START + index * 100_000
segments = [
    segment(block(0, 100, 100 * MiB, stack(3, "_apply"))),
    segment(block(100, 150, 150 * MiB, stack(9)), block(250, 52)),
    segment(block(400, 60)),
]
snapshot = {"segments": segments, "device_traces": [events], "allocator_settings": {"threshold": 0.5, "size": -1}}


def save(name, value=snapshot, protocol=4):
    with open(name, "wb") as file:
        pickle.dump(value, file, protocol)
