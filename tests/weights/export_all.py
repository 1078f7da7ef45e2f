"""Run by test_exports.py: export each model in each role, and record what we compute with it."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from nla_megatron import Reconstructor, Verbalizer
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar
from nla_megatron.injection.plan import Plan, rescale
from nla_megatron.models.forward import run_forward
from nla_megatron.prompts.markers import choose_marker, encode_prompt
from nla_megatron.prompts.templates import av_prompt
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.conversion import convert
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model
from tests.tiny import HEAD
from tests.weights.plain_transformers import EXPLANATION, VECTORS

ROOT, FP32 = Path(sys.argv[1]), torch.float32
AWKWARD = "'''\"\"\"\\n {{x}} {load}\n```\n# <b>\n"
"""Ends a string, a code block and a format field, wherever it is not kept as text."""
AV = AWKWARD + "<c>{injection_char}</c>"
AR = AWKWARD + "<t>{explanation}</t> means"
BASE = "x\n---\n```python\nraise SystemExit\n```"


def imported(source, name, sidecar=None):
    convert(source, ROOT / "checkpoints" / name, Layout(), sidecar)
    return open_model(ROOT / "checkpoints" / name)


def verbalizers(folder):
    checkpoint = imported(open_model(folder), folder.name)
    char, marker = choose_marker(checkpoint.tokenizer, AV)
    sidecar = Sidecar(marker=marker, injection_char=char, av_template=AV, base_model=BASE)
    for mode, fields in {"replace": {"injection_scale": 9.0}, "add": {"inject_layer": 1}}.items():
        output = ROOT / "exports" / f"{folder.name}-{mode}"
        convert(checkpoint, output, Layout(), replace(sidecar, mode=mode, **fields))
        with Verbalizer(checkpoint, sidecar=output / "nla_meta.yaml", dtype=FP32) as ours:
            yield output.name, ours.explain(VECTORS, temperature=0, max_new_tokens=8)
        if not checkpoint.architecture.is_encoder_decoder:
            yield f"{output.name} first logits", first_logits(checkpoint, load_sidecar(output))


def first_logits(checkpoint, sidecar):
    ids = encode_prompt(checkpoint.tokenizer, av_prompt(sidecar), sidecar)
    tokens = torch.tensor([ids] * len(VECTORS))
    sites = tokens == sidecar.marker.token_id
    plan = Plan.from_sites(sites, rescale(VECTORS, sidecar.injection_scale))
    model = load_model(checkpoint, Layout(dtype=FP32), sidecar)
    return run_forward(model, tokens, plan)[:, -1, :259].cpu()


def reconstructor(folder):
    """As in a training run, the checkpoint has three blocks, and the config of all four."""
    name = f"{folder.name}-ar"
    base = shutil.copytree(folder, ROOT / name)
    save_file({"weight": HEAD / 100}, base / "value_head.safetensors")
    source = open_model(base)
    source = replace(source, architecture=source.architecture.up_to(2))
    checkpoint = imported(source, name, Sidecar(ar_template=AR, mse_scale=3.0))
    convert(checkpoint, ROOT / "exports" / name, Layout(), checkpoint.sidecar)
    with Reconstructor(checkpoint, dtype=FP32) as ours:
        yield name, (ours.reconstruct(EXPLANATION)[0], ours.score(EXPLANATION, VECTORS[0]).mse)


os.umask(0o027)
results = {}
for folder in sorted((ROOT / "models").iterdir()):
    results.update(verbalizers(folder))
    if folder.name not in ("t5", "small gemma4"):
        results.update(reconstructor(folder))
for folder in sorted((ROOT / "plain").iterdir()):
    convert(
        imported(open_model(folder), folder.name), ROOT / "exports" / folder.name, Layout(), None
    )
torch.save(results, ROOT / "ours.pt")
