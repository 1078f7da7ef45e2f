"""Running a release's own code, from git's history. As a script, it runs inside that release."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock


def unpack(commit, folder):
    import pytest

    from tests.launch import ROOT

    done = subprocess.run(["git", "archive", commit, "nla_megatron"], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip(f"needs commit {commit} in git's history")
    subprocess.run(["tar", "x", "-C", folder], input=done.stdout, check=True)
    return folder


def run_in_release(folder, commands):
    """Run `commands` with the code in `folder`. Beside ours, there are `copy` and `view`."""
    from tests.launch import python

    plan = {name: [str(word) for word in words] for name, words in commands.items()}
    python(__file__, folder, json.dumps(plan), cold=True)


def save_view(model, explained, saved):
    """Open a file as release 0aa81eb's explorer does, and save what its page would."""
    import torch

    from nla_megatron.explorer import protocol, view_files
    from nla_megatron.explorer.subject import Subject
    from nla_megatron.runtime.layout import Layout
    from nla_megatron.weights.model_source import open_model

    subject = Subject(open_model(model), 2, Layout(dtype=torch.float32))
    *_, page = view_files.open_file(subject, "a.jsonl", Path(explained).read_bytes())
    view = protocol.View.of({name: page[name] for name in ("source", "records", "models")})
    Path(saved).write_text("".join(e["text"] for e in view_files.as_json_lines(subject, view)))


if __name__ == "__main__":
    sys.path.insert(0, folder := sys.argv[1])
    from nla_megatron import cli
    from nla_megatron.runtime.ranks import forget_layouts

    assert cli.__file__.startswith(folder)
    helpers = {"copy": shutil.copytree, "view": save_view}
    with mock.patch("torch.distributed.destroy_process_group"):
        for name, (command, *words) in json.loads(sys.argv[2]).items():
            with Path(folder, f"{name}.stdout").open("w") as out, contextlib.redirect_stdout(out):
                if command in helpers:
                    helpers[command](*words)
                else:
                    cli.main([command, *words, "--nla-fp32"])
                    forget_layouts()
