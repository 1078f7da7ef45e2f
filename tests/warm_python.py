"""Stands in for `python`, but runs in a fork of `warm_server.py`, which has Megatron imported."""

import json
import os
import signal
import socket
import sys

server = socket.socket(socket.AF_UNIX)
server.connect(os.environ["WARM_SOCKET"])
socket.send_fds(server, [b"\n"], [0, 1, 2])
request = {"argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd()}  # noqa: PTH109
server.sendall(json.dumps(request).encode() + b"\n")
replies = server.makefile()
pid = int(replies.readline())
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, frame: os.killpg(pid, number))
if (code := int(replies.readline())) < 0:
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
sys.exit(code)
