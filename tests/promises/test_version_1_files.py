"""Data stored in format version 1 opens, whole.

The text formats are written out here. The rest is made by the release itself, from git's history.
"""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from nla_megatron import load_sidecar
from nla_megatron.data.activations import open_activations
from nla_megatron.injection.sites import Marker
from tests.commands import read_json_lines, run_all
from tests.launch import python
from tests.promises.releases import unpack
from tests.tiny import TEMPLATE, save_tiny_model
from tests.training.runs import Run, train_each

RELEASE = "dca9be5"

SIDECAR = """
kind: nla_dataset
schema_version: 1
role: av
dataset_id: av_sft
stage: av_sft
row_count: 2
extraction: {d_model: 2, base_model: org/name, layer_index: 10, norm: none, corpus: text.txt,
  corpus_slice: {start: 0, length: 9}, positions_per_doc: 3}
tokens: {injection_char: "\\u03C9", injection_token_id: 7, injection_left_neighbor_id: 6,
  injection_right_neighbor_id: 8, critic_suffix_ids: [4, 5]}
prompt_templates: {actor: "<c>{injection_char}</c>", critic: "<t>{explanation}</t>"}
created_by: nla-megatron 0.1.0 extract
nla_megatron: {format_version: 1, mode: add, inject_layer: 3, fve_baseline: 0.5,
  injection_scale: 1000.0, mse_scale: 1.5}
"""
EXPLAINED = """\
{"format_version":1,"row":4,"doc_id":"a:0","explanation":"one","activation_vector":[1.0,0.5]}
{"format_version":1,"row":5,"doc_id":"a:1","explanation":"","activation_vector":[0.25,2.0]}
"""

# Runs the release's commands in one process, and leaves `extract`'s parts as a kill would.
IN_THE_RELEASE = """
import contextlib, json, sys
from unittest import mock
sys.path.insert(0, sys.argv[1])
from nla_megatron import cli
from nla_megatron.runtime.layout import forget_layout

with mock.patch("torch.distributed.destroy_process_group"):
    for name, argv in json.loads(sys.argv[2]).items():
        keeping = mock.patch("shutil.rmtree") if name == "data" else contextlib.nullcontext()
        with open(f"{sys.argv[1]}/{name}.stdout", "w") as out, contextlib.redirect_stdout(out):
            with keeping:
                cli.main([*argv, "--nla-fp32"])
        forget_layout()
"""
STEPS = "--micro-batch-size 4 --train-iters 4 --lr 1e-2 --log-interval 1 --num-workers 0".split()
OWN_MODEL = "--num-layers 3 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 128"


def test_a_sidecar_gives_every_setting(tmp_path):
    (tmp_path / "nla_meta.yaml").write_text(SIDECAR)
    found = vars(load_sidecar(tmp_path))
    assert found.pop("provenance")["corpus_slice"] == {"start": 0, "length": 9}
    assert (
        found.items()
        >= {
            "kind": "dataset",
            "role": "av",
            "stage": "av_sft",
            "d_model": 2,
            "extract_layer": 10,
            "injection_scale": 1000,
            "mse_scale": 1.5,
            "marker": Marker(7, 6, 8),
            "injection_char": "ω",
            "critic_suffix_ids": (4, 5),
            "av_template": "<c>{injection_char}</c>",
            "ar_template": "<t>{explanation}</t>",
            "base_model": "org/name",
            "mode": "add",
            "inject_layer": 3,
            "fve_baseline": 0.5,
            "row_count": 2,
        }.items()
    )


def test_explanations_give_every_row(tmp_path):
    (tmp_path / "explained.jsonl").write_text(EXPLAINED)
    data = open_activations(tmp_path / "explained.jsonl")
    assert [data.vectors(row).tolist() for row in (0, 1)] == [[[1, 0.5]], [[0.25, 2]]]
    assert [data.value("explanation", row) for row in (0, 1)] == ["one", ""]


def extracting(root, output):
    flags = ["--nla-extract-layer=2", "--positions-per-document=1", "--prompt-template", TEMPLATE]
    return ["extract", root / "base", root / "text.txt", "--output", output, *flags]


def readings(old, to):
    """Commands that read each kind of checkpoint and file."""
    vectors = old / "data" / "av_sft_held_out.parquet"
    greedy = ["--temperature=0", "--max-new-tokens=6"]
    commands = {
        f"{name} says": ["explain", old / name, vectors, *greedy, "--output", to / f"{name}.jsonl"]
        for name in ("av", "own av", "imported")
    }
    return commands | {
        f"{name} scores": ["score", old / name, old / "av.jsonl"] for name in ("ar", "own ar")
    }


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    old = unpack(RELEASE, tmp_path_factory.mktemp("release"))
    save_tiny_model(old / "base", "gemma3_text")
    (old / "text.txt").write_text("\n".join(f"text number {n * n}" for n in range(140)))

    def train(name, *flags):
        data = old / "data" / f"{name[-2:]}_sft.parquet"
        return [
            "train",
            "--nla-data",
            data,
            *STEPS,
            "--save",
            old / name,
            "--save-interval=2",
            *flags,
        ]

    commands = {
        "data": extracting(old, old / "data"),
        "av": train("av", "--nla-hf-model", old / "base", "--use-distributed-optimizer"),
        "ar": train("ar", "--nla-hf-model", old / "base"),
        "own av": train("own av", *OWN_MODEL.split(), "--nla-mode=add"),
        "own ar": train("own ar", "--nla-hf-model", old / "own av"),
        "exported": ["convert", old / "av", old / "exported"],
        "imported": ["convert", old / "exported", old / "imported"],
    }
    plan = json.dumps(commands | readings(old, old), default=str)
    python("-c", IN_THE_RELEASE, old, plan, cold=True)
    return old


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    new = tmp_path_factory.mktemp("today")
    shutil.copytree(old / "data.partial", new / "data.partial")
    (new / "data.partial" / "part-000001.parquet").unlink()
    commands = readings(old, new) | {"data": extracting(old, new / "data")}
    done = run_all(new, 1, commands | {"exported": ["convert", old / "av", new / "exported"]})
    assert "1 of 2 parts are done" in done.stderr
    return new


@pytest.mark.parametrize("name", ["av", "own av", "imported"])
def test_a_verbalizers_checkpoint_explains_as_it_did(old, new, name):
    records = read_json_lines(old / f"{name}.jsonl")
    assert len(records) > 5
    for was, now in zip(records, read_json_lines(new / f"{name}.jsonl"), strict=True):
        assert now.items() >= was.items()


@pytest.mark.parametrize("name", ["ar", "own ar"])
def test_a_reconstructors_checkpoint_scores_old_results_as_it_did(old, new, name):
    [was], [now] = (read_json_lines(folder / f"{name} scores.stdout") for folder in (old, new))
    assert {key: now[key] for key in was} == pytest.approx(was, rel=1e-5)


def test_a_checkpoint_exports_the_same_weights(old, new):
    was, now = ((f / "exported" / "model.safetensors").read_bytes() for f in (old, new))
    assert now == was


def test_an_unfinished_extraction_resumes_to_the_same_rows(old, new):
    files = sorted((old / "data").glob("*.parquet"))
    assert len(files) == 4
    for file in files:
        was, now = (pq.read_table(f).to_pydict() for f in (file, new / "data" / file.name))
        np.testing.assert_allclose(
            now.pop("activation_vector"), was.pop("activation_vector"), atol=1e-5
        )
        assert {name: now[name] for name in was} == was


def test_a_run_resumes_with_its_optimizer_and_the_same_losses(old, tmp_path):
    commands = {
        name: [
            "--nla-data",
            old / "data" / f"{name}_sft.parquet",
            *STEPS,
            "--ckpt-step=2",
            "--load",
            old / name,
        ]
        for name in ("av", "ar")
    }
    commands["av"].append("--use-distributed-optimizer")
    runs = train_each(1, tmp_path, commands)
    for name, figure in [("av", "lm loss"), ("ar", "mse")]:
        was = Run((old / f"{name}.stdout").read_text()).logged(figure)
        assert runs[name].logged(figure) == pytest.approx({3: was[3], 4: was[4]}, rel=1e-5)
