from tests.launch import python

# Gloo's workers get the processor last and the GIL never, so most exits would find one waiting.
EXITS = """
import gc, os, sys
import torch, torch.distributed as dist
from nla_megatron.compat.devices import prepare_machine

prepare_machine()
gc.freeze()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
for _ in range(10):
    if not os.fork():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        held = dist.group.WORLD  # as Megatron does
        for thread in {*map(int, os.listdir("/proc/self/task"))} - {os.getpid()}:
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
        sys.setswitchinterval(1000)
        dist.all_reduce(torch.ones(3), async_op=True)
        dist.destroy_process_group()
        break
    print(os.wait()[1], flush=True)
"""


def test_a_process_that_ends_straight_after_a_collective_does_not_abort():
    assert (
        python("-c", EXITS, cold=True, env={"CUDA_VISIBLE_DEVICES": ""}).stdout.split()
        == ["0"] * 10
    )
