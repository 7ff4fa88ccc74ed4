"""Builds random graphs of objects, then frees each by dropping one entry after another. Prints the kinds it met."""

import collections
import functools
import gc
import json
import random
import sys

import torch
from promises import drop, freed_by, references, tensor


class Box:
    pass


class Slotted:
    __slots__ = ("first", "second")


def generator(_held):
    yield


def memoised(held):
    function = functools.lru_cache(lambda: supply.pop())
    supply = [held]
    function()
    return function


def make(chance, pick):
    """A new object, which holds some of the earlier ones."""
    kind = chance.randrange(12)
    if kind == 0:
        return (pick(), pick())
    if kind == 1:
        held = pick()
        return lambda: held
    if kind == 2:
        return generator(pick())
    if kind == 3:
        return memoised(pick())
    if kind == 4:
        earlier = pick()
        return (
            earlier[:1] if isinstance(earlier, torch.Tensor) else (tensor(2, requires_grad=True).exp() * 2).sum()[None]
        )
    if kind == 5:
        module = torch.nn.Module()
        module.weight = torch.nn.Parameter(tensor(2))
        return module
    return tensor(2) if kind == 6 else [list, dict, collections.deque, Box, Slotted][kind - 7]()


def tie(chance, holder, held):
    if isinstance(holder, (list, collections.deque)):
        holder.append(held)
    elif isinstance(holder, dict):
        holder[chance.choice(["key", "other", 1, 2])] = held
    elif isinstance(holder, (Box, Slotted, torch.nn.Module)):
        object.__setattr__(holder, chance.choice(Slotted.__slots__), held)


def build(seed):
    chance, objects = random.Random(seed), [tensor(2)]
    for _ in range(40):
        objects.append(make(chance, lambda: chance.choice(objects)))
    for _ in range(70):
        tie(chance, chance.choice(objects), chance.choice(objects))
    globals().update({f"name{index}": chance.choice(objects) for index in range(4)})


def main():
    gc.disable()
    kinds = collections.Counter()
    for seed in range(int(sys.argv[1])):
        build(seed)
        chance = random.Random(seed)
        while entries := references():
            entry = chance.choice(entries)
            kinds[entry["kind"]] += 1
            assert entry["paths"], (seed, entry)
            freed = freed_by(drop, entry)
            assert freed >= entry["bytes"], (seed, entry, freed)
    print(json.dumps(kinds))


main()
