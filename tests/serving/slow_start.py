"""The command line, with the server's start as slow and uneven as on a busy machine."""

import multiprocessing
import time
from unittest import mock

import torch.distributed as dist

from nla_megatron import cli
from nla_megatron.serving import server


def hold_back(what, seconds):
    print(f"holding back {what}", flush=True)
    time.sleep(seconds)


def main():
    broadcast, late = dist.broadcast_object_list, ["the rank"]

    def slow_broadcast(*args, **kwargs):
        # The first one after the coordinator has started comes just before the rank calls it.
        if late and multiprocessing.active_children():
            hold_back(late.pop(), 10)
        broadcast(*args, **kwargs)

    with (
        mock.patch.object(dist, "broadcast_object_list", slow_broadcast),
        mock.patch.object(server, "_front_end_count", return_value=2),  # a GPU has several
        # A signal finds the rank's loop in a long step.
        mock.patch("asyncio.unix_events._sighandler_noop", lambda *args: time.sleep(4)),
    ):
        cli.main()


if __name__ == "__main__":
    main()
elif multiprocessing.current_process().name.endswith("-3"):  # after the coordinator and the first
    hold_back("the last front end", 3600)
