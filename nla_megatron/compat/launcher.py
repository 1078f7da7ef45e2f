"""What ranks can tell each other before they have a process group, through torchrun's store."""

import functools
import os
import time
import uuid

import torch.distributed as dist


@functools.cache
def launcher_store() -> dist.Store:
    """All ranks call this. It may still hold the keys of an attempt that torchrun restarted."""
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore("nla-megatron", store)


@functools.cache
def attempt_store() -> dist.Store:
    """Return an empty part of the store, the same on all ranks.

    torchrun's restart count cannot name it: a node that replaces another starts at 0.
    """
    store = launcher_store()
    if os.environ["RANK"] != "0":
        name = store.get(f"answer/{store.add('questions', 1)}").decode()
        store.add(f"{name}/heard", 1)
        return dist.PrefixStore(name, store)
    name, answered = uuid.uuid4().hex, 0
    while store.add(f"{name}/heard", 0) < int(os.environ["WORLD_SIZE"]) - 1:
        asked = store.add("questions", 0)
        for question in range(answered + 1, asked + 1):
            store.set(f"answer/{question}", name)
        answered = asked
        time.sleep(0.01)
    return dist.PrefixStore(name, store)


def from_every_rank(topic: str, mine: str) -> list[str]:
    """Return what each rank has to say on `topic`, in order."""
    store = attempt_store()
    store.set(f"{topic}/{os.environ['RANK']}", mine)
    keys = [f"{topic}/{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))]
    return [value.decode() for value in store.multi_get(keys)]
