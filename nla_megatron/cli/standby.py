"""The other end of `making/standby.py`: import Megatron, then run the command that stdin names."""

import json
import os
import signal
import sys
import threading

from nla_megatron import cli
from nla_megatron.compat.devices import import_megatron


def _stop_when_stdin_ends() -> None:
    # Not `sys.stdin`, whose lock would hang the data loader's forks and Python's own exit.
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # make answers Ctrl-C meanwhile
    import_megatron()
    if line := sys.stdin.readline():
        environment, command = json.loads(line)
        os.environ.update(environment)
        signal.signal(signal.SIGINT, interrupt)
        threading.Thread(target=_stop_when_stdin_ends, daemon=True).start()
        cli.main(command)


if __name__ == "__main__":
    main()
