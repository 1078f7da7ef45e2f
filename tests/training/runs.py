"""Several `train` commands in one launch, since a Megatron process is slow to start."""

import contextlib
import io
import json
import os
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.launch import torchrun

KILL_DURING_SECOND_SAVE = "--kill-during-second-save"


@dataclass
class Run:
    log: str
    error: str | None = None
    said: str = ""

    def logged(self, name):
        """Return a figure of Megatron's log by iteration."""
        pattern = rf"iteration +(\d+)/.*\| {name}: (\S+)"
        return {int(step): float(value) for step, value in re.findall(pattern, self.log)}

    def evaluated(self, name):
        return [float(value) for value in re.findall(rf"\| {name} value: (\S+)", self.log)]


def train_each(ranks, folder, commands, *, check=True):
    """Return each command's `Run`, as the last rank saw it."""
    file = folder / "runs.json"
    commands = {name: [str(word) for word in words] for name, words in commands.items()}
    torchrun(ranks, __file__, file, json.dumps(commands), check=check)
    return {name: Run(**run) for name, run in json.loads(file.read_text()).items()}


def kill_during_second_save():
    """Die once the tensors are on disk, before the file that completes the checkpoint is."""
    from torch.distributed.checkpoint import FileSystemWriter

    finish, saves = FileSystemWriter.finish, []

    def finish_or_die(*args, **kwargs):
        saves.append(None)
        return finish(*args, **kwargs) if len(saves) == 1 else os.kill(os.getpid(), signal.SIGKILL)

    FileSystemWriter.finish = finish_or_die


if __name__ == "__main__":
    from nla_megatron.compat.devices import prepare_machine
    from nla_megatron.errors import USER_ERRORS

    prepare_machine()
    from nla_megatron.runtime.ranks import forget_layouts
    from nla_megatron.training.pretrain import parse
    from nla_megatron.training.run import train

    runs = {}
    for name, argv in json.loads(sys.argv[2]).items():
        if KILL_DURING_SECOND_SAVE in argv:
            argv.remove(KILL_DURING_SECOND_SAVE)
            kill_during_second_save()
        log, said, error = io.StringIO(), io.StringIO(), None
        try:
            with contextlib.redirect_stdout(log), contextlib.redirect_stderr(said):
                quick = ["--nla-fp32", "--log-interval", "1", "--num-workers", "0"]
                train(parse([*quick, *argv], "train", None))
        except USER_ERRORS as caught:
            error = str(caught)
        except SystemExit as exit:  # as at --exit-interval
            assert not exit.code
        forget_layouts()
        runs[name] = {"log": log.getvalue(), "error": error, "said": said.getvalue()}
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            Path(sys.argv[1]).write_text(json.dumps(runs))
