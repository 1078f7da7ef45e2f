"""docs/audit.ipynb in a real kernel, with small stand-ins for the models that it names."""

import json
import os
import sys

import nbformat
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from tests import launch

MODELS = {
    "kitft/nla-qwen2.5-7b-L20-av": "av",
    "kitft/nla-qwen2.5-7b-L20-ar": "ar",
    "Qwen/Qwen2.5-7B-Instruct": "base",
}


def test_the_notebook_does_a_whole_audit(root, tmp_path):
    for name, model in MODELS.items():  # a folder that has a model's name is taken for that model
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(root / model)
    python, needs = launch.interpreter()
    (command := tmp_path / "nla-megatron").write_text(
        f'#!/bin/sh\nexec "{python}" -m nla_megatron "$@"\n'
    )
    command.chmod(0o700)
    text = (launch.ROOT / "docs" / "audit.ipynb").read_text("utf-8")
    # Random weights never end an explanation.
    notebook = nbformat.reads(text.replace("tokens=200", "tokens=8"), as_version=4)
    kernel = AsyncKernelManager(ip=str(tmp_path / "kernel"), transport="ipc")
    kernel.kernel_spec.argv[0] = sys.executable
    environment = launch.environment(**needs, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    NotebookClient(notebook, km=kernel).execute(cwd=tmp_path, env=environment, cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    page, *tables = (o["data"]["text/html"] for o in outputs if "text/html" in o.get("data", ()))
    assert "Explanations by token" in page
    for table, column in zip(
        tables, ["cosine", "unspoken_rate", "difference", "word"], strict=True
    ):
        assert f"<th>{column}</th>" in table
    groups = json.loads((tmp_path / "pattern.json").read_text())["groups"]
    assert {name: (g["documents"], g["tokens_per_document"]) for name, g in groups.items()} == {
        "casual": (6, 8),
        "formal": (6, 8),
    }
    assert (tmp_path / "hits.html").exists()
