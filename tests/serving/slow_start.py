"""The command line, with the server's start as slow and uneven as on a busy machine."""

import multiprocessing
import time
from unittest import mock

import torch.distributed as dist

from nla_megatron import cli
from nla_megatron.compat.patching import wrap
from nla_megatron.serving import server

HTTP = "megatron.core.inference.text_generation_server.dynamic_text_gen_server"


def hold_back(what):
    print(f"holding back {what}", flush=True)
    time.sleep(10)


def main():
    broadcast, late = dist.broadcast_object_list, ["the rank"]

    def slow_broadcast(*args, **kwargs):
        # The first one after the coordinator has started comes just before the rank calls it.
        if late and multiprocessing.active_children():
            hold_back(late.pop())
        broadcast(*args, **kwargs)

    def slow_last_front_end(original, replicas):
        original(replicas)
        hold_back("the last front end")

    wrap(f"{HTTP}.text_generation_server:_wait_until_listening", slow_last_front_end)
    with (
        mock.patch.object(dist, "broadcast_object_list", slow_broadcast),
        mock.patch.object(server, "_front_end_count", return_value=2),  # a GPU has several
    ):
        cli.main()


if __name__ == "__main__":
    main()
