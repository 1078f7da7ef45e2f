"""The other end of `making/standby.py`: import Megatron, then run the command that stdin names."""

import json
import os
import signal
import sys
import threading
from importlib import import_module

from nla_megatron import cli
from nla_megatron.compat.collector import importing
from nla_megatron.compat.devices import import_megatron
from nla_megatron.making.standby import READY


def _stop_when_stdin_ends() -> None:
    # Not `sys.stdin`, whose lock would hang the data loader's forks and Python's own exit.
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # make answers Ctrl-C meanwhile
    import_megatron()
    with importing():
        import_module("nla_megatron.training.run")
        import_module("transformers.models.auto.tokenization_auto")
    print(READY, flush=True)
    # Megatron's lines for scripts would only bury make's report.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if line := sys.stdin.readline():
        environment, command = json.loads(line)
        os.environ.update(environment)
        signal.signal(signal.SIGINT, interrupt)
        threading.Thread(target=_stop_when_stdin_ends, daemon=True).start()
        cli.main(command)


if __name__ == "__main__":
    main()
